"""`keras.applications` models through the model edits, and through TFLite and back.

    python benchmarks/check_applications.py FOLDER edits|tflite

FOLDER is from `application_models.py`. It fails if any result is wrong.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import keras
import numpy as np

from keras_file_editor import KerasFileEditor

CONVERTED = ("MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50")


def error_of(editor, x, wanted, scratch):
    editor.save(scratch / "out.keras")
    got = keras.saving.load_model(scratch / "out.keras")(x, training=False)
    return float(np.abs(got - wanted).max() / np.abs(wanted).max())


def unfilled(name, size):
    family = getattr(keras.applications, name)
    return family(weights=None, include_top=False, input_shape=(size, size, 3), pooling="avg")


def edits(path, scratch):
    model, larger = keras.saving.load_model(path), unfilled(path.stem, 128)
    larger.set_weights(model.get_weights())
    x = np.random.default_rng(0).uniform(0, 255, (2, 128, 128, 3)).astype("float32")
    (editor := KerasFileEditor(path)).set_input_shape((None, 128, 128, 3))
    yield "at 128 pixels", error_of(editor, x, larger(x, training=False), scratch)
    middle, x = model.layers[len(model.layers) // 2], x[:, :96, :96]
    (editor := KerasFileEditor(path)).extract(outputs=middle.name)
    wanted = keras.Model(model.input, middle.output)(x, training=False)
    yield f"cut at {middle.name}", error_of(editor, x, wanted, scratch)


def tflite(path, scratch):
    import tensorflow as tf

    recorded = np.load(path.with_suffix(".npz"))
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(path))
    (scratch / "m.tflite").write_bytes(converter.convert())
    for job, model in ("alone", None), ("into its model", unfilled(path.stem, 96)):
        (editor := KerasFileEditor(scratch / "m.tflite")).repair(model)
        yield job, error_of(editor, recorded["x"], recorded["y"], scratch)


if __name__ == "__main__":
    job, errors = {"edits": edits, "tflite": tflite}[sys.argv[2]], []
    for path in sorted(Path(sys.argv[1]).glob("*.keras")):
        if job is edits or path.stem in CONVERTED:
            with tempfile.TemporaryDirectory() as scratch:
                for name, error in job(path, Path(scratch)):
                    print(f"result: {path.stem} {name}: {error:.1g}", flush=True)
                    errors.append(error)
            keras.backend.clear_session()
    sys.exit(not errors or max(errors) > 1e-3)
