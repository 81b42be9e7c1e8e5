"""Pairing an upgraded file's layers with a model's by their names."""

from __future__ import annotations

from dataclasses import replace

from ..base import names
from ..model.checkpoint import Checkpoint
from ..model.live import live
from ..model.placement import placed_layers
from ..model.training_state import without_state


def same_names(saved: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """Pairs the layers that have the same name, as {saved path: model path}.

    The model was built from the file's config, so even a name such as `dense_7` is the file's.
    """

    def members(side: Checkpoint) -> dict[tuple[str | None, ...], str]:
        root = without_state(side.root)
        return {
            tuple(root[place].name for place in names.ancestors(path)[1::2]): path
            for path, node in root.walk()
            if path.count("/") % 2
            and set(path.split("/")[::2]) == {"layers"}
            and node.name
            and "layers" not in node.children
            and (node.holds_data() or (live(node).needs_assets))
        }

    theirs = members(model)
    listed = placed_layers(saved.architecture)
    return {
        path: theirs[chain]
        for chain, path in members(saved).items()
        if chain in theirs and path in listed
    }


def without_lost_names(staged: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Where everything fits in order, a name that the model lacks was only renamed."""
    known = {node.name for _, node in model.root.walk()}
    root = staged.root.mapped(
        lambda _, node: node if node.name in known else replace(node, name=None)
    )
    return staged.with_root(root)
