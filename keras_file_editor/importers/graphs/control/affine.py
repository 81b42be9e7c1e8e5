"""A value as a sum of products with weights, however its source has spelled that.

    split(concatenate([x, h]) @ W + b)[1] + 1.0

is `x @ W[:n, u:2u] + h @ W[n:, u:2u] + b[u:2u] + 1.0`: two terms, a bias and an offset.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import ir
from ..ir import IrValue
from ..rules import either_order, scalar


class Term(NamedTuple):
    """`factor * source @ weight`. A bias has no source, and any other value has no weight."""

    source: IrValue | None
    weight: IrValue | None
    factor: float = 1


class Affine(NamedTuple):
    """The sum of the terms, plus the number `offset`."""

    terms: tuple[Term, ...] = ()
    offset: float = 0

    def plus(self, other: Affine) -> Affine:
        return Affine(self.terms + other.terms, self.offset + other.offset)

    def times(self, factor: float) -> Affine:
        terms = tuple(term._replace(factor=term.factor * factor) for term in self.terms)
        return Affine(terms, self.offset * factor)


def passed_on_by(value: IrValue) -> IrValue | None:
    """The input that the value only passes on, apart from axes of size 1. None if it computes.

    That can be a reshape, a dropout at a rate of 0, or a product with ones. Outside training,
    Keras 2's cells multiply by masks of ones.
    """
    if value.op == "reshape" or (value.op == "dropout" and not value["layer"].settings["rate"]):
        sources = value.inputs[:1]
    elif value.op == "multiply":
        sources = [x for x, other in either_order(value) if other.number == 1]
    else:
        return None
    shape = ir.without_units(value.shape)
    return next((x for x in sources if ir.without_units(x.shape) == shape), None)


def skip_no_ops(value: IrValue) -> IrValue:
    """The value before any operations that only pass it on."""
    while source := passed_on_by(value):
        value = source
    return value


def _is_a_weight(value: IrValue) -> bool:
    return value.is_float and (value.weight is not None or value.is_constant)


def _is_a_bias(value: IrValue) -> bool:
    """Whether the value is a weight or a constant with a shape such as (units,) or (1, units).

    A constant that repeats one number is no bias, but an offset.
    """
    is_a_vector = value.rank > 0 and all(size == 1 for size in value.shape[:-1])
    if not _is_a_weight(value) or not is_a_vector:
        return False
    return value.weight is not None or value.number is None


def _product(x: IrValue, matrix: IrValue) -> Affine:
    """`x @ matrix`. If `x` is a concatenation, each part gets a term with its rows of `matrix`."""
    x = skip_no_ops(x)
    if x.op != "concatenate" or x["axis"] != x.rank - 1:
        return Affine((Term(x, matrix),))
    blocks = ir.split(matrix, [part.shape[-1] for part in x.inputs], axis=0)
    return Affine(tuple(Term(skip_no_ops(part), block) for part, block in zip(x.inputs, blocks)))


def columns_of(whole: Affine, value: IrValue) -> Affine | None:
    """The affine form of the slice `value`, given that of the tensor which it cuts, as `whole`.

    `(x @ W + b)[:, 4:8]` is `x @ W[:, 4:8] + b[4:8]`. None if another axis than the last is cut,
    or if a term has no weight to cut.
    """
    *leading_slices, columns = value["index"]
    width = value.inputs[0].shape[-1]
    cuts_another_axis = any(item != slice(None, None, 1) for item in leading_slices)
    if cuts_another_axis or columns.step != 1:
        return None
    terms = []
    for term in whole.terms:
        if term.weight is None or term.weight.shape[-1] != width:
            return None
        part = ir.slice_along(term.weight, -1, columns.start, columns.stop)
        terms.append(term._replace(weight=part))
    return Affine(tuple(terms), whole.offset)


def affine(value: IrValue) -> Affine:
    """The value as a sum of terms. What cannot be taken apart is one term, without a weight."""
    if _is_a_bias(value):
        return Affine((Term(source=None, weight=ir.reshape(value, (-1,))),))
    if isinstance(value.number, int | float):
        return Affine(offset=value.number)
    value = skip_no_ops(value)
    if value.op in ("add", "subtract"):
        first, second = map(affine, value.inputs)
        return first.plus(second if value.op == "add" else second.times(-1))
    if value.op == "negative":
        return affine(value.inputs[0]).times(-1)
    if value.op == "multiply":
        for x, other in either_order(value):
            if (factor := scalar(other)) is not None:
                return affine(x).times(factor)
    if value.op == "true_divide":
        x, denominator = value.inputs
        if divisor := scalar(denominator):
            return affine(x).times(1 / divisor)
    if value.op == "matmul":
        x, matrix = value.inputs
        if matrix.rank == 2 and _is_a_weight(matrix):
            return _product(x, matrix)
    if value.op == "getitem" and (columns := columns_of(affine(value.inputs[0]), value)):
        return columns
    return Affine((Term(source=value, weight=None),))
