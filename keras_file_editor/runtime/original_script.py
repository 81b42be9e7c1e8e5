"""What an `Original` runs in its own Python: load a model with Keras 2, then trace or run it.

It imports nothing of this package, and keeps to what Python 3.6 and TensorFlow 2.3 have. Its
one argument is a folder with `job.json`. It writes its results there, as JSON, `.npy` files and a
SavedModel.
"""

import importlib
import importlib.util
import inspect
import json
import os
import shutil
import signal
import sys
import threading
import time
from typing import Any

import numpy as np


def import_keras_2() -> Any:
    """From TensorFlow 2.16 on, Keras 2 is the package `tf_keras`."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1" if importlib.util.find_spec("tf_keras") else "0"
    import tensorflow as tf

    if not hasattr(tf.keras, "__internal__") and hasattr(tf.keras, "ops"):
        sys.exit("It has only Keras 3. For Keras 2, run `pip install tf_keras` there.")
    if os.environ["TF_USE_LEGACY_KERAS"] == "1":  # The user's code may say `import keras`.
        sys.modules["keras"] = importlib.import_module("tf_keras")
    return tf.keras


def custom_objects(imports: "list[str]") -> "dict[str, Any]":
    """The classes and functions that the user's modules define, or export from their package."""
    found = {}
    for name in imports:
        if name.endswith(".py"):
            sys.path.insert(0, os.path.dirname(name))
            name = os.path.basename(name)[: -len(".py")]
        else:
            sys.path.insert(0, os.getcwd())
        for key, value in vars(importlib.import_module(name)).items():
            package = str(getattr(value, "__module__", "")).split(".")[0]
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and package not in ("keras", "tf_keras", "tensorflow"):
                found[key] = value
    return found


def load(job: "dict[str, Any]", keras: Any) -> Any:
    import tensorflow as tf

    # A Lambda is saved without the global names that it uses.
    usual_globals = {"K": keras.backend, "tf": tf, "np": np}
    objects = dict(usual_globals, **custom_objects(job["imports"]))
    options = {"custom_objects": objects, "compile": False}
    if "safe_mode" in inspect.signature(keras.models.load_model).parameters:
        options["safe_mode"] = False  # A Lambda is code, and the user has asked for it to run.
    return keras.models.load_model(job["file"], **options)


def save_arrays(tensors: Any, prefix: str) -> "list[str]":
    import tensorflow as tf

    paths: list[str] = []
    for tensor in tf.nest.flatten(tensors):
        if hasattr(tensor, "numpy") and isinstance(tensor, tf.Tensor):
            is_bfloat16 = tensor.dtype == tf.bfloat16
            array = np.asarray(tf.cast(tensor, "float32") if is_bfloat16 else tensor)
            paths.append(f"{prefix}_{len(paths)}.npy")
            np.save(paths[-1], array.astype(bytes) if array.dtype.hasobject else array)
    return paths


def predict(model: Any, inputs: "list[str]", prefix: str) -> "dict[str, Any]":
    """The files with the model's outputs, and with those of each of its own layers."""
    import tensorflow as tf

    layers: dict[str, list[str]] = {}

    def listening(layer: Any, call: Any) -> Any:
        def call_and_save(*arguments: Any, **keywords: Any) -> Any:
            result = call(*arguments, **keywords)
            place = f"{prefix}_layer{sum(map(len, layers.values()))}"
            layers.setdefault(layer.name, []).extend(save_arrays(result, place))
            return result

        return call_and_save

    arrays = [np.load(path) for path in inputs]
    tensors = [tf.constant(x.tolist() if x.dtype.kind in "SU" else x) for x in arrays]
    structure = getattr(model, "_nested_inputs", tensors)
    given = tf.nest.pack_sequence_as(structure, tensors) if tensors[1:] else tensors[0]
    model.reset_states()
    outputs = save_arrays(model(given, training=False), prefix)
    # The outputs come from a run that nothing listens to, so that listening cannot change them.
    calls = {layer: layer.call for layer in model.layers}
    for layer, call in calls.items():
        layer.call = listening(layer, call)
    try:
        model.reset_states()
        model(given, training=False)
    finally:
        for layer, call in calls.items():
            layer.call = call
    return {"outputs": outputs, "layers": layers}


def layers_with_own_constraints(model: Any) -> "list[str]":
    """The custom layers that gave `add_weight` a constraint, which no file records."""
    names = []
    for layer in model.submodules:
        is_custom = type(layer).__module__.split(".")[0] not in ("keras", "tf_keras", "tensorflow")
        if is_custom and any(w.constraint for w in getattr(layer, "_trainable_weights", ())):
            names.append(layer.name)
    return names


def end_with_the_parent(parent: int, folder: str) -> None:
    """A parent that is killed outright can neither stop this process nor delete its folder."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # The parent has given this process a group of its own.


def main(folder: str) -> None:
    if hasattr(os, "killpg"):
        arguments = os.getppid(), folder
        threading.Thread(target=end_with_the_parent, args=arguments, daemon=True).start()
    with open(os.path.join(folder, "job.json")) as file:
        job = json.load(file)
    keras = import_keras_2()
    model, runs = load(job, keras), []
    if job["trace"]:
        model.save(job["trace"], save_format="tf", include_optimizer=False)
        with open(os.path.join(folder, "constrained.json"), "w") as file:
            json.dump(layers_with_own_constraints(model), file)
    for number, inputs in enumerate(job["feeds"]):
        runs.append(predict(model, inputs, os.path.join(folder, "run" + str(number))))
    with open(os.path.join(folder, "result.json"), "w") as file:
        json.dump({"runs": runs}, file)


if __name__ == "__main__":
    main(sys.argv[1])
