"""An edit of the model itself, as history and plans hold it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..model.checkpoint import Checkpoint
from . import weight_edits
from .rebuild import PlacedObject, Rebuild
from .steps import Step


class EditModel(weight_edits.Edit, frozen=True):
    """It holds the edit's result, so that a replay needs no Keras. New in plan format 3.

    Attributes:
        call: The call that made it, as Python.
        step: What it did to the predictions.
        objects: The new tree, with a recipe for each weight.
        config: The new config, without the compile settings.
        compile_changes: Those of the compile settings that it changed. The others are each file's
            own, since the checkpoints of one run differ in their learning rate.
        trainable: The weights that the optimizer's slots are for, in its order.
    """

    call: str
    step: Step
    objects: dict[str, PlacedObject]
    config: dict[str, Any]
    compile_changes: dict[str, Any] = {}
    trainable: tuple[str, ...] | None = None
    needs_writable_file = False

    def __repr__(self) -> str:
        return self.call

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        is_old, config = checkpoint.provenance.is_old, self.config
        # An old file's compile settings come whole, as they may have been stored outside
        # its config.
        own = checkpoint.config.value.get("compile_config") if checkpoint.config else None
        if is_old and self.compile_changes:
            config = {**config, "compile_config": self.compile_changes}
        elif own and not is_old:
            config = {**config, "compile_config": {**own, **self.compile_changes}}
        rebuild = Rebuild(
            self.objects, trainable=self.trainable, config=config, keeps_compile_settings=False
        )
        edited = rebuild.apply(checkpoint)
        provenance = replace(edited.provenance, has_old_config=is_old)
        return replace(edited, config_source="edit", provenance=provenance, training_config=None)
