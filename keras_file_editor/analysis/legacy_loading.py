"""A model as Keras's legacy loader sees it: layers with weights, in order, each a flat list."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ..model.checkpoint import Checkpoint, Node, Weight, assemble
from ..model.live import Link, LiveLayer, live


def _listed(node: Node) -> dict[str, Weight]:
    return dict(live(node).flat_weights)


def flattened(model: Checkpoint, saved: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
    """The model under the saved file's keys, and {saved weight: the model weight it goes to}."""
    held = (saved.root.get("layers") or Node()).children
    free = (f"layer_{index}" for index in itertools.count() if f"layer_{index}" not in held)
    keys = itertools.chain((key for key, node in held.items() if node.weights), free)
    nodes, targets, links = {}, {}, []
    layers = [model.root[path] for path in live(model.root).sublayers]
    for node, key in zip(filter(_listed, layers), keys):
        path = f"layers/{key}"
        stored = (held.get(key) or Node()).weights
        weights = {}
        # Keys in a legacy file are labels only; order decides.
        labels = itertools.chain(stored, map(str, itertools.count(len(stored))))
        for label, (target, weight) in zip(labels, _listed(node).items()):
            role = stored[label].role if label in stored else None
            is_alias = (role, weight.role) == ("depthwise_kernel", "kernel")
            weights[label] = replace(weight, role=role) if is_alias else weight
            targets[f"{path}/{label}"] = target
        nodes[path] = replace(
            node, weights=weights, children={}, layer=replace(live(node), links=())
        )
        links.append(Link(path, path, path))
    nodes[""] = replace(model.root, children={}, layer=LiveLayer("", links=tuple(links)))
    return model.with_root(assemble(nodes)), targets
