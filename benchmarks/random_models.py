"""Random models, and what the Keras that made them predicts.

    python benchmarks/random_models.py FOLDER COUNT [FIRST_SEED]

It runs under Keras 2 (TensorFlow 2.15, or `tf_keras` with TF_USE_LEGACY_KERAS=1) and under any
Keras 3 on TensorFlow. `check_random_models.py` then takes the models to another Keras.
"""

import pickle
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
from generator.choices import IS_KERAS_2, keras
from generator.graphs import Graphs
from read_models import predict

WHOLE = [".h5"] * 10 + [".keras"] * 5 + [".saved_model"] * 2 + [".pkl"]
BESIDE_AN_ARCHITECTURE = [".hdf5", ".hdf5", ".weights.h5", ".ckpt"]


def containers_for(model):
    if not IS_KERAS_2:
        return [".keras"]
    if any(hasattr(layer, "get_vocabulary") for layer in model._flatten_layers()):
        return [".keras", ".keras", ".saved_model", ".pkl"]  # Only these keep a vocabulary.
    return WHOLE + BESIDE_AN_ARCHITECTURE


def beside(path, suffix):
    return path.with_name(path.name.split(".")[0] + suffix)


def save(model, path, save_traces=False):
    if path.name.endswith(tuple(BESIDE_AN_ARCHITECTURE)):
        beside(path, ".json").write_text(model.to_json())
        model.save_weights(str(path), save_format="h5" if path.suffix == ".hdf5" else None)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
        model.save(beside(path, ".keras"))  # The pickle holds this, and `load` unpickles nothing.
    elif path.suffix == ".saved_model":
        model.save(path, save_traces=save_traces)
    else:
        model.save(path)


def load(path):
    if path.name.endswith(tuple(BESIDE_AN_ARCHITECTURE)):
        model = keras.models.model_from_json(beside(path, ".json").read_text())
        model.load_weights(str(path))
        return model
    whole = beside(path, ".keras") if path.suffix == ".pkl" else path
    return keras.models.load_model(whole, compile=False, safe_mode=False)


def record(path, inputs, outputs, tolerance=1e-3):
    arrays = {f"x{i}": x for i, x in enumerate(inputs)} | {
        f"y{i}": y for i, y in enumerate(outputs)
    }
    np.savez(beside(path, ".npz"), **arrays, name=path.name, tolerance=tolerance)


def write(folder, seed):
    """Keep a model only if its own Keras loads it back and predicts the same."""
    keras.backend.clear_session()
    graphs = Graphs(seed)
    try:
        model, data = graphs.model(np.random.default_rng(seed))
        path = folder / f"{seed}{graphs.pick(*containers_for(model))}"
        # Tracing takes most of a SavedModel's time, so only some get it.
        save(model, path, save_traces=seed % 3 == 0)
        wanted = predict(load(path), data)
        for loaded, original in zip(wanted, predict(model, data), strict=True):
            np.testing.assert_allclose(loaded, original, atol=1e-5)
            assert np.isfinite(loaded).all() and len(loaded) == len(data[0])
    except Exception as error:
        print(f"{seed}: its own Keras rejects it ({type(error).__name__})", flush=True)
        for path in folder.glob(f"{seed}.*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return False
    record(path, data, wanted, graphs.tolerance)
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if IS_KERAS_2:  # It is to load the Lambda layers that it has just saved.
        keras.__internal__.enable_unsafe_deserialization()
    folder, missing = Path(sys.argv[1]), int(sys.argv[2])
    seed = int(sys.argv[3]) if sys.argv[3:] else 0
    folder.mkdir(parents=True, exist_ok=True)
    while missing:
        missing, seed = missing - write(folder, seed), seed + 1
