"""Each job beside its floor and its peer, as whole processes in one run.

python benchmarks/run.py [jobs] [many] [scale] [planning] [graphs]
    [pruning] [traces] [folder] [streams]

All run by default. `many` needs hdf5-tools, and `scale` 35 GiB of disk.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time

OURS = "from keras_file_editor import KerasFileEditor as E; "
PEER = "from keras.saving import KerasFileEditor as E; "
SUMMARY = "E('{}').summary()"
RESAVE = "e = E('{0}'); e.rename_object('layers/dense', 'first'); e.save('out.{0}')"
DIFF = "assert E('m.weights.h5').diff('twin.weights.h5').identical"
LIMIT_SECONDS = 120
ROUNDS = 3

TRANSFORMER = """
import keras
from keras import layers as L
x = inputs = keras.Input((8, 1024))
for _ in range(21):
    x = L.LayerNormalization()(x + L.MultiHeadAttention(16, 64)(x, x))
    x = L.LayerNormalization()(x + L.Dense(1024)(L.Dense(4096)(x)))
keras.Model(inputs, x).save("m.keras")
keras.Model(inputs, x).save_weights("m.weights.h5")
"""
# Tensors of the given sizes in float32 elements, in a weights file and in a .keras.
SYNTHETIC = """
import h5py, numpy as np
from keras_file_editor import KerasFileEditor
block = np.random.default_rng(0).random(1 << 24, "float32")
with h5py.File("m.weights.h5", "w") as file:
    for index, size in enumerate({}):
        key = f"dense_{{index}}" if index else "dense"
        data = file.create_dataset(f"layers/{{key}}/vars/0", (size,), "float32")
        for start in range(0, size, len(block)):
            data[start : start + len(block)] = block[: size - start]
editor = KerasFileEditor("m.weights.h5")
editor.config = {{}}
editor.save("m.keras")
"""
MANY = """
import h5py, numpy as np
with h5py.File("m.weights.h5", "w") as file:
    for index in range(10_000):
        group = file.create_group(f"layers/dense_{index}/vars" if index else "layers/dense/vars")
        group.attrs["name"] = f"dense_{index}"
        group["0"], group["1"] = np.random.rand(8, 8).astype("f"), np.random.rand(8).astype("f")
"""
VISIT = """
import h5py
h5py.File("m.weights.h5").visititems(
    lambda name, item: print(name, getattr(item, "shape", ""), item.attrs.get("name"))
)
"""
PLANNING = """
import sys, time, keras
from keras_file_editor import KerasFileEditor, RepairError
sys.setrecursionlimit(20_000)  # Keras recurses once for each layer of a chain.
def model(names):
    return keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)])
for label, names in ("named", [f"part{i}" for i in range(2001)]), ("identical", [None] * 2001):
    model(names[1:]).save("deep.keras")
    editor, new, start = KerasFileEditor("deep.keras"), model(names), time.perf_counter()
    try:
        outcome = f"{len(editor.plan_repair(new).steps)} steps"
    except RepairError:
        outcome = "refused, with hints"
    print(f"planning, 2,000 layers, {label}: {time.perf_counter() - start:.1f} s, {outcome}")
"""
OLD_GRAPHS = """
import tf_keras as keras
from tf_keras import layers as L
for blocks in 12, 48:
    ids = keras.Input((16,), dtype="int32")
    x = L.Embedding(100, 16, mask_zero=True)(ids)
    for _ in range(blocks):
        normed = L.LayerNormalization()(x)
        x = L.Add()([x, L.MultiHeadAttention(2, 8, dropout=0.1)(normed, normed)])
        x = L.Add()([x, L.Dense(16)(L.Dense(32, "gelu")(L.LayerNormalization()(x)))])
    keras.Model(ids, L.Dense(2)(L.GlobalAveragePooling1D()(x))).save(f"blocks{blocks}.h5")
keras.applications.DenseNet201(weights=None, input_shape=(32, 32, 3)).save("densenet.h5")
"""


TRACED = """
import numpy as np, tf_keras as keras
from tf_keras import layers as L
class Block(L.Layer):
    def __init__(self):
        super().__init__()
        self.attention = L.MultiHeadAttention(4, 64)
        self.norms = [L.LayerNormalization(), L.LayerNormalization()]
        self.up, self.down = L.Dense(1024, "gelu"), L.Dense(256)
    def call(self, x):
        x = self.norms[0](x + self.attention(x, x))
        return self.norms[1](x + self.down(self.up(x)))
