"""The keys under which Keras 2.13, and Keras 2 on Windows, stored a model's objects."""

from __future__ import annotations

from ..base import names
from .checkpoint import Node

OLD_LAYER_LIST = "_layer_checkpoint_dependencies"  # Keras 2.13's key for `layers`.


def current_paths(root: Node) -> dict[str, str]:
    """{path: the path that Keras 3 uses}, for Keras 2.13's keys and Windows's backslashes."""
    paths = {path: path.replace("\\", "/") for path, _ in root.walk()}
    if not any(OLD_LAYER_LIST in path for path in paths):
        return paths
    members: dict[tuple[str, str], set[int]] = {}
    for path in paths.values():
        for ancestor in names.ancestors(path):
            parent, key = names.split(ancestor)
            if parent.endswith(OLD_LAYER_LIST):
                stem, count = names.split_counter(key)
                members.setdefault((parent, stem), set()).add(count)
    # Keras 2.13 counts each layer with weights twice.
    ranks = {group: {n: i for i, n in enumerate(sorted(seen))} for group, seen in members.items()}

    def current_key(path: str) -> str:
        parent, key = names.split(path)
        stem, count = names.split_counter(key)
        if (parent, stem) in ranks:
            return names.numbered(stem, ranks[parent, stem][count])
        return "layers" if key == OLD_LAYER_LIST else key

    return {old: "/".join(map(current_key, names.ancestors(new))) for old, new in paths.items()}
