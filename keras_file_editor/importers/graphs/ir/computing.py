"""The operations that compute. On constants and sizes, each gives its result at once."""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....base import limits
from ....model import elementwise
from ....ops.sizes import UnsupportedError
from ....ops.tables import ELEMENTWISE
from ....runtime.keras_internals import to_numpy
from ....tensors.tensor import as_dtype
from . import dims
from .dims import Dim, Formula
from .graph import IrGraph, IrValue, has_sizes
from .rearranging import (
    arange,
    arange_along,
    broadcast_shapes,
    entry,
    expand_dims,
    full,
    reshape,
    squeeze,
    take,
    with_rank,
)

# These work element by element too, and have settings or three operands.
WITH_SETTINGS = ("cast", "where", "clip", "gelu", "leaky_relu", "mish", "prelu")
ELEMENTWISE_OPS = (*elementwise.BY_NAME, *WITH_SETTINGS)
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "all", "any", "argmax", "argmin")
ALONG_AN_AXIS = ("softmax", "log_softmax")


def _compared(is_true: Callable[[Dim], bool], is_false: Callable[[Dim], bool]) -> Any:
    """A comparison of two sizes, from what is certain of their difference."""

    def compare(first: Dim, second: Dim) -> bool:
        if not is_true(first - second) and not is_false(first - second):
            raise UnsupportedError("only a run can compare these sizes")
        return is_true(first - second)

    return compare


def _is_positive(dim: Dim) -> bool:
    return dims.lowest(dim) > 0


def _is_never_zero(dim: Dim) -> bool:
    return _is_positive(dim) or _is_positive(-dim)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "where": lambda condition, first, second: first if condition else second,
    "equal": _compared(lambda d: d == 0, _is_never_zero),
    "not_equal": _compared(_is_never_zero, lambda d: d == 0),
    "greater": _compared(_is_positive, lambda d: _is_positive(1 - d)),
    "greater_equal": _compared(lambda d: _is_positive(d + 1), lambda d: _is_positive(-d)),
    "less": _compared(lambda d: _is_positive(-d), lambda d: _is_positive(d + 1)),
    "less_equal": _compared(lambda d: _is_positive(1 - d), _is_positive),
}


def _as_values(operands: Sequence[Any]) -> list[IrValue]:
    """A plain number takes the dtype of the last tensor."""
    like = [each for each in operands if isinstance(each, IrValue)][-1]
    return [x if isinstance(x, IrValue) else like.graph.constant(x, like.dtype) for x in operands]


def _folded(op: str, inputs: list[IrValue], dtype: str, settings: dict[str, Any]) -> IrValue | None:
    """The operation's result, if its operands are constants or sizes. Otherwise None."""
    graph = inputs[0].graph
    if all(each.is_constant for each in inputs):
        function = getattr(np, op, None) or ELEMENTWISE[op]
        with np.errstate(all="ignore"):
            result = function(*(each.array for each in inputs), *settings.values())
        value = graph.constant(np.asarray(to_numpy(result) if op not in dir(np) else result), dtype)
        trained = [each.weight for each in inputs if each.weight and each.weight.tensor.size > 1]
        made = graph.as_weight(value) if trained else None
        return graph.weight(replace(made, trains=trained[0].trains)) if made else value
    if op in _ON_SIZES and all(each.known is not None and not each.is_float for each in inputs):
        function = np.frompyfunc(_ON_SIZES[op], len(inputs), 1)
        try:
            return graph.constant(function(*(each.array.astype(object) for each in inputs)), dtype)
        except UnsupportedError:
            return None
    return None


def apply(op: str, *operands: Any, **settings: Any) -> IrValue:
    """Any operation that works element by element."""
    if op == "cast":
        return cast(operands[0], **settings)
    inputs = _as_values(operands)
    graph, record = inputs[0].graph, elementwise.BY_NAME.get(op)
    shape = broadcast_shapes(graph, *(each.shape for each in inputs))
    limits.check_tensor(shape)
    typed = inputs[1:] if op == "where" else inputs[:1] if op == "power" else inputs
    dtype = next((each.dtype for each in typed if each.known is None), typed[0].dtype)
    dtype = "bool" if record and record.gives_bool else dtype
    return _folded(op, inputs, dtype, settings) or graph.add(op, inputs, shape, dtype, **settings)


add = functools.partial(apply, "add")
subtract = functools.partial(apply, "subtract")
multiply = functools.partial(apply, "multiply")
where = functools.partial(apply, "where")


def divide(first: Any, second: Any) -> IrValue:
    """Whole numbers are divided towards zero, as in C: -7 by 2 gives -3."""
    x, y = _as_values([first, second])
    if x.is_float:
        return apply("true_divide", x, y)
    are_known = x.known is not None and y.known is not None
    if are_known and all(has_sizes(each.array) or np.all(each.array >= 0) for each in (x, y)):
        return apply("floor_divide", x, y)  # A size is never negative.
    signs = multiply(apply("sign", x), apply("sign", y))
    return multiply(signs, apply("floor_divide", apply("abs", x), apply("abs", y)))


