"""A Dense, and the bias of any layer with a kernel.

matmul(x, kernel) + bias
einsum("abc,cde->abde", x, kernel), which is the same between two reshapes
"""

from __future__ import annotations

import functools

from ....model.trace import TracedWeight
from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..rules import MissError, either_order, has_one_use, require, rule

_WITH_A_KERNEL = ("dense", "conv", "conv_transpose")


@rule("matmul")
def from_matmul(y: IrValue) -> IrValue:
    """`matmul(x, kernel)` becomes a Dense without a bias."""
    x, matrix = y.inputs
    require(x.depends_on_inputs and matrix.rank == 2, "it is no product with one matrix")
    kernel = require(y.graph.as_weight(matrix), "the matrix is computed")
    # The last size of `x` may be free in the graph. A Dense needs it fixed, which the reshape does.
    feature_count, _ = matrix.shape
    return ir.dense(ir.reshape(x, (*x.shape[:-1], feature_count)), kernel)


@rule("einsum")
def from_einsum(y: IrValue) -> IrValue:
    """An einsum that sums the last axes of a tensor against a weight becomes a reshaped Dense.

    In "abc,cde->abde", `ab` is kept, `c` is summed over, and `de` is new.
    """
    left, result = y["equation"].split("->")
    require(len(y.inputs) == 2, "it has no two operands")
    operands = list(zip(y.inputs, left.split(",")))
    if y.inputs[1].depends_on_inputs and not y.inputs[0].depends_on_inputs:
        operands.reverse()  # The weight was given first.
    (x, letters), (weight, weight_letters) = operands
    require(x.depends_on_inputs and y.graph.as_weight(weight), "no operand is a weight")
    summed = "".join(letter for letter in letters if letter in weight_letters)
    kept = letters[: len(letters) - len(summed)]
    new = result[len(kept) :]
    require(kept and summed and letters == kept + summed, "it does not sum over the last axes")
    # The weight has just the summed and the new axes. No letter of `x` repeats, as in a diagonal.
    is_plain = result.startswith(kept) and sorted(summed + new) == sorted(set(weight_letters))
    require(is_plain and len(set(letters)) == x.rank, "it also moves axes")
    matrix = ir.transpose(weight, [weight_letters.index(letter) for letter in summed + new])
    width = dims.product_of(matrix.shape[: len(summed)])
    kernel = require(y.graph.as_weight(ir.reshape(matrix, (width, -1))), "it is no weight")
    features = ir.reshape(x, (*x.shape[: len(kept)], width))
    return ir.reshape(ir.dense(features, kernel), y.shape)


def _layer_and_vector(y: IrValue) -> tuple[IrValue, TracedWeight]:
    """Splits a sum into the result of a layer without a bias, and a vector that can be its bias."""
    for x, other in either_order(y):
        if x.op in _WITH_A_KERNEL and has_one_use(x) and x.shape == y.shape:
            require(x["layer"].weights.keys() == {"kernel"}, "the layer has a bias")
            # A bias has a shape such as (units,) or (1, 1, units).
            require(other.rank and set(other.shape[:-1]) <= {1}, "it is no vector")
            require(other.shape[-1] == y.shape[-1], "it is not one for each output")
            return x, ir.per_feature(require(y.graph.as_weight(other), "the vector is computed"))
    raise MissError("no layer with a kernel comes before it")


@rule("add")
def bias(y: IrValue) -> IrValue:
    """A vector that is added to the result of a Dense or a convolution becomes its bias."""
    x, vector = _layer_and_vector(y)
    require(vector.trains == x["layer"].weights["kernel"].trains, "only one of the two trains")
    return ir.with_spec(x, x["layer"].changed({"bias": vector}, use_bias=True))


@rule("multiply")
def quantization_step(y: IrValue) -> IrValue:
    """Moves a factor that follows a quantized Dense or convolution into that layer's kernel.

    A quantized graph multiplies by a kernel of whole numbers, and scales the result afterwards.
    """
    for x, step in either_order(y):
        # `graph.unscaled` has the paths of the kernels that are still such whole numbers.
        if x.op in ("dense", "conv") and x["layer"].weights["kernel"].path in y.graph.unscaled:
            require(step.is_constant and has_one_use(x) and x.shape == y.shape, "it is no scale")
            # There is one step, or one for each output. A bias would have to be scaled too.
            require(set(step.shape[:-1]) <= {1} and "bias" not in x["layer"].weights, "it is none")
            scale = require(y.graph.as_weight(ir.reshape(step, (-1,))), "it is none")
            scaled = functools.partial(recipes.Calculated, "*", right=recipes.Value(scale.tensor))
            kernel = x["layer"].weights["kernel"].rewritten(scaled)
            return ir.with_spec(x, x["layer"].changed({"kernel": kernel}))
    raise MissError("no quantized layer comes before it")


RULES = (from_matmul, from_einsum, bias, quantization_step)
