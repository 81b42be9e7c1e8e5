"""`copy_object` from another file or model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..base import names
from ..base.blob import MemoryBlob, blob_bytes
from ..edits import weight_edits
from ..model import addressing
from ..model.checkpoint import Layer, Node
from ..storage.files import Files
from ..storage.windows import spooled
from ..tensors.tensor import ArrayTensor
from .workspace import Workspace, checkpoint_of


def _detached(node: Node, files: Files) -> Node:
    """A copy of an object from elsewhere, which no later change to its file or model reaches."""
    copies = spooled({path: weight.tensor for path, weight in node.all_weights().items()}, files)

    def detach(path: str, inner: Node) -> Node:
        weights = {
            key: replace(weight, tensor=copies[names.join(path, key)], stored_name=None)
            for key, weight in inner.weights.items()
        }
        extras = {k: replace(w, tensor=ArrayTensor(w.tensor)) for k, w in inner.extras.items()}
        assets = {name: MemoryBlob(blob_bytes(blob)) for name, blob in inner.assets.items()}
        layer = inner.layer and Layer(inner.layer.class_name, inner.layer.options)
        return replace(inner, weights=weights, extras=extras, assets=assets, layer=layer)

    return node.mapped(detach)


def copy_from(workspace: Workspace, source: Any, object_name: str, new_path: str) -> None:
    other = checkpoint_of(source)
    path, node = addressing.find_copyable(other, object_name)
    content = weight_edits.Subtree(_detached(node, workspace.files))
    workspace.session.record(weight_edits.ImportObject(path, new_path, other.label, content))
