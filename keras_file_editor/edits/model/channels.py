"""`to_channels_last`.

The calls are visited in order. Each tensor that had its channels first gets a twin that has them
last, as soon as one can be had without moving anything:

    an input that is an image           the same input, with its new shape
    the result of Permute((3, 1, 2))    the tensor that went into that Permute
    a layer with "channels_first"       the same layer with "channels_last", on its input's twin
    a ReLU, an Add, a BatchNorm         the same layer, if each of its inputs has a twin
    a PReLU                             the same, with its slopes turned

A Flatten takes the twin too if only Dense layers read it. Their kernels' rows are then reordered.
A Permute is put in only where a layer needs the form that is missing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...analysis import op_kinds
from ...analysis.inference_settings import CallContext, inference_settings
from ...base import text
from ...base.errors import KerasFileError
from ...model import layer_facts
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
from ...tensors import recipes
from .finding import free_name
from .outcome import Outcome


def has_channels_first(layer: Component) -> bool:
    return layer.settings.get("data_format") == "channels_first"


def _to_last(rank: int) -> list[int]:
    return [*range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [rank - 1, *range(1, rank - 1)]


def _permutes(layer: Component, order: Any) -> bool:
    dims = list(layer.settings["dims"]) if layer.class_name == "Permute" else []
    return len(dims) > 1 and dims == order(len(dims) + 1)


def _mixes_the_last_axis(layer: Component) -> bool:
    return layer.settings.get("activation") in layer_facts.MIXING_ACTIVATIONS


def _works_along_an_axis(layer: Component) -> bool:
    return layer_facts.of(layer.class_name).works_along_axis or "groups" in layer.settings


def _is_used_once(layer: Component) -> bool:
    return len(layer.calls) == 1 and "shared_object_id" not in layer.fields


def _works_in_either_order(layer: Component, call: Call) -> bool:
    if len(layer.calls) > 1 or not layer.is_built_in:
        return False
    if _works_along_an_axis(layer) and "axis" in layer.settings:
        return layer.settings["axis"] == 1
    if layer.class_name == "PReLU":
        return _is_used_once(layer)
    if any(isinstance(item, dict | Component) for item in call.args):
        return False  # A constant array is laid out for the old order.
    if layer_facts.of(layer.class_name).outside_training == "returns its input":
        return not (layer.settings.get("noise_shape") or "data_format" in layer.settings)
    settings = inference_settings(layer, CallContext())
    return op_kinds.is_elementwise(*op_kinds.usual_form(layer.class_name, settings))


def _key_with_one_channel(layer: Component, call: Call, rank: int) -> list[Any] | None:
    """The index, for one such as `x[:, 0, 0, 0]`. A rebuilt model measures its sizes with those."""
    key = call.args[1] if layer.class_name == "GetItem" and call.args[1:] else None
    if not isinstance(key, list) or len(key) != rank or not isinstance(key[1], int):
        return None
    return key if all(isinstance(item, int) or "slice" in repr(item) for item in key) else None


def _rearrange_first_weight(layer: Component, step: Callable[..., recipes.Recipe]) -> None:
    first, *others = layer.weights()
    layer.set_weights([first.with_slots_rewritten(step), *others])


def _turn_slopes(layer: Component, rank: int) -> None:
    """For a PReLU. Its slopes have an axis for each of the input's, but for the batch."""
    order = _to_last(rank)
    axes = tuple(axis - 1 for axis in order)
    _rearrange_first_weight(layer, functools.partial(recipes.Transposed, axes=axes))
    if shared := layer.settings.get("shared_axes"):
        listed = shared if isinstance(shared, list | tuple) else [shared]
        layer.settings["shared_axes"] = sorted(order.index(axis) + 1 for axis in listed)


def _flattens(layer: Component) -> bool:
    if layer.class_name == "Reshape" and not layer.is_operation:
        return len(layer.settings["target_shape"]) == 1
    return layer.class_name == "Flatten" and not has_channels_first(layer)


