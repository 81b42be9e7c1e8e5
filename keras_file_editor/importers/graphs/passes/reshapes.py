"""Moving reshapes towards the outputs, until they meet and cancel.

TensorFlow applies a Dense to a sequence by putting the steps into the batch and taking them out
again. It also gives a sequence a height of 1 for a convolution. With the two reshapes side by
side, neither is needed.
"""

from __future__ import annotations

from .. import ir
from ..ir import IrValue, dims
from ..rules import MissError, again, has_one_use, require, require_input, rule
from .layout import works_along_last_axis


def _first_axis_of_the_features(reshaped: IrValue) -> int:
    """The axis of a reshape's result at which its input's last axis starts.

    From (N, T, 8) to (N * T, 2, 4), that is axis 1. It misses if the reshape joins the last axis
    with another, and does not just keep or split it.
    """
    source = reshaped.inputs[0]
    if source.rank:  # A scalar has no last axis.
        for axis in reversed(range(reshaped.rank)):
            if dims.product_of(reshaped.shape[axis:]) == source.shape[-1]:
                return axis
    raise MissError("the reshape joins the last axis with another")


def _before_the_reshape(x: IrValue, reshaped: IrValue) -> IrValue:
    """An operand of the operation, in a shape that combines with the input of `reshaped`."""
    source = reshaped.inputs[0]
    if set(x.shape) <= {1}:  # One number fits any shape. A weight keeps an axis, as a bias has.
        return ir.reshape(x, ()) if x.weight is None else ir.reshape(x, (1,))
    if x.op == "reshape" and x.shape == reshaped.shape and x.inputs[0].shape == source.shape:
        return x.inputs[0]  # It is `reshaped` itself, or was reshaped in the same way.
    # What is left must be like a bias: one value for each feature.
    require(not x.depends_on_inputs, "another operand has another shape")
    start, shape = _first_axis_of_the_features(reshaped), ir.with_rank(x, reshaped.rank).shape
    # For a result of (N * T, 2, 4) whose features start at axis 1, that is the shape (1, 2, 4).
    is_per_feature = set(shape[:start]) <= {1} and shape[start:] == reshaped.shape[start:]
    require(is_per_feature, "the other operand does not have one value for each feature")
    return ir.reshape(x, source.shape[-1:])


@rule(*ir.ELEMENTWISE_OPS, "dropout")
def through_elementwise(y: IrValue) -> IrValue:
    """`f(reshape(x))` becomes `reshape(f(x))`."""
    candidates = [
        x for x in y.inputs if x.op == "reshape" and x.depends_on_inputs and x.shape == y.shape
    ]
    require(candidates, "no operand is reshaped")
    reshaped = candidates[0]  # The other operands must follow the first.
    _first_axis_of_the_features(reshaped)  # It raises if the last axis was joined with another.
    inputs = [_before_the_reshape(x, reshaped) for x in y.inputs]
    return ir.reshape(again(y, inputs), y.shape)


@rule("dense", "layer_norm", "rms_norm")
def through_layer(y: IrValue) -> IrValue:
    """`dense(reshape(x, (batch * steps, 8)))` becomes `reshape(dense(x))`."""
    x = require_input(y, "reshape")
    source = x.inputs[0]
    # The reshape must be like (batch, steps, 8) to (batch * steps, 8): the same last axis, another
    # first one, and fewer axes.
    require(source.rank > 1 and source.shape[-1] == x.shape[-1], "the features change")
    require(works_along_last_axis(y) and source.shape[0] != x.shape[0], "the batch stays as it is")
    require(source.rank > x.rank, "it splits the batch")
    return ir.reshape(ir.with_input(y, source), y.shape)


@rule("reshape")
def ahead_of_dense(y: IrValue) -> IrValue:
    """`reshape(dense(reshape(x)))` becomes `dense(reshape(x))`, with the steps out of the batch.

    This is for attention heads that one reshape both joins and puts into the batch.
    """
    dense = require_input(y, "dense")
    source = require_input(dense, "reshape").inputs[0]
    # For example, `source` is (batch, steps, heads, width), `dense` is (batch * steps, units), and
    # `y` is (batch, steps, units).
    require(has_one_use(dense) and y.rank > dense.rank, "it takes nothing out of the batch")
    require(y.shape[-1] == dense.shape[-1] and y.shape[0] == source.shape[0], "it does more")
    require(y.shape[0] != dense.shape[0], "the batch stays as it is")
    feature_count = dense.inputs[0].shape[-1]
    return ir.with_input(dense, ir.reshape(source, (*y.shape[:-1], feature_count)))


RULES = (through_elementwise, through_layer, ahead_of_dense)
