"""Replaying, on a KerasHub preset, a plan that was made without its task's weights."""

from __future__ import annotations

from ..model import preset
from ..model.checkpoint import Checkpoint
from . import weight_edits


class OnBackbone(weight_edits.Edit, frozen=True):
    """An edit that would otherwise reach every weight. New in plan format 2."""

    inner: weight_edits.Cast | weight_edits.StripOptimizer

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        head = preset.head_of(checkpoint)
        edited = self.inner.apply(preset.without_head(checkpoint))
        return checkpoint.with_root(
            edited.root.with_node(preset.TASK, head) if head else edited.root
        )

    def __repr__(self) -> str:
        return repr(self.inner)


def on_backbone(edit: weight_edits.Edit) -> weight_edits.Edit:
    if isinstance(edit, weight_edits.Cast | weight_edits.StripOptimizer):
        return OnBackbone(edit)
    return edit
