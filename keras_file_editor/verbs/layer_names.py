"""Pairing an upgraded file's layers with a model's by their names."""

from __future__ import annotations

from dataclasses import replace

from ..base import names
from ..model.checkpoint import Checkpoint
from ..model.live import live
from ..model.placement import placed_layers
from ..model.training_state import without_state


def _paths_by_names(checkpoint: Checkpoint) -> dict[tuple[str | None, ...], str]:
    """The path of each layer that holds data, by the names of the models around it and its own.

    For `layers/functional/layers/dense`, the key might be `("encoder", "head")`.
    """
    root = without_state(checkpoint.root)
    paths = {}
    for path, node in root.walk():
        keys = path.split("/")
        # In a layer's path, `layers` and a key take turns.
        is_a_layer = len(keys) % 2 == 0 and set(keys[::2]) == {"layers"}
        is_a_nested_model = "layers" in node.children
        if not is_a_layer or not node.name or is_a_nested_model:
            continue
        if node.holds_data() or live(node).needs_assets:
            layer_paths = names.ancestors(path)[1::2]  # The others are the `layers` lists.
            paths[tuple(root[layer_path].name for layer_path in layer_paths)] = path
    return paths


def same_names(saved: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """Pairs the layers that have the same name, as {saved path: model path}.

    The model was built from the file's config, so even a name such as `dense_7` is the file's.
    """
    model_paths = _paths_by_names(model)
    in_config = placed_layers(saved.architecture)
    return {
        path: model_paths[layer_names]
        for layer_names, path in _paths_by_names(saved).items()
        if layer_names in model_paths and path in in_config
    }


def without_lost_names(staged: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The checkpoint without the layer names that the model lacks, so that they hinder no pairing.

    Where everything fits in order, such a layer was only renamed.
    """
    known = {node.name for _, node in model.root.walk()}
    root = staged.root.mapped(
        lambda _, node: node if node.name in known else replace(node, name=None)
    )
    return staged.with_root(root)
