"""Our own parsers raise only our own errors. `--fuzz N` sets how many cases each one gets."""

import contextlib
import copy
import json
import random
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from models import DATA, opened, stack, with_slots

from keras_file_editor import KerasFileEditor, KerasFileError, Plan

ODD = [
    None,
    True,
    0,
    -1,
    3,
    2**70,
    1.5,
    "",
    "x",
    "../x",
    "a/b",
    "\0",
    "\ud800",
    [],
    [[]],
    ["x", 0, 0],
    {},
]
ODD += [{"class_name": "Dense", "config": {}}, {"class_name": "Sequential", "config": [1]}]


@pytest.fixture
def draws(request):
    return map(random.Random, range(request.config.getoption("--fuzz")))


def mutated(value, draw):
    """The JSON value with one part, at any depth, replaced or removed."""
    value, places = copy.deepcopy(value), []
    pending = [value]
    for holder in pending:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], dict | list) else []
    holder, key = places[int(len(places) * draw.random() ** 2)]
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(ODD)
    return value


def garbled(data, draw, places, count=3):
    data = bytearray(data)
    for place in draw.sample(places, count):
        data[place] = draw.choice([0, 1, 255, draw.randrange(256)])
    return data if draw.random() < 0.9 else data[: draw.randrange(len(data))]


def survivors(draws, attempt):
    """Runs the cases, and checks that some but not all were refused."""
    outcomes = set()
    for draw in draws:
        try:
            attempt(draw)
            outcomes.add("read")
        except KerasFileError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def use(path, output="out.weights.h5"):
    with KerasFileEditor(path) as editor:
        editor.summary(print_fn=len)
        editor.save(output)


@pytest.mark.filterwarnings("ignore")
def test_containers(draws):
    stack("a").save("m.keras")
    data = Path("m.keras").read_bytes()

    def attempt(draw):
        Path("bad").write_bytes(
            garbled(data, draw, [*range(200), *range(len(data) - 220, len(data))])
        )
        use("bad")

    survivors(draws, attempt)


def test_shard_indexes(draws):
    opened(stack("a", "b")).save("s.weights.json", max_shard_size=8e-8)
    index = json.loads(Path("s.weights.json").read_text())

    def attempt(draw):
        Path("s.weights.json").write_text(json.dumps(mutated(index, draw)))
        use("s.weights.json")

    survivors(draws, attempt)


def test_legacy_attributes(draws):
    places = [("/", "model_config"), ("/", "training_config"), ("model_weights", "keras_version")]
    places += [
        ("model_weights", "layer_names"),
        ("model_weights/out", "weight_names"),
        ("optimizer_weights", "weight_names"),
    ]
    values = [
        3,
        1.5,
        "",
        "x",
        "[]",
        b"\xff",
        ["out", "out"],
        ["/"],
        ["."],
        [1.0],
        np.zeros((2, 2)),
        h5py.Empty("f"),
        ["hidden/hidden"],
    ]

    def attempt(draw):
        with h5py.File(shutil.copyfile(DATA / "k2.15_adam.h5", "bad.h5"), "a") as file:
            group, name = draw.choice(places)
            value = draw.choice(values)
            file[group].attrs[name] = np.bytes_(value) if isinstance(value, bytes) else value
        use("bad.h5", "out.h5")

    survivors(draws, attempt)


@pytest.mark.parametrize(
    "name", ["k2.15_tf_op_layers.h5", "k2.15_lstm_hard_sigmoid.h5", "k2.15_adam.h5"]
)
def test_config_rules(draws, name):
    def attempt(draw):
        with h5py.File(shutil.copyfile(DATA / name, "bad.h5"), "a") as file:
            key = draw.choice([key for key in file.attrs if key.endswith("config")])
            file.attrs[key] = json.dumps(mutated(json.loads(file.attrs[key]), draw))
        with KerasFileEditor("bad.h5") as editor:
            editor.summary(print_fn=len)
            with contextlib.suppress(KerasFileError):
                editor.compare()
            editor.repair()

    survivors(draws, attempt)


