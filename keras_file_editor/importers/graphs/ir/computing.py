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
    common_dtype,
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
_DENOMINATOR = 1024  # A float that multiplies a size is read as a fraction over this.


def _compared(is_true: Callable[[Dim], bool], is_false: Callable[[Dim], bool]) -> Any:
    """Makes a function that compares two sizes, and raises if only a run can tell the answer.

    `is_true` and `is_false` get `first - second`, and say whether that answer is certain.
    """

    def compare(first: Dim, second: Dim) -> bool:
        difference = first - second
        if is_true(difference):
            return True
        if is_false(difference):
            return False
        raise UnsupportedError("only a run can compare these sizes")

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
    """The operands, with each plain number as a constant of the last tensor's dtype."""
    last_tensor = [x for x in operands if isinstance(x, IrValue)][-1]
    graph, dtype = last_tensor.graph, last_tensor.dtype
    return [x if isinstance(x, IrValue) else graph.constant(x, dtype) for x in operands]


def _folded_constants(
    op: str, inputs: list[IrValue], dtype: str, settings: dict[str, Any]
) -> IrValue:
    """Computes the operation now. If an operand is a weight, and no scalar, so is the result."""
    graph = inputs[0].graph
    numpy_function = getattr(np, op, None)  # NumPy lacks some, such as `relu`. Keras does those.
    function = numpy_function or ELEMENTWISE[op]
    with np.errstate(all="ignore"):
        result = function(*(x.array for x in inputs), *settings.values())
    constant = graph.constant(np.asarray(result if numpy_function else to_numpy(result)), dtype)
    input_weights = [x.weight for x in inputs if x.weight and x.weight.tensor.size > 1]
    if input_weights and (weight := graph.as_weight(constant)):
        return graph.weight(replace(weight, trains=input_weights[0].trains))
    return constant


def _folded(op: str, inputs: list[IrValue], dtype: str, settings: dict[str, Any]) -> IrValue | None:
    """The operation's result, if its operands are constants or sizes. Otherwise None."""
    if all(x.is_constant for x in inputs):
        return _folded_constants(op, inputs, dtype, settings)
    if op in _ON_SIZES and all(x.known is not None and not x.is_float for x in inputs):
        on_each_element = np.frompyfunc(_ON_SIZES[op], len(inputs), 1)
        try:
            sizes = on_each_element(*(x.array.astype(object) for x in inputs))
            return inputs[0].graph.constant(sizes, dtype)
        except UnsupportedError:  # Only a run can tell, as for `batch > 4`.
            return None
    return None


def _result_dtype(op: str, inputs: list[IrValue]) -> str:
    record = elementwise.BY_NAME.get(op)
    if record and record.gives_bool:
        return "bool"
    if op == "power":
        base = inputs[0]
        return base.dtype
    if op == "where":
        _condition, *choices = inputs
        return common_dtype(choices)
    return common_dtype(inputs)


def apply(op: str, *operands: Any, **settings: Any) -> IrValue:
    """Applies an operation that works element by element. An operand may be a plain number."""
    if op == "cast":
        return cast(operands[0], **settings)
    inputs = _as_values(operands)
    graph = inputs[0].graph
    shape = broadcast_shapes(graph, *(x.shape for x in inputs))
    limits.check_tensor(shape)
    dtype = _result_dtype(op, inputs)
    return _folded(op, inputs, dtype, settings) or graph.add(op, inputs, shape, dtype, **settings)


add = functools.partial(apply, "add")
subtract = functools.partial(apply, "subtract")
multiply = functools.partial(apply, "multiply")
where = functools.partial(apply, "where")


def _has_no_negatives(array: np.ndarray) -> bool:
    return has_sizes(array) or bool(np.all(array >= 0))  # A size is never negative.


