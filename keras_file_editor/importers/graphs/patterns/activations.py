"""Activations that were written out.

relu           maximum(x, 0)
relu6          minimum(maximum(x, 0), 6)
leaky_relu     maximum(x, slope * x)
hard_sigmoid   clip(x / 6 + 0.5, 0, 1), or relu6(x + 3) / 6
silu           x * sigmoid(x)
hard_silu      x * hard_sigmoid(x)
log_sigmoid    log(sigmoid(x)), which would be infinite far below 0
mish           x * tanh(softplus(x))
gelu           x / 2 * (1 + erf(x / sqrt(2))), or its approximation by tanh
"""

from __future__ import annotations

import contextlib
import math

import numpy as np

from ....model import elementwise
from .. import ir
from ..ir import IrValue, dims
from ..rules import (
    MissError,
    either_order,
    has_one_use,
    is_about,
    require,
    require_input,
    rule,
    scalar,
)
from .products import polynomial_in, product_of

_TAKEN_BY_LAYERS = (
    *(name for name, record in elementwise.BY_NAME.items() if record.is_activation),
    *("gelu", "mish", *ir.ALONG_AN_AXIS),
)
_TANH_FACTOR = math.sqrt(2 / math.pi)
# The coefficients of the polynomial in x that a GELU passes to each curve.
_INSIDE_A_GELU = {"erf": (0, 0.5**0.5), "tanh": (0, _TANH_FACTOR, 0, 0.044715 * _TANH_FACTOR)}
_GATES = ("sigmoid", "hard_sigmoid", "relu6", "tanh", "add")


def _is_polynomial(y: IrValue, x: IrValue, coefficients: tuple[float, ...]) -> bool:
    """Whether `y` is the polynomial in `x` with these coefficients: (3, 1) stands for `3 + x`."""
    with contextlib.suppress(MissError):
        actual = polynomial_in(x, y).coef
        has_same_degree = len(actual) == len(coefficients)
        return has_same_degree and np.allclose(actual, coefficients, rtol=1e-5, atol=0)
    return False


def _tensor_and_number(y: IrValue) -> tuple[IrValue, float]:
    """Splits the two operands of `y` into a tensor and a plain number, or misses."""
    for x, other in either_order(y):
        if (number := scalar(other)) is not None and x.shape == y.shape:
            return x, number
    raise MissError("neither operand is a number")


@rule("maximum", "minimum")
def as_clip(y: IrValue) -> IrValue:
    """A maximum and a minimum with numbers are a clip, and a maximum with 0 alone is a ReLU."""
    require(y.is_float, "it is for whole numbers")
    x, bound = _tensor_and_number(y)
    if x.op == "relu" and y.op == "minimum" and bound > 0:  # As in `minimum(relu(x), 6)`.
        return ir.clip(x.inputs[0], 0.0, bound)
    if x.op in ("maximum", "minimum") and x.op != y.op:  # One of each, in either order.
        inner, other = _tensor_and_number(x)
        low, high = (bound, other) if y.op == "maximum" else (other, bound)
        require(low <= high, "the bounds cross")
        return ir.clip(inner, low, high)
    require(y.op == "maximum" and bound == 0, "it is no ReLU")
    return ir.apply("relu", x)


@rule("maximum")
def leaky_relu(y: IrValue) -> IrValue:
    """`maximum(x, slope * x)`, with a slope between 0 and 1."""
    for x, scaled in either_order(y):
        product = product_of(scaled, unsplit=[x])
        if product.factors == [x] and not product.divisors and 0 < product.number < 1:
            return ir.apply("leaky_relu", x, negative_slope=float(f"{product.number:.7g}"))
    raise MissError("neither operand is a share of the other")


@rule("log")
def log_sigmoid(y: IrValue) -> IrValue:
    """`log(sigmoid(x))` becomes `log_sigmoid(x)`, which stays finite far below 0."""
    (x,) = require_input(y, "sigmoid").inputs
    return ir.apply("log_sigmoid", x)


