"""Putting back the layers that leave no operation in a trace, because they only act in training."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ....model.config import read_config
from ....model.graph import Call, Component, Graph, Value, map_nested, name_in_graph
from ....model.trace import Port, Trace, TracedOp
from .training_layers import Upgrader, only_trains, switched_off


def _put_back(
    old: Graph, idle: Component, new: Graph, make: Callable[[Port], Component | None], is_off: bool
) -> None:
    """The old config says which layer fed it, and which ones it fed. Those have kept their
    names.
    """
    named = {name_in_graph(layer): layer for layer in new.layers}
    sources = [named.get(name_in_graph(layer)) for layer in old.producers(idle)]
    after = old.consumers(idle)
    while len(after) == 1 and name_in_graph(after[0]) not in named:  # The next is idle too.
        after = old.consumers(after[0])
    users = [named.get(name_in_graph(layer)) for layer in after]
    if old.is_sequential and not any(each.calls for each in old.producers(idle)):
        sources = [value.layer for value in new.input_values]
    if len(sources) != 1 or not sources[0] or not users or not all(users):
        return
    calls = [call for user in users if user for call in user.calls]
    fed = {value for call in calls for value in call.inputs if value.layer is sources[0]}
    is_bypassed = any(
        idle.calls[0].inputs[0] in call.inputs for each in after for call in each.calls
    )
    if len(fed) != 1 or is_bypassed:
        return
    (value,) = fed
    described = value.described or {}
    stand_in = TracedOp("", "", dtypes=[described["dtype"]], shapes=[tuple(described["shape"])])
    if layer := make(Port(stand_in)):
        output = Value(layer, described=value.described)
        for call in calls:
            call.args = map_nested(lambda item: output if item == value else item, call.args)
        layer.calls, layer.fields["name"] = (
            [Call([value], {"training": False} if is_off else {})],
            layer.name,
        )
        new.layers.append(layer)


def restore(model: Component, trace: Trace, upgrade: Upgrader) -> Iterator[str]:
    """Yields the names of those that could not be put back, as inside a custom layer."""
    layers, off = trace.layers, switched_off(trace)
    rebuilt = {each.name: each for each in model.walk() if each.graph}
    by_name = {layer.name: layer for layer in layers if only_trains(layer)}
    for holder in layers:
        old = read_config(holder.entry).graph if holder.entry["config"] else None
        new = rebuilt[holder.name].graph if holder.name in rebuilt else None
        for idle in old.layers if old and new else ():
            traced = by_name.get(idle.name or "")
            if old and new and traced and traced.name not in map(name_in_graph, new.layers):
                _put_back(old, idle, new, functools.partial(upgrade, traced), traced.number in off)
    kept = {part.name for part in model.walk()}
    holders_kept = {part.name for part in model.walk() if not part.graph}
    for name, layer in by_name.items():
        if name not in kept and layer.number not in off and holders_kept.isdisjoint(layer.holders):
            yield name
