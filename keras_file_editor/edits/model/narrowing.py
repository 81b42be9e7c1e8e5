"""Taking sets of coupled channels out of a model's weights, slots and settings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ...analysis.channels import Labels
from ...base import names
from ...base.errors import KerasFileError
from ...model.entries import without_tuple_mark
from ...model.graph import Component, Value
from ...model.layer_record import WIDTH_SETTINGS
from ...model.owners import sharing_key
from ...model.placement import owner_of, owning_layers, placed_layers
from ...runtime.shapes import Spec
from ...tensors import recipes
from .coupled_channels import CoupledChannels, Passed

_MARKS_OF_ARRAYS = ("__numpy__", "__tensor__", "__tuple__")
_SETTINGS_WITH_CONSTANTS = {"scale", "offset", "mean", "variance"}


def _narrowed_constant(saved: Any, axis: int, kept: np.ndarray) -> Any:
    """A setting or an argument, without the deleted channels if it has a number for each."""
    if isinstance(saved, dict) and saved.get("class_name") in _MARKS_OF_ARRAYS:
        value = _narrowed_constant(saved["config"]["value"], axis, kept)
        return saved | {"config": saved["config"] | {"value": value}}
    if not isinstance(saved, list) or np.ndim(saved) < -axis or np.shape(saved)[axis] == 1:
        return saved
    return np.compress(kept, saved, axis).tolist()


def _drop_constant_initializers(layer: Component) -> None:
    """One with an array of the old shape would stop the layer from being built."""
    for part in list(layer.walk()):
        for key, setting in list(part.settings.items()):
            is_a_constant = key.endswith("initializer") and isinstance(setting, Component)
            if is_a_constant and isinstance(setting.settings.get("value"), dict | list):
                del part.settings[key]


class Narrowing:
    def __init__(self, model: Component, coupled: CoupledChannels, sets: Collection[int]) -> None:
        self._model, self._coupled, self._sets = model, coupled, np.array(list(sets), int)

    def kept(self, labels: Labels) -> np.ndarray:
        return ~np.isin(self._coupled.sets_of(labels), self._sets)

    def _count(self, labels: Labels) -> int:
        return int(self.kept(labels).sum())

    def affected(self) -> list[Passed]:
        def loses_some(each: Passed) -> bool:
            tensors = (*filter(None, each.inputs), *each.way.outputs)
            return any(not self.kept(tensor.labels).all() for tensor in tensors)

        return list(filter(loses_some, self._coupled.passed))

    def apply(self) -> None:
        changed: dict[Component, Passed] = {}
        for each in self.affected():
            if not all(self._count(tensor.labels) for tensor in each.way.outputs):
                raise KerasFileError(
                    f"that would leave {each.op.name!r} without any channel. Channels go together "
                    "if they are added, or if they have the same place in several groups."
                )
            if each.op.layer:
                changed.setdefault(each.op.layer, each)
        for layer, passed in changed.items():
            self._narrow_settings(layer, passed)
        self._narrow_weights()
        # A layer that several models share is in the config of each.
        entries = {sharing_key(layer): layer for layer in changed if sharing_key(layer)}
        for layer in list(self._model.walk()):
            if (narrowed := entries.get(sharing_key(layer))) and layer not in changed:
                self._narrow_settings(layer, changed[narrowed])

    def _narrow_weights(self) -> None:
        owning = owning_layers(placed_layers(self._model))
        for (path, axis), labels in self._coupled.weight_axes.items():
            if self.kept(labels).all():
                continue
            holder, key = names.split(path)
            layer, relative = owner_of(holder, owning)
            entries = tuple(np.flatnonzero(self.kept(labels)).tolist())
            pick = functools.partial(recipes.Picked, axis=axis, entries=entries)
            owned = layer.objects[relative]
            weights = {**owned.weights, key: owned.weights[key].with_slots_rewritten(pick)}
            layer.objects[relative] = replace(owned, weights=weights)
            _drop_constant_initializers(layer)
        stored: dict[object, Component] = {}
        for layer in owning.values():
            first = stored.setdefault(sharing_key(layer) or layer, layer)
            for own, shared in zip(layer.walk(), first.walk()) if first is not layer else ():
                own.objects = dict(shared.objects)

    def _narrow_settings(self, layer: Component, passed: Passed) -> None:
        op, (given, *_), way = passed
        if not way.outputs:
            return
        (labels, axis), settings = way.outputs[0], layer.settings
        if op.kind == "Bidirectional":
            labels = way.outputs[-1].labels  # A state has the channels of one direction.
        count = self._count(labels)
        for part in layer.walk():
            part.settings |= dict.fromkeys(part.settings.keys() & WIDTH_SETTINGS, count)
        if given and settings.get("groups") == len(given.labels):
            settings["groups"] = self._count(given.labels)
        for key in settings.keys() & {"target_shape", "newshape"}:
            sizes = without_tuple_mark(settings[key])
            sizes[axis] = -1 if sizes[axis] == -1 else count
        if op.kind == "EinsumDense":
            sizes = settings["output_shape"]
            settings["output_shape"] = (
                count if isinstance(sizes, int) else [*without_tuple_mark(sizes)[:-1], count]
            )
        if way.axis_in_constants is not None:
            self._narrow_constants(layer, way.axis_in_constants, labels)
        if op.kind == "MultiHeadAttention":
            self._narrow_attention(layer, passed, count)
        if given and op.kind == "Split" and len(labels) < len(given.labels):
            ends = np.cumsum([self._count(each.labels) for each in way.outputs])
            settings["indices_or_sections"] = ends[:-1].tolist()
        if given and op.kind == "GetItem":
            self._narrow_slice(layer, given.labels, given.axis, len(op.inputs[0].shape or ()))

    def _narrow_constants(self, layer: Component, axis: int, labels: Labels) -> None:
        """For `Rescaling([...])`, `Normalization(mean=[...])` and `x * array`."""
        narrowed = functools.partial(_narrowed_constant, axis=axis, kept=self.kept(labels))
        for key in layer.settings.keys() & _SETTINGS_WITH_CONSTANTS:
            layer.settings[key] = narrowed(layer.settings[key])
        for call in layer.calls if layer.is_operation else ():
            call.args = [narrowed(argument) for argument in call.args]
            call.kwargs = {key: narrowed(argument) for key, argument in call.kwargs.items()}

    def _narrow_attention(self, layer: Component, passed: Passed, count: int) -> None:
        """By default it gives as many channels as its query has, which may no longer be `count`."""
        weights = self._coupled.weights_of(passed.op)
        kernel = next(p for p in weights if "query_dense" in p and weights[p].role == "kernel")
        labels = self._coupled.weight_axes.get((kernel, 0))
        query_count = weights[kernel].tensor.shape[0] if labels is None else self._count(labels)
        if layer.settings.get("output_shape") or count != query_count:
            layer.settings["output_shape"] = [count]

    def _narrow_slice(self, layer: Component, labels: Labels, axis: int, rank: int) -> None:
        """In `x[..., 2:5]`, each bound becomes the number of channels that are kept before it."""
        (call,) = layer.calls
        key = call.args[1] if call.args[1:] else call.kwargs["key"]
        key = without_tuple_mark(key)
        items = [item for item in (key if isinstance(key, list) else [key]) if item is not None]
        has_dots = [
            isinstance(item, dict) and item["class_name"] == "__ellipsis__" for item in items
        ]
        if any(has_dots):
            dots = has_dots.index(True)
            items[dots : dots + 1] = [None] * (rank - len(items) + 1)
        item = [*items, *[None] * rank][rank + axis]
        if item is None:
            return
        bounds = item["config"]
        if (bounds["start"], bounds["stop"], bounds["step"]) == (None, None, -1):
            return  # `x[..., ::-1]` suits any width.
        if bounds["step"] not in (None, 1):
            raise KerasFileError(
                f"the channels cannot be followed through {layer.name!r}, which reverses them."
            )
        for end in (end for end in ("start", "stop") if bounds[end] is not None):
            bounds[end] = self._count(labels[: bounds[end]])


def follow_with_noise_shapes(
    old: dict[Value, Spec], specs_now: Callable[[], dict[Value, Spec]]
) -> None:
    """A Dropout is no op of a prediction, but its `noise_shape` may hold a width."""
    dropped = [value for value in old if value.layer.innermost.settings.get("noise_shape")]
    new = specs_now() if dropped else {}
    for value in dropped:
        sizes = without_tuple_mark(value.layer.innermost.settings["noise_shape"])
        before, after = old[value].shape or [], new[value].shape or []
        for axis in range(-min(len(sizes), len(before), len(after)), 0):
            if sizes[axis] == before[axis] != 1:
                sizes[axis] = after[axis]
