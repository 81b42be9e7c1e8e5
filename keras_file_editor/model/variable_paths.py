"""From variables that are known by their paths, such as `block/dense/kernel`, to Keras 3's tree.

A path has the names of the layers that were being built when the variable was made. So it ends
with those of its own layer, and may or may not start with those of the models around that.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..base import names
from ..tensors.tensor import Tensor
from . import layer_facts, optimizer_facts
from .automatic_names import class_behind
from .checkpoint import Node, Weight, assemble
from .graph import Component
from .placement import Placed, placed_layers

Scope = tuple[str, ...]
Variables = Mapping[Scope, Tensor]
_Group = dict[str, Tensor]  # One layer's variables, by their own names.


def _name_patterns(path: str, placed: Mapping[str, Placed]) -> list[str]:
    """For the layer and each layer around it, up to the nearest model, outermost first."""
    patterns: list[str] = []
    for place in (place for place in names.ancestors(path) if place in placed):
        layer, key = placed[place].layer, names.split(place)[1]
        projections = layer_facts.of((layer.implied_by or layer).class_name).projections
        if layer.graph:
            patterns = []
        elif key in projections:
            patterns.append(projections[key])
        elif key in ("forward_layer", "backward_layer") and layer.implied_by:
            side = key.removesuffix("layer")
            patterns.append(f"{side}.*|{re.escape(layer.implied_by.name or '')}")
        else:
            patterns.append(re.escape(layer.name) if layer.name else ".*")
    return patterns


def _find(path: str, placed: Mapping[str, Placed], scopes: list[Scope]) -> Scope | None:
    """The one scope that is this layer's."""
    patterns = _name_patterns(path, placed)
    found = [
        scope
        for scope in scopes
        if len(scope) >= len(patterns) and all(map(re.fullmatch, patterns[::-1], scope[::-1]))
    ]
    around = {placed[place].layer.name for place in ("", *names.ancestors(path)) if place in placed}
    found = [scope for scope in found if around.issuperset(scope[: -len(patterns)])] or found
    longest = [scope for scope in found if len(scope) == max(map(len, found))]
    return longest[0] if len(longest) == 1 else None


def _numbered(group: _Group, roles: tuple[str, ...]) -> dict[str, Weight]:
    return {str(number): Weight(group[role], role) for number, role in enumerate(roles)}


def _undescribed(scope: Scope, group: _Group) -> Node:
    """A layer that no config describes. Only a built-in layer's weights have a known order."""
    orders = (
        layer_facts.of(class_behind(scope[-1] if scope else "")),
        *layer_facts.LAYERS.values(),
    )
    order = next((facts.roles for facts in orders if group.keys() <= {*facts.roles}), None)
    weights = {role: Weight(tensor, role) for role, tensor in group.items()}
    if order or len(group) == 1:
        weights = _numbered(group, tuple(role for role in order or group if role in group))
    return Node(weights, groups={"vars": {}})


def _key_of(name: str, parent: str, scope: Scope, groups: Mapping[Scope, _Group]) -> str:
    """Where Keras stores a sublayer of a built-in layer. Any other is kept under its name."""
    keys = {name: key for key, name in layer_facts.of("MultiHeadAttention").projections.items()}
    if name in keys and all(
        (*scope[:-1], each) in groups for each in ("query", "attention_output")
    ):
        return keys[name]
    if side := re.match(r"(forward|backward)_(lstm|gru|simple_rnn|conv_lstm|rnn)", name):
        return f"{side[1]}_layer"
    if parent.startswith("stacked_rnn_cells"):
        return f"cells/{name}"
    if parent and re.fullmatch(
        r"((conv_)?lstm|gru|simple_rnn)_cell|stacked_rnn_cells(_\d+)?", name
    ):
        return "cell"
    return "layer" if parent.startswith("time_distributed") else name


def _optimizer(variables: Variables, trainable: list[str] | None) -> dict[str, Node]:
    """Under `optimizer` if its order is known. Otherwise it is kept where Keras does not look."""
    held = {
        "_".join(keys[2:] or keys[1:]): t
        for keys, t in variables.items()
        if keys[0] == "optimizer_variables"
    }
    if not held:
        return {}
    name = next((keys[1] for keys in variables if keys[-1] == "iteration"), "optimizer")
    counters = [key for key in ("iteration", "learning_rate") if key in held]
    kind = optimizer_facts.class_called(name)
    slots = [
        key
        for run in optimizer_facts.slot_runs(kind)
        for owner in trainable or ()
        for slot in run
        if (key := f"{owner}_{slot}") in held
    ]
    last = [key for key in held if kind == "Nadam" and re.fullmatch(r"variable(_\d+)?", key)]
    order = (*counters, *slots, *last)
    if sorted(order) == sorted(held):
        return {"optimizer": Node(_numbered(held, order), groups={"vars": {}}).named(name)}
    order = (*counters, *(key for key in held if key not in counters))
    return {"optimizer_by_name": Node(_numbered(held, order), groups={"vars": {}}).named(name)}


def tree_of_variables(variables: Variables, model: Component | None) -> Node:
    """`variables` is Keras's state tree, flattened. Metrics and random seeds are left out."""
    groups: dict[Scope, _Group] = {}
    for keys, tensor in variables.items():
        if keys[0].endswith("trainable_variables") and keys[-1] != "seed_generator_state":
            groups.setdefault(keys[1:-1], {})[keys[-1]] = tensor
    placed, nodes, trainable = placed_layers(model), {"": Node(groups={"vars": {}})}, []
    by_name: dict[str, list[Scope]] = {}
    for scope in groups:
        for name in set(scope):
            by_name.setdefault(name, []).append(scope)
    for path, (layer, _, _) in placed.items():
        nodes[path] = Node(groups={"vars": {}}).named(layer.name)
        roles = layer_facts.configured_roles(layer.class_name, layer.settings)
        named = (placed[p].layer.name for p in names.ancestors(path)[::-1] if p in placed)
        candidates = [s for s in by_name.get(next(filter(None, named), ""), ()) if s in groups]
        scope_found = _find(path, placed, candidates) if roles else None
        if scope_found and groups[scope_found].keys() == {*roles}:
            nodes[path] = replace(nodes[path], weights=_numbered(groups.pop(scope_found), roles))
            trainable += [
                "_".join((*scope_found, role))
                for role in roles
                if ("trainable_variables", *scope_found, role) in variables
            ]
    homes = {p.layer.name: path for path, p in placed.items() if path and not p.layer.graph}
    for scope in sorted(groups, key=lambda scope: names.natural("/".join(scope))):
        start = next((place for place, name in enumerate(scope) if name in homes), None)
        path = "layers" if start is None else homes[scope[start]]
        for place in range(0 if start is None else start + 1, len(scope)):
            name = scope[place]
            path = names.join(path, _key_of(name, scope[place - 1] if place else "", scope, groups))
            nodes.setdefault(path, Node(groups={"vars": {}}).named(name))
        path = path if scope else ""
        while nodes[path].weights:  # Two layers of one name, in different models.
            path, nodes[f"{path}_"] = f"{path}_", nodes.get(f"{path}_", Node())
        nodes[path] = _undescribed(scope, groups[scope]).named(nodes[path].name)
    return assemble(nodes | _optimizer(variables, None if groups else trainable))