@pytest.mark.filterwarnings("ignore")
def test_plan_files(draws):
    editor = opened(with_slots(stack("a", "b")))
    editor.repair(stack("b", "new", "a"), allow="initialize")
    editor.resize_weight("a", "1", (6,))
    editor.history.save("plan.json")
    plan = json.loads(Path("plan.json").read_text())
    plan["edits"][0]["config"] = None

    def attempt(draw):
        part = draw.choice(["edits", "edits", "fits", "steps"])
        Path("bad.json").write_text(json.dumps({**plan, part: mutated(plan[part], draw)}))
        with KerasFileEditor("m.keras") as other:
            other.apply(loaded := Plan.load("bad.json"))
            assert str(loaded)
            other.save("out.weights.h5")

    survivors(draws, attempt)


@pytest.mark.parametrize("name", ["lut_metadata", "lut_decode_op"])
def test_compressed_tflite(draws, name):
    pytest.importorskip("ai_edge_litert")
    data = (DATA / f"{name}.tflite").read_bytes()

    def attempt(draw):
        Path("bad").write_bytes(garbled(data, draw, range(8, len(data))))
        with KerasFileEditor("bad") as editor:
            editor.summary(stats=True, print_fn=len)
            editor.ls(full=True)

    survivors(draws, attempt)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(encoding):
    editor = opened(stack("a", "b"))
    editor.save("s.weights.json", max_shard_size=8e-8)
    (plan := editor.plan_repair(stack("b", "a"))).save("plan.json")
    for path in Path("s.weights.json"), Path("plan.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert editor.diff("s.weights.json").identical
    assert Plan.load("plan.json").steps == plan.steps


@pytest.mark.filterwarnings("ignore")
def test_pytorch_pickles(draws):
    with zipfile.ZipFile(DATA / "pytorch/sequences.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (pickled,) = (name for name in members if name.endswith("data.pkl"))

    def attempt(draw):
        with zipfile.ZipFile("bad.pt", "w") as archive:
            for name, data in members.items():
                data = bytearray(data)
                if name == pickled:
                    data[draw.randrange(len(data))] = draw.choice([0, 1, 255, draw.randrange(256)])
                archive.writestr(name, bytes(data))
        with KerasFileEditor("bad.pt") as editor:
            for tensor in editor.weights.values():
                np.asarray(tensor)

    survivors(draws, attempt)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["small.pb", "small.tflite"])
def test_exported_graphs(draws, name):
    pytest.importorskip("tensorflow" if name.endswith(".pb") else "ai_edge_litert")
    data = (DATA / "exports" / name).read_bytes()

    def attempt(draw):
        Path("bad").write_bytes(garbled(data, draw, range(len(data)), count=1))
        with KerasFileEditor("bad") as editor:
            editor.plan_repair()

    survivors(draws, attempt)


@pytest.mark.filterwarnings("ignore")
def test_traced_functions(draws):
    """The graph stays a valid message, but its nodes are rewired, retyped or stripped."""
    tf = pytest.importorskip("tensorflow")
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    module = tf.Module()
    module.w = tf.Variable(tf.ones((2, 2)))
    function = tf.function(lambda x: tf.nn.relu(tf.tensordot(x, module.w, 1))[:, 1:])
    tf.saved_model.save(
        module, "saved", function.get_concrete_function(tf.TensorSpec((None, None, 2)))
    )
    data = Path("saved/saved_model.pb").read_bytes()

    def attempt(draw):
        message = SavedModel.FromString(data)
        functions = message.meta_graphs[0].graph_def.library.function
        function = draw.choice([f for f in functions if "traced" not in f.signature.name])
        node, other = draw.choice(function.node_def), draw.choice(function.node_def)
        change = draw.randrange(5)
        if change == 0:
            node.op = draw.choice([other.op, function.signature.name, "Missing"])
        elif change == 1:
            node.input[:1] = [
                draw.choice([*other.input, f"{other.name}:output:{draw.randrange(3)}"])
            ]
        elif change == 2 and node.attr:
            del node.attr[draw.choice(sorted(node.attr))]
        elif change == 3 and "f" in node.attr:
            node.attr["f"].func.name = function.signature.name
        else:
            del node.input[-1:]
        Path("saved/saved_model.pb").write_bytes(message.SerializeToString())
        KerasFileEditor("saved").plan_repair()

    survivors(draws, attempt)
