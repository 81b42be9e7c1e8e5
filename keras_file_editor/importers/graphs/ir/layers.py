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
    """All that is needed to make a Keras layer and to call it.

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
        """A copy, with these weights and settings added or replaced."""
        return replace(
            self, settings={**self.settings, **settings}, weights={**self.weights, **weights}
        )


def _as_written(number: float) -> float:
    """A setting without float32's rounding error: 0.1, and not 0.10000000149."""
    return float(f"{number:.6g}")


def layer(
    op: str, spec: LayerSpec, inputs: Sequence[IrValue], shape: Any, dtype: str | None = None
) -> IrValue:
    """Adds a call of a layer with one output. Patterns find it by `op`, such as "dense"."""
    graph = inputs[0].graph
    spec = replace(spec, name=spec.name or graph.site.name)
    return graph.add_node(op, inputs, [(shape, dtype or inputs[0].dtype)], layer=spec).outputs[0]


def with_spec(y: IrValue, spec: LayerSpec) -> IrValue:
    """Repeats the call that made `y`, with a layer that has other settings or weights."""
    return layer(y.op, spec, y.inputs, y.shape, y.dtype)


def with_input(y: IrValue, x: IrValue) -> IrValue:
    """Calls the layer that made `y` on `x`. The layer must work along the last axis, or on none."""
    # A dropout keeps any shape. Another layer, such as a Dense, decides the size of the last axis.
    shape = x.shape if y.op == "dropout" else (*x.shape[:-1], y.shape[-1])
    return layer(y.op, y["layer"], [x], shape, y.dtype)


def reshaped_weight(weight: TracedWeight, *shape: int) -> TracedWeight:
    if weight.tensor.shape == shape:
        return weight
    return weight.rewritten(functools.partial(recipes.Reshaped, shape=shape))


def filled_weight(like: TracedWeight, shape: Sequence[int], number: float) -> TracedWeight:
    """A new weight that is `number` everywhere. Its dtype and `trains` are those of `like`."""
    recipe = recipes.Filled(tuple(shape), like.tensor.dtype.name, number)
    path = f"filled {shape} {number}"
    return TracedWeight(path, recipe, recipe.build({}), trains=like.trains, is_constant=True)


def dense(x: IrValue, kernel: TracedWeight) -> IrValue:
    units = kernel.tensor.shape[1]  # A kernel is (inputs, units).
    spec = LayerSpec("Dense", {"units": units, "use_bias": False}, {"kernel": kernel})
    return layer("dense", spec, [x], (*x.shape[:-1], units))


def dropout(
    x: IrValue, rate: float, *, always: bool = False, noise_shape: list[int | None] | None = None
) -> IrValue:
    """Adds a Dropout layer. With `always`, it drops in predictions too."""
    keywords = {"training": True} if always else {}
    spec = LayerSpec("Dropout", {"rate": _as_written(rate)}, keywords=keywords)
    if noise_shape is None:
        return layer("dropout", spec, [x], x.shape)
    # Passes may move a "dropout" past a reshape, and this one must stay where its axes are.
    return layer("augmentation", spec.changed(noise_shape=noise_shape), [x], x.shape)


def batch_norm(
    x: IrValue, mean: IrValue, variance: IrValue, epsilon: float, **settings: Any
) -> IrValue:
    """Normalizes the last axis by these statistics, with a BatchNormalization if possible.

    The layer has no scale and no shift. A pattern later takes in those that follow it.
    """
    statistics = {
        "moving_mean": x.graph.as_weight(mean),
        "moving_variance": x.graph.as_weight(variance),
    }
    weights = {
        role: replace(per_feature(weight), trains=False)
        for role, weight in statistics.items()
        if weight
    }
    if len(weights) < len(statistics):  # A statistic is computed, so no layer can own it.
        factor = computing.apply("rsqrt", computing.add(variance, epsilon))
        return computing.multiply(computing.subtract(x, mean), factor)
    spec = _norm_spec("BatchNormalization", epsilon, **settings).changed(weights)
    return layer("batch_norm", spec, [x], x.shape)


def _norm_spec(class_name: str, epsilon: float, **settings: Any) -> LayerSpec:
    """A normalization layer without a scale or a shift."""
    settings |= {"epsilon": _as_written(epsilon), "scale": False, "center": False}
    return LayerSpec(class_name, settings)


def group_norm(x: IrValue, groups: int, epsilon: float) -> IrValue:
    spec = _norm_spec("GroupNormalization", epsilon, groups=groups)
    return layer("group_norm", spec, [x], x.shape)


def _layer_norm(x: IrValue, axes: tuple[int, ...], epsilon: float) -> IrValue:
    axis: int | list[int]
    if axes == (x.rank - 1,):
        axis = -1
    elif len(axes) > 1:
        axis = list(axes)
    else:
        axis = axes[0]
    return layer("layer_norm", _norm_spec("LayerNormalization", epsilon, axis=axis), [x], x.shape)


