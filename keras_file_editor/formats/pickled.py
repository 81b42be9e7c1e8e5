"""A pickled model. Its bytes are cut out of the pickle, and nothing in that is run."""

from __future__ import annotations

import io
import pickletools
import re
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..base.errors import KerasFileError, warn
from ..model.checkpoint import Checkpoint, Node
from ..storage.windows import Window
from ..tensors.tensor import ArrayTensor
from . import archive, detect, exported, tf_checkpoint
from .interface import Format, Probe

_MEMBER = re.compile(r"(?:^|/)(saved_model\.pb|keras_metadata\.pb|variables/variables\.[\w-]+)$")
_SAVER = re.compile(r"(tf_)?keras\.[\w.]*(pickle_utils|keras_saveable|models\.model)|builtins")


def _is_model(value: object) -> bool:
    """Keras 2.13 and later embed a `.keras` archive, and earlier ones a tar of a SavedModel."""
    if not isinstance(value, bytes | bytearray):
        return False
    return value.startswith(b"PK\x03\x04") or detect.is_tar(bytes(value[: tarfile.BLOCKSIZE]))


def _in_memory(path: str, node: Node) -> Node:
    weights = {
        k: replace(w, tensor=ArrayTensor(np.asarray(w.tensor))) for k, w in node.weights.items()
    }
    return replace(node, weights=weights)


def _saved_model(data: bytes) -> Checkpoint:
    """TensorFlow reads only from files, and these are gone afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "variables").mkdir()
        with (
            exported.parsing("a pickled SavedModel"),
            tarfile.open(fileobj=io.BytesIO(data), mode="r:") as held,
        ):
            for member in held:
                known = _MEMBER.search(member.name.replace("\\", "/"))
                if known and member.isfile() and not member.issparse():
                    (Path(folder) / known[1]).write_bytes(
                        data[member.offset_data : member.offset_data + member.size]
                    )
        checkpoint = tf_checkpoint.read(str(Path(folder, "variables", "variables")))
        return checkpoint.with_root(checkpoint.root.mapped(_in_memory))


def read(probe: Probe) -> Checkpoint:
    try:
        steps = pickletools.genops(probe.window.read(0, probe.window.size))
        values = [value for _, value, _ in steps if isinstance(value, str | bytes | bytearray)]
    except ValueError:
        raise detect.unreadable("a Python pickle that is truncated, or one from joblib") from None
    models = [bytes(value) for value in values if not isinstance(value, str) and _is_model(value)]
    if not models:
        raise detect.unreadable(
            "a Python pickle, which is never run, and no Keras model shows in it"
        )
    if len(models) > 1:
        raise KerasFileError(f"It is a pickle of {len(models)} models. Save each to its own file.")
    if not _SAVER.match(str(values[0])):
        warn(
            f"{probe.place} is a pickle of something that holds a Keras model, such as a pipeline. "
            "Only the model is read, without any steps before or after it."
        )
    if models[0].startswith(b"PK"):
        inner = Window(probe.files.spool(str(probe.place), iter(models)))
        return replace(
            archive.read(inner, probe.files), packaging=("the model is inside a pickle",)
        )
    return _saved_model(models[0])


FORMAT = Format(
    "pickle",
    "pickled model",
    recognises=lambda probe: (
        probe.container is None and re.match(rb"\x80[\x02-\x05]", probe.head) is not None
    ),
    read=read,
)
