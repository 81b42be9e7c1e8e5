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
# A size up to this could be in a result by chance, such as the 16 that `min(length, 16)` gives.
_LARGEST_USUAL_SIZE = 512


def _free_sizes_by_trial(
    infer: Inference, inputs: Sequence[IrValue], results: list[Described]
) -> list[Described]:
    """Returns `results`, with an input's free size in place of each None that follows that size.

    `infer` runs with an unusual number for each name. If `batch` is 7919, and a result then has a
    size of 7919, that size is `batch`.
    """
    free_sizes = [dim for x in inputs for dim in x.shape if not isinstance(dim, int)]
    names = list(dict.fromkeys(name for dim in free_sizes for name in dims.names_in(dim)))
    if len(names) > len(_UNUSUAL_SIZES):
        return results
    trial_sizes = dict(zip(names, _UNUSUAL_SIZES))

    def on_trial(dim: Dim) -> int:
        return dims.evaluated(dim, lambda name: trial_sizes[name])

    dim_by_number: dict[Any, Dim] = {}
    for dim in free_sizes:
        number = on_trial(dim)
        if number > _LARGEST_USUAL_SIZE:
            dim_by_number[number] = dim

    try:
        trials = infer([tuple(on_trial(dim) for dim in x.shape) for x in inputs])
        named_results: list[Described] = []
        for (shape, dtype), (trial_shape, _) in zip(results, trials):
            sizes = [
                dim_by_number.get(number) if size is None else size
                for size, number in zip(shape, trial_shape)
            ]
            named_results.append((sizes, dtype))
    except Exception:  # A layer may reject such sizes. Its free sizes then get new names.
        return results
    return named_results


def results_of(infer: Inference, inputs: Sequence[IrValue]) -> list[Described]:
    """The (shape, dtype) of each result, with the inputs' free sizes wherever those carry over.

    `infer` gives the results' shapes and dtypes for the inputs' shapes as Keras has them, with
    None for a free size.
    """
    results = infer([dims.for_keras(x.shape) for x in inputs])
    if any(None in shape for shape, _ in results):
        return _free_sizes_by_trial(infer, inputs, results)
    return results


def call(
    function: Callable[..., Any], *inputs: IrValue, result: Described | None = None
) -> list[IrValue]:
    """Adds a node that calls `function` on the inputs, and returns its outputs.

    The function gets an array for each constant input after the first. `result` is the (shape,
    dtype) of its only output. Without that, Keras infers the outputs, or computes them at once if
    all the inputs are constants.
    """
    graph, flatten = inputs[0].graph, import_keras().tree.flatten

    def infer(shapes: list[tuple[int | None, ...]]) -> list[Described]:
        arguments = []
        for x, shape in zip(inputs, shapes):
            if x.is_constant and x is not inputs[0]:
                arguments.append(x.array)
            else:
                arguments.append(symbolic.placeholder(shape, x.dtype))
        with symbolic.tracing():
            return [(tensor.shape, tensor.dtype) for tensor in flatten(function(*arguments))]

    if all(x.is_constant for x in inputs) and result is None:
        tensors = [import_keras().ops.convert_to_tensor(x.array) for x in inputs]
        with contextlib.suppress(Exception):  # Some of these functions take only symbolic tensors.
            return [graph.constant(np.asarray(to_numpy(y))) for y in flatten(function(*tensors))]
    results = [result] if result else results_of(infer, inputs)
    return graph.add_node("call", inputs, results, function=function).outputs
