"""Where a checkpoint stores each layer of a config."""

from __future__ import annotations

from collections.abc import Mapping

from ..base import names
from ..model.checkpoint import Checkpoint, Node
from ..model.graph import Component, find_all
from ..model.live import LiveModel
from ..model.placement import placed_layers, sublayers


def _only_path_named(name: str | None, holder: str, root: Node) -> str | None:
    found = [
        path for path, node in root[holder].walk(holder) if node.name == name and path != holder
    ]
    return found[0] if name and len(found) == 1 else None


def stored_paths(checkpoint: Checkpoint, model: Component) -> dict[Component, str]:
    """The path of each layer that the checkpoint stores, however deep inside the config it is."""
    root = checkpoint.root
    if isinstance(checkpoint, LiveModel):
        now = {path: path for path, _ in root.walk()}
    else:  # An edit may have moved a layer from where its config puts it.
        now = {n.layer.config_path: p for p, n in root.walk() if n.layer and n.layer.config_path}
    placed = placed_layers(model).items()
    paths = {model: ""} | {each.layer: now[place] for place, each in placed if place in now}

    # The config does not say under which attribute a custom layer keeps a layer that it was
    # given. The file stores each layer's name, so that is looked for below the holder.
    holders = [layer for layer in paths if not any(sublayers(layer))]
    for holder in holders:
        for held in find_all(Component, holder.settings):
            is_layer = "trainable" in held.settings or held.graph
            top = _only_path_named(held.name, paths[holder], root) if is_layer else None
            for place, each in placed_layers(held).items() if top else ():
                if root.get(path := names.join(top or "", place)):
                    paths[each.layer] = path
                    holders += [] if any(sublayers(each.layer)) else [each.layer]

    # A layer that several models share is in the config of each, and is stored once.
    shared: dict[object, str] = {}
    for layer, path in paths.items():
        shared.setdefault(layer.fields.get("shared_object_id"), path)
    shared.pop(None, None)
    for layer in model.walk() if shared else ():
        if layer not in paths and layer.fields.get("shared_object_id") in shared:
            paths[layer] = shared[layer.fields["shared_object_id"]]
    return paths


def shared_layers_inside(layer: Component, paths: Mapping[Component, str]) -> list[str]:
    """The paths of the layers in a wrapper's settings that are stored outside the wrapper."""
    home = paths.get(layer, "")
    held = find_all(Component, layer.settings)
    return [paths[each] for each in held if not names.is_within(paths.get(each, home), home)]
