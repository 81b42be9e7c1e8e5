"""The normalizations.

    (x - mean) / sqrt(variance + epsilon) * gamma + beta

With weights for the mean and the variance, that is a BatchNormalization. If they are computed from
`x`, their axes say whether it is a LayerNormalization or a GroupNormalization. Without the mean it
is an RMSNormalization. The layer is first made without gamma and beta, and then takes them in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....model.trace import Trace
from ....runtime import built_ins
from .. import ir
from ..ir import IrGraph, IrValue, dims
from ..rules import MissError, either_order, has_one_use, require, rule, scalar
from .products import Product, product_of

_NORMALIZATIONS = ("batch_norm", "layer_norm", "group_norm")
_KERAS_EPSILON = 1e-3


def _without_stop_gradient(value: IrValue) -> IrValue:
    return value.inputs[0] if value.op == "stop_gradient" else value


def _is_root(value: IrValue, op: str, exponent: float) -> bool:
    """Whether the value is made by `op`, or by the power with this exponent, which is the same."""
    return value.op == op or (value.op == "power" and scalar(value.inputs[1]) == exponent)


def _deviations(product: Product) -> Iterator[tuple[IrValue, IrValue, float]]:
    """Yields (term, variance, epsilon) for each term that divides by `sqrt(variance + epsilon)`."""
    roots = [factor for factor in product.factors if _is_root(factor, "rsqrt", -0.5)]
    roots += [divisor for divisor in product.divisors if _is_root(divisor, "sqrt", 0.5)]
    for root in roots:
        if root.inputs[0].op == "add":
            for variance, other in either_order(root.inputs[0]):
                epsilon = scalar(other)
                if epsilon is not None and epsilon > 0:
                    yield root, variance, epsilon


def _is_mean_of(mean: IrValue, x: IrValue) -> bool:
    mean = _without_stop_gradient(mean)
    return mean.op == "mean" and mean.inputs[0] is x


def _squared_in(mean: IrValue) -> IrValue | None:
    """`x`, for `mean(x ** 2)`."""
    is_mean_of_squares = mean.op == "mean" and mean.inputs[0].op == "square"
    return mean.inputs[0].inputs[0] if is_mean_of_squares else None


def _is_variance_of(variance: IrValue, x: IrValue, mean: IrValue) -> bool:
    """Whether it is `mean((x - mean) ** 2)` or `mean(x ** 2) - mean ** 2`, on the mean's axes."""
    axes = mean["axes"]
    centred = _squared_in(variance)
    # The first form.
    if centred is not None and centred.op == "subtract" and variance["axes"] == axes:
        given, subtracted = centred.inputs
        is_centred = given is x and _is_mean_of(subtracted, x)
        return is_centred and _without_stop_gradient(subtracted)["axes"] == axes
    # The second form.
    if variance.op == "subtract" and _squared_in(variance.inputs[0]) is x:
        mean_of_squares, squared_mean = variance.inputs
        is_the_mean = squared_mean.op == "square" and squared_mean.inputs[0] is mean
        return is_the_mean and mean_of_squares["axes"] == axes
    return False


def _axes_of_moments(x: IrValue, mean: IrValue, variance: IrValue) -> tuple[int, ...] | None:
    """The axes, if these are the mean and the variance of `x` over the same ones."""
    if not _is_mean_of(mean, x):
        return None
    if mean.op == "stop_gradient":  # Keras's layer would let the gradient through the mean.
        return None
    if variance.op == "relu":  # It only keeps rounding from making the variance negative.
        variance = variance.inputs[0]
    return mean["axes"] if _is_variance_of(variance, x, mean) else None


def _with_statistics(x: IrValue, mean: IrValue, variance: IrValue, epsilon: float) -> IrValue:
    """A BatchNormalization along the one axis that the stored mean and variance span."""
    shape = ir.with_rank(mean, x.rank).shape
    # With a single channel, all sizes are 1, and the last axis is taken. Axis 0 is the batch.
    spanned = [axis for axis, dim in enumerate(shape) if dim != 1] or [x.rank - 1]
    require(len(spanned) == 1 and spanned[0] > 0, "its statistics span several axes")
    (axis,) = spanned
    are_alike = ir.with_rank(variance, x.rank).shape == shape and shape[axis] == x.shape[axis]
    require(are_alike, "its statistics are not one for each channel")
    normalized = ir.batch_norm(ir.move_axis(x, axis, -1), mean, variance, epsilon)
    return ir.move_axis(normalized, -1, axis)


