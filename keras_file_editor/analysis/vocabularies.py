"""A lookup layer's vocabulary, which Keras keeps beside the weights as text."""

from __future__ import annotations

import locale
from collections.abc import Iterator

from ..base.blob import blob_bytes
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node
from ..model.placement import placed_layers
from .findings import Finding

_FILE = "vocabulary.txt"


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def misread(root: Node) -> Iterator[Finding]:
    """Keras writes and reads a vocabulary in the locale's encoding, whichever that is."""
    encoding = locale.getpreferredencoding(False)
    for path, node in root.walk():
        if _FILE not in node.assets or path.endswith("/_lookup_layer"):
            continue
        data = blob_bytes(node.assets[_FILE])
        here, as_utf8 = _decoded(data, encoding), _decoded(data, "utf-8")
        if as_utf8 is not None and here != as_utf8:
            message = f"its vocabulary is UTF-8, and Keras would read it as {encoding} here."
            yield Finding("unreadable", path, message, "run Python with PYTHONUTF8=1", node.name)
        elif here is None:
            message = f"its vocabulary is not {encoding}, which Keras would read it as here."
            fix = (
                f"save the model as a folder, and convert each {_FILE} in it to {encoding}; "
                "on Windows, Keras usually writes cp1252"
            )
            yield Finding("unreadable", path, message, fix, node.name)


def lacking(checkpoint: Checkpoint) -> list[str]:
    """The paths of the config's lookup layers that have a vocabulary in neither place."""
    if checkpoint.config is None or not any(
        kind.encode() in checkpoint.config.data for kind in layer_facts.LOOKUPS
    ):
        return []
    return [
        path
        for path, (layer, _, _) in placed_layers(checkpoint.architecture).items()
        if layer.class_name in layer_facts.LOOKUPS
        and layer.settings.get("vocabulary") is None
        and not any(node.assets for _, node in (checkpoint.root.get(path) or Node()).walk())
    ]