def clip(x: IrValue, low: IrValue | float | None, high: IrValue | float | None) -> IrValue:
    numbers = [each.number if isinstance(each, IrValue) else each for each in (low, high)]
    if x.is_float and all(isinstance(each, int | float) for each in numbers):
        return apply("clip", x, x_min=numbers[0], x_max=numbers[1])
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def cast(x: IrValue, dtype: str) -> IrValue:
    if x.dtype == dtype:
        return x
    if x.weight and x.weight.is_constant and "float" in dtype:  # A weight stays a weight.
        return x.graph.weight(x.weight.as_dtype(dtype))
    if x.is_constant:
        return x.graph.constant(x.array.astype(as_dtype(dtype)), dtype)
    holds_free_sizes = x.known is not None  # Such as the batch's. They stay formulas.
    if holds_free_sizes and dtype in ("int32", "int64"):
        return x.graph.constant(x.known, dtype)
    if dtype in ("int32", "int64") and (sizes := _sizes_computed_in_floats(x)) is not None:
        return cast(sizes, dtype)
    return x.graph.add("cast", [x], x.shape, dtype, dtype=dtype)


def _as_fraction(x: IrValue) -> tuple[np.ndarray, np.ndarray] | None:
    """(numerators, denominators) for floats made of sizes and of halves, quarters and such."""
    if x.op == "cast" and x.inputs[0].known is not None:
        return x.inputs[0].array.astype(object), np.ones((), object)
    if x.is_constant and x.is_float and np.all(x.array * 1024 % 1 == 0):
        return (x.array * 1024).astype("int64").astype(object), np.full((), 1024, object)
    parts = [_as_fraction(each) for each in x.inputs] if x.op in ("multiply", "true_divide") else []
    if len(parts) != 2 or parts[0] is None or parts[1] is None:
        return None
    (top, bottom), second = parts[0], parts[1] if x.op == "multiply" else parts[1][::-1]
    return top * second[0], bottom * second[1]