@rule("multiply", "true_divide")
def standardization(y: IrValue) -> IrValue:
    """Finds `(x - mean) / sqrt(variance + epsilon)` among the factors of a product."""
    product = product_of(y)
    for root, variance, epsilon in _deviations(product):
        for centred in (factor for factor in product.factors if factor.op == "subtract"):
            x, mean = centred.inputs
            if mean.weight and variance.weight and x.depends_on_inputs:  # Stored statistics.
                result = _with_statistics(x, mean, variance, epsilon)
            elif axes := _axes_of_moments(x, mean, variance):  # Statistics of `x` itself.
                result = ir.standardize(x, axes, epsilon)
            else:
                continue
            # Where no layer fits, `result` is the formula written out, which ends in a product.
            require(result.op != "multiply", "no layer normalizes over these axes")
            return product.substitute([root, centred], by=result)
    raise MissError("it does not divide a centred tensor by its deviation")


@rule("multiply", "true_divide")
def root_mean_square(y: IrValue) -> IrValue:
    """Finds `x / sqrt(mean(x ** 2) + epsilon) * scale` among the factors of a product."""
    for root, mean_square, epsilon in _deviations(product_of(y)):
        x = require(_squared_in(mean_square), "it is no mean of squares")
        require(mean_square["axes"] == (x.rank - 1,), "it is not over the last axis")
        require(built_ins.module_of("RMSNormalization"), "the installed Keras has no such layer")
        product = product_of(y, unsplit=[x])  # `x` may itself be a product, and must stay whole.
        require(
            x in product.factors and root in (*product.factors, *product.divisors),
            "x is not scaled",
        )
        for scale in product.factors:
            # The scale has one value for each feature, in a shape such as (8,) or (1, 1, 8).
            lies_along_the_last_axis = ir.without_units(scale.shape) == scale.shape[-1:]
            if scale.weight and lies_along_the_last_axis and scale.shape[-1:] == x.shape[-1:]:
                weights = {"scale": ir.per_feature(scale.weight)}
                spec = ir.LayerSpec(
                    "RMSNormalization", {"epsilon": float(f"{epsilon:.6g}")}, weights
                )
                normalized = ir.layer("rms_norm", spec, [x], x.shape)
                return product.substitute([x, root, scale], by=normalized)
    raise MissError("it has no weight for each feature")


def _other_factor(factor: IrValue, term: IrValue) -> IrValue | None:
    """`x`, if `term` is `x * factor`."""
    if term.op != "multiply":
        return None
    return next((x for x, other in either_order(term) if other is factor), None)


def _mean_and_beta(shift: IrValue, factor: IrValue) -> tuple[IrValue, IrValue | None] | None:
    """(mean, beta) for `beta - mean * factor`, or for `-mean * factor` with or without a beta."""
    if shift.op == "subtract":
        minuend, subtrahend = shift.inputs
        mean = _other_factor(factor, subtrahend)
        return (mean, minuend) if mean else None
    readings = either_order(shift) if shift.op == "add" else [(shift, None)]
    for term, beta in readings:
        negated = _other_factor(factor, term)
        if negated and negated.op == "negative":
            return negated.inputs[0], beta
    return None


@rule("add")
def as_tensorflow_writes_it(y: IrValue) -> IrValue:
    """`x * factor + (beta - mean * factor)` becomes `(x - mean) * factor + beta`."""
    for scaled, shift in either_order(y):
        if scaled.op != "multiply":
            continue
        for x, factor in either_order(scaled):
            mean_and_beta = _mean_and_beta(shift, factor)
            # In a normalization, `factor` is `gamma / sqrt(variance + epsilon)`.
            if mean_and_beta and any(_deviations(product_of(factor))):
                mean, beta = mean_and_beta
                result = ir.multiply(ir.subtract(x, mean), factor)
                return result if beta is None else ir.add(result, beta)
    raise MissError("it is no normalization")


def _shape_of_parameters(x: IrValue) -> tuple[list[int], dims.Shape]:
    """The axes that a normalization's gamma and beta span, and their shape in the rank of `x`."""
    setting = x["layer"].settings.get("axis", -1)
    listed = setting if isinstance(setting, list) else [setting]
    axes = [axis % x.rank for axis in listed]
    return axes, tuple(dim if axis in axes else 1 for axis, dim in enumerate(x.shape))


