"""Indices that are only counted up, and so can be read as a formula.

An exporter writes `mask[:, None, None, :]` as a gather at `arange(batch) * length +
arange(length)`. That takes every element in its order, so it is a reshape.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import ir
from ..ir import IrGraph, IrValue, dims
from ..ir.dims import Dim
from ..rules import MissError, either_order, require, rule


class Ramp(NamedTuple):
    """A tensor of evenly rising numbers, as a formula.

    Each element is `start`, plus for each axis its index times `steps[axis]`. The axes are counted
    from the end, as broadcasting lines them up. [[5, 6], [15, 16]] is `Ramp(5, {-2: 10, -1: 1})`.
    """

    start: Dim
    steps: dict[int, Dim]

    def plus(self, other: Ramp, factor: Dim = 1) -> Ramp:
        """`self + factor * other`"""
        steps = {}
        for axis in self.steps | other.steps:
            step = self.steps.get(axis, 0) + factor * other.steps.get(axis, 0)
            if step != 0:
                steps[axis] = step
        return Ramp(self.start + factor * other.start, steps)

    def minus(self, other: Ramp) -> Ramp:
        return self.plus(other, factor=-1)


def _wide_axes(value: IrValue) -> list[int]:
    """The axes whose size is not 1, counted from the end."""
    return [axis for axis in range(-value.rank, 0) if value.shape[axis] != 1]


def _ramp_of_numbers(value: IrValue) -> Ramp:
    """Reads a constant's ramp off its first elements, and misses unless the others follow it."""
    array = value.array
    start = int(array.flat[0])
    # An axis's step is the difference between the second element along it and the first.
    steps = {axis: int(np.take(array, 1, axis).flat[0]) - start for axis in _wide_axes(value)}
    indices = np.indices(array.shape, sparse=True)
    expected = start + sum(indices[axis] * step for axis, step in steps.items())
    require(np.all(array == expected), "it is uneven")
    return Ramp(start, {axis: step for axis, step in steps.items() if step})


def ramp_of(value: IrValue) -> Ramp:
    """The formula for its elements. It misses unless they rise evenly along each axis."""
    require("int" in value.dtype and 0 not in value.shape, "it is not made of whole numbers")
    if value.number is not None:  # All its elements are the same.
        return Ramp(value.number, {})
    if value.is_constant:
        return _ramp_of_numbers(value)
    if value.op == "arange":
        return Ramp(0, {-1: 1})
    if value.op in ("broadcast_to", "cast"):
        return ramp_of(value.inputs[0])
    if value.op == "reshape":
        x = value.inputs[0]
        require(ir.without_units(x.shape) == ir.without_units(value.shape), "it regroups axes")
        ramp, new_axis_of = ramp_of(x), dict(zip(_wide_axes(x), _wide_axes(value)))
        return Ramp(ramp.start, {new_axis_of[axis]: step for axis, step in ramp.steps.items()})
    if value.op in ("add", "subtract"):
        first, second = map(ramp_of, value.inputs)
        return first.plus(second) if value.op == "add" else first.minus(second)
    if value.op == "multiply":
        for x, factor in either_order(value):
            if factor.number is not None:
                zero = Ramp(0, {})
                return zero.plus(ramp_of(x), factor=factor.number)
    raise MissError("it is not counted up")


@rule("take")
def take_in_order(y: IrValue) -> IrValue:
    """Indices that count from 0 to the end of the axis, in row-major order, only reshape it."""
    x, indices = y.inputs
    require(x.weight is None, "a table of weights is an embedding")
    row_major_steps: dict[int, Dim] = {}  # {-2: 3, -1: 1} for indices of the shape (2, 3).
    count: Dim = 1
    for axis in reversed(_wide_axes(indices)):
        row_major_steps[axis] = count
        count *= indices.shape[axis]
    require(count == x.shape[y["axis"]], "it takes only a part")
    require(ramp_of(indices) == Ramp(0, row_major_steps), "it takes them in another order")
    return ir.reshape(x, y.shape)


@rule("getitem")
def slice_of_a_ramp(y: IrValue) -> IrValue:
    """Computes a slice of evenly rising numbers from an `arange`, without the stored constant.

    A model may keep `arange(512)` or 512 zeros, and cut that to the length of its input.
    """
    x = y.inputs[0]
    require(x.is_constant, "it is no constant")
    if x.number is not None:  # All its elements are the same.
        return ir.full(y.graph, y.shape, x.number, y.dtype)
    ramp = ramp_of(x)
    result = y.graph.constant(ramp.start, "int32")
    for axis, step in ramp.steps.items():
        item = y["index"][axis]
        require(dims.lowest(item.start or 0) >= 0, "it counts from the end")
        # Element i of the slice is element `item.start + i * item.step` of the ramp.
        places = ir.multiply(ir.arange_along(y.graph, y.shape[axis], axis, y.rank), item.step)
        result = ir.add(result, ir.multiply(ir.add(places, item.start or 0), step))
    return ir.broadcast_to(result, y.shape)


@rule("greater_equal")
def never_negative(y: IrValue) -> IrValue:
    """`a >= b` is true everywhere if `a - b` starts at 0 or above, and never falls."""
    a, b = y.inputs
    difference = ramp_of(a).minus(ramp_of(b))
    numbers = difference.start, *difference.steps.values()
    require(all(dims.lowest(number) >= 0 for number in numbers), "it may be")
    return ir.full(y.graph, y.shape, True, "bool")


RULES = (take_in_order, slice_of_a_ramp, never_negative)


_LARGE_FACTOR = 2**4  # A smaller one is a stride or the like, and no part of a hash.


def notes_on_large_products(graph: IrGraph) -> Iterator[str]:
    """A note if whole numbers from the data are multiplied in 64 bits, as in a hash."""
    for value in (node.outputs[0] for node in graph.nodes() if node.op == "multiply"):
        is_from_the_data = value.depends_on_inputs and value.known is None
        factors = [x.array for x in value.inputs if x.is_constant]
        is_large = any(abs(factor).max(initial=0) >= _LARGE_FACTOR for factor in factors)
        if value.dtype.endswith("int64") and is_from_the_data and is_large:
            yield (
                "The graph multiplies whole numbers in 64 bits, which Keras has only on "
                "TensorFlow. On another backend, the model is wrong once a product passes 2**31."
            )
            return