class Subclassed(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts
    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x
for name, parts, shape in (
    ("resnet", [keras.applications.ResNet50(weights=None)], (8, 224, 224, 3)),
    ("transformer", [Block() for _ in range(12)], (8, 128, 256)),
):
    model, x = Subclassed(parts), np.random.default_rng(0).normal(size=shape).astype("float32")
    model(x)
    model.save(name)
    np.save(f"{name}.npy", x)
"""
PREDICT = """
import sys, time, keras, numpy as np
from keras import layers as L
x = tensor = keras.Input((128, 256))
for _ in range(12):
    tensor = L.LayerNormalization()(tensor + L.MultiHeadAttention(4, 64)(tensor, tensor))
    tensor = L.LayerNormalization()(tensor + L.Dense(256)(L.Dense(1024, "gelu")(tensor)))
resnet = keras.applications.ResNet50(weights=None)
from_layers = {"resnet": resnet, "transformer": keras.Model(x, tensor)}
def seconds(model, x):
    start = time.process_time()
    model.predict_on_batch(x)
    return time.process_time() - start
for name, plain in from_layers.items():
    rebuilt, x = keras.saving.load_model(f"{name}.keras"), np.load(f"{name}.npy")
    ours, theirs = map(min, zip(*[(seconds(rebuilt, x), seconds(plain, x)) for _ in range(6)]))
    print(f"predict, rebuilt {name}: {ours / theirs:.2f} x the same model from layers")
"""
SMALL_MODELS = """
import os, tf_keras as keras
from tf_keras import layers as L
for number in range(200):
    model = keras.Sequential([L.Input((16, 16, 3)), L.Conv2D(4 + number, 3), L.BatchNormalization(),
                              L.GlobalAveragePooling2D(), L.Dropout(0.1), L.Dense(2 + number % 7)])
    os.makedirs(folder := f"all/{'first' if number < 50 else 'more'}", exist_ok=True)
    model.save(f"{folder}/{number}.h5")
    keras.backend.clear_session()
"""
STOCK_LOOP = """
import glob, keras
for name in glob.glob("new/*.keras"):
    keras.saving.load_model(name).save("out.keras")
"""
# A state dict of 1 GiB as safetensors, and the model that takes it.
STATE_DICT = """
import numpy as np
from safetensors.numpy import save_file
weight, bias = np.ones((4096, 4096), "float32"), np.ones(4096, "float32")
tensors = {f"fc{n}.{k}": v for n in range(16) for k, v in (("weight", weight), ("bias", bias))}
save_file(tensors, "state.safetensors", {"format": "pt"})
"""
NORMALIZED = """
import keras
x = inputs = keras.Input((8192,))
for _ in range(4):
    x = keras.layers.ReLU()(keras.layers.BatchNormalization()(keras.layers.Dense(8192)(x)))
keras.Model(inputs, x).save("m.keras")
"""
WIDE_MODEL = (
    "import keras; model = keras.Sequential([keras.Input((4096,)), "
    "*(keras.layers.Dense(4096, name=f'fc{n}') for n in range(16))]); "
)


def python(code):
    return [sys.executable, "-W", "ignore", "-c", code]


def once(command):
    """(seconds, peak MB). The seconds are infinite if it fails or outlasts the limit."""
    for name in (name for name in os.listdir() if name.startswith("out")):
        os.remove(name)
    os.sync()
    start, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen(["timeout", str(LIMIT_SECONDS), *command], **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    return float("inf") if status else time.perf_counter() - start, usage.ru_maxrss / 1024


def report(job, ours, floor_name, floor):
    runs = [(once(python(OURS + ours)), once(floor)) for _ in range(ROUNDS)]
    (seconds, memory), (base, _) = map(min, zip(*runs))
    print(
        f"{job}: {seconds:.2f} s, {seconds / base:.1f} x {floor_name}, {memory:.0f} MB", flush=True
    )


def report_peer(name, command):
    seconds, memory = once(command)
    print(f"    {name}: {seconds:.2f} s, {memory:.0f} MB", flush=True)


def copy(name):
    return ["sh", "-c", f"cp --reflink=never {name} out.bin && sync out.bin"]


def jobs():
    subprocess.run(python(TRANSFORMER), check=True)
    shutil.copy("m.weights.h5", "twin.weights.h5")
    for name in "m.keras", "m.weights.h5":
        report(f"summary of {name}", SUMMARY.format(name), "import h5py", python("import h5py"))
        report(f"rename and save {name}", RESAVE.format(name), "cp + sync", copy(name))
    for job, code in ("summary", SUMMARY), ("rename and save", RESAVE):
        report_peer(f"Keras's editor, {job}", python(PEER + code.format("m.weights.h5")))
    report("diff of equal files", DIFF, "cmp", ["cmp", "m.weights.h5", "twin.weights.h5"])
    if shutil.which("h5diff"):
        report_peer("h5diff", ["h5diff", "m.weights.h5", "twin.weights.h5"])
    gate = "from keras_file_editor.cli import run; assert not run(['check', 'm.keras'{}])"
    stats = python(OURS + "E('m.keras').summary(stats=True)")
    for name, flags in ("check", ""), ("check without Keras", ", '--fail-on', 'code,not_finite'"):
        report(name, gate.format(flags), "summary --stats", stats)
    report(
        "compare to its config",
        "assert E('m.keras').compare().ok",
        "import keras",
        python("import keras"),
    )
    for target in "'out.h5', keras_version='2.15'", "'out.keras', keras_version='3.3'":
        report(
            f"save({target})",
            f"E('m.keras').save({target})",
            "import keras",
            python("import keras"),
        )
    report_peer("import keras", python("import keras"))


def many():
    subprocess.run(python(MANY), check=True)
    shutil.copy(name := "m.weights.h5", "twin.weights.h5")
    report("20,000 tensors, summary", SUMMARY.format(name), "visititems", python(VISIT))
    repack = ["sh", "-c", f"h5repack {name} out.h5 && sync out.h5"]
    report("20,000 tensors, rename and save", RESAVE.format(name), "h5repack + sync", repack)
    report("20,000 tensors, diff", DIFF, "h5diff", ["h5diff", name, "twin.weights.h5"])
    stats = python(f"{OURS}E('{name}').summary(stats=True)")
    for call in "to_html('out.html')", "plot().savefig('out.png')":
        report(f"20,000 tensors, {call}", f"E('{name}').{call}", "summary --stats", stats)


def scale():
    cases = {
        "1 GiB": "[1 << 27, 1 << 26, 1 << 26]",
        "10 GiB": "[10 << 27, 10 << 26, 10 << 26]",  # The first is 5 GiB.
    }
    for label, sizes in cases.items():
        subprocess.run(python(SYNTHETIC.format(sizes)), check=True)
        report(f"{label}, summary", SUMMARY.format("m.keras"), "import h5py", python("import h5py"))
        same = "assert E('m.keras').diff('m.weights.h5').identical"
        report(f"{label}, diff", same, "cksum", ["cksum", "m.keras", "m.weights.h5"])
        os.remove("m.weights.h5")
        report(f"{label}, rename and save", RESAVE.format("m.keras"), "cp + sync", copy("m.keras"))


def planning():
    subprocess.run(python(PLANNING), check=True)


def cpu_seconds(code, rounds=ROUNDS):
    """After the imports, on the TensorFlow backend. The best of several fresh processes counts."""
    timed = f"import keras; from time import process_time as now; {OURS}start = now(); {code}"
    timed += "; print(now() - start)"
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    runs = [subprocess.check_output(python(timed), env=environment) for _ in range(rounds)]
    return min(float(output.split()[-1]) for output in runs)


def graphs():
    subprocess.run(python(OLD_GRAPHS), check=True)
    for name in "blocks12", "blocks48", "densenet":
        ours = cpu_seconds(f"e = E('{name}.h5'); e.repair(); e.save('{name}.keras')")
        stock = cpu_seconds(f"keras.saving.load_model('{name}.keras').save('out.keras')")
        print(f"repair {name}: {ours:.1f} s, {ours / stock:.2f} x Keras's load and save")
    edit = "e = E('densenet.keras'); e.set_input_shape((None, 64, 64, 3)); e.save('out.keras')"
    print(f"another input size, densenet: {cpu_seconds(edit) / stock:.2f} x the same")


def pruning():
    save = "import keras; keras.applications.ResNet50(weights=None).save('resnet.keras')"
    subprocess.run(python(save), check=True)
    ours = cpu_seconds("e = E('resnet.keras'); e.prune(0.5); e.save('out.keras')")
    stock = cpu_seconds("keras.saving.load_model('resnet.keras').save('out.keras')")
    print(f"prune half of ResNet50: {ours / stock:.2f} x Keras's load and save")
    subprocess.run(python(NORMALIZED), check=True)
    for edit in "prune(0.5)", "fold_batch_norm()", "average(['m.keras'])":
        report_peer(edit, python(f"{OURS}e = E('m.keras'); e.{edit}; e.save('out.keras')"))
    report_peer("import keras", python("import keras"))


def traces():
    subprocess.run(python(TRACED), check=True)
    for name in "resnet", "transformer":
        ours = cpu_seconds(f"e = E('{name}'); e.repair(); e.save('{name}.keras')", rounds=1)
        load = f"import tensorflow as tf, numpy as np; tf.saved_model.load('{name}')"
        stock = cpu_seconds(f"{load}(np.load('{name}.npy')[:1])", rounds=1)
        print(f"rebuild {name}: {ours:.1f} s, {ours / stock:.2f} x loading it and one prediction")
    subprocess.run(python(PREDICT), env={**os.environ, "KERAS_BACKEND": "tensorflow"}, check=True)


def folder():
    subprocess.run(python(SMALL_MODELS), check=True)
    repair = "from keras_file_editor.cli import run; assert not run(['repair', '{}', '-o', '{}'])"
    report(
        "repair 50 models", repair.format("all/first", "new"), "a stock loop", python(STOCK_LOOP)
    )
    report_peer("repair 200 models", python(repair.format("all", "newer")))


def streams():
    subprocess.run(python(TRANSFORMER + STATE_DICT), check=True)
    for edit in "set_input_shape((None, 16, 1024))", "set_dtype_policy('bfloat16')":
        report_peer(edit, python(f"{OURS}e = E('m.keras'); e.{edit}; e.save('out.keras')"))
    report_peer("import keras", python("import keras"))
    bring_in = "e = E('state.safetensors'); e.repair(model); e.save('out.keras')"
    report_peer("a state dict of 1 GiB", python(OURS + WIDE_MODEL + bring_in))
    report_peer("building its model", python(WIDE_MODEL))


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in jobs, many, scale, planning, graphs, pruning, traces, folder, streams:
            if part.__name__ in sys.argv or not sys.argv[1:]:
                part()
