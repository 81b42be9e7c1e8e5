"""Small Keras 2 configs, made without Keras 2, and what the passes make of them."""

import keras
import numpy as np

from keras_file_editor.model.checkpoint import Checkpoint, Document, Node
from keras_file_editor.model.config import write_config
from keras_file_editor.model.provenance import Layout, Provenance
from keras_file_editor.versions.migrate import migrate


def layer(kind, name="it", nodes=None, **options):
    return {
        "class_name": kind,
        "name": name,
        "config": {"name": name, **options},
        "inbound_nodes": nodes or [[["x", 0, 0, {}]]],
    }


def graph(*layers, shape=(3, 4), output=0, name="model"):
    source = {**layer("InputLayer", "x", batch_input_shape=[None, *shape]), "inbound_nodes": []}
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["name"], output, 0]]}
    return layer("Model", name, layers=[source, *layers], **ends)


def upgraded(config, version="2.15.0", backend="tensorflow", **training):
    found = Checkpoint(
        Node(),
        provenance=Provenance(Layout.FLAT, backend=backend).with_metadata(
            {"keras_version": version}
        ),
        config=Document.of(config),
        training_config=training or None,
    )
    return migrate(found)


def built(config, version="2.15.0", **training):
    result = upgraded(config, version, **training)
    assert not [change for change in result.changes if change.effect == "refused"]
    return keras.saving.deserialize_keras_object(write_config(result.model))


def run(model, x):
    return keras.ops.convert_to_numpy(model(x))


X = np.linspace(-4, 4, 24, dtype="float32").reshape(2, 3, 4)
