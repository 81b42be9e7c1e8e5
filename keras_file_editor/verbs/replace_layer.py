"""`replace_layer`, which changes only the config, so it works on a model that does not build."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..base.errors import warn
from ..edits.config_edits import ReplaceLayer
from ..edits.model import compile_settings, logits
from ..model.checkpoint import Checkpoint
from ..runtime import built_ins
from ..runtime.build import custom_classes_of
from .workspace import Workspace


def _notes_on_heads(before: Checkpoint, after: Checkpoint) -> Iterator[str]:
    """Yields a note for each output of a compiled model that goes to or from logits."""
    old, new = before.architecture, after.architecture
    if not (old and old.graph and new and new.graph):
        return
    if not before.training_config and not old.fields.get("compile_config"):
        return
    old_outputs, outputs = compile_settings.outputs_of(old), compile_settings.outputs_of(new)
    for name, *activations in zip(outputs.names, old_outputs.activations, outputs.activations):
        if change := logits.change_between(*activations):
            gives = "logits" if change.gives_logits else "probabilities"
            argument = f"`from_logits={change.gives_logits}`"
            if before.training_config:  # A legacy file keeps its loss outside of its config.
                yield f"{name!r} gives {gives} now. Compile it with {argument} in its crossentropy."
            else:
                yield (
                    f"{name!r} gives {gives} now, so a crossentropy has got {argument}. Check any "
                    "other loss or metric."
                )


def replace_layer(workspace: Workspace, layer_name: str, layer: Any) -> None:
    before = workspace.view
    workspace.session.record(ReplaceLayer(layer_name, built_ins.layer_entry(layer)))
    workspace.custom_objects |= custom_classes_of(layer)
    for note in _notes_on_heads(before, workspace.view):
        warn(f"{before.label}: {note}")
