"""ONNX's arithmetic, activations, reductions and normalizations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....model import elementwise
from ....model.trace import TracedOp
from ....ops import creating
from ....ops.handlers import Handlers
from ....ops.operands import keras_ops
from ....ops.sizes import UnsupportedError
from ....ops.tables import TENSORFLOW
from .. import ir
from ..ir import IrValue
from ..rules import either_order
from .onnx_arguments import channels_first, channels_last, float_attribute, list_argument

HANDLERS = Handlers()
_BY_ONNX_NAME = {record.onnx: record.name for record in elementwise.BY_NAME.values() if record.onnx}
_SMALLEST_SQUARE = 1e-37  # Just above the smallest normal float32.
_LOWEST_FLOAT = float(np.finfo("float32").min)
_LARGEST_EPSILON = 2e-5
_SELU_ALPHA_AND_GAMMA = (1.673263, 1.050701)
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add", "Mean": "add"}


@HANDLERS.handles("Absent", "Identity")
def _unchanged(op: TracedOp, x: Any = None) -> Any:
    """Passes `x` on. An Absent stands for an optional input that is left out, and gives None."""
    return x


@HANDLERS.handles(*_BY_ONNX_NAME.keys() - {"Add", "Less", "Div", "Pow", *_VARIADIC})
def _elementwise(op: TracedOp, *inputs: IrValue) -> IrValue:
    return ir.apply(_BY_ONNX_NAME[op.type], *inputs)


@HANDLERS.handles(*_VARIADIC)
def _variadic(op: TracedOp, *inputs: IrValue) -> IrValue:
    result = functools.reduce(functools.partial(ir.apply, _VARIADIC[op.type]), inputs)
    return ir.divide(result, len(inputs)) if op.type == "Mean" else result


def _has_a_number_in_its_sum(x: IrValue) -> bool:
    is_a_sum = x.op in ("add", "subtract") and x.depends_on_inputs
    return is_a_sum and any(operand.number for operand in x.inputs)


def _gated(x: IrValue) -> Iterator[tuple[IrValue, IrValue]]:
    """Yields (condition, value) for each way to read `x` as `cast(condition) * value`."""
    for gate, value in either_order(x) if x.op == "multiply" else ():
        if gate.op == "cast" and gate.inputs[0].dtype == "bool":
            yield gate.inputs[0], value


def _as_a_choice(x: IrValue, y: IrValue) -> IrValue | None:
    """tf2onnx writes `where(c, a, b)` as `cast(c) * a + cast(not c) * b`, as in a masked loop."""
    for (condition, if_true), (opposite, if_false) in itertools.product(_gated(x), _gated(y)):
        if opposite.op == "logical_not" and opposite.inputs[0] is condition:
            return ir.where(condition, if_true, if_false)
    return None


@HANDLERS.handles("Add")
def _add(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    """Adds, and keeps an epsilon from being rounded away.

    XLA and TensorFlow compile `(1 - p) + 1e-8` as `(1 + 1e-8) - p`, which is 0 for `p = 1`. A
    `maximum` that changes no number keeps them from regrouping the sum.
    """
    for total, epsilon in (x, y), (y, x):
        is_tiny = isinstance(epsilon.number, float) and 0 < epsilon.number <= _LARGEST_EPSILON
        if is_tiny and total.dtype == "float32" and _has_a_number_in_its_sum(total):
            return ir.add(ir.apply("maximum", total, _LOWEST_FLOAT), epsilon)
    return _as_a_choice(x, y) or ir.add(x, y)


def _as_a_size(x: IrValue) -> IrValue | None:
    """The size that `x` has as a float, or a whole float constant as an integer. Else None."""
    if x.op == "cast" and not x.inputs[0].is_float and x.inputs[0].known is not None:
        return ir.cast(x.inputs[0], "int32")
    if x.is_constant and x.rank == 0 and isinstance(x.number, float) and x.number.is_integer():
        return x.graph.constant(int(x.number), "int32") if abs(x.number) < 2**24 else None
    return None


@HANDLERS.handles("Less")
def _less(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    """tf2onnx compares a loop's counter with its limit in floats, which would hide both."""
    x_size, y_size = _as_a_size(x), _as_a_size(y)
    return ir.apply("less", x_size, y_size) if x_size and y_size else ir.apply("less", x, y)


