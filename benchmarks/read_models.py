"""A stock Keras as a reader: for each path on stdin, load the model and write what it predicts."""

import os
import sys
import warnings

import numpy as np

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

if keras.__version__.startswith("2"):
    from tensorflow import convert_to_tensor
    from tensorflow import nest as tree
else:
    from keras import tree
    from keras.ops import convert_to_tensor


def predict(model, inputs):
    """Both the inputs and the outputs are flat lists."""
    tensors = [convert_to_tensor(x.tolist() if x.dtype.kind == "U" else x) for x in inputs]
    given = tree.pack_sequence_as(model.input, tensors) if tensors[1:] else tensors[0]
    return [np.asarray(output) for output in tree.flatten(model(given, training=False))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(keras.__version__, flush=True)
    for line in sys.stdin:
        path = line.strip()
        try:
            keras.backend.clear_session()
            outputs = predict(keras.models.load_model(path), np.load(f"{path}.x.npz").values())
            np.savez(f"{path}.y.npz", *outputs)
            print("result: ok", flush=True)
        except Exception as error:
            print("result:", " ".join(str(error).split())[-300:] or repr(error), flush=True)
