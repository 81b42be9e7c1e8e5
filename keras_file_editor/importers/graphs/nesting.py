"""From a flat list of calls to a model, with a nested model for each call of a custom layer."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...base import names
from ...base.errors import KerasFileError
from ...model.config import write_nested
from ...model.graph import Call, Component, Graph, Value, built_in, functional, map_nested
from ...model.trace import one_or_list
from .emitting.emitter import Line
from .recorded.regions import Region

_DEEPEST_CHAIN = 750
_FEWEST_LINES = 4  # For a scope that no recorded layer accounts for.


def _changed(nested: Any, changes: Mapping[Value, Value]) -> Any:
    def change(item: Any) -> Any:
        if not isinstance(item, Value) or item not in changes:
            return item
        return replace(changes[item], described=item.described)

    return map_nested(change, nested)


def _inputs_of(line: Line) -> list[Value]:
    return line.call.calls[0].inputs


def _name_all(layers: Iterable[Component], unnamed: set[Component]) -> None:
    """A layer keeps the name that it has, if that is free. The others are named by their class."""
    taken: set[str] = set()
    counts: Counter[str] = Counter()
    layers = sorted(layers, key=lambda layer: layer in unnamed)
    # An older Keras numbers its operations anew on loading, and `reshape_1` must then be free.
    nameless = (each for each in layers if each.is_operation and "name" not in each.settings)
    reserved = {names.class_key(each.class_name) for each in nameless}
    for layer in layers:
        stem = (layer not in unnamed and layer.name) or names.class_key(layer.class_name)
        if stem in reserved and not layer.is_operation:
            stem += "_layer"
        while (name := names.numbered(stem, counts[stem])) in taken:
            counts[stem] += 1
        taken.add(name)
        layer.fields["name"] = name
        if "name" in layer.settings or not layer.is_operation:
            layer.settings["name"] = name


def graph_of(
    lines: list[Line],
    inputs: Any,
    outputs: Any,
    sources: list[Component],
    named: Sequence[Component] = (),
) -> Graph:
    """`sources` are the InputLayers of `inputs`. They and those `named` keep their names."""
    numbers: dict[Component, tuple[Component, int]] = {}

    def current(item: Any) -> Any:
        if not isinstance(item, Value) or item.layer not in numbers:
            return item
        layer, number = numbers[item.layer]
        return replace(item, layer=layer, call_number=number)

    calls: dict[Component, list[Call]] = {}
    for line in lines:
        (call,) = line.call.calls
        listed = calls.setdefault(line.layer, [])
        listed.append(Call(*map_nested(current, [call.args, call.kwargs])))
        numbers[line.call] = line.layer, len(listed) - 1
    for layer, listed in calls.items():
        layer.calls = listed
    unnamed = {line.layer for line in lines if line.layer is line.call} - {*named}
    _name_all(dict.fromkeys([*sources, *named, *calls]), unnamed)
    return Graph([*sources, *calls], inputs, map_nested(current, outputs))


class _Group:
    """The lines of one region, with what they take from outside and what they give to it."""

    def __init__(self, region: Region, lines: list[Line], users: Mapping[Value, list[Any]]) -> None:
        self.region, self.lines = region, lines
        inside = {line.call for line in lines}
        taken = (value for line in lines for value in _inputs_of(line) if value.layer not in inside)
        self.inputs = list(dict.fromkeys(taken))
        self.outputs = [
            value for value, found in users.items() if value.layer in inside and set(found) - inside
        ]
        place = {line.call: number for number, line in enumerate(lines)}
        self.outputs.sort(key=lambda value: (place[value.layer], value.output_number))

        def numbered(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            is_inside = item.layer in inside
            return (
                f"{place[item.layer]}:{item.output_number}"
                if is_inside
                else self.inputs.index(item)
            )

        # Equal for two calls of a layer that compute the same.
        self.signature = repr(
            [
                [_what_is_called(line) for line in lines],
                [
                    map_nested(numbered, [c.args, c.kwargs])
                    for line in lines
                    for c in line.call.calls
                ],
                [value.described for value in self.inputs],
                map_nested(numbered, self.outputs),
            ]
        )

    def as_model(self) -> Component:
        sources, changes = [], {}
        for value in self.inputs:
            shape, dtype = (value.described or {})["shape"], (value.described or {})["dtype"]
            name = f"{self.region.name}_input"
            sources.append(built_in("InputLayer", name=name, batch_shape=shape, dtype=dtype))
            changes[value] = Value(sources[-1])
        for call in (call for line in self.lines for call in line.call.calls):
            call.args, call.kwargs = _changed([call.args, call.kwargs], changes)
        inputs = one_or_list(list(changes.values()))
        graph = graph_of(self.lines, inputs, one_or_list(self.outputs), sources)
        return functional(self.region.name, graph)


def _what_is_called(line: Line) -> Any:
    """A layer with weights, or one that draws noise, is equal only to itself."""
    if line.layer is not line.call or line.call.calls[0].kwargs.get("training"):
        return id(line.layer)
    settings = {key: value for key, value in line.layer.settings.items() if key != "name"}
    return line.layer.class_name, write_nested(settings)


def _is_worth_nesting(region: Region, lines: list[Line]) -> bool:
    if region.layer is None:
        return len(lines) >= _FEWEST_LINES
    return len(lines) > 1 or lines[0].layer.name != region.name


def _nested_at(
    depth: int, lines: list[Line], outputs: list[Value]
) -> tuple[list[Line], list[Value]]:
    """Put one line in the place of each region at this depth, which is the deepest that is left.

    Keras cannot load a layer that two models share. So a region stays as it is if one of its layers
    is also called outside it, unless all those calls lie in equal regions, which become one model.
    """
    users: dict[Value, list[Any]] = {value: [None] for value in outputs}
    for line in lines:
        for value in _inputs_of(line):
            users.setdefault(value, []).append(line.call)
    runs: list[_Group | list[Line]] = []
    for region, run in itertools.groupby(lines, lambda line: line.regions[depth : depth + 1]):
        members = [line._replace(regions=line.regions[:depth]) for line in run]
        is_nested = region and _is_worth_nesting(region[0], members)
        runs.append(_Group(region[0], members, users) if is_nested else members)
    homes: dict[Component, set[str | None]] = {}
    for each in runs:
        for line in each.lines if isinstance(each, _Group) else each:
            homes.setdefault(line.layer, set()).add(getattr(each, "signature", None))

    result: list[Line] = []
    changes: dict[Value, Value] = {}
    models: dict[tuple[str, str], Component] = {}
    for each in runs:
        if not isinstance(each, _Group) or any(len(homes[line.layer]) > 1 for line in each.lines):
            result += each.lines if isinstance(each, _Group) else each
            continue
        key = each.signature, each.region.name
        if any(line.layer is not line.call for line in each.lines):
            key = each.signature, ""  # Layers that are shared can only be in one model.
        if key not in models:
            models[key] = each.as_model()
        call = Component("Functional", {}, calls=[Call([one_or_list(each.inputs)])])
        changes |= {value: Value(call, 0, number) for number, value in enumerate(each.outputs)}
        result.append(Line(call, models[key], each.lines[0].regions))
    for made in (made for line in result for made in line.call.calls):
        made.args, made.kwargs = _changed([made.args, made.kwargs], changes)
    return result, _changed(outputs, changes)


def used_lines(lines: list[Line], outputs: list[Value]) -> list[Line]:
    used = {value.layer for value in outputs}
    for line in reversed(lines):
        if line.call in used:
            used.update(value.layer for value in _inputs_of(line))
    return [line for line in lines if line.call in used]


def _in_stretches(lines: list[Line]) -> list[Line]:
    """Keras walks a model by recursion, which a very long chain of calls would overflow."""
    depths: dict[Component, int] = {}
    for line in lines:
        depths[line.call] = 1 + max((depths.get(x.layer, 0) for x in _inputs_of(line)), default=0)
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
    while (stretched := _in_stretches(lines)) is not lines:
        count = len(lines)
        lines, outputs = _nested_at(0, stretched, outputs)
        if len(lines) == count:
            raise KerasFileError(
                f"it is a chain of more than {_DEEPEST_CHAIN} calls that share their layers, and "
                "Keras cannot load such a model."
            )
    return lines, outputs
