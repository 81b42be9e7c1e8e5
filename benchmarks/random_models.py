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


def saved_and_loaded(model, path, save_traces):
    if path.name.endswith(tuple(BESIDE_AN_ARCHITECTURE)):
        path.with_name(path.name.split(".")[0] + ".json").write_text(model.to_json())
        model.save_weights(str(path), save_format="h5" if path.suffix == ".hdf5" else None)
        loaded = keras.models.model_from_json(model.to_json())
        loaded.load_weights(str(path))
        return loaded
    if path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
        path = path.with_suffix(".keras")  # That is what the pickle holds.
    model.save(path, **({"save_traces": save_traces} if path.suffix == ".saved_model" else {}))
    return keras.models.load_model(path, compile=False, safe_mode=False)


def record(model, data, path, tolerance=1e-3, save_traces=False):
    """Save the model and its outputs. Raises unless its own Keras loads it and predicts alike."""
    wanted = predict(saved_and_loaded(model, path, save_traces), data)
    for loaded, original in zip(wanted, predict(model, data), strict=True):
        np.testing.assert_allclose(loaded, original, atol=1e-5)
        assert np.isfinite(loaded).all() and len(loaded) == len(data[0])
    arrays = {f"x{i}": x for i, x in enumerate(data)} | {f"y{i}": y for i, y in enumerate(wanted)}
    np.savez(path.with_name(path.name.split(".")[0]), **arrays, name=path.name, tolerance=tolerance)


def write(folder, seed):
    keras.backend.clear_session()
    graphs = Graphs(seed)
    try:
        model, data = graphs.model(np.random.default_rng(seed))
        path = folder / f"{seed}{graphs.pick(*containers_for(model))}"
        # Tracing takes most of a SavedModel's time, so only some get it.
        record(model, data, path, graphs.tolerance, save_traces=seed % 3 == 0)
    except Exception as error:
        print(f"{seed}: its own Keras rejects it ({type(error).__name__})", flush=True)
        for path in folder.glob(f"{seed}.*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return False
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
