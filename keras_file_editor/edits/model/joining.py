"""`prepend`, `append` and `ensemble`. Each other model becomes a nested one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...base.errors import KerasFileError
from ...model.graph import (
    Call,
    Component,
    Graph,
    Value,
    built_in,
    find_all,
    map_nested,
    name_in_graph,
)
from ...runtime.shapes import Spec
from .finding import free_name
from .outcome import Outcome
from .sequential import add_input_layer, as_functional, as_sequential_if_possible


class Part(NamedTuple):
    """A model whose layers own their weights, with what is known of its tensors."""

    model: Component
    specs: Mapping[Value, Spec]
    label: str

    @property
    def graph(self) -> Graph:
        assert self.model.graph
        return self.model.graph

    def spec_of(self, value: Value) -> Spec:
        return self.specs.get(value, Spec(None))


def _keys(ends: Any) -> list[str] | None:
    return sorted(ends) if isinstance(ends, dict) and len(ends) > 1 else None


def _require_to_fit(
    first: Part, given: Any, second: Part, taken: Any, verbs: tuple[str, str]
) -> None:
    """The tensors are paired by their order, or by their keys if both sides have dicts."""
    ours, theirs = (
        [*map(part.spec_of, find_all(Value, ends))]
        for part, ends in ((first, given), (second, taken))
    )

    def described(specs: list[Spec], ends: Any) -> str:
        shapes = ", ".join(str(tuple(each.shape or "?")) for each in specs)
        return shapes + (f" under the keys {_keys(ends)}" if _keys(ends) else "")

    def fits(a: Spec, b: Spec) -> bool:
        if a.shape is None or b.shape is None:
            return True
        sizes = zip(a.shape, b.shape)
        return len(a.shape) == len(b.shape) and all(
            None in pair or pair[0] == pair[1] for pair in sizes
        )

    if len(ours) != len(theirs) or _keys(given) != _keys(taken) or not all(map(fits, ours, theirs)):
        raise KerasFileError(
            f"{first.label} {verbs[0]} {described(ours, given)}, and {second.label} {verbs[1]} "
            f"{described(theirs, taken)}. Make them agree first, with `set_input_shape` or "
            "`extract`."
        )


def _in_its_structure(ends: Any, values: Sequence[Value]) -> Any:
    by_end = dict(zip(find_all(Value, ends), values))
    return map_nested(lambda item: by_end[item] if isinstance(item, Value) else item, ends)


class _Joiner:
    def __init__(self, own: Part) -> None:
        self._model, self._was_sequential = own.model, own.graph.is_sequential
        self.graph = as_functional(own.model)
        self._taken = set(map(name_in_graph, self.graph.layers))
        numbers = (each.fields.get("shared_object_id") for each in own.model.walk())
        self._numbers = itertools.count(
            1 + max((n for n in numbers if isinstance(n, int)), default=0)
        )

    def add(self, layer: Component, *arguments: Any) -> Value:
        name = free_name(layer.name or "model", self._taken)
        self._taken.add(name)
        layer.fields["name"] = name
        layer.rename(name)
        layer.calls = [Call(list(arguments))] if arguments else []
        self.graph.layers.append(layer)
        return Value(layer)

    def call(self, other: Part, inputs: Sequence[Value]) -> list[Value]:
        """Keras loads entries with one `shared_object_id` as one object, so each gets a new one."""
        numbers: dict[Any, int] = {}
        for each in other.model.walk():
            if (old := each.fields.get("shared_object_id")) is not None:
                each.fields["shared_object_id"] = numbers.setdefault(old, next(self._numbers))
        if other.graph.is_sequential:
            add_input_layer(other.model)
        self.add(other.model, _in_its_structure(other.graph.inputs, inputs))
        return [Value(other.model, 0, n) for n in range(len(other.graph.output_values))]

    def remove(self, layers: list[Component]) -> None:
        self.graph.layers = [layer for layer in self.graph.layers if layer not in layers]
        self._taken -= set(map(name_in_graph, layers))

    def finish(self) -> None:
        self._model.fields.pop("build_config", None)
        if self._was_sequential:
            as_sequential_if_possible(self._model)


def prepend(own: Part, other: Part) -> Outcome:
    _require_to_fit(other, other.graph.outputs, own, own.graph.inputs, ("gives", "takes"))
    joiner = _Joiner(own)
    graph, old_inputs = joiner.graph, joiner.graph.input_values
    joiner.remove([value.layer for value in old_inputs])
    if other.graph.is_sequential:
        add_input_layer(other.model)
    inputs = [joiner.add(value.layer.copy()) for value in other.graph.input_values]
    results = joiner.call(other, inputs)
    replacements = {}
    for old, result, given in zip(old_inputs, results, other.graph.output_values):
        dtype = own.spec_of(old).dtype
        if (
            other.spec_of(given).dtype != dtype
        ):  # A model casts what it is given to its input's dtype.
            cast = built_in("Cast", "keras.src.ops.core", dtype=dtype, name="cast")
            cast.fields["registered_name"] = "Cast"
            result = joiner.add(cast, result)
        replacements[old] = result
    graph.replace_values(lambda value: replacements.get(value, value))
    graph.inputs = _in_its_structure(other.graph.inputs, inputs)
    joiner.finish()
    return Outcome(f"the model now takes what {other.label} takes, and gets what that gives")


def append(own: Part, other: Part) -> Outcome:
    _require_to_fit(own, own.graph.outputs, other, other.graph.inputs, ("gives", "takes"))
    joiner = _Joiner(own)
    results = joiner.call(other, joiner.graph.output_values)
    joiner.graph.outputs = _in_its_structure(other.graph.outputs, results)
    joiner.finish()
    return Outcome(
        f"the model now gives what {other.label} makes of its outputs",
        outputs_kept=[None] * len(results),
    )


def ensemble(own: Part, others: Sequence[Part], shares: Sequence[float]) -> Outcome:
    """The shares add up to 1."""
    for other in others:
        _require_to_fit(own, own.graph.inputs, other, other.graph.inputs, ("takes", "takes"))
        _require_to_fit(own, own.graph.outputs, other, other.graph.outputs, ("gives", "gives"))
    for part in own, *others:
        if any("float" not in part.spec_of(value).dtype for value in part.graph.output_values):
            raise KerasFileError(f"{part.label} gives no floats, so their mean would mean nothing.")
    joiner = _Joiner(own)
    graph = joiner.graph
    results = [graph.output_values, *(joiner.call(each, graph.input_values) for each in others)]
    means = []
    for values in zip(*results):
        dtype = "float64" if own.spec_of(values[0]).dtype == "float64" else "float32"
        if len(set(shares)) == 1:
            means.append(joiner.add(built_in("Average", name="mean", dtype=dtype), list(values)))
            continue
        scaled = [
            joiner.add(
                built_in("Rescaling", name="share", scale=share, offset=0.0, dtype=dtype), value
            )
            for share, value in zip(shares, values)
        ]
        means.append(joiner.add(built_in("Add", name="mean", dtype=dtype), scaled))
    graph.outputs = _in_its_structure(graph.outputs, means)
    joiner.finish()
    return Outcome(
        f"the model gives the mean of the outputs of {len(results)} models", keeps_activations=True
    )
