"""From a flat list of calls to a model, with a nested model for each call of a custom layer."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...base import names
from ...base.errors import KerasFileError
from ...model.config import write_nested
from ...model.graph import Call, Component, Graph, Value, built_in, functional, map_nested
from ...model.trace import one_or_list
from .emitting.emitter import Line
from .recorded.regions import Region

_DEEPEST_CHAIN = 750
_FEWEST_LINES = 4  # For a scope that no recorded layer accounts for.

# The calls that take each value. None stands for the outputs of the whole model.
_Users = dict[Value, list[Component | None]]


def _with_values_replaced(nested: Any, changes: Mapping[Value, Value]) -> Any:
    """A copy of nested lists and dicts in which each `Value` in `changes` is replaced."""

    def change(item: Any) -> Any:
        if not isinstance(item, Value) or item not in changes:
            return item
        return replace(changes[item], described=item.described)

    return map_nested(change, nested)


def _name_all(layers: Iterable[Component], unnamed: set[Component]) -> None:
    """Gives each layer a unique name, in place.

    A layer keeps the name that it has, with a number if that is taken. Those that are `unnamed`
    come last, and are named by their class.
    """
    taken: set[str] = set()
    counts: Counter[str] = Counter()
    layers = sorted(layers, key=lambda layer: layer in unnamed)
    # An older Keras numbers its operations anew on loading, and `reshape_1` must then be free.
    reserved = {
        names.class_key(layer.class_name)
        for layer in layers
        if layer.is_operation and "name" not in layer.settings
    }
    for layer in layers:
        if layer.name and layer not in unnamed:
            stem = layer.name
        else:
            stem = names.class_key(layer.class_name)
        if stem in reserved and not layer.is_operation:
            stem += "_layer"
        while (name := names.numbered(stem, counts[stem])) in taken:
            counts[stem] += 1
        taken.add(name)
        layer.fields["name"] = name
        # In an older Keras, an operation takes no name, and so has none among its settings.
        if "name" in layer.settings or not layer.is_operation:
            layer.settings["name"] = name


def graph_of(
    lines: list[Line],
    inputs: Any,
    outputs: Any,
    sources: list[Component],
    named: Sequence[Component] = (),
) -> Graph:
    """Makes a model's graph of these lines. It sets the calls and the name of each layer.

    A line's values refer to the component of a single call. In the graph, they refer to the layer
    and the number of that call.

    Args:
        sources: The InputLayers of `inputs`. They keep their names.
        named: Further layers that keep their names.
    """
    layer_and_number: dict[Component, tuple[Component, int]] = {}

    def in_the_graph(item: Any) -> Any:
        if not isinstance(item, Value) or item.layer not in layer_and_number:
            return item
        layer, number = layer_and_number[item.layer]
        return replace(item, layer=layer, call_number=number)

    calls_by_layer: dict[Component, list[Call]] = {}
    for line in lines:
        (call,) = line.call.calls
        calls = calls_by_layer.setdefault(line.layer, [])
        calls.append(Call(*map_nested(in_the_graph, [call.args, call.kwargs])))
        layer_and_number[line.call] = line.layer, len(calls) - 1
    for layer, calls in calls_by_layer.items():
        layer.calls = calls
    unnamed = {line.layer for line in lines if line.is_inline} - set(named)
    _name_all(dict.fromkeys([*sources, *named, *calls_by_layer]), unnamed)
    return Graph([*sources, *calls_by_layer], inputs, map_nested(in_the_graph, outputs))


def _change_arguments(lines: list[Line], changes: Mapping[Value, Value]) -> None:
    """Replaces these values, in place, wherever a line takes them."""
    for line in lines:
        for call in line.call.calls:
            call.args, call.kwargs = _with_values_replaced([call.args, call.kwargs], changes)


class _Group:
    """The lines of one region, with what they take from outside and what they give to it.

    Attributes:
        signature: A text that is equal for two groups that compute the same.
    """

    def __init__(self, region: Region, lines: list[Line], users: _Users) -> None:
        self.region, self.lines = region, lines
        self._line_numbers = {line.call: number for number, line in enumerate(lines)}
        inside = set(self._line_numbers)
        taken = (value for line in lines for value in line.inputs if value.layer not in inside)
        self.inputs = list(dict.fromkeys(taken))
        # Its outputs are the values that it makes, and that something outside it uses.
        self.outputs = [
            value
            for value, calls in users.items()
            if value.layer in inside and not inside.issuperset(calls)
        ]
        self.outputs.sort(key=lambda value: (self._line_numbers[value.layer], value.output_number))
        self.signature = self._signature()

    def _by_position(self, item: Any) -> Any:
        """Describes a `Value` as "line:output" if the group makes it, else by its input number."""
        if not isinstance(item, Value):
            return item
        if item.layer in self._line_numbers:
            return f"{self._line_numbers[item.layer]}:{item.output_number}"
        return self.inputs.index(item)

    def _signature(self) -> str:
        called = [_what_is_called(line) for line in self.lines]
        calls = [call for line in self.lines for call in line.call.calls]
        arguments = [map_nested(self._by_position, [call.args, call.kwargs]) for call in calls]
        inputs = [value.described for value in self.inputs]
        return repr([called, arguments, inputs, map_nested(self._by_position, self.outputs)])

    def as_model(self) -> Component:
        """Makes a Functional model of the lines, which are changed to take its InputLayers."""
        input_layers, changes = [], {}
        for value in self.inputs:
            described = value.described or {}
            input_layer = built_in(
                "InputLayer",
                name=f"{self.region.name}_input",
                batch_shape=described["shape"],
                dtype=described["dtype"],
            )
            input_layers.append(input_layer)
            changes[value] = Value(input_layer)
        _change_arguments(self.lines, changes)
        inputs = one_or_list(list(changes.values()))
        graph = graph_of(self.lines, inputs, one_or_list(self.outputs), input_layers)
        return functional(self.region.name, graph)


class _Run(NamedTuple):
    """Neighbouring lines of one region. `group` is None if they are not to become a model."""

    lines: list[Line]
    group: _Group | None


def _what_is_called(line: Line) -> Any:
    """A key that is equal for two lines whose layers can stand for each other.

    A layer with weights, or one that draws noise, is equal only to itself.
    """
    (call,) = line.call.calls
    if not line.is_inline or call.kwargs.get("training"):
        return id(line.layer)
    settings = {key: value for key, value in line.layer.settings.items() if key != "name"}
    return line.layer.class_name, write_nested(settings)


def _is_worth_nesting(region: Region, lines: list[Line]) -> bool:
    """False for a short scope of no recorded layer, and for one layer with the region's name."""
    if region.layer is None:
        return len(lines) >= _FEWEST_LINES
    return len(lines) > 1 or lines[0].layer.name != region.name


