"""Putting back the layers that leave no operation in a trace, because they only act in training."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ....model.config import read_config
from ....model.graph import Call, Component, Graph, Value, map_nested, name_in_graph
from ....model.trace import Port, Trace, TracedOp
from .training_layers import Upgrader, only_trains, switched_off


def _gap_for(old: Graph, idle: Component, new: Graph) -> tuple[Value, list[Call]] | None:
    """Where the layer `idle` of the old config belongs in the new graph, if that is clear.

    Returns the value that it is to take, and the calls that are to take its output in place of that
    value. They are found by name, as the layers before and after it have kept their names.
    """
    by_name = {name_in_graph(layer): layer for layer in new.layers}
    sources = [by_name.get(name_in_graph(layer)) for layer in old.producers(idle)]
    if old.is_sequential and not any(layer.calls for layer in old.producers(idle)):
        sources = [value.layer for value in new.input_values]  # It is the first layer.
    old_users = old.consumers(idle)
    while len(old_users) == 1 and name_in_graph(old_users[0]) not in by_name:
        old_users = old.consumers(old_users[0])  # The next layer is idle too.
    users = [by_name.get(name_in_graph(layer)) for layer in old_users]
    # It needs one source and some users. None stands for a layer that the new graph lacks.
    if len(sources) != 1 or not sources[0] or not users or not all(users):
        return None
    calls = [call for user in users if user for call in user.calls]
    # The users must take exactly one output of the source, or it is unclear which is meant.
    from_source = {value for call in calls for value in call.inputs if value.layer is sources[0]}
    # A user may also take the idle layer's input directly, as in `x + dropout(x)`.
    is_bypassed = any(
        idle.calls[0].inputs[0] in call.inputs for user in old_users for call in user.calls
    )
    if len(from_source) != 1 or is_bypassed:
        return None
    return from_source.pop(), calls


def _put_back(
    old: Graph, idle: Component, new: Graph, make: Callable[[Port], Component | None], is_off: bool
) -> None:
    """Inserts the layer `idle` of the old config into the new graph, if its place is clear.

    Args:
        make: Gives the layer for the installed Keras, for an input like the port.
        is_off: Whether to call it with `training=False`.
    """
    gap = _gap_for(old, idle, new)
    if gap is None:
        return
    value, calls = gap
    described = value.described or {}
    # `make` takes a port, and only reads its dtype and its shape.
    stand_in = TracedOp("", "", dtypes=[described["dtype"]], shapes=[tuple(described["shape"])])
    if layer := make(Port(stand_in)):
        output = Value(layer, described=value.described)
        for call in calls:
            call.args, call.kwargs = map_nested(
                lambda item: output if item == value else item, [call.args, call.kwargs]
            )
        layer.calls = [Call([value], {"training": False} if is_off else {})]
        layer.fields["name"] = layer.name
        new.layers.append(layer)


def restore(model: Component, trace: Trace, upgrade: Upgrader) -> Iterator[str]:
    """Puts the idle layers back into the model, and yields the names of those that found no place.

    One inside a custom layer has none, for example. Nothing happens until the names are read.
    """
    numbers_switched_off = switched_off(trace)
    rebuilt_graphs = {part.name: part.graph for part in model.walk() if part.graph}
    idle_by_name = {layer.name: layer for layer in trace.layers if only_trains(layer)}
    for holder in trace.layers:
        old = read_config(holder.entry).graph if holder.entry["config"] else None
        new = rebuilt_graphs.get(holder.name)
        if old is None or new is None:
            continue
        for layer in old.layers:
            traced = idle_by_name.get(layer.name or "")
            if traced and traced.name not in map(name_in_graph, new.layers):
                make = functools.partial(upgrade, traced)
                _put_back(old, layer, new, make, is_off=traced.number in numbers_switched_off)
    present = {part.name for part in model.walk()}
    # A layer that was kept whole, with no graph of its own, still has the idle layers inside it.
    kept_whole = {part.name for part in model.walk() if not part.graph}
    for name, traced in idle_by_name.items():
        is_present = name in present or not kept_whole.isdisjoint(traced.holders)
        # A layer that was switched off did nothing in training either, so it is no loss.
        if not is_present and traced.number not in numbers_switched_off:
            yield name
