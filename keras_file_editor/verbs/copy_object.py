"""`copy_object` from another file or model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..base import names
from ..base.blob import MemoryBlob, blob_bytes
from ..edits import weight_edits
from ..model import addressing
from ..model.checkpoint import Checkpoint, Layer, Node
from ..model.provenance import Layout
from ..storage.files import Files
from ..storage.windows import spooled
from ..tensors.tensor import ArrayTensor
from ..versions.migrate import migrate
from ..versions.pass_order import ABOUT_WEIGHTS
from ..versions.upgrade import upgrade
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


def _upgraded(old: Checkpoint, path: str) -> Node | None:
    """The object with its weights as Keras 3 needs them. None if it is no part of the model."""
    file_upgrade = upgrade(old, migrate(old, passes=ABOUT_WEIGHTS))
    root = file_upgrade.edit.apply(old).root
    stored_paths = file_upgrade.stored_paths(old.provenance.layout is Layout.FLAT)
    new_paths = {stored: new for new, stored in stored_paths.items()}
    if path in new_paths:
        return root.get(new_paths[path])
    is_whole_model = path in ("", "layers")  # These two paths are the same in every layout.
    return root.get(path) if is_whole_model else None


def copy_from(workspace: Workspace, source: Any, object_name: str, new_path: str) -> None:
    """Record an edit that copies an object of another file or model to `new_path`.

    An object that goes from an old file into a current one is upgraded on the way.
    """
    other = checkpoint_of(source)
    path, node = addressing.find_copyable(other, object_name)
    is_going_to_keras3 = not workspace.view.provenance.is_old
    if other.provenance.is_old and not other.provenance.is_read_only and is_going_to_keras3:
        node = _upgraded(other, path) or node
        _parent, new_key = names.split(new_path)
        if new_key == "cell":  # The upgrade has moved a recurrent layer's weights into its cell.
            node = node.children.get("cell", node)
    content = weight_edits.Subtree(_detached(node, workspace.files))
    workspace.session.record(weight_edits.ImportObject(path, new_path, other.label, content))