@rule("where")
def log1p(y: IrValue) -> IrValue:
    """`where(1 + x == 1, x, log(1 + x) * (x / added))`, as `stable_functions.py` exports it.

    A compiler would simplify `added = (1 + x) - 1` to `x`, and so undo the correction.
    """
    condition, x, product = y.inputs
    require(condition.op == "equal" and product.op == "multiply", "it is no log1p")
    total, one = _tensor_and_number(condition)
    require(one == 1 and total.op == "add" and _tensor_and_number(total) == (x, 1), "it is no sum")
    logarithm, correction = product.inputs
    require(logarithm.op == "log" and logarithm.inputs[0] is total, "it is no logarithm")
    require(correction.op == "true_divide" and correction.inputs[0] is x, "it is not corrected")
    added = correction.inputs[1]
    require(added.op == "where" and added.inputs[0] is condition, "it is not corrected")
    difference = added.inputs[2]
    is_what_was_added = difference.op == "subtract" and difference.inputs[0] is total
    require(is_what_was_added and scalar(difference.inputs[1]) == 1, "it is not corrected")
    return ir.apply("log1p", x)


@rule("sqrt", "power")
def root_of_a_relu(y: IrValue) -> IrValue:
    """`sqrt(relu(x))` gets a `where` for its ReLU. `ops/roots.py` says why."""
    clamped, *exponent = y.inputs
    require(clamped.op == "relu", "it is no ReLU")
    require(all(0 < (scalar(each) or 0) < 1 for each in exponent), "it is no root")
    (x,) = clamped.inputs
    return ir.apply(y.op, ir.where(ir.apply("less_equal", x, 0.0), 0.0, x), *exponent)


@rule("maximum")
def norm_with_a_floor(y: IrValue) -> IrValue:
    """`maximum(norm(x), floor)` becomes `sqrt(maximum(squares, floor ** 2))`.

    A norm is lowered as `sqrt(maximum(squares, tiny)) * sign(squares)`, which guards its gradient
    at 0. Above a floor, it needs no such guard.
    """
    norm, floor = _tensor_and_number(y)
    # The square of a smaller floor would be close to the least that a float32 can hold.
    require(norm.op == "multiply" and floor > 1e-18, "it is no norm")
    root, sign = norm.inputs
    require(root.op == "sqrt" and sign.op == "sign", "it is no norm")
    squares, tiny = _tensor_and_number(require_input(root, "maximum"))
    require(squares is sign.inputs[0] and 0 < tiny < floor**2, "it is no norm")
    return ir.apply("sqrt", ir.apply("maximum", squares, floor**2))


@rule("clip")
def clipped(y: IrValue) -> IrValue:
    """`clip(x, 0, 6)` is a ReLU6, and `clip(x / 6 + 0.5, 0, 1)` a hard sigmoid."""
    x, bounds = y.inputs[0], (y["x_min"], y["x_max"])
    if bounds == (0, 6):
        return ir.apply("relu6", x)
    require(bounds == (0, 1) and x.op == "add", "it is no hard sigmoid")
    scaled, shift = _tensor_and_number(x)
    if shift == 0.5:
        for part in product_of(scaled).inner_parts:
            if _is_polynomial(scaled, part, (0, 1 / 6)):  # `scaled` is `part / 6`.
                return ir.apply("hard_sigmoid", part)
    raise MissError("its slope is another")


@rule("multiply", "true_divide")
def hard_sigmoid(y: IrValue) -> IrValue:
    """`relu6(x + 3) / 6`"""
    product = product_of(y)
    require(len(product.factors) == 1 and not product.divisors, "it has other factors")
    (gate,) = product.factors
    require(gate.op == "relu6" and is_about(product.number, 1 / 6), "it is no sixth of a ReLU6")
    x, shift = _tensor_and_number(require_input(gate, "add"))
    require(shift == 3 and x.shape == y.shape, "it is shifted by another number")
    return ir.apply("hard_sigmoid", x)