def _sizes_computed_in_floats(x: IrValue) -> IrValue | None:
    """`int(height * 0.5)` is `height // 2`, and so still a size."""
    rounds_up = x.op == "ceil"
    fraction = _as_fraction(x.inputs[0] if x.op in ("floor", "ceil") else x)
    if fraction is None:
        return None
    top, bottom = fraction
    if any(dims.lowest(each) < 0 for each in (*np.ravel(top), *np.ravel(bottom))):
        return None  # Below 0, a cast rounds the other way than `//` does.
    return x.graph.constant((top + bottom - 1 if rounds_up else top) // bottom, "int32")


def reduce(op: str, x: IrValue, axes: Sequence[int], keepdims: bool = True) -> IrValue:
    """The node itself always keeps the axes, so that patterns see one form."""
    if not x.rank or not axes:
        return x
    axes = tuple(sorted({axis % x.rank for axis in axes}))
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    dtype = "int32" if op.startswith("arg") else x.dtype
    if x.known is not None and shape == x.shape and op in ("max", "min"):
        result = x
    elif x.is_constant or (x.known is not None and op in ("prod", "sum")):
        along = axes[0] if op.startswith("arg") else axes
        result = x.graph.constant(getattr(np, op)(x.array, along, keepdims=True), dtype)
    else:
        result = x.graph.add(op, [x], shape, dtype, axes=axes, keepdims=True)
    return result if keepdims else squeeze(result, axes)


def along_axis(op: str, x: IrValue, axis: int) -> IrValue:
    return x.graph.add(op, [x], x.shape, x.dtype, axis=axis % x.rank)


def matmul(first: IrValue, second: IrValue) -> IrValue:
    """As in NumPy, a vector counts as a matrix of one row, or of one column."""
    if first.rank == 1:
        return squeeze(matmul(expand_dims(first, 0), second), [-2 if second.rank > 1 else -1])
    if second.rank == 1:
        return squeeze(matmul(first, expand_dims(second, 1)), [-1])
    first.graph.same_size(first.shape[-1], second.shape[-2])
    leading = broadcast_shapes(first.graph, first.shape[:-2], second.shape[:-2])
    shape = (*leading, first.shape[-2], second.shape[-1])
    if first.is_constant and second.is_constant:
        limits.check_tensor(shape)
        return first.graph.constant(first.array @ second.array, first.dtype)
    return first.graph.add("matmul", [first, second], shape, first.dtype)


def _spelled_out(equation: str, inputs: Sequence[IrValue]) -> tuple[list[str], str]:
    """(each operand's letters, the result's), with letters for the dots."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = left.split(",")
    if not arrow:
        once = (letter for letter in sorted(left) if letter.isalpha() and left.count(letter) == 1)
        right = "..." * ("..." in left) + "".join(once)
    counts = [x.rank - len(letters.replace("...", "")) for x, letters in zip(inputs, operands)]
    spare = [letter for letter in "zyxwvutsrqponmlkZYXWVU" if letter not in equation][: max(counts)]
    spelled = [
        letters.replace("...", "".join(spare[len(spare) - count :]))
        for letters, count in zip(operands, counts)
    ]
    return spelled, right.replace("...", "".join(spare))


def einsum(*inputs: IrValue, equation: str) -> IrValue:
    """Each letter's size comes from the operands, and the result's letters give its shape."""
    operands, result = _spelled_out(equation, inputs)
    graph = inputs[0].graph
    sizes: dict[str, Dim] = {}
    for x, letters in zip(inputs, operands, strict=True):
        for letter, dim in zip(letters, x.shape, strict=True):
            (sizes[letter],) = broadcast_shapes(graph, (sizes.get(letter, 1),), (dim,))
    shape, equation = [sizes[letter] for letter in result], f"{','.join(operands)}->{result}"
    # `keras.ops.einsum` infers a shape only from lower-case letters, so `AB,Bc` becomes `ab,bc`.
    equation = equation.translate(str.maketrans(dict(zip(sizes, string.ascii_lowercase))))
    return graph.add("einsum", inputs, shape, inputs[0].dtype, equation=equation)


def counting(start: IrValue, stop: IrValue, step: IrValue) -> IrValue:
    """`range(start, stop, step)`, whose bounds may be sizes."""
    graph, dtype = start.graph, start.dtype
    if start.is_constant and stop.is_constant:
        limits.check_tensor((int(abs((stop.number - start.number) / step.array.item())),))
        return graph.constant(np.arange(start.number, stop.number, step.number), dtype)
    first, end = (
        (each.inputs[0] if each.op == "cast" else each).array.item() for each in (start, stop)
    )
    stride = step.array.item()
    if any(not isinstance(each, Formula) and each % 1 for each in (first, end, stride)):
        raise UnsupportedError("it counts to a free size, but not in whole numbers")
    first, end = (n if isinstance(n, Formula) else int(n) for n in (first, end))
    stride = int(dims.fixed([stride])[0])
    count = (end - first + stride - (1 if stride > 0 else -1)) // stride
    counted = arange(graph, count)
    counted = counted if stride == 1 else multiply(counted, stride)
    counted = counted if first == 0 else add(counted, first)
    return cast(counted, dtype) if start.is_float else counted


def take_places(x: IrValue, places: Sequence[IrValue]) -> IrValue:
    """`x[places[0], places[1]]`: the leading axes become one, and the places one number."""
    flat = places[0]
    for size, place in zip(x.shape[1:], places[1:]):
        flat = add(multiply(flat, size), place)
    rows = reshape(x, (dims.product_of(x.shape[: len(places)]), *x.shape[len(places) :]))
    return take(rows, flat, 0)


def take_along_axis(x: IrValue, indices: IrValue, axis: int) -> IrValue:
    if x.number is not None:
        return full(x.graph, indices.shape, x.number, x.dtype)
    places = [arange_along(x.graph, dim, n, x.rank) for n, dim in enumerate(indices.shape)]
    places[axis] = indices
    return take_places(x, places)


def batch_places(graph: IrGraph, shape: Sequence[Dim], rank: int) -> list[IrValue]:
    """For a gather within each sample: the number of the sample along each of these axes."""
    return [arange_along(graph, dim, axis, rank) for axis, dim in enumerate(shape)]


def diagonal_offsets(x: IrValue) -> IrValue:
    """For the last two axes, by how much each entry lies to the right of the diagonal."""
    rows, columns = (arange_along(x.graph, x.shape[axis], axis, 2) for axis in (-2, -1))
    return subtract(columns, rows)


def one_hot(indices: IrValue, depth: Dim, on: IrValue, off: IrValue) -> IrValue:
    """Along a new last axis."""
    classes = with_rank(arange(indices.graph, depth), indices.rank + 1)
    is_hot = apply("equal", expand_dims(indices, -1), classes)
    return cast(is_hot, on.dtype) if (on.number, off.number) == (1, 0) else where(is_hot, on, off)


def coordinates_in(indices: IrValue) -> list[IrValue]:
    """The entries along the last axis. Each is a place along one axis of another tensor."""
    is_stacked = indices.op == "concatenate" and len(indices.inputs) == indices.shape[-1]
    if is_stacked and indices["axis"] == indices.rank - 1:
        return [squeeze(part, [-1]) for part in indices.inputs]
    (count,) = dims.fixed(indices.shape[-1:])
    return [squeeze(entry(indices, -1, place), [-1]) for place in range(count)]
