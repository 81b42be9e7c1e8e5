"""A node for any function of Keras tensors. No pass looks into it, so rare operations use it.

Keras itself says which sizes of the results are fixed. A free one gets the name of an input's size
if it follows that size, and a new name otherwise.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....runtime import symbolic
from ....runtime.keras_internals import import_keras, to_numpy
from . import dims
from .dims import Dim
from .graph import IrValue

Described = tuple[Sequence[Any], str]  # A shape and a dtype.
Inference = Callable[[list[tuple[int | None, ...]]], list[Described]]
# No window, stride or padding makes one of these out of another.
_UNUSUAL_SIZES = (7919, 6007, 5003, 4001, 3001, 2003, 1009, 9001, 8009)


def results_of(infer: Inference, inputs: Sequence[IrValue]) -> list[Described]:
    """`infer` gives the results' shapes and dtypes for the inputs' shapes, as Keras has them."""
    results = infer([dims.for_keras(each.shape) for each in inputs])
    free = [dim for each in inputs for dim in each.shape if not isinstance(dim, int)]
    names = list(dict.fromkeys(name for dim in free for name in dims.names_in(dim)))
    if not any(None in shape for shape, _ in results) or len(names) > len(_UNUSUAL_SIZES):
        return results
    size_of = dict(zip(names, _UNUSUAL_SIZES)).__getitem__
    # `min(length, 16)` gives 16 here, which any result could have by chance.
    by_size: dict[Any, Dim] = {n: dim for dim in free if (n := dims.evaluated(dim, size_of)) > 512}
    # A layer may reject such sizes. Its free sizes then get new names.
    with contextlib.suppress(Exception):
        tried = infer([tuple(dims.evaluated(d, size_of) for d in each.shape) for each in inputs])
        results = [
            (
                [by_size.get(seen) if size is None else size for size, seen in zip(shape, other)],
                dtype,
            )
            for (shape, dtype), (other, _) in zip(results, tried)
        ]
    return results


def call(
    function: Callable[..., Any], *inputs: IrValue, result: Described | None = None
) -> list[IrValue]:
    """The function gets an array for each input that is a constant."""
    graph, flatten = inputs[0].graph, import_keras().tree.flatten

    def infer(shapes: list[tuple[int | None, ...]]) -> list[Described]:
        given = [
            each.array
            if each.is_constant and each is not inputs[0]
            else symbolic.placeholder(shape, each.dtype)
            for each, shape in zip(inputs, shapes)
        ]
        with symbolic.tracing():
            return [(tensor.shape, tensor.dtype) for tensor in flatten(function(*given))]

    if all(each.is_constant for each in inputs) and result is None:
        tensors = [import_keras().ops.convert_to_tensor(each.array) for each in inputs]
        with contextlib.suppress(Exception):  # Some of these functions take only symbolic tensors.
            return [graph.constant(np.asarray(to_numpy(y))) for y in flatten(function(*tensors))]
    results = [result] if result else results_of(infer, inputs)
    return graph.add_node("call", inputs, results, function=function).outputs
