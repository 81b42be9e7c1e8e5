"""Following indices that a model computes from the sizes of its input, such as positions.

A table of 16 positions builds for 64 patches too. JAX then looks up NaN, and the other backends
raise, so only the values of the indices show that the model cannot run at that size.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model.graph import Call, Component, Value, map_nested, name_in_graph
from . import run
from .build import leaving_no_trace
from .keras_internals import import_keras

_READ_ONLY_THE_SHAPE = ("OnesLike", "ZerosLike", "FullLike")
_MOST_VALUES = 1 << 22

Shape = list[int | None]


class ComputedIndices:
    """Holds the tensors of one graph that do not depend on the input's values, for one sample."""

    def __init__(self) -> None:
        self._known: dict[Value, np.ndarray] = {}

    def follow(self, layer: Component, number: int, built: Any, shapes: list[Shape | None]) -> None:
        """Take in one call. `built` is Keras's operation, and `shapes` are those of the inputs."""
        call = layer.calls[number]
        if not layer.is_operation:
            return
        given = {value: self._known[value] for value in call.inputs if value in self._known}
        if layer.class_name in _READ_ONLY_THE_SHAPE and (shape := shapes[0]):
            sizes = [shape[0] or 1, *(size or 0 for size in shape[1:])]
            if 0 < math.prod(sizes) <= _MOST_VALUES:
                given[call.inputs[0]] = np.zeros(sizes, "float32")
        if not given or any(value not in given for value in call.inputs):
            return
        deserialize = import_keras().saving.deserialize_keras_object

        def argument(item: Any) -> Any:
            if isinstance(item, Value):
                return given[item]
            return deserialize(item) if isinstance(item, dict) and "class_name" in item else item

        # An operation may fail on these stand-ins. Its result is then simply not known.
        with contextlib.suppress(Exception), leaving_no_trace():
            args, kwargs = map_nested(argument, [call.args, call.kwargs])
            for place, array in enumerate(run.arrays_in(built(*args, **kwargs))):
                self._known[Value(layer, number, place)] = array

    def require_in_range(self, layer: Component, call: Call, shapes: list[Shape | None]) -> None:
        inputs, axis = call.inputs, layer.settings.get("axis")
        if layer.class_name == "Embedding":
            rows, advice = layer.settings.get("input_dim"), "input_dim"
        elif layer.class_name == "OneHot":
            rows, advice = layer.settings.get("num_classes"), "num_classes"
        elif layer.class_name == "Take" and len(inputs) == 2 and shapes[0] and axis is not None:
            rows, advice = shapes[0][axis], ""
        else:
            return
        indices = self._known.get(inputs[-1])
        if indices is None or not indices.size or not rows or indices.max() < rows:
            return
        needed = int(indices.max()) + 1
        message = f"{name_in_graph(layer)!r} has {rows} positions, and this size needs {needed}."
        if advice:
            message += f" Set its `{advice}` to {needed} with `update_layer` first."
        raise KerasFileError(message)
