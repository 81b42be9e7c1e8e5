"""Random Keras 2 models with custom code, as SavedModels and serving graphs, and their predictions.

    python benchmarks/random_traced_models.py FOLDER COUNT [FIRST_SEED]

It runs under Keras 2, as `random_models.py` does. `check_random_models.py` then repairs them, with
none of their code.
"""

import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from generator.choices import keras
from generator.custom_code import GraphsWithCustomCode, Subclassed, WithOwnWeights
from random_models import record
from read_models import predict


def signature_of(model, whole):
    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{n}") for n, x in enumerate(model.inputs)]

    @tf.function(input_signature=specs)
    def serve(*inputs):
        given = tf.nest.pack_sequence_as(model.input, inputs) if inputs[1:] else inputs[0]
        return {f"y{n}": y for n, y in enumerate(tf.nest.flatten(whole(given, training=False)))}

    return serve


def save_serving_graph(model, path):
    """As `tf.saved_model.save` leaves a module: with no config."""
    module = tf.Module()
    module.held = [weight for weight in model.weights if isinstance(weight, tf.Variable)]
    module.tables = [getattr(layer, "lookup_table", None) for layer in model._flatten_layers()]
    tf.saved_model.save(module, str(path), signature_of(model, model))


def write(folder, seed):
    keras.backend.clear_session()
    graphs, kind = GraphsWithCustomCode(seed), ("config", "subclassed", "serving")[seed % 3]
    path = folder / f"{seed}.{kind}"
    try:
        model, data = graphs.model(np.random.default_rng(seed))
        has_code = any(isinstance(layer, WithOwnWeights) for layer in model._flatten_layers())
        assert has_code or kind != "config"
        wanted = predict(model, data)
        assert all(np.isfinite(y).all() and len(y) == len(data[0]) for y in wanted)
        model.reset_states()
        assert all(map(np.array_equal, wanted, predict(model, data))), "it makes new layers"
        whole = Subclassed(model) if kind == "subclassed" else model
        if whole is not model:
            whole._set_save_spec(model._saved_model_inputs_spec)
            whole(model.input)
        model.reset_states()
        if kind == "serving":
            save_serving_graph(model, path)
        elif seed % 10 == 0:  # Tracing each layer takes most of the time, so only some get that.
            whole.save(path)
        else:
            whole.save(path, save_traces=False, signatures=signature_of(model, whole))
    except Exception as error:
        print(f"{seed}: its own Keras rejects it ({type(error).__name__})", flush=True)
        shutil.rmtree(path, ignore_errors=True)
        return False
    record(path, data, wanted, graphs.tolerance)
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, missing = Path(sys.argv[1]), int(sys.argv[2])
    seed = int(sys.argv[3]) if sys.argv[3:] else 0
    folder.mkdir(parents=True, exist_ok=True)
    while missing:
        missing, seed = missing - write(folder, seed), seed + 1
