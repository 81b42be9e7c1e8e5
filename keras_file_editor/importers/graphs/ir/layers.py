"""Nodes that stand for one of Keras's layers, with the weights that it is to own."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ....model.trace import TracedWeight
from ....tensors import recipes
from . import computing, dims, rearranging
from .dims import Shape
from .graph import IrValue


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """
    Attributes:
        weights: By their roles. One of a sublayer has its path in front, as `cell/kernel` has.
        tensor_keywords: The keyword for each of the node's last inputs, such as `mask`.
        keywords: The other arguments of the call, such as `training`.
    """

    class_name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, TracedWeight] = field(default_factory=dict)
    name: str | None = None
    tensor_keywords: tuple[str, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def changed(self, weights: Mapping[str, TracedWeight] = {}, **settings: Any) -> LayerSpec:
        return replace(
            self, settings={**self.settings, **settings}, weights={**self.weights, **weights}
        )


def layer(
    op: str, spec: LayerSpec, inputs: Sequence[IrValue], shape: Any, dtype: str | None = None
) -> IrValue:
    """`op` is the kind of layer, by which patterns find it."""
    graph = inputs[0].graph
    spec = replace(spec, name=spec.name or graph.site.name)
    return graph.add_node(op, inputs, [(shape, dtype or inputs[0].dtype)], layer=spec).outputs[0]


def with_spec(y: IrValue, spec: LayerSpec) -> IrValue:
    """The same call, of a layer with other settings or weights."""
    return layer(y.op, spec, y.inputs, y.shape, y.dtype)


def with_input(y: IrValue, x: IrValue) -> IrValue:
    """The same layer on another tensor. It must work along the last axis alone, or on none."""
    shape = x.shape if y.op == "dropout" else (*x.shape[:-1], y.shape[-1])
    return layer(y.op, y["layer"], [x], shape, y.dtype)


def reshaped_weight(weight: TracedWeight, *shape: int) -> TracedWeight:
    if weight.tensor.shape == shape:
        return weight
    return weight.rewritten(functools.partial(recipes.Reshaped, shape=shape))


def filled_weight(like: TracedWeight, shape: Sequence[int], number: float) -> TracedWeight:
    recipe = recipes.Filled(tuple(shape), like.tensor.dtype.name, number)
    return TracedWeight(f"filled {shape} {number}", recipe, recipe.build({}), like.trains, True)


def dense(x: IrValue, kernel: TracedWeight) -> IrValue:
    units = kernel.tensor.shape[1]
    spec = LayerSpec("Dense", {"units": units, "use_bias": False}, {"kernel": kernel})
    return layer("dense", spec, [x], (*x.shape[:-1], units))


def dropout(x: IrValue, rate: float, *, always: bool = False) -> IrValue:
    keywords = {"training": True} if always else {}
    spec = LayerSpec("Dropout", {"rate": float(f"{rate:.6g}")}, keywords=keywords)
    return layer("dropout", spec, [x], x.shape)


def batch_norm(
    x: IrValue, mean: IrValue, variance: IrValue, epsilon: float, **settings: Any
) -> IrValue:
    """Along the last axis. A pattern then takes in the scale and the shift that follow it."""
    statistics = {
        "moving_mean": x.graph.as_weight(mean),
        "moving_variance": x.graph.as_weight(variance),
    }
    weights = {
        role: replace(reshaped_weight(each, each.tensor.size), trains=False)
        for role, each in statistics.items()
        if each
    }
    if len(weights) < 2:  # A statistic is computed, so no layer can own it.
        factor = computing.apply("rsqrt", computing.add(variance, epsilon))
        return computing.multiply(computing.subtract(x, mean), factor)
    settings |= {"epsilon": float(f"{epsilon:.6g}"), "scale": False, "center": False}
    return layer("batch_norm", LayerSpec("BatchNormalization", settings, weights), [x], x.shape)


def _plain_norm(op: str, class_name: str, x: IrValue, epsilon: float, **settings: Any) -> IrValue:
    settings |= {"epsilon": float(f"{epsilon:.6g}"), "scale": False, "center": False}
    return layer(op, LayerSpec(class_name, settings), [x], x.shape)


def group_norm(x: IrValue, groups: int, epsilon: float) -> IrValue:
    return _plain_norm("group_norm", "GroupNormalization", x, epsilon, groups=groups)


def _groups_in(source: Shape, grouped: Shape, axes: tuple[int, ...]) -> tuple[int, int] | None:
    """(the axis of the channels, the number of groups), if a reshape has split them into groups.

    TensorFlow turns (N, H, W, C) into (N, H, W, G, C/G), and PyTorch (N, C, H, W) into (N, G, -1).
    `axes` are the normalized axes of `grouped`. The one left beside the batch counts the groups.
    """
    kept = [axis for axis in range(1, len(grouped)) if axis not in axes]
    if len(kept) != 1 or 0 in axes or len(source) < 2 or source[0] != grouped[0]:
        return None
    group_axis = kept[0]
    groups = grouped[group_axis]
    is_next_to_last = len(grouped) > 3 and group_axis == len(grouped) - 2
    if is_next_to_last and groups * grouped[-1] == source[-1]:  # As TensorFlow writes it.
        channel_axis = len(source) - 1
    elif group_axis == 1 and len(source) > 2:  # As PyTorch does.
        channel_axis = 1
    else:
        return None
    channels = source[channel_axis]
    fits = isinstance(groups, int) and isinstance(channels, int) and channels % groups == 0
    return (channel_axis, int(groups)) if fits else None  # type: ignore[arg-type]


def _from_before_a_reshape(x: IrValue, axes: tuple[int, ...], epsilon: float) -> IrValue | None:
    """The normalization as a layer on the reshape's own input, if there is such a layer.

    Keras 2 flattens the steps for a LayerNormalization, and anyone splits the channels for groups.
    """
    source = x.inputs[0]
    wide = [axis for axis, dim in enumerate(x.shape) if dim != 1]
    normalized = [axis for axis in wide if axis in axes]
    is_at_the_end = bool(normalized) and normalized == wide[-len(normalized) :]
    if (
        is_at_the_end
        and source.rank
        and source.shape[-1] == dims.product_of(x.shape[a] for a in axes)
    ):
        return rearranging.reshape(standardize(source, (source.rank - 1,), epsilon), x.shape)
    found = _groups_in(source.shape, x.shape, axes)
    if found is None:
        return None
    result = group_norm(rearranging.move_axis(source, found[0], -1), found[1], epsilon)
    return rearranging.reshape(rearranging.move_axis(result, -1, found[0]), x.shape)


def standardize(
    x: IrValue, axes: tuple[int, ...], epsilon: float, *, may_regroup: bool = True
) -> IrValue:
    """`(x - mean) / sqrt(variance + epsilon)` over these axes, as the layer that does that.

    With `may_regroup`, a reshape before it is taken for part of the normalization.
    """
    if may_regroup and x.op == "reshape" and (found := _from_before_a_reshape(x, axes, epsilon)):
        return found
    is_fixed = dims.is_fixed(x.shape[axis] for axis in axes)
    channels = x.shape[-1]
    if x.rank > 2 and axes == tuple(range(1, x.rank - 1)) and isinstance(channels, int):
        return group_norm(x, channels, epsilon)
    if is_fixed and 0 not in axes:
        axis = -1 if axes == (x.rank - 1,) else list(axes) if axes[1:] else axes[0]
        return _plain_norm("layer_norm", "LayerNormalization", x, epsilon, axis=axis)
    if x.rank > 2 and axes == tuple(range(1, x.rank)) and isinstance(channels, int):
        return group_norm(x, 1, epsilon)
    centred = computing.subtract(x, computing.reduce("mean", x, axes))
    variance = computing.reduce("mean", computing.apply("square", centred), axes)
    scale = computing.apply("power", computing.add(variance, epsilon), -0.5)
    return computing.multiply(centred, scale)


def per_feature(weight: TracedWeight) -> TracedWeight:
    return reshaped_weight(weight, math.prod(weight.tensor.shape))


class Recurrence(NamedTuple):
    """All that a recurrent layer can give. `patterns/recurrent.py` keeps what the graph reads."""

    sequence: IrValue
    last_output: IrValue
    states: list[IrValue]


def recurrence(
    spec: LayerSpec, x: IrValue, initial_states: Sequence[IrValue], mask: IrValue | None = None
) -> Recurrence:
    """`x` is (batch, steps, features). States that all start at zero are not passed."""
    batch, steps, _ = x.shape
    state_shape = batch, spec.settings["units"]
    given = [] if all(map(rearranging.is_zero, initial_states)) else initial_states
    inputs = [x, *(rearranging.broadcast_to(each, state_shape) for each in given)]
    keywords = ("initial_state",) * len(given)
    if mask:
        inputs, keywords = [*inputs, mask], (*keywords, "mask")
    spec = replace(spec, name=x.graph.site.name, tensor_keywords=keywords)
    shapes = [(batch, steps, state_shape[1]), *[state_shape] * (1 + len(initial_states))]
    node = x.graph.add_node(
        "recurrence", inputs, [(shape, x.dtype) for shape in shapes], layer=spec
    )
    return Recurrence(node.outputs[0], node.outputs[1], node.outputs[2:])