def _gelu(x: IrValue, gate: IrValue) -> IrValue | None:
    """`gelu(x)`, if the sum `gate` is `1 + erf(x / sqrt(2))` or its approximation by tanh."""
    for curve, one in either_order(gate):
        if scalar(one) == 1 and curve.op in _INSIDE_A_GELU:
            coefficients = _INSIDE_A_GELU[curve.op]
            if _is_polynomial(curve.inputs[0], x, coefficients):
                return ir.apply("gelu", x, approximate=curve.op == "tanh")
    return None


def _gated(x: IrValue, gate: IrValue) -> tuple[IrValue, float] | None:
    """Writes `x * gate` as an activation of `x` times a number, and returns those two."""
    if gate.op in ("sigmoid", "hard_sigmoid") and gate.inputs[0] is x:
        return ir.apply("silu" if gate.op == "sigmoid" else "hard_silu", x), 1
    if gate.op == "relu6" and _is_polynomial(gate.inputs[0], x, (3, 1)):
        return ir.apply("hard_silu", x), 6  # `x * relu6(3 + x)` is `6 * hard_silu(x)`.
    if gate.op == "tanh" and gate.inputs[0].op == "softplus" and gate.inputs[0].inputs[0] is x:
        return ir.apply("mish", x), 1  # `x * tanh(softplus(x))`
    if gate.op == "add" and (gelu := _gelu(x, gate)):
        return gelu, 2  # `x * (1 + erf(x / sqrt(2)))` is `2 * gelu(x)`.
    return None


@rule("multiply", "true_divide")
def gated(y: IrValue) -> IrValue:
    """Finds `x * gate(x)` among the factors of a product, and keeps the other factors."""
    whole = product_of(y)
    gates = [factor for factor in whole.factors if factor.op in _GATES]
    for gate in gates:
        for x in whole.inner_parts:
            if match := _gated(x, gate):
                activation, number = match
                product = product_of(y, unsplit=[x])  # `x` may be a product itself.
                require(x in product.factors and gate in product.factors, "it divides by one")
                return product.substitute([x, gate], by=activation, number=number)
    raise MissError("no factor gates another")


@rule(*_TAKEN_BY_LAYERS)
def inside_its_layer(y: IrValue) -> IrValue:
    """`relu(Dense(4)(x))` becomes `Dense(4, activation="relu")(x)`."""
    x = require_input(y, "dense", "conv", "conv_transpose")
    require(
        has_one_use(x) and "activation" not in x["layer"].settings, "the layer's result is used"
    )
    require(not y.node.attributes.get("approximate"), "a layer's GELU is the exact one")
    # Only a softmax or its logarithm has an axis. As a layer's activation, it takes the last.
    require(y.node.attributes.get("axis", y.rank - 1) == y.rank - 1, "it is along another axis")
    return ir.with_spec(x, x["layer"].changed(activation=y.op))


@rule("prelu")
def prelu_layer(y: IrValue) -> IrValue:
    """A `prelu` whose slopes are a weight becomes a PReLU layer.

    Keras's slopes have no batch axis, and are shared along each axis where they have size 1.
    """
    x, slopes = y.inputs
    weight = require(y.graph.as_weight(slopes), "its slopes are computed")
    require(x.shape == y.shape, "its slopes broadcast its input")
    batch_size, *shape = ir.with_rank(slopes, x.rank).shape
    require(batch_size == 1 and dims.is_fixed(shape), "each sample has slopes of its own")
    shared = [axis for axis, size in enumerate(shape, start=1) if size != x.shape[axis]]
    alpha = ir.reshaped_weight(weight, *dims.fixed(shape))
    spec = ir.LayerSpec("PReLU", {"shared_axes": shared or None}, {"alpha": alpha})
    return ir.layer("prelu_layer", spec, [x], y.shape)


RULES = (
    log1p,
    root_of_a_relu,
    norm_with_a_floor,
    log_sigmoid,
    as_clip,
    leaky_relu,
    clipped,
    hard_sigmoid,
    gated,
)
LAST_RULES = (inside_its_layer, prelu_layer)
