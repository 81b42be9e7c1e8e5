"""The model that a checkpoint is held against: a live one, another file's, or its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..analysis.compare import compare
from ..analysis.loading import Loading
from ..analysis.slot_owners import attribute
from ..base import names
from ..base.errors import KerasFileError, about_file
from ..edits.optimizer_slots import has_slots
from ..formats import partners
from ..model import preset
from ..model.checkpoint import Checkpoint, Document, Node
from ..model.live import live
from ..model.provenance import Layout
from ..runtime import load, trial_run
from ..runtime.build import build_model, without_drawing
from ..runtime.record import describe
from ..runtime.reference import Reference
from ..runtime.screening import UnbuildableError


def _task_config(task: Document, backbone: Document) -> dict[str, Any]:
    """The task around the backbone. Its preprocessor has no weights, and would need TensorFlow."""
    config = preset.with_backbone(task, backbone).value
    if not isinstance(settings := config.get("config"), dict):
        return config
    return {**config, "config": {**settings, "preprocessor": None}}


def why_no_model(checkpoint: Checkpoint) -> str:
    if problem := checkpoint.export.config_problem:
        return f"{problem} Its weights can still be read: give a reference model (`--model`)."
    return (
        "it holds weights but no config, so there is no model to build. "
        "Give a reference model (`--model` on the command line)."
        + partners.advice_for_weights(checkpoint.path)
    )


def _build(
    checkpoint: Checkpoint, config: Any, custom_objects: Mapping[str, Any], allocate: bool
) -> Any:
    """The Keras model of `config`. Raises if it could not take the checkpoint's weights, or run."""
    legacy_training_config = None
    if checkpoint.provenance.layout is Layout.FLAT:
        legacy_training_config = checkpoint.training_config or {}
    # Keras makes a stateful layer's states from values, which cannot be deferred.
    layers = checkpoint.architecture.walk() if checkpoint.architecture else ()
    is_stateful = any(layer.settings.get("stateful") for layer in layers)
    model = build_model(
        config, custom_objects, legacy_training_config, allocate=allocate or is_stateful
    )
    if not model.built:
        if any(node.weights for _, node in checkpoint.root.walk()):
            raise UnbuildableError(
                "The config gives no input shape, so Keras makes a model without weights."
            )
        model.built = True  # The file has no weights either, so there is nothing to build.
    if trial_run.has_a_loose_input(model):
        raise UnbuildableError("Keras makes a model that is not connected to its inputs.")
    return model


def of_config(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any], *, allocate: bool = False
) -> Reference:
    """The checkpoint's own model. Unless `allocate`, a weight is initialized only when read."""
    if checkpoint.config is None:
        raise KerasFileError(why_no_model(checkpoint), file=checkpoint.label)
    with about_file(checkpoint.label):
        config = checkpoint.config.value
        as_preset = preset.head_of(checkpoint) is not None  # A KerasHub task, with its backbone.
        if checkpoint.task_config and as_preset:
            config = _task_config(checkpoint.task_config, checkpoint.config)
        model = _build(checkpoint, config, custom_objects, allocate)
    described = describe(model, as_preset=as_preset)
    built = Reference(model, described, custom_objects, as_preset=as_preset)
    if as_preset:
        built.task_config = checkpoint.task_config  # It has the preprocessor too.
    return built


def of_file(other: Checkpoint, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of another file, with that file's values."""
    built = of_config(other, custom_objects)
    compare(other, built.checkpoint).raise_for_errors()
    sources = Loading(other, built.checkpoint).sources  # {model path: saved path}

    def fill(path: str, node: Node) -> Node:
        saved = other.root.get(sources[path]) if path in sources else None
        if saved is None or saved.weights.keys() != node.weights.keys():
            return node
        filled = {k: replace(w, tensor=saved.weights[k].tensor) for k, w in node.weights.items()}
        layer = node.layer and replace(live(node), needs_assets=False)  # It gets the file's.
        return replace(node, weights=filled, assets=saved.assets, layer=layer)

    built.checkpoint = built.checkpoint.with_root(built.checkpoint.root.mapped(fill))
    return built


def with_training_order(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint with the order of its optimizer's slots, if only its own class can tell that.

    A subclassed model trains its layers in the order in which its code made them, and a file does
    not record that. So the old model is built, if the user has supplied its classes.
    """
    optimizer = saved.root.get("optimizer")
    if saved.trainable is not None or not saved.config or not optimizer:
        return saved
    if not has_slots(optimizer):
        return saved
    known_slot_owners = attribute(saved, optimizer.weights, sibling_order=lambda path: None)
    if known_slot_owners:  # The shapes alone show which slot belongs to which weight.
        return saved
    as_saved = saved.with_root(saved.baseline)
    try:
        old_model = of_config(as_saved, custom_objects).checkpoint
    except UnbuildableError:
        return saved
    if old_model.trainable is None or not compare(as_saved, old_model).ok:
        return saved
    sources = Loading(as_saved, old_model).sources  # {model path: saved path}
    owners_and_keys = map(names.split, old_model.trainable)
    return replace(
        saved, trainable=tuple(names.join(sources[path], key) for path, key in owners_and_keys)
    )


def loaded(checkpoint: Checkpoint, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of a checkpoint that we have just made, with its values. Nothing is compared."""
    # The user's own layers may draw constants that no file holds.
    with contextlib.nullcontext() if custom_objects else without_drawing():
        model = of_config(checkpoint, custom_objects, allocate=True)
    objects = {path: node for path, node in checkpoint.root.walk() if node.is_object}
    load.load_into(model, checkpoint, objects)
    return model
