"""`prepend`, `append` and `ensemble`. Each other model becomes a nested one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...base import text
from ...base.errors import KerasFileError
from ...model.automatic_names import is_automatic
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
from .compile_settings import outputs_of
from .coupled_channels import dataflow_of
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


def chosen_names(ends: Any) -> list[str | None]:
    """The key or the name of each input or output. None for one that nobody has named."""
    if keys := _keys(ends):
        return [*keys]
    names: list[str | None] = []
    for value in find_all(Value, ends):
        name = name_in_graph(value.layer)
        is_chosen = not value.layer.is_operation and not is_automatic(name, value.layer.class_name)
        names.append(name if is_chosen else None)
    # A name that several outputs of one layer share says nothing of their order.
    return [name if names.count(name) == 1 else None for name in names]


def name_in_another_place(first: Any, second: Any) -> str | None:
    """A name that the ends of two models both have, but not at the same place in their order."""
    ours, theirs = chosen_names(first), chosen_names(second)
    for place, name in enumerate(ours):
        if name and name in theirs and theirs.index(name) != place:
            return name
    return None


def _places_in(given: Any, taken: Any) -> list[int] | None:
    """For each tensor of `taken`, the place of its partner in `given`. None if the counts differ.

    They go by name if both sides have the same names, and else by order.
    """
    count = len([*find_all(Value, given)])
    if count != len([*find_all(Value, taken)]):
        return None
    ours, theirs = chosen_names(given), chosen_names(taken)
    if len(ours) == count and all(ours) and set(ours) == set(theirs):
        return [ours.index(name) for name in theirs]
    if _keys(given) != _keys(taken):
        raise KerasFileError(
            f"A dict has no order, and the keys {_keys(given) or _keys(taken)} are not the other "
            "model's names, so nothing says which tensor is which. Name the other's inputs or "
            "outputs after those keys with `rename_layer`, or list the outputs with `extract`."
        )
    if name := name_in_another_place(given, taken):
        raise KerasFileError(
            f"Both models have {name!r}, but not in the same place, and their other names differ. "
            "So nothing says which tensor is which. Give them the same names with `rename_layer`."
        )
    return [*range(count)]


def _pair(first: Part, given: Any, second: Part, taken: Any, verbs: tuple[str, str]) -> list[int]:
    """As `_places_in`, but it refuses tensors that do not fit."""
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
        # Weights may depend on a size that the taker has fixed, so that cannot be given a free one.
        may_be_free = [not axis or verbs[1] == "gives" for axis in range(len(a.shape))]
        return len(a.shape) == len(b.shape) and all(
            wanted in (None, size) or (size is None and is_fine)
            for size, wanted, is_fine in zip(a.shape, b.shape, may_be_free)
        )

    places = _places_in(given, taken)
    if places is None or not all(fits(ours[place], each) for place, each in zip(places, theirs)):
        raise KerasFileError(
            f"{first.label} {verbs[0]} {described(ours, given)}, and {second.label} {verbs[1]} "
            f"{described(theirs, taken)}. Make them agree first, with `set_input_shape` or "
            "`extract`."
        )
    return places


def notes_on_thawing(parts: Sequence[Part]) -> Iterator[str]:
    """Yields a note on the layers that begin to train once their models are joined.

    `model.trainable = False` stops even an unfrozen layer, but only on the outermost model.
    """
    for part in parts:
        if part.model.settings.get("trainable") is not False:
            continue
        inner = (layer for layer in part.model.walk() if layer.weights())
        if thawed := [layer.name for layer in inner if layer.settings.get("trainable")]:
            yield (
                f"{text.quoted(thawed)} now trains. It was not frozen itself, and only the flag of "
                "its model held it still. `update_layer` sets its `trainable`."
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

    def take_name_of(self, layer: Component) -> str:
        name = name_in_graph(layer)
        layer.rename(free_name(f"{name}_member", self._taken))
        self._taken = self._taken - {name} | {name_in_graph(layer)}
        return name

    def remove(self, layers: list[Component]) -> None:
        self.graph.layers = [layer for layer in self.graph.layers if layer not in layers]
        self._taken -= set(map(name_in_graph, layers))

    def finish(self) -> None:
        self._model.fields.pop("build_config", None)
        if self._model.settings.get("trainable") is False:  # Its own layers keep their flags.
            self._model.settings["trainable"] = True
        if self._was_sequential:
            as_sequential_if_possible(self._model)


def prepend(own: Part, other: Part) -> Outcome:
    places = _pair(other, other.graph.outputs, own, own.graph.inputs, ("gives", "takes"))
    joiner = _Joiner(own)
    graph, old_inputs = joiner.graph, joiner.graph.input_values
    joiner.remove([value.layer for value in old_inputs])
    if other.graph.is_sequential:
        add_input_layer(other.model)
    inputs = [joiner.add(value.layer.copy()) for value in other.graph.input_values]
    results = joiner.call(other, inputs)
    replacements = {}
    for old, place in zip(old_inputs, places):
        result, dtype = results[place], own.spec_of(old).dtype
        # A model casts what it is given to its input's dtype.
        if other.spec_of(other.graph.output_values[place]).dtype != dtype:
            cast = built_in("Cast", "keras.src.ops.core", dtype=dtype, name="cast")
            cast.fields["registered_name"] = "Cast"
            result = joiner.add(cast, result)
        replacements[old] = result
    graph.replace_values(lambda value: replacements.get(value, value))
    graph.inputs = _in_its_structure(other.graph.inputs, inputs)
    joiner.finish()
    return Outcome(f"the model's inputs now go through {other.label} first")


def append(own: Part, other: Part) -> Outcome:
    places = _pair(own, own.graph.outputs, other, other.graph.inputs, ("gives", "takes"))
    joiner = _Joiner(own)
    results = joiner.call(other, [joiner.graph.output_values[place] for place in places])
    joiner.graph.outputs = _in_its_structure(other.graph.outputs, results)
    joiner.finish()
    return Outcome(
        f"the model now gives what {other.label} makes of its outputs",
        outputs_kept=[None] * len(results),
    )


def _width_of(dtype: str) -> tuple[bool, int]:
    """A float counts as wider than any whole number."""
    return "float" in dtype, int("".join(filter(str.isdigit, dtype)) or 1)


def _squashed_output_count(part: Part) -> int:
    return sum(each in ("softmax", "sigmoid") for each in outputs_of(part.model).activations)


def _masked_output_count(part: Part) -> int:
    _tree, flow = dataflow_of(part.model)
    return sum(bool(port.mask) for port in flow.outputs)


def _has_penalties(part: Part) -> bool:
    settings = (item for layer in part.model.walk() for item in layer.settings.items())
    return any(value and key.endswith("_regularizer") for key, value in settings)


def _notes_on_a_mean(own: Part, others: Sequence[Part]) -> Iterator[str]:
    """Yields what the mean of the outputs loses that the outputs of `own` had."""
    squashed, masked = _squashed_output_count(own), _masked_output_count(own)
    for other in others:
        if _squashed_output_count(other) != squashed:
            yield (
                f"Only one of {own.label} and {other.label} ends in a softmax or a sigmoid. If the "
                "other gives logits, their mean means little: give it that activation with "
                "`update_layer` first."
            )
        if _masked_output_count(other) != masked:
            yield (
                f"Only one of {own.label} and {other.label} masks its output, so the mean has no "
                "mask, and a loss counts padded steps. Give `fit` a `sample_weight` of 0 for those."
            )
    losses = find_all(Component, [(own.model.fields.get("compile_config") or {}).get("loss")])
    if squashed and any(loss.settings.get("from_logits") for loss in losses):
        yield (
            "A loss has `from_logits=True`. If its output is a probability, TensorFlow went back "
            "to the logits, and a mean has none. Compile it again with `from_logits=False`."
        )


def ensemble(own: Part, others: Sequence[Part], shares: Sequence[float]) -> Outcome:
    """The shares add up to 1."""
    pairings, notes = [], []
    for other in others:
        inputs = _pair(own, own.graph.inputs, other, other.graph.inputs, ("takes", "takes"))
        outputs = _pair(other, other.graph.outputs, own, own.graph.outputs, ("gives", "gives"))
        pairings.append((inputs, outputs))
        for place, value in zip(inputs, other.graph.input_values):
            ours, theirs = own.spec_of(own.graph.input_values[place]), other.spec_of(value)
            if ours.dtype != theirs.dtype and _width_of(ours.dtype) < _width_of(theirs.dtype):
                raise KerasFileError(
                    f"{own.label} takes {ours.dtype}, which cannot hold the {theirs.dtype} that "
                    f"{other.label} takes. Start from that model, and give this one as the other."
                )
            if "float" in str(ours.dtype) and theirs.dtype in (
                "int32",
                "int64",
                "uint32",
                "uint64",
            ):
                notes.append(
                    f"{other.label} took {theirs.dtype}, and now gets that by way of {ours.dtype}, "
                    "which rounds large whole numbers: for float32, those above 16,777,216."
                )
    for part in own, *others:
        if any("float" not in part.spec_of(value).dtype for value in part.graph.output_values):
            raise KerasFileError(f"{part.label} gives no floats, so their mean would mean nothing.")
    notes += _notes_on_a_mean(own, others)
    joiner = _Joiner(own)
    graph = joiner.graph
    results = [graph.output_values]
    for other, (inputs, outputs) in zip(others, pairings):
        given = joiner.call(other, [graph.input_values[place] for place in inputs])
        results.append([given[place] for place in outputs])
    means = []
    for values in zip(*results):
        name, last = "mean", values[0].layer
        if len(graph.output_values) > 1 and last.calls and not last.is_operation:
            name = joiner.take_name_of(last)  # The targets of `fit` go by those names.
        dtype = "float64" if own.spec_of(values[0]).dtype == "float64" else "float32"
        if len(set(shares)) == 1:
            means.append(joiner.add(built_in("Average", name=name, dtype=dtype), list(values)))
            continue
        scaled = [
            joiner.add(
                built_in("Rescaling", name="share", scale=share, offset=0.0, dtype=dtype), value
            )
            for share, value in zip(shares, values)
        ]
        means.append(joiner.add(built_in("Add", name=name, dtype=dtype), scaled))
    graph.outputs = _in_its_structure(graph.outputs, means)
    joiner.finish()
    effect = f"the model gives the mean of the outputs of {len(results)} models"
    if any(map(_has_penalties, others)):
        effect += ", and its loss has the regularizers of them all"
    return Outcome(effect, notes=notes, keeps_activations=True)
