"""Two checkpoints under the same paths, so that `diff` shows no mere difference of formats."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..base import names
from ..base.errors import KerasFileError
from ..model import owners
from ..model.checkpoint import Checkpoint, Node, Weight, assemble
from ..model.provenance import Layout


def _keras_3_paths(legacy: Checkpoint) -> dict[str, str]:
    """{a weight's path in a legacy file: the path that a `.keras` would give it}"""
    from ..versions import migrate

    paths = {}
    with contextlib.suppress(KerasFileError):  # Then `diff` still finds moves by their values.
        model = migrate.read_model(legacy).model
        for path, owned in owners.place(model).items():
            for key, weight in owned.weights.items():
                if weight.is_as_saved and not owned.is_training_state:
                    saved_path = weight.recipe.sources()[0]  # An unchanged weight has only one.
                    paths[saved_path] = names.join(path, key)
    return paths


def _with_paths(checkpoint: Checkpoint, new_paths: dict[str, str]) -> Checkpoint:
    """The checkpoint with its weights at `new_paths`, or unchanged if two would share a path."""
    weights = checkpoint.root.all_weights()
    moved = {new_paths.get(path, path): weight for path, weight in weights.items()}
    if len(moved) < len(weights):  # A weight that only this side has is in the way.
        return checkpoint
    by_owner: dict[str, dict[str, Weight]] = {}
    for path, weight in moved.items():
        owner, key = names.split(path)
        by_owner.setdefault(owner, {})[key] = weight
    # The group `vars` marks a node as a layer or another object, and not a list.
    nodes = {owner: Node(by_key, groups={"vars": {}}) for owner, by_key in by_owner.items()}
    return replace(checkpoint, root=assemble(nodes))


def laid_out_like(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    """`second` with the paths of `first`, if one is a legacy `.h5` and the other is not.

    An attention layer's first kernel is `layers/attention/0` in the one, and
    `layers/multi_head_attention/query_dense/0` in the other.
    """
    layouts = first.provenance.layout, second.provenance.layout
    if layouts == (Layout.KERAS3, Layout.FLAT) and second.architecture:
        return _with_paths(second, _keras_3_paths(second))
    if layouts == (Layout.FLAT, Layout.KERAS3) and first.architecture:
        return _with_paths(second, {new: old for old, new in _keras_3_paths(first).items()})
    return second
