"""`keras.applications` models through the model edits, and through TFLite and back.

    python benchmarks/check_applications.py FOLDER edits|surgery|tflite

FOLDER is from `application_models.py`. It fails if any result is wrong.
"""

import os
import sys
import tempfile
import time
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


def silence_what_was_deleted(model, pruned):
    """Random weights hardly repeat, so their values show which rows of a kernel are gone."""
    for old, new in zip(model.weights, pruned.weights, strict=True):
        if old.ndim > 1 and old.shape[-2] != new.shape[-2]:
            values = old.numpy()
            found = np.moveaxis(np.isin(values, new.numpy()), -2, 0).reshape(old.shape[-2], -1)
            gone = np.argsort(found.mean(axis=1))[: old.shape[-2] - new.shape[-2]]
            values[..., gone, :] = 0
            old.assign(values)


def times_faster(old, new, x):
    def seconds(model):
        start = time.process_time()
        model.predict_on_batch(np.concatenate([x] * 4))
        return time.process_time() - start

    before, after = map(min, zip(*[(seconds(old), seconds(new)) for _ in range(4)]))
    return f"{before / after:.1f} x as fast"


def surgery(path, scratch):
    model, x = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))["x"]

    def saved_and_loaded(editor):
        editor.save(scratch / "out.keras")
        return keras.saving.load_model(scratch / "out.keras")

    def error(new):
        wanted = model(x, training=False)
        return float(np.abs(new(x, training=False) - wanted).max() / np.abs(wanted).max())

    if any(isinstance(layer, keras.layers.BatchNormalization) for layer in model.layers):
        (editor := KerasFileEditor(path)).fold_batch_norm()
        folded = saved_and_loaded(editor)
        yield f"folded, {times_faster(model, folded, x)}", error(folded)
    # Elsewhere in ConvNeXt, a LayerNormalization mixes the channels, so that none is silent.
    pattern = "*pointwise_conv_1" if path.stem == "ConvNeXtTiny" else None
    (editor := KerasFileEditor(path)).prune(0.5, pattern)
    pruned = saved_and_loaded(editor)
    silence_what_was_deleted(model, pruned)
    share = pruned.count_params() / model.count_params()
    yield f"pruned to {share:.0%}, {times_faster(model, pruned, x)}", error(pruned)


def tflite(path, scratch):
    import tensorflow as tf

    recorded = np.load(path.with_suffix(".npz"))
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(path))
    (scratch / "m.tflite").write_bytes(converter.convert())
    for job, model in ("alone", None), ("into its model", unfilled(path.stem, 96)):
        (editor := KerasFileEditor(scratch / "m.tflite")).repair(model)
        yield job, error_of(editor, recorded["x"], recorded["y"], scratch)


if __name__ == "__main__":
    job, errors = {"edits": edits, "surgery": surgery, "tflite": tflite}[sys.argv[2]], []
    for path in sorted(Path(sys.argv[1]).glob("*.keras")):
        if job is not tflite or path.stem in CONVERTED:
            with tempfile.TemporaryDirectory() as scratch:
                for name, error in job(path, Path(scratch)):
                    print(f"result: {path.stem} {name}: {error:.1g}", flush=True)
                    errors.append(error)
            keras.backend.clear_session()
    sys.exit(not errors or max(errors) > 1e-3)
