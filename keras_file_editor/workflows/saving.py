"""What `save` writes besides the weights: which config, and which optimizer state."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import formats, names, optimizer_state
from ..checkpoint import Checkpoint, Node, layout, training_state
from ..config_edits import with_config
from ..errors import KerasFileError, warn
from ..formats.files import Files

if TYPE_CHECKING:
    from ..reference import Reference


def _shapes(root: Node) -> dict[str, tuple[int, ...]]:
    return {path: shape for path, (_, shape) in layout(root).items()}


def _configured(
    checkpoint: Checkpoint, target: Path, model: Reference | None, *, changed: bool
) -> tuple[Checkpoint, str | None]:
    """The checkpoint with the config to write, and what to say about it afterwards."""
    if checkpoint.config and (not changed or checkpoint.config_source == "user"):
        is_repaired = checkpoint.config_source == "repair"
        return (
            checkpoint,
            f"{target} has the config of the repaired model." if is_repaired else None,
        )
    if model and model.documents:
        note = f"{target} has the config of the model {model.model.name!r}, which its weights fit."
        return with_config(checkpoint, *model.documents), note
    advice = (
        f"The model {model.model.name!r} cannot give one: implement its `get_config`."
        if model
        else "Pass the model that the weights fit as `reference_model`."
    )
    if checkpoint.config is None:
        raise KerasFileError(
            f"{target} needs a model config, and {checkpoint.label} has none. {advice} Or save "
            "as `.weights.h5`."
        )
    if (
        _shapes(checkpoint.root) != _shapes(checkpoint.baseline)
        or checkpoint.config_source == "outdated"
    ):
        warn(
            f"{target} keeps a config that no longer describes its weights, so only "
            f"`load_weights` will work on it. For `load_model` it needs a new config. {advice}"
        )
    return checkpoint, None


def _warn_of_lost_meaning(checkpoint: Checkpoint, target: Path, kind: str) -> None:
    """Where a format that takes no new config parts the weights from what explains them."""
    if checkpoint.config is None:
        return
    if kind == "legacy":
        if [*_shapes(checkpoint.root).values()] != [*_shapes(checkpoint.baseline).values()]:
            warn(
                f"{target} keeps its config, which may no longer describe its weights: try "
                "`compare()`."
            )
    elif kind in ("weights", "sharded"):
        is_keras2 = (checkpoint.keras_version or "").startswith("2.")
        if is_keras2 and b"hard_sigmoid" in checkpoint.config.data:
            warn(
                f"{target} will not record that its weights are for Keras 2's hard_sigmoid. "
                "Call `repair()` first."
            )


def save(
    checkpoint: Checkpoint,
    target: Path,
    files: Files,
    find_model: Callable[[], Reference | None],
    *,
    model_is_given: bool,
    zipped: bool,
    max_shard_size: float | None,
) -> None:
    """Write the checkpoint. `find_model` imports Keras, so it is called only where needed."""
    kind = formats.target_format(checkpoint, target, zipped, max_shard_size)
    files.check_unchanged()
    moved = layout(checkpoint.root) != layout(checkpoint.baseline)
    replaceable = ("outdated", "repair") if model_is_given else ("outdated",)
    changed = moved or checkpoint.config_source in replaceable
    is_whole = kind in ("keras", "folder")
    needs_config = is_whole and (changed or checkpoint.config is None)
    needs_order = moved and "optimizer" in training_state(checkpoint.root).values()
    model = find_model() if needs_config or needs_order or model_is_given else None
    checkpoint, dropped = optimizer_state.settled(checkpoint, model.checkpoint if model else None)
    note = None
    _warn_of_lost_meaning(checkpoint, target, kind)
    if is_whole:
        checkpoint, note = _configured(checkpoint, target, model, changed=changed)
    optimizer_state.warn_of_dropped(checkpoint, dropped)
    files.hold_beside(target)
    try:
        formats.write(checkpoint, target, kind, max_shard_size, files)
    except KeyboardInterrupt:  # The new file may be in place already.
        files.accept_changes()
        raise
    files.accept_changes()
    if note:
        print(names.printable(note), file=sys.stderr)