@rule("multiply", "add")
def gamma_and_beta(y: IrValue) -> IrValue:
    """A weight that a normalization is multiplied by is its gamma, and one added is its beta."""
    role, setting = ("gamma", "scale") if y.op == "multiply" else ("beta", "center")
    for x, other in either_order(y):
        if x.op in _NORMALIZATIONS and has_one_use(x) and x.shape == y.shape:
            weights = x["layer"].weights
            # A factor that follows beta would scale that too, so it cannot be gamma.
            require(role not in weights and "beta" not in weights, "the layer has that already")
            weight = require(y.graph.as_weight(other), "it is computed")
            axes, shape = _shape_of_parameters(x)
            require(
                other.rank and ir.with_rank(other, x.rank).shape == shape, "it spans other axes"
            )
            require(
                weights.get("gamma", weight).trains == weight.trains, "only one of the two trains"
            )
            weight = ir.reshaped_weight(weight, *dims.fixed([shape[axis] for axis in axes]))
            return ir.with_spec(x, x["layer"].changed({role: weight}, **{setting: True}))
    raise MissError("no normalization comes before it")


@rule("add")
def folded_statistics(y: IrValue) -> IrValue:
    """`x * scale + shift` in a converted model becomes a BatchNormalization again.

    That is what a converter leaves of one that it could not fold into a kernel. The new statistics
    are chosen so that they change nothing.
    """
    scaled, shift = y.inputs
    require(y.graph.has_folded_statistics and scaled.op == "multiply", "it is no scale and shift")
    x, scale = scaled.inputs
    gamma, beta = require(scale.weight, "it has no scale"), require(shift.weight, "it has no shift")
    # A converter leaves both as constants. A scale that is not to train stays an operation.
    require(gamma.is_constant and beta.is_constant and gamma.trains, "they are variables")
    require(scale.shape == shift.shape == x.shape[-1:], "they are not one for each channel")
    require(has_one_use(scaled) and x.depends_on_inputs, "the scaled tensor is used")
    # The layer divides by `sqrt(moving_variance + epsilon)`, which is then exactly 1.
    shape = gamma.tensor.shape
    weights = {
        "gamma": gamma,
        "beta": beta,
        "moving_mean": replace(ir.filled_weight(gamma, shape, 0), trains=False),
        "moving_variance": replace(
            ir.filled_weight(gamma, shape, 1 - _KERAS_EPSILON), trains=False
        ),
    }
    return ir.layer("batch_norm", ir.LayerSpec("BatchNormalization", {}, weights), [x], y.shape)


RULES = (as_tensorflow_writes_it, gamma_and_beta, standardization, root_mean_square)


def set_momentums(graph: IrGraph, trace: Trace) -> None:
    """Gives each BatchNormalization the momentum of the file's updates, if they all have one."""
    normalizations = [
        node
        for node in graph.nodes()
        if node.op == "batch_norm" and "momentum" not in node.attributes["layer"].settings
    ]
    momentums = trace.momentums() if normalizations else set()
    if len(momentums) == 1 and None not in momentums:
        (momentum,) = momentums
        for node in normalizations:
            node.attributes["layer"] = node.attributes["layer"].changed(momentum=momentum)
    elif momentums:
        graph.notes.append(
            "Each BatchNormalization has Keras's momentum of 0.99, and not the file's own. "
            "`update_layer` sets another."
        )


def give_shared_layers_one_rank(graph: ir.IrGraph) -> None:
    """A built LayerNormalization counts its axis from the front, so its calls need one rank.

    An input with fewer axes than the others gets some of size 1.
    """
    calls: dict[str, list[IrValue]] = {}
    for y in (node.outputs[0] for node in graph.recount_uses() if node.op == "layer_norm"):
        if y["layer"].weights and y["layer"].settings.get("axis") == -1:
            paths = [weight.path for weight in y["layer"].weights.values()]
            calls.setdefault(repr(paths), []).append(y)
    for results in calls.values():
        rank = max(y.rank for y in results)
        for y in (y for y in results if y.rank < rank):
            graph.site = y.node.site
            x = ir.reshape(y.inputs[0], (*y.shape[:-1], *[1] * (rank - y.rank), y.shape[-1]))
            graph.replace(y, ir.reshape(ir.layer(y.op, y["layer"], [x], x.shape), y.shape))