def _groups_in(source: Shape, grouped: Shape, axes: tuple[int, ...]) -> tuple[int, int] | None:
    """(the axis of the channels, the number of groups), if a reshape has split them into groups.

    TensorFlow turns (N, H, W, C) into (N, H, W, G, C/G), and PyTorch (N, C, H, W) into (N, G, -1).
    `axes` are the normalized axes of `grouped`. The one left beside the batch counts the groups.
    """
    kept = [axis for axis in range(1, len(grouped)) if axis not in axes]
    if len(kept) != 1 or len(source) < 2:
        return None
    mixes_samples = 0 in axes or source[0] != grouped[0]  # Axis 0 is the batch.
    if mixes_samples:
        return None
    (group_axis,) = kept
    groups = grouped[group_axis]
    is_next_to_last = len(grouped) > 3 and group_axis == len(grouped) - 2
    if is_next_to_last and groups * grouped[-1] == source[-1]:  # As TensorFlow writes it.
        channel_axis = len(source) - 1
    elif group_axis == 1 and len(source) > 2:  # As PyTorch does.
        channel_axis = 1
    else:
        return None
    channels = source[channel_axis]
    if isinstance(groups, int) and isinstance(channels, int) and channels % groups == 0:
        return channel_axis, groups
    return None


def _cover_the_last_axis(source: Shape, reshaped: Shape, axes: tuple[int, ...]) -> bool:
    """Whether these axes of `reshaped` hold just what the last axis of `source` did.

    The axes (2, 3) of (1, 40, 8, 1) do so for the source (4, 10, 8).
    """
    wide_axes = [axis for axis, dim in enumerate(reshaped) if dim != 1]
    normalized = [axis for axis in wide_axes if axis in axes]
    if not source or not normalized:  # The source is a scalar, or all these axes have size 1.
        return False
    come_last = normalized == wide_axes[-len(normalized) :]
    return come_last and source[-1] == dims.product_of(reshaped[axis] for axis in axes)


def _from_before_a_reshape(x: IrValue, axes: tuple[int, ...], epsilon: float) -> IrValue | None:
    """Standardizes the reshape `x` with a layer on that reshape's input. None if no layer fits.

    Keras 2 flattens the steps for a LayerNormalization, and anyone splits the channels for groups.
    """
    source = x.inputs[0]
    if _cover_the_last_axis(source.shape, x.shape, axes):
        return rearranging.reshape(standardize(source, (source.rank - 1,), epsilon), x.shape)
    grouping = _groups_in(source.shape, x.shape, axes)
    if grouping is None:
        return None
    channel_axis, groups = grouping
    normalized = group_norm(rearranging.move_axis(source, channel_axis, -1), groups, epsilon)
    return rearranging.reshape(rearranging.move_axis(normalized, -1, channel_axis), x.shape)


def standardize(
    x: IrValue, axes: tuple[int, ...], epsilon: float, *, may_regroup: bool = True
) -> IrValue:
    """`(x - mean) / sqrt(variance + epsilon)` over these axes, as a layer if one does that.

    With `may_regroup`, a reshape before it is taken for part of the normalization.
    """
    if may_regroup and x.op == "reshape" and (result := _from_before_a_reshape(x, axes, epsilon)):
        return result
    has_fixed_sizes = dims.is_fixed(x.shape[axis] for axis in axes)
    channels = x.shape[-1]
    spatial_axes, all_but_the_batch = tuple(range(1, x.rank - 1)), tuple(range(1, x.rank))
    if x.rank > 2 and axes == spatial_axes and isinstance(channels, int):
        return group_norm(x, groups=channels, epsilon=epsilon)  # An instance normalization.
    includes_the_batch = 0 in axes
    if has_fixed_sizes and not includes_the_batch:
        return _layer_norm(x, axes, epsilon)
    if x.rank > 2 and axes == all_but_the_batch and isinstance(channels, int):
        # Unlike a LayerNormalization, this layer takes a free height and width.
        return group_norm(x, groups=1, epsilon=epsilon)
    centred = computing.subtract(x, computing.reduce("mean", x, axes))
    variance = computing.reduce("mean", computing.apply("square", centred), axes)
    scale = computing.apply("power", computing.add(variance, epsilon), -0.5)
    return computing.multiply(centred, scale)


def per_feature(weight: TracedWeight) -> TracedWeight:
    """The weight as a vector: (1, 1, 64) becomes (64,)."""
    return reshaped_weight(weight, math.prod(weight.tensor.shape))


class Recurrence(NamedTuple):
    """All that a recurrent layer can give. `patterns/recurrent.py` keeps what the graph reads."""

    sequence: IrValue
    last_output: IrValue
    states: list[IrValue]


def recurrence(
    spec: LayerSpec, x: IrValue, initial_states: Sequence[IrValue], mask: IrValue | None = None
) -> Recurrence:
    """Adds a recurrent layer on `x`, which is (batch, steps, features).

    If all the initial states are zeros, they are not passed.
    """
    batch, steps, _ = x.shape
    units = spec.settings["units"]
    state_shape = (batch, units)
    inputs, keywords = [x], []
    if not all(map(rearranging.is_zero, initial_states)):
        for state in initial_states:
            inputs.append(rearranging.broadcast_to(state, state_shape))
            keywords.append("initial_state")
    if mask:
        inputs.append(mask)
        keywords.append("mask")
    spec = replace(spec, name=x.graph.site.name, tensor_keywords=tuple(keywords))
    # The whole sequence, the last output, and each last state.
    shapes = [(batch, steps, units), state_shape] + [state_shape] * len(initial_states)
    results = [(shape, x.dtype) for shape in shapes]
    node = x.graph.add_node("recurrence", inputs, results, layer=spec)
    sequence, last_output, *states = node.outputs
    return Recurrence(sequence, last_output, states)