def _runs_at(depth: int, lines: list[Line], outputs: list[Value]) -> list[_Run]:
    """Splits the lines into runs of neighbours that lie in one region at this depth, or in none.

    In the result, a line's `regions` has only those further out.
    """
    users: _Users = {value: [None] for value in outputs}
    for line in lines:
        for value in line.inputs:
            users.setdefault(value, []).append(line.call)
    runs = []
    # The slice has the one region at this depth. It is empty for a line that lies further out.
    for regions, run in itertools.groupby(lines, lambda line: line.regions[depth : depth + 1]):
        members = [line._replace(regions=line.regions[:depth]) for line in run]
        group = None
        if regions and _is_worth_nesting(regions[0], members):
            group = _Group(regions[0], members, users)
        runs.append(_Run(members, group))
    return runs


def _layers_of_unlike_runs(runs: list[_Run]) -> set[Component]:
    """The layers that would end up in several models, if each group became a model."""
    signatures: dict[Component, set[str | None]] = {}
    for run in runs:
        for line in run.lines:
            signatures.setdefault(line.layer, set()).add(run.group.signature if run.group else None)
    return {layer for layer, its_signatures in signatures.items() if len(its_signatures) > 1}


def _nested_at(
    depth: int, lines: list[Line], outputs: list[Value]
) -> tuple[list[Line], list[Value]]:
    """The lines and outputs, with one call of a nested model for each region at this depth.

    No deeper region may be left. Keras cannot load a layer that two models share. So a region stays
    as it is if one of its layers is also called outside it, unless all those calls lie in equal
    regions, which become one model.
    """
    runs = _runs_at(depth, lines, outputs)
    shared = _layers_of_unlike_runs(runs)
    result: list[Line] = []
    changes: dict[Value, Value] = {}
    models: dict[tuple[str, str], Component] = {}
    for members, group in runs:
        if group is None or any(line.layer in shared for line in members):
            result += members
            continue
        key = group.signature, group.region.name
        if not all(line.is_inline for line in members):
            key = group.signature, ""  # Layers that are shared can only be in one model.
        if key not in models:
            models[key] = group.as_model()
        call = Component("Functional", {}, calls=[Call([one_or_list(group.inputs)])])
        for number, value in enumerate(group.outputs):
            changes[value] = Value(call, output_number=number)
        outer_regions = members[0].regions  # All the members have the same.
        result.append(Line(call, models[key], outer_regions))
    _change_arguments(result, changes)
    return result, _with_values_replaced(outputs, changes)


def used_lines(lines: list[Line], outputs: list[Value]) -> list[Line]:
    """The lines that an output depends on."""
    used = {value.layer for value in outputs}
    for line in reversed(lines):
        if line.call in used:
            used.update(value.layer for value in line.inputs)
    return [line for line in lines if line.call in used]


def _in_stretches(lines: list[Line]) -> list[Line]:
    """Puts the lines into regions `part_1`, `part_2` and so on, if their chain is too long.

    Keras walks a model by recursion, which a very long chain of calls would overflow. If the chain
    is short enough, this returns the very list that it was given.
    """
    depths: dict[Component, int] = {}  # For each call, the longest chain of calls that ends in it.
    for line in lines:
        depths[line.call] = 1 + max((depths.get(x.layer, 0) for x in line.inputs), default=0)
    if max(depths.values()) <= _DEEPEST_CHAIN:
        return lines
    stretches = [Region((f"part_{n + 1}",), []) for n in range(len(lines) // _DEEPEST_CHAIN + 1)]
    return [
        line._replace(regions=(stretches[n // _DEEPEST_CHAIN],)) for n, line in enumerate(lines)
    ]


def nested(lines: list[Line], outputs: list[Value]) -> tuple[list[Line], list[Value]]:
    """The outermost model's lines and outputs, once every region has become a nested model."""
    for depth in reversed(range(max(len(line.regions) for line in lines))):
        lines, outputs = _nested_at(depth, lines, outputs)
    # While the chain of calls is too long for Keras, stretches of it become nested models too.
    while (stretched := _in_stretches(lines)) is not lines:
        count_before = len(lines)
        lines, outputs = _nested_at(0, stretched, outputs)
        if len(lines) == count_before:  # No stretch could be nested.
            raise KerasFileError(
                f"it is a chain of more than {_DEEPEST_CHAIN} calls that share their layers, and "
                "Keras cannot load such a model."
            )
    return lines, outputs