@HANDLERS.handles("Div")
def _divide(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    return ir.divide(x, y)


@HANDLERS.handles("Pow")
def _power(op: TracedOp, x: IrValue, exponent: IrValue) -> IrValue:
    """`x ** exponent`, in the dtype of `x`. Integers to a float's power are computed in floats."""
    dtype = exponent.dtype if exponent.is_float and not x.is_float else x.dtype
    return ir.cast(ir.apply("power", ir.cast(x, dtype), ir.cast(exponent, dtype)), x.dtype)


@HANDLERS.handles("Mod")
def _remainder(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    """With `fmod`, the result has the sign of `x`, as in C."""
    if not op.attributes.get("fmod"):
        return ir.apply("mod", x, y)
    return ir.multiply(ir.apply("sign", x), ir.apply("mod", ir.apply("abs", x), ir.apply("abs", y)))


@HANDLERS.handles("IsInf")
def _is_infinite(op: TracedOp, x: IrValue) -> IrValue:
    tests = []
    for flag, infinity in ("detect_positive", math.inf), ("detect_negative", -math.inf):
        if op.attributes.get(flag, True):
            tests.append(ir.apply("equal", x, infinity))
    return functools.reduce(functools.partial(ir.apply, "logical_or"), tests)


@HANDLERS.handles("Where")
def _where(op: TracedOp, condition: IrValue, x: IrValue, y: IrValue) -> IrValue:
    return ir.where(condition, x, y)


@HANDLERS.handles("Cast", "CastLike")
def _cast(op: TracedOp, x: IrValue, like: IrValue | None = None) -> IrValue:
    return ir.cast(x, like.dtype if like else op.dtypes[0])


@HANDLERS.handles("Clip")
def _clip(op: TracedOp, x: IrValue, low: Any = None, high: Any = None) -> IrValue:
    """The bounds are inputs, or before opset 11 attributes. Either may be missing."""
    return ir.clip(x, low or op.attributes.get("min"), high or op.attributes.get("max"))


@HANDLERS.handles("Dropout")
def _dropout(
    op: TracedOp, x: IrValue, ratio: IrValue | None = None, is_training: IrValue | None = None
) -> IrValue:
    """Becomes a Dropout layer, so the model trains as it did. A weight or constant gets none."""
    rate = ratio.array.item() if ratio else op.attributes.get("ratio", 0.5)
    if is_training and is_training.array.item() and rate:
        raise UnsupportedError("it drops at random in predictions too. Export it after `eval()`")
    if rate and not x.depends_on_inputs:
        x.graph.notes.append("A dropout on a weight is left out, since it is no layer in Keras.")
    return ir.dropout(x, rate) if rate and x.depends_on_inputs else x


@HANDLERS.handles("RandomNormalLike")
def _random_normal(op: TracedOp, x: IrValue) -> IrValue:
    zeros = ir.full(x.graph, x.shape, 0, x.dtype)  # They only give the draw its shape.
    (drawn,) = ir.call(creating.standard_normal, zeros, result=(x.shape, x.dtype))
    scale, mean = float_attribute(op, "scale", 1), float_attribute(op, "mean", 0)
    return ir.add(ir.multiply(drawn, scale), mean)


# Activations


@HANDLERS.handles("Elu", "Celu", "Selu")
def _exponential_unit(op: TracedOp, x: IrValue) -> IrValue:
    """`gamma * (relu(x) + alpha * expm1(min(x, 0)))`, unless Keras has it as an activation."""
    default_alpha, default_gamma = _SELU_ALPHA_AND_GAMMA if op.type == "Selu" else (1, 1)
    alpha = float_attribute(op, "alpha", default_alpha)
    gamma = float_attribute(op, "gamma", default_gamma)
    if alpha == default_alpha and gamma == default_gamma:
        return ir.apply("selu" if op.type == "Selu" else "elu", x)
    exponent = ir.apply("minimum", ir.divide(x, alpha) if op.type == "Celu" else x, 0)
    negative_part = ir.multiply(ir.apply("expm1", exponent), alpha)
    return ir.multiply(ir.add(ir.apply("relu", x), negative_part), gamma)


@HANDLERS.handles("HardSigmoid")
def _hard_sigmoid(op: TracedOp, x: IrValue) -> IrValue:
    slope, offset = float_attribute(op, "alpha", 0.2), float_attribute(op, "beta", 0.5)
    return ir.clip(ir.add(ir.multiply(x, slope), offset), 0, 1)


@HANDLERS.handles("LeakyRelu")
def _leaky_relu(op: TracedOp, x: IrValue) -> IrValue:
    return ir.apply("leaky_relu", x, negative_slope=float_attribute(op, "alpha", 0.01))


@HANDLERS.handles("PRelu")
def _prelu(op: TracedOp, x: IrValue, slopes: IrValue) -> IrValue:
    return ir.apply("prelu", x, slopes)


@HANDLERS.handles("Gelu")
def _gelu(op: TracedOp, x: IrValue) -> IrValue:
    return ir.apply("gelu", x, approximate=op.attributes.get("approximate") == "tanh")


@HANDLERS.handles("Mish")
def _mish(op: TracedOp, x: IrValue) -> IrValue:
    return ir.apply("mish", x)


@HANDLERS.handles("Swish")
def _swish(op: TracedOp, x: IrValue) -> IrValue:
    return ir.multiply(x, ir.apply("sigmoid", ir.multiply(x, float_attribute(op, "alpha", 1))))


@HANDLERS.handles("ThresholdedRelu")
def _thresholded_relu(op: TracedOp, x: IrValue) -> IrValue:
    is_above = ir.apply("greater", x, op.attributes.get("alpha", 1.0))
    return ir.where(is_above, x, x.graph.constant(0, x.dtype))


@HANDLERS.handles("Softmax", "LogSoftmax")
def _softmax(op: TracedOp, x: IrValue) -> IrValue:
    """Before opset 13, a softmax flattens its axis and all later ones, and works along that."""
    name = "softmax" if op.type == "Softmax" else "log_softmax"
    if op.attributes["opset"] >= 13:
        return ir.along_axis(name, x, op.attributes.get("axis", -1) % x.rank)
    axis = op.attributes.get("axis", 1) % x.rank
    flattened = ir.reshape(x, (*x.shape[:axis], ir.dims.product_of(x.shape[axis:])))
    return ir.reshape(ir.along_axis(name, flattened, axis), x.shape)


# Products and reductions


@HANDLERS.handles("MatMul")
def _matmul(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    return ir.matmul(x, y)


@HANDLERS.handles("Gemm")
def _gemm(op: TracedOp, x: IrValue, y: IrValue, bias: IrValue | None = None) -> IrValue:
    """`alpha * x @ y + beta * bias`, where either matrix may be given transposed."""
    x = ir.swap_last_axes(x) if op.attributes.get("transA") else x
    y = ir.swap_last_axes(y) if op.attributes.get("transB") else y
    alpha, beta = float_attribute(op, "alpha", 1), float_attribute(op, "beta", 1)
    product = ir.matmul(x, y) if alpha == 1 else ir.multiply(ir.matmul(x, y), alpha)
    if bias is None or beta == 0:
        return product
    return ir.add(product, bias if beta == 1 else ir.multiply(bias, beta))


@HANDLERS.handles("Einsum")
def _einsum(op: TracedOp, *inputs: IrValue) -> IrValue:
    return ir.einsum(*inputs, equation=op.attributes["equation"])


# For each: what comes before the reduction, the reduction, and what comes after it.
_REDUCTIONS = {
    **{f"Reduce{name.title()}": ("", name, "") for name in ("sum", "mean", "max", "min", "prod")},
    "ReduceL1": ("abs", "sum", ""),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceSumSquare": ("square", "sum", ""),
    "ReduceLogSum": ("", "sum", "log"),
    "ReduceLogSumExp": ("exp", "sum", "log"),
}


def _root_with_finite_gradient(squares: IrValue) -> IrValue:
    """`sqrt(squares)`. The plain root's gradient is infinite at 0, which turns weights to NaN."""
    root = ir.apply("sqrt", ir.apply("maximum", squares, _SMALLEST_SQUARE))
    return ir.multiply(root, ir.apply("sign", squares))  # The sign makes it exactly 0 at 0.


def _reduced(x: IrValue, axes: list[int], before: str, reduction: str, after: str) -> IrValue:
    """`after(reduction(before(x)))`, with the axes kept. `before` and `after` may be empty."""
    if x.dtype == "bool":
        reduction = {"max": "any", "min": "all"}[reduction]
    result = ir.reduce(reduction, ir.apply(before, x) if before else x, axes)
    if after == "sqrt" and result.depends_on_inputs and result.is_float:
        return _root_with_finite_gradient(result)
    return ir.apply(after, result) if after else result


@HANDLERS.handles(*_REDUCTIONS)
def _reduce(op: TracedOp, x: IrValue, given_axes: IrValue | None = None) -> IrValue:
    axes = list_argument(op, "axes", given_axes)
    before, reduction, after = _REDUCTIONS[op.type]
    if before and x.dtype == "float16":  # A sum of squares soon passes its largest number.
        return ir.cast(_reduce(op, ir.cast(x, "float32"), given_axes), x.dtype)
    if not axes and not op.attributes.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    if before == "exp":  # The largest element is taken out first, or `exp` might overflow.
        largest = ir.reduce("max", x, axes)
        shifted = ir.subtract(x, largest)
        result = ir.add(_reduced(shifted, axes, before, reduction, after), largest)
    else:
        result = _reduced(x, axes, before, reduction, after)
    if op.attributes.get("keepdims", 1) or x.rank == 0:  # A scalar has no axes to drop.
        return result
    return ir.squeeze(result, axes)


@HANDLERS.handles("ArgMax", "ArgMin")
def _place_of_extreme(op: TracedOp, x: IrValue) -> IrValue:
    """Keras gives the first of equal extremes. For the last, the axis is searched backwards."""
    axis, keepdims = op.attributes.get("axis", 0), bool(op.attributes.get("keepdims", 1))
    if not op.attributes.get("select_last_index"):
        return ir.reduce(op.type.lower(), x, [axis], keepdims)
    from_the_end = ir.reduce(op.type.lower(), ir.flip(x, axis), [axis], keepdims)
    return ir.subtract(x.shape[axis] - 1, from_the_end)


@HANDLERS.handles("CumSum")
def _cumulative_sum(op: TracedOp, x: IrValue, axis: IrValue) -> list[IrValue]:
    options = {key: bool(op.attributes.get(key)) for key in ("exclusive", "reverse")}
    function = functools.partial(TENSORFLOW["cumsum"], axis=axis.array.item() % x.rank, **options)
    return ir.call(function, x, result=(x.shape, x.dtype))


@HANDLERS.handles("TopK")
def _top_k(op: TracedOp, x: IrValue, count: IrValue | None = None) -> list[IrValue]:
    """Returns [values, indices]. The smallest of `x` are found as the largest of `-x`."""
    (k,) = ir.sizes_in(count) if count else [op.attributes["k"]]
    axis = op.attributes.get("axis", -1)
    sign = 1 if op.attributes.get("largest", 1) else -1
    scores = ir.move_axis(ir.multiply(x, sign), axis, -1)
    if isinstance(k, int):
        top_scores, indices = ir.call(lambda tensor: keras_ops().top_k(tensor, k), scores)
    elif k == scores.shape[-1]:  # It sorts a free axis, as for packed sequences.
        result = (scores.shape, "int32")
        (indices,) = ir.call(lambda tensor: keras_ops().argsort(-tensor), scores, result=result)
        top_scores = ir.take_along_axis(scores, indices, scores.rank - 1)
    else:
        raise UnsupportedError("it takes a number of entries that is only known when it runs")
    values = ir.multiply(top_scores, sign)
    return [ir.move_axis(values, -1, axis), ir.move_axis(indices, -1, axis)]


# Normalizations


def _scaled_and_shifted(y: IrValue, scale: IrValue, shift: IrValue | None) -> IrValue:
    y = ir.multiply(y, ir.cast(scale, y.dtype))
    return ir.add(y, ir.cast(shift, y.dtype)) if shift else y


@HANDLERS.handles("BatchNormalization")
def _batch_norm(
    op: TracedOp, x: IrValue, scale: IrValue, shift: IrValue, mean: IrValue, variance: IrValue
) -> IrValue:
    if not op.attributes.get("spatial", 1):
        raise UnsupportedError("it has statistics for each pixel")
    epsilon, momentum = float_attribute(op, "epsilon", 1e-5), float_attribute(op, "momentum", 0.9)
    if op.attributes.get("training_mode"):  # It takes the batch's own statistics.
        image, axes = channels_last(x), range(x.rank - 1)
        centred = ir.subtract(image, ir.reduce("mean", image, axes))
        batch_variance = ir.reduce("mean", ir.apply("square", centred), axes)
        normalized = ir.divide(centred, ir.apply("sqrt", ir.add(batch_variance, epsilon)))
    else:
        normalized = ir.batch_norm(channels_last(x), mean, variance, epsilon, momentum=momentum)
    if not op.attributes.get("affine", True):  # A module has said that those are ones and zeros.
        return channels_first(normalized)
    return channels_first(_scaled_and_shifted(normalized, scale, shift))


@HANDLERS.handles("LayerNormalization")
def _layer_norm(op: TracedOp, x: IrValue, scale: IrValue, shift: IrValue | None = None) -> IrValue:
    first_axis = op.attributes.get("axis", -1) % x.rank
    axes = tuple(range(first_axis, x.rank))
    # The file says that this is a LayerNormalization, so a reshape before it is no part of it.
    normalized = ir.standardize(x, axes, float_attribute(op, "epsilon", 1e-5), may_regroup=False)
    return _scaled_and_shifted(normalized, scale, shift)


@HANDLERS.handles("RMSNormalization")
def _rms_norm(op: TracedOp, x: IrValue, scale: IrValue) -> IrValue:
    first_axis = op.attributes.get("axis", -1) % x.rank
    axes = range(first_axis, x.rank)
    mean_square = ir.reduce("mean", ir.apply("square", x), axes)
    spread = ir.add(mean_square, float_attribute(op, "epsilon", 1e-5))
    return ir.multiply(ir.multiply(x, ir.apply("rsqrt", spread)), scale)


@HANDLERS.handles("InstanceNormalization", "GroupNormalization")
def _group_norm(op: TracedOp, x: IrValue, scale: IrValue, shift: IrValue) -> IrValue:
    """Both become a GroupNormalization. For an instance, each channel is a group of its own."""
    epsilon = float_attribute(op, "epsilon", 1e-5)
    (channels,) = ir.dims.fixed(scale.shape)
    groups = op.attributes.get("num_groups", channels)
    are_constant = scale.is_constant and shift.is_constant
    only_normalizes = are_constant and np.all(scale.array == 1) and not np.any(shift.array)
    if only_normalizes and x.op == "reshape" and op.type == "InstanceNormalization":
        # PyTorch writes a GroupNorm as an InstanceNormalization between two reshapes.
        within_a_group = tuple(range(2, x.rank))  # `x` is (batch, groups, ...).
        return ir.standardize(x, within_a_group, epsilon)
    with_fixed_channels = ir.reshape(x, (x.shape[0], channels, *x.shape[2:]))
    normalized = ir.group_norm(channels_last(with_fixed_channels), groups, epsilon)
    if only_normalizes:
        return channels_first(normalized)
    return channels_first(_scaled_and_shifted(normalized, scale, shift))


@HANDLERS.handles("LpNormalization")
def _unit_norm(op: TracedOp, x: IrValue) -> IrValue:
    """Divides `x` by its L1 or L2 norm along the axis."""
    axes = [op.attributes.get("axis", -1)]
    if op.attributes.get("p", 2) == 1:
        norm = ir.reduce("sum", ir.apply("abs", x), axes)
    else:
        norm = _root_with_finite_gradient(ir.reduce("sum", ir.apply("square", x), axes))
    return ir.apply("divide_no_nan", x, norm)


@HANDLERS.handles("LRN")
def _local_response_normalization(op: TracedOp, x: IrValue) -> IrValue:
    size, image = op.attributes["size"], ir.cast(channels_last(x), "float32")
    if size % 2 == 0:
        raise UnsupportedError("its window has an even size")
    function = functools.partial(
        TENSORFLOW["lrn"],
        depth_radius=size // 2,
        bias=float_attribute(op, "bias", 1),
        # ONNX's alpha multiplies the mean of the window's squares, and TensorFlow's their sum.
        alpha=float_attribute(op, "alpha", 1e-4) / size,
        beta=float_attribute(op, "beta", 0.75),
    )
    (result,) = ir.call(function, image, result=(image.shape, image.dtype))
    return channels_first(ir.cast(result, x.dtype))