class _Mover:
    """
    Attributes:
        twins: For a tensor of the old graph, the one of the new graph with its channels last.
        only_as_twins: The tensors that the new graph has only with their channels last.
        stand_ins: For a tensor that is gone, another with the values and axes that it had.
    """

    def __init__(self, graph: Graph, specs: dict[Value, Spec]) -> None:
        self.graph, self.specs = graph, specs
        self.twins: dict[Value, Value] = {}
        self.stand_ins: dict[Value, Value] = {}
        self.only_as_twins: set[Value] = set()
        self.readers: dict[Value, list[Component]] = {}
        for layer in graph.layers:
            for value in (value for call in layer.calls for value in call.inputs):
                self.readers.setdefault(value, []).append(layer)

    def rank_of(self, value: Value) -> int:
        return len(self.specs[value].shape or ()) if value in self.specs else 0

    def permuted(self, value: Value, dims: list[int], dtype: str | None) -> Value:
        name = free_name("permute", set(map(name_in_graph, self.graph.layers)))
        layer = built_in("Permute", name=name, dims=dims, dtype=dtype)
        layer.calls = [Call([value])]
        self.graph.layers.append(layer)
        return Value(layer)

    def last(self, value: Value) -> Value:
        if value not in self.twins:
            order, dtype = _to_last(self.rank_of(value)), self.specs[value].dtype
            self.twins[value] = self.permuted(self.as_it_was(value), order, dtype)
        return self.twins[value]

    def as_it_was(self, value: Value) -> Value:
        if value in self.only_as_twins and value not in self.stand_ins:
            order, dtype = _to_first(self.rank_of(value)), self.specs[value].dtype
            self.stand_ins[value] = self.permuted(self.twins[value], order, dtype)
        return self.stand_ins.get(value, value)

    def is_its_own_twin(self, value: Value) -> None:
        self.twins[value] = value
        self.only_as_twins.add(value)

    def dense_layers_behind(self, value: Value) -> list[Component] | None:
        """None if anything else depends on the order of the tensor's entries."""
        if value in self.graph.output_values:
            return None
        found = []
        for layer in self.readers.get(value, []):
            if not (layer.is_built_in and _is_used_once(layer)) or layer.calls[0].inputs != [value]:
                return None
            if layer.class_name == "Dense" and not layer_facts.quantization_mode(layer.settings):
                found.append(layer)
                continue
            passes_it_on = not layer.weights() and _works_in_either_order(layer, layer.calls[0])
            behind = self.dense_layers_behind(Value(layer)) if passes_it_on else None
            if behind is None:
                return None
            found += behind
        return found

    def flatten_the_twin(self, layer: Component, image: Value) -> bool:
        """Says whether that was possible."""
        shape = (self.specs[image].shape or [None])[1:] if image in self.specs else [None]
        sizes = [size for size in shape if size]
        readers = self.dense_layers_behind(Value(layer)) if _is_used_once(layer) else None
        if readers is None or len(sizes) != len(shape):
            return False
        order = np.moveaxis(np.arange(math.prod(sizes)).reshape(sizes), 0, -1).ravel().tolist()
        for dense in readers:
            _rearrange_first_weight(
                dense, functools.partial(recipes.Reordered, axis=0, order=tuple(order))
            )
        kept = {key: value for key, value in layer.settings.items() if key != "target_shape"}
        layer.replace_with(built_in("Flatten", **kept))
        layer.calls[0].args = [self.twins[image]]
        return True

    def visit(self, layer: Component, number: int) -> None:
        call, result = layer.calls[number], Value(layer, number)
        inputs = list(find_all(Value, call.args))
        have_twins = bool(inputs) and all(value in self.twins for value in inputs)
        if _permutes(layer, _to_last) and have_twins:
            self.stand_ins[result] = self.twins[inputs[0]]
            return
        if have_twins and (key := _key_with_one_channel(layer, call, self.rank_of(inputs[0]))):
            call.args = [self.twins[inputs[0]], [key[0], *key[2:], key[1]]]
            return
        if have_twins and _flattens(layer) and self.flatten_the_twin(layer, inputs[0]):
            return
        are_alike = {self.rank_of(value) for value in inputs} == {self.rank_of(result)}
        is_moved = have_twins and are_alike and _works_in_either_order(layer, call)
        if has_channels_first(layer) and self.rank_of(inputs[0]) > 2:
            if _mixes_the_last_axis(layer):
                raise KerasFileError(
                    f"the activation of {layer.name!r} works along the image's width, so the layer "
                    "cannot have its channels last. Give it a layer of its own first."
                )
            is_moved = True
        change = self.last if is_moved else self.as_it_was
        call.args = map_nested(lambda x: change(x) if isinstance(x, Value) else x, call.args)
        call.kwargs = map_nested(
            lambda x: self.as_it_was(x) if isinstance(x, Value) else x, call.kwargs
        )
        if is_moved and _works_along_an_axis(layer) and "axis" in layer.settings:
            layer.settings["axis"] = -1
        if is_moved and layer.class_name == "PReLU":
            _turn_slopes(layer, self.rank_of(result))
        if is_moved and self.rank_of(result) > 2:
            self.is_its_own_twin(result)
        elif _permutes(layer, _to_first):
            self.twins[result] = call.args[0]


