"""A stock Keras as a reader: for each path on stdin, load the model and write what it predicts."""

import os
import sys
import warnings

import numpy as np

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

warnings.simplefilter("ignore")
print(keras.__version__, flush=True)
for line in sys.stdin:
    path = line.strip()
    try:
        keras.backend.clear_session()
        model = keras.models.load_model(path)
        np.save(f"{path}.y.npy", np.asarray(model(np.load(f"{path}.x.npy"), training=False)))
        print("result: ok", flush=True)
    except Exception as error:
        print("result:", " ".join(str(error).split())[-300:] or repr(error), flush=True)
