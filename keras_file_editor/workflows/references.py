"""The model that a checkpoint is held against: a live one, another file's, or its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import names, reference
from ..analysis.compare import compare
from ..analysis.loading import Loading
from ..checkpoint import Checkpoint, Layer, MemoryBlob, Node, blob_bytes
from ..errors import KerasFileError
from ..formats.files import Files
from ..formats.source import spooled
from ..reference import Reference
from ..tensor import ArrayTensor


def of_config(checkpoint: Checkpoint, custom_objects: Mapping[str, Any]) -> Reference:
    """The checkpoint's own model. Its weights have shapes but no values."""
    if checkpoint.config is None:
        raise KerasFileError(
            f"{checkpoint.label} holds weights but no config, so there is no model to build. "
            "Give a reference model (`--model` on the command line)."
        )
    try:
        legacy = checkpoint.details["training_config"] or {} if checkpoint.is_flat else None
        model = reference.build_model(checkpoint.config.value, custom_objects, legacy)
        if not model.built:
            if any(node.weights for _, node in checkpoint.root.walk()):
                raise reference.UnbuildableError(
                    "The config gives no input shape, so Keras makes a model without weights."
                )
            model.built = True
    except reference.UnbuildableError as error:
        error.args = (f"{checkpoint.label}: {error}",)
        raise
    return Reference(model, reference.describe(model, allocated=False), custom_objects)


def of_file(other: Checkpoint, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of another file, with that file's values."""
    built = of_config(other, custom_objects)
    compare(other, built.checkpoint).raise_for_errors()
    sources = Loading(other, built.checkpoint).sources

    def fill(path: str, node: Node) -> Node:
        saved = other.root.get(sources[path]) if path in sources else None
        if saved is None or saved.weights.keys() != node.weights.keys():
            return node
        filled = {k: replace(w, tensor=saved.weights[k].tensor) for k, w in node.weights.items()}
        layer = node.layer and replace(node.layer, needs_assets=False)
        return replace(node, weights=filled, assets=saved.assets, layer=layer)

    built.checkpoint = built.checkpoint.with_root(built.checkpoint.root.mapped(fill))
    return built


def of_model(model: Any, custom_objects: Mapping[str, Any]) -> Reference:
    described = reference.describe(model)
    return Reference(model, described, {**reference.custom_classes_of(model), **custom_objects})


def detached(node: Node, files: Files) -> Node:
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