def _images_among_inputs(graph: Graph) -> list[Value]:
    """Those that reach a layer which takes channels first, with their axes still in that order."""
    images: set[Value] = set()
    for layer, number in reversed(graph.calls_in_order()):
        call = layer.calls[number]
        passes_it_on = Value(layer, number) in images and _works_in_either_order(layer, call)
        if has_channels_first(layer) or _permutes(layer, _to_last) or passes_it_on:
            images.update(find_all(Value, call.args))
    return [value for value in graph.input_values if value in images]


def _follow_with_the_losses(model: Component, have_all_moved: bool) -> list[str]:
    """A loss or a metric with `axis=1` worked along the channels. Returns what is to be said."""
    compiled = model.fields.get("compile_config")
    if not isinstance(compiled, dict):
        return []
    given = [compiled.get(key) for key in ("loss", "metrics", "weighted_metrics")]
    with_an_axis = [each for each in find_all(Component, given) if "axis" in each.settings]
    if have_all_moved and with_an_axis and all(each.settings["axis"] == 1 for each in with_an_axis):
        for each in with_an_axis:
            each.settings["axis"] = -1
        return []
    return [
        "Its targets now need their channels last. If a loss or a metric works along one axis, "
        "compile it again with the right one."
    ]


def has_them_first_at_its_ends(model: Component) -> bool:
    assert model.graph
    gives_one = any(_permutes(value.layer, _to_first) for value in model.graph.output_values)
    return gives_one or bool(_images_among_inputs(model.graph))


def to_channels_last(model: Component, specs: dict[Value, Spec]) -> Outcome:
    """`model` is a Functional one, and has no layer with its channels first inside another."""
    graph = model.graph
    assert graph
    mover = _Mover(graph, specs)
    images = [value for value in _images_among_inputs(graph) if mover.rank_of(value) > 2]
    converted = [layer for layer in graph.layers if has_channels_first(layer)]
    for value in images:
        mover.is_its_own_twin(value)
    for layer, number in graph.calls_in_order():
        mover.visit(layer, number)
    for layer in converted:
        layer.settings["data_format"] = "channels_last"
    for value in images:
        batch, channels, *sides = value.layer.settings["batch_shape"]
        value.layer.settings["batch_shape"] = [batch, *sides, channels]
    old_outputs = graph.output_values
    moved = [
        value for value in old_outputs if value in mover.twins and value not in mover.stand_ins
    ]
    new = {
        value: mover.twins[value] if value in moved else mover.as_it_was(value)
        for value in old_outputs
    }
    graph.outputs = map_nested(lambda x: new[x] if isinstance(x, Value) else x, graph.outputs)
    if not (images or moved or converted):
        raise KerasFileError(
            "it has no layer with its channels first, and no input or output that is only a "
            "Permute away from having them last."
        )
    gone = graph.drop_unused_calls()
    for old, value in new.items():  # An output is called after its layer.
        is_named = old.layer in gone and not is_automatic(name_in_graph(old.layer), "Permute")
        if is_named and len(value.layer.calls) == 1:
            value.layer.rename(name_in_graph(old.layer))
    model.fields.pop("build_config", None)
    ends = [f"the input {value.layer.name!r}" for value in images]
    ends += [f"the output {name_in_graph(new[value].layer)!r}" for value in moved]
    effect = "the predictions stay the same"
    effect += f", with the channels last in {' and '.join(ends)}" if ends else ""
    effect += "" if ends else ", and so do the model's inputs and outputs"
    image_ranks = {4, 5, *map(mover.rank_of, [*images, *moved])}
    others = (value for value in graph.input_values if value not in images)
    staying = [value.layer.name for value in others if mover.rank_of(value) in image_ranks]
    if ends and staying:
        effect += f". The input {text.quoted(staying)} stays as it was"
    like_images = [value for value in old_outputs if mover.rank_of(value) in image_ranks]
    if ends and (left := [name_in_graph(new[v].layer) for v in like_images if v not in moved]):
        effect += f". The output {text.quoted(left)} stays as it was"
    notes = _follow_with_the_losses(model, len(moved) == len(old_outputs)) if moved else []
    return Outcome(effect, changed=set(converted), notes=notes)