def divide(first: Any, second: Any) -> IrValue:
    """`first / second`. Whole numbers are divided towards zero, as in C: -7 by 2 gives -3."""
    x, y = _as_values([first, second])
    if x.is_float:
        return apply("true_divide", x, y)
    are_known = x.known is not None and y.known is not None
    if are_known and _has_no_negatives(x.array) and _has_no_negatives(y.array):
        return apply("floor_divide", x, y)  # Rounding down is then rounding towards zero.
    signs = multiply(apply("sign", x), apply("sign", y))
    return multiply(signs, apply("floor_divide", apply("abs", x), apply("abs", y)))


def clip(x: IrValue, low: IrValue | float | None, high: IrValue | float | None) -> IrValue:
    """Limits `x` to the bounds that are given. Only floats between two numbers give a `clip`."""
    x_min = low.number if isinstance(low, IrValue) else low
    x_max = high.number if isinstance(high, IrValue) else high
    if x.is_float and isinstance(x_min, int | float) and isinstance(x_max, int | float):
        return apply("clip", x, x_min=x_min, x_max=x_max)
    if low is not None:
        x = apply("maximum", x, low)
    if high is not None:
        x = apply("minimum", x, high)
    return x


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
    """Returns (numerators, denominators), if `x` only multiplies and divides sizes and constants.

    Each constant must be a multiple of 1/1024. `float(height) * 0.5` gives (512 * height, 1024).
    """
    # The arrays hold objects, so that they can be multiplied by formulas.
    if x.op == "cast" and x.inputs[0].known is not None:  # Such as `float(height)`.
        return x.inputs[0].array.astype(object), np.ones((), object)
    if x.is_constant and x.is_float:
        numerators = x.array * _DENOMINATOR
        if np.all(numerators % 1 == 0):
            return numerators.astype("int64").astype(object), np.full((), _DENOMINATOR, object)
    if x.op not in ("multiply", "true_divide"):
        return None
    left, right = map(_as_fraction, x.inputs)
    if left is None or right is None:
        return None
    (left_top, left_bottom), (right_top, right_bottom) = left, right
    if x.op == "multiply":
        return left_top * right_top, left_bottom * right_bottom
    return left_top * right_bottom, left_bottom * right_top


def _sizes_computed_in_floats(x: IrValue) -> IrValue | None:
    """`int(x)` as formulas in the free sizes, or None: `int(height * 0.5)` is `height // 2`."""
    fraction = _as_fraction(x.inputs[0] if x.op in ("floor", "ceil") else x)
    if fraction is None:
        return None
    top, bottom = fraction
    if any(dims.lowest(dim) < 0 for dim in (*np.ravel(top), *np.ravel(bottom))):
        return None  # Below 0, a cast rounds the other way than `//` does.
    if x.op == "ceil":
        return x.graph.constant((top + bottom - 1) // bottom, "int32")
    return x.graph.constant(top // bottom, "int32")


def reduce(op: str, x: IrValue, axes: Sequence[int], keepdims: bool = True) -> IrValue:
    """Applies one of the `REDUCTIONS` over these axes.

    The node itself always keeps the axes, so that patterns see one form. A reshape drops them.
    """
    if not x.rank and op.startswith("arg"):
        return x.graph.constant(0, "int32")
    if not x.rank or not axes:
        return x
    axes = tuple(sorted({axis % x.rank for axis in axes}))
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    dtype = "int32" if op.startswith("arg") else x.dtype
    is_known = x.known is not None  # Its elements may then be free sizes, as in a shape.
    if is_known and shape == x.shape and op in ("max", "min"):
        result = x  # Each of the axes has a single element.
    elif x.is_constant or (is_known and op in ("prod", "sum")):  # Free sizes add and multiply.
        along = axes[0] if op.startswith("arg") else axes  # `argmax` and `argmin` take one axis.
        result = x.graph.constant(getattr(np, op)(x.array, along, keepdims=True), dtype)
    else:
        result = x.graph.add(op, [x], shape, dtype, axes=axes, keepdims=True)
    return result if keepdims else squeeze(result, axes)


def along_axis(op: str, x: IrValue, axis: int) -> IrValue:
    """Applies `softmax` or `log_softmax`."""
    return x.graph.add(op, [x], x.shape, x.dtype, axis=axis % x.rank)


def matmul(first: IrValue, second: IrValue) -> IrValue:
    """`first @ second`. As in NumPy, a vector counts as a matrix of one row, or of one column."""
    if first.rank == 1:
        row_axis = -2 if second.rank > 1 else -1  # With a vector, the product has no column axis.
        return squeeze(matmul(expand_dims(first, 0), second), [row_axis])
    if second.rank == 1:
        return squeeze(matmul(first, expand_dims(second, 1)), [-1])
    first.graph.same_size(first.shape[-1], second.shape[-2])  # It may show two sizes to be equal.
    leading = broadcast_shapes(first.graph, first.shape[:-2], second.shape[:-2])
    shape = (*leading, first.shape[-2], second.shape[-1])
    if first.is_constant and second.is_constant:
        limits.check_tensor(shape)
        return first.graph.constant(first.array @ second.array, first.dtype)
    return first.graph.add("matmul", [first, second], shape, first.dtype)


def _implicit_result(subscripts: str) -> str:
    """The result of an einsum without `->`: any dots, then the letters that occur once, sorted."""
    dots = "..." if "..." in subscripts else ""
    letters = [letter for letter in sorted(subscripts) if letter.isalpha()]
    return dots + "".join(letter for letter in letters if subscripts.count(letter) == 1)


def _spelled_out(equation: str, inputs: Sequence[IrValue]) -> tuple[list[str], str]:
    """Returns (each operand's letters, the result's), with unused letters in place of the dots.

    For ranks 4 and 2, "...a,ab->...b" gives (["zyxa", "ab"], "zyxb").
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = left.split(",")
    result = right if arrow else _implicit_result(left)
    # For each operand, how many axes its dots stand for.
    dotted_ranks = [
        x.rank - len(letters.replace("...", "")) for x, letters in zip(inputs, operands)
    ]
    unused = "".join(letter for letter in "zyxwvutsrqponmlkZYXWVU" if letter not in equation)
    for_dots = unused[: max(dotted_ranks)]
    # An operand with fewer such axes gets the last letters, as in broadcasting.
    spelled_operands = [
        letters.replace("...", for_dots[len(for_dots) - rank :])
        for letters, rank in zip(operands, dotted_ranks)
    ]
    return spelled_operands, result.replace("...", for_dots)


def einsum(*inputs: IrValue, equation: str) -> IrValue:
    """Adds an einsum, whose equation is rewritten without dots and in lower-case letters."""
    operands, result = _spelled_out(equation, inputs)
    graph = inputs[0].graph
    sizes: dict[str, Dim] = {}
    for x, letters in zip(inputs, operands, strict=True):
        for letter, dim in zip(letters, x.shape, strict=True):
            size_so_far = sizes.get(letter, 1)
            (sizes[letter],) = broadcast_shapes(graph, (size_so_far,), (dim,))
    shape = [sizes[letter] for letter in result]
    # `keras.ops.einsum` infers a shape only from lower-case letters, so `AB,Bc` becomes `ab,bc`.
    to_lower_case = str.maketrans(dict(zip(sizes, string.ascii_lowercase)))
    rewritten = f"{','.join(operands)}->{result}".translate(to_lower_case)
    return graph.add("einsum", inputs, shape, inputs[0].dtype, equation=rewritten)


def _whole_bounds(start: IrValue, stop: IrValue, step: IrValue) -> list[Dim]:
    """The three arguments of a range as whole numbers or sizes. Raises for a fraction."""
    # A range of floats gets a free size as `cast(size)`, so read the size from before the cast.
    uncast = [bound.inputs[0] if bound.op == "cast" else bound for bound in (start, stop)]
    numbers = [value.array.item() for value in (*uncast, step)]
    if any(not isinstance(number, Formula) and number % 1 != 0 for number in numbers):
        raise UnsupportedError("it counts to a free size, but not in whole numbers")
    return [number if isinstance(number, Formula) else int(number) for number in numbers]


def counting(start: IrValue, stop: IrValue, step: IrValue) -> IrValue:
    """`range(start, stop, step)`, whose bounds may be sizes."""
    graph, dtype = start.graph, start.dtype
    if start.is_constant and stop.is_constant:
        length = int(abs((stop.number - start.number) / step.array.item()))
        limits.check_tensor((length,))
        return graph.constant(np.arange(start.number, stop.number, step.number), dtype)
    begin, end, increment = _whole_bounds(start, stop, step)
    (stride,) = dims.fixed([increment])  # It raises if the step is a free size.
    direction = 1 if stride > 0 else -1
    count = (end - begin + stride - direction) // stride  # It is rounded up.
    numbers = arange(graph, count)
    if stride != 1:
        numbers = multiply(numbers, stride)
    if begin != 0:
        numbers = add(numbers, begin)
    return cast(numbers, dtype) if start.is_float else numbers


def flat_index(places: Sequence[IrValue], shape: Sequence[Dim]) -> IrValue:
    """One index for several leading axes of `shape`, once flattened: `row * columns + column`."""
    index = places[0]
    for size, place in zip(shape[1:], places[1:]):
        index = add(multiply(index, size), place)
    return index


def take_places(x: IrValue, places: Sequence[IrValue]) -> IrValue:
    """`x[places[0], places[1], ...]`, as one `take` from `x` with those axes flattened."""
    index = flat_index(places, x.shape)
    indexed_sizes, other_sizes = x.shape[: len(places)], x.shape[len(places) :]
    rows = reshape(x, (dims.product_of(indexed_sizes), *other_sizes))
    return take(rows, index, 0)


def take_along_axis(x: IrValue, indices: IrValue, axis: int) -> IrValue:
    """As `np.take_along_axis`. For axis 1 of a matrix, `result[i, j]` is `x[i, indices[i, j]]`."""
    if x.number is not None:  # All its elements are the same.
        return full(x.graph, indices.shape, x.number, x.dtype)
    places = [arange_along(x.graph, dim, n, x.rank) for n, dim in enumerate(indices.shape)]
    places[axis] = indices
    return take_places(x, places)


def batch_places(graph: IrGraph, shape: Sequence[Dim], rank: int) -> list[IrValue]:
    """Indices that count along each leading axis, for a gather within each sample.

    For the shape (2, 3) and rank 3, they have the shapes (2, 1, 1) and (1, 3, 1).
    """
    return [arange_along(graph, dim, axis, rank) for axis, dim in enumerate(shape)]


def diagonal_offsets(x: IrValue) -> IrValue:
    """For the last two axes, by how much each entry lies to the right of the diagonal."""
    rows, columns = (arange_along(x.graph, x.shape[axis], axis, rank=2) for axis in (-2, -1))
    return subtract(columns, rows)


def one_hot(indices: IrValue, depth: Dim, on: IrValue, off: IrValue) -> IrValue:
    """Adds a last axis of size `depth`, which holds `on` at each index and `off` elsewhere."""
    classes = with_rank(arange(indices.graph, depth), indices.rank + 1)
    is_hot = apply("equal", expand_dims(indices, -1), classes)
    return cast(is_hot, on.dtype) if (on.number, off.number) == (1, 0) else where(is_hot, on, off)


def coordinates_in(indices: IrValue) -> list[IrValue]:
    """Unstacks the last axis: indices of shape (n, 2) give the n rows and the n columns."""
    # If the coordinates have only just been stacked, take them from before that.
    is_stacked = indices.op == "concatenate" and len(indices.inputs) == indices.shape[-1]
    if is_stacked and indices["axis"] == indices.rank - 1:
        return [squeeze(part, [-1]) for part in indices.inputs]
    (count,) = dims.fixed(indices.shape[-1:])
    return [squeeze(entry(indices, -1, place), [-1]) for place in range(count)]
