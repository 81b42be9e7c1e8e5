"""Convolutions, pooling and resizing. Their tensors always have the channels last."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ops import windows as keras_windows
from ....ops.sizes import UnsupportedError
from ....ops.tables import TENSORFLOW
from . import calls, computing, dims, rearranging
from .computing import add
from .dims import Dim, Shape
from .graph import IrValue
from .layers import LayerSpec, layer

Widths = Sequence[Sequence[Any]]
_NUDGE = 1e-3  # In pixels. It is added to a position to outweigh the error of a division.
_LOWEST_FLOAT16 = -65504.0
_ABOUT_LOWEST_FLOAT32 = -3e38


class Window(NamedTuple):
    """Each field has one entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    rates: tuple[int, ...]

    @property
    def spans(self) -> list[int]:
        """How far the window reaches beyond its first element."""
        return [(size - 1) * rate for size, rate in zip(self.sizes, self.rates)]

    def output_sizes(self, x: IrValue, padding: str) -> list[Dim]:
        """The spatial sizes of the result, for the padding "valid" or "same"."""
        # Without padding, no window can start in the last `span` elements.
        lost_sizes = self.spans if padding == "valid" else [0] * len(self.sizes)
        per_axis = zip(x.shape[1:-1], lost_sizes, self.strides, strict=True)
        return [(size - lost - 1) // stride + 1 for size, lost, stride in per_axis]

    def same_padding(self, x: IrValue) -> list[tuple[Dim, Dim]]:
        """The widths that Keras's "same" pads by. With a stride, they depend on the size."""
        pairs = []
        for size, span, stride in zip(x.shape[1:-1], self.spans, self.strides):
            # The last window starts `(size - 1) % stride` before the last element.
            total = span - (size - 1) % stride if span else 0
            if 0 < span < stride - 1:  # Such a window may end before the input does.
                total = dims.maximum(total, 0)
            pairs.append((total // 2, total - total // 2))
        return pairs


def window_of(y: IrValue) -> Window:
    """The window of the convolution or the pooling that made `y`."""
    if y.op == "conv_by_tensor":  # Its kernel is computed, so it has no layer.
        return y["window"]
    settings = y["layer"].settings
    sizes = settings.get("kernel_size") or settings["pool_size"]
    rates = settings.get("dilation_rate") or [1] * len(sizes)
    return Window(tuple(sizes), tuple(settings["strides"]), tuple(rates))


def pad_sides(x: IrValue, widths: Widths, value: float = 0) -> IrValue:
    """Pads the spatial axes, each by its (before, after) in `widths`."""
    return rearranging.pad(x, [(0, 0), *widths, (0, 0)], value=value)


def pad_for_maximum(x: IrValue, widths: Widths) -> IrValue:
    """Pads the spatial axes with about the lowest number there is, which no maximum takes."""
    return pad_sides(x, widths, _LOWEST_FLOAT16 if x.dtype == "float16" else _ABOUT_LOWEST_FLOAT32)


def sliding(
    op: str, spec: LayerSpec, x: IrValue, window: Window, padding: str, channels: Dim
) -> IrValue:
    """Adds a convolution or a pooling layer: `spec`, completed with the window and the padding.

    The class name gets the window's rank, so "Conv" or "Conv1D" becomes "Conv2D" on an image.
    """
    settings: dict[str, Any] = {"strides": list(window.strides), "padding": padding}
    if op == "pool":
        settings["pool_size"] = list(window.sizes)
    else:
        settings |= {"kernel_size": list(window.sizes), "dilation_rate": list(window.rates)}
    name_without_rank = spec.class_name.removesuffix("D").rstrip("123")
    class_name = f"{name_without_rank}{len(window.sizes)}D"
    completed = LayerSpec(class_name, {**spec.settings, **settings}, spec.weights, spec.name)
    return layer(op, completed, [x], (x.shape[0], *window.output_sizes(x, padding), channels))


def conv(
    x: IrValue,
    kernel: IrValue,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    *,
    is_depthwise: bool = False,
) -> IrValue:
    """Convolves `x`, with a layer if that can own the kernel, and otherwise with an operation.

    The kernel is (*sizes, inputs, outputs), as in Keras. If `x` has more channels than the kernel
    has inputs, the convolution is grouped.
    """
    # A depthwise kernel's `outputs` are those of each input channel.
    *sizes, inputs, outputs = dims.fixed(kernel.shape)
    window = Window(tuple(sizes), tuple(strides), tuple(rates))
    weight = x.graph.as_weight(kernel)
    channels = inputs * outputs if is_depthwise else outputs
    if weight is None:
        shape = (x.shape[0], *window.output_sizes(x, padding), channels)
        settings = {"window": window, "padding": padding, "is_depthwise": is_depthwise}
        return x.graph.add("conv_by_tensor", [x, kernel], shape, x.dtype, **settings)
    if not isinstance(x.shape[-1], int):  # A layer needs a fixed number of channels.
        x = rearranging.reshape(x, (*x.shape[:-1], inputs))
    if is_depthwise:
        spec = LayerSpec("DepthwiseConv", {"depth_multiplier": outputs})
    else:
        spec = LayerSpec("Conv", {"filters": outputs, "groups": x.shape[-1] // inputs})
    spec = spec.changed({"kernel": weight}, use_bias=False)
    return sliding("conv", spec, x, window, padding, channels)


def _crops_like_same(crops: Widths, overlaps: list[int]) -> bool:
    """Whether these crops are what `padding="same"` cuts off a transposed convolution.

    False if all overlaps are 0: "same" and "valid" then agree, and "valid" is Keras's default.
    """
    crops_of_same = []
    for overlap in overlaps:
        before = max(overlap, 0) // 2
        crops_of_same.append((before, overlap - before))
    return any(overlaps) and [tuple(pair) for pair in crops] == crops_of_same


def conv_transpose(
    x: IrValue,
    kernel: IrValue,
    strides: Sequence[int],
    rates: Sequence[int],
    crops: Widths,
    bias: IrValue | None = None,
) -> IrValue:
    """A transposed convolution, with a layer if that can own the kernel.

    `crops` says how much is cut off each side of the full result. Less than 0 adds zeros.
    """
    *sizes, filters, _input_channels = dims.fixed(kernel.shape)
    window = Window(tuple(sizes), tuple(strides), tuple(rates))
    weight = x.graph.as_weight(kernel)
    # By how much two neighbouring windows overlap. Below 0, there is a gap between them.
    overlaps = [span + 1 - stride for span, stride in zip(window.spans, strides)]
    padding = "same" if _crops_like_same(crops, overlaps) else "valid"
    output_sizes = []
    for size, stride, overlap in zip(x.shape[1:-1], strides, overlaps):
        overhang = 0 if padding == "same" else max(overlap, 0)
        output_sizes.append(size * stride + overhang)
    shape = (x.shape[0], *output_sizes, filters)

    settings: dict[str, Any] = {
        "strides": list(strides),
        "dilation_rate": list(rates),
        "padding": padding,
    }
    if weight is None:
        function = functools.partial(keras_windows.transposed_by_keras, **settings)
        (result,) = calls.call(function, x, kernel, result=(shape, x.dtype))
    else:
        settings |= {"filters": filters, "kernel_size": sizes, "use_bias": False}
        spec = LayerSpec(f"Conv{len(sizes)}DTranspose", settings, {"kernel": weight})
        result = layer("conv_transpose", spec, [x], shape)
    if padding == "same":
        return add(result, bias) if bias else result
    # A negative width crops. Where there are gaps, Keras has added zeros at the end already.
    widths = [
        (-before, min(overlap, 0) - after) for (before, after), overlap in zip(crops, overlaps)
    ]
    if bias is None:
        return pad_sides(result, widths)
    if all(dims.is_fixed(pair) and max(dims.fixed(pair)) <= 0 for pair in widths):
        return pad_sides(add(result, bias), widths)  # Ahead of a crop, the layer can own the bias.
    return add(pad_sides(result, widths), bias)


def pool(
    kind: str, x: IrValue, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> IrValue:
    """Adds a pooling layer. `kind` is "Max" or "Average"."""
    window = Window(tuple(sizes), tuple(strides), (1,) * len(sizes))
    return sliding("pool", LayerSpec(f"{kind}Pooling"), x, window, padding, x.shape[-1])


def depth_to_space(x: IrValue, block: int) -> IrValue:
    """Spreads each pixel's channels over a square of `block` by `block` pixels."""
    batch, height, width, channels = x.shape[0], x.shape[1], x.shape[2], x.shape[3]
    shape = (batch, height * block, width * block, channels // block**2)
    function = functools.partial(TENSORFLOW["depth_to_space"], block_size=block)
    (result,) = calls.call(function, x, result=(shape, x.dtype))
    return result


def space_to_depth(x: IrValue, block: int) -> IrValue:
    """Gathers each square of `block` by `block` pixels into the channels of one pixel."""
    batch, height, width, channels = x.shape
    blocks = rearranging.reshape(
        x, (batch, height // block, block, width // block, block, channels)
    )
    # Bring the two axes of size `block` together, in front of the channels.
    moved = rearranging.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return rearranging.reshape(moved, (batch, height // block, width // block, channels * block**2))


class Sampling(NamedTuple):
    """How a resize finds each new pixel among the old ones.

    Attributes:
        method: "nearest", "bilinear" or "bicubic".
        grid: Which points of the two images lie on each other: "centres", "origin" or "corners".
        rounding: For "nearest", which of two neighbours: "floor", "ceil", "up" or "down" at a tie.
        sharpness: The coefficient of the cubic polynomial.
        one_pixel_is_the_first: Whether a resize to a single pixel takes the first, on any grid.
    """

    method: str
    grid: str
    rounding: str = "floor"
    sharpness: float = -0.75
    one_pixel_is_the_first: bool = False


def _positions(x: IrValue, axis: int, new_size: Dim, scale: float | None, grid: str) -> IrValue:
    """For each new pixel along the axis, where it lies among the old ones.

    From 2 pixels to 4, that is [0, 0.5, 1, 1.5] on the grid "origin", [-0.25, 0.25, 0.75, 1.25] on
    "centres", and [0, 1/3, 2/3, 1] on "corners".
    """

    def extent(size: Dim) -> IrValue:
        length = size - 1 if grid == "corners" else size
        return computing.cast(x.graph.constant(length, "int32"), "float32")

    old_extent, new_extent = extent(x.shape[axis]), extent(new_size)
    # A single new pixel has an extent of 0 on the grid "corners", which must not be the divisor.
    divisor = computing.apply("maximum", new_extent, 1)
    if divisor.is_constant and not old_extent.is_constant:
        # A compiler would multiply by the reciprocal of a constant, which rounds otherwise, and so
        # picks other pixels. This is the same number, but is no constant.
        smaller = computing.apply("minimum", old_extent, divisor)
        divisor = computing.apply("maximum", smaller, divisor)
    step = computing.divide(old_extent, divisor)
    new_pixels = computing.cast(rearranging.arange(x.graph, new_size), "float32")
    if grid == "centres":
        new_pixels = computing.add(new_pixels, 0.5)
    # A given scale is more exact than the ratio of the rounded sizes, but may miss the corners.
    if scale and grid != "corners":
        positions = computing.divide(new_pixels, scale)
    else:
        positions = computing.multiply(new_pixels, step)
    return computing.subtract(positions, 0.5) if grid == "centres" else positions


def _cubic_share(fraction: IrValue, tap: int, sharpness: float) -> IrValue:
    """How much one of four old pixels counts in a bicubic resize, by Keys's kernel.

    The new pixel lies `fraction` after some old pixel, and this one lies `tap` (-1 to 2) after it.
    """
    distance = computing.apply("abs", computing.subtract(fraction, tap))
    if tap in (0, 1):  # The two nearest pixels. The kernel has another polynomial past distance 1.
        cubic, square, linear, constant = sharpness + 2, -sharpness - 3, 0.0, 1.0
    else:
        cubic, square, linear, constant = (sharpness * factor for factor in (1, -5, 8, -4))
    share = computing.multiply(distance, cubic)  # The polynomial, by Horner's method.
    for coefficient in square, linear:
        share = computing.multiply(computing.add(share, coefficient), distance)
    return computing.add(share, constant)


def _rounded_positions(positions: IrValue, rounding: str, is_scaled: bool) -> IrValue:
    """The positions, rounded to whole pixels. `is_scaled` says that a division made them."""
    # To the nearest pixel, a tie goes "up" with `floor(p + 0.5)` and "down" with `ceil(p - 0.5)`.
    function = "floor" if rounding in ("floor", "up") else "ceil"
    shift = {"up": 0.5, "down": -0.5}.get(rounding, 0)
    if not positions.is_constant and is_scaled:
        # A compiler multiplies by 1 / 1.5 for a division, and 3 then gives 1.9999999.
        shift += _NUDGE if function == "floor" else -_NUDGE
    return computing.apply(function, computing.add(positions, shift))


def _resized_along(
    x: IrValue, axis: int, positions: IrValue, how: Sampling, is_scaled: bool
) -> IrValue:
    """Resizes one axis. Each new pixel is made of the 1, 2 or 4 old ones around its position."""

    def pixels_at(places: IrValue) -> IrValue:
        indices = computing.cast(places, "int32")
        last_index = x.graph.constant(x.shape[axis] - 1, "int32")
        return rearranging.take(x, computing.clip(indices, 0, last_index), axis)

    if how.method == "nearest":
        return pixels_at(_rounded_positions(positions, how.rounding, is_scaled))
    before = computing.apply("floor", positions)
    fraction = computing.cast(computing.subtract(positions, before), x.dtype)
    later_axes = x.rank - 1 - axis
    fraction = rearranging.reshape(fraction, (-1, *[1] * later_axes))  # It lines up with `axis`.
    if how.method == "bilinear":
        left, right = pixels_at(before), pixels_at(computing.add(before, 1))
        return computing.add(left, computing.multiply(computing.subtract(right, left), fraction))

    def weighted_pixels(tap: int) -> IrValue:
        pixels = pixels_at(computing.add(before, tap))
        return computing.multiply(pixels, _cubic_share(fraction, tap, how.sharpness))

    # Bicubic: the two old pixels on either side, counted from `before`.
    return functools.reduce(computing.add, map(weighted_pixels, (-1, 0, 1, 2)))


def _only_repeats(how: Sampling, factors: list[int]) -> bool:
    """Whether a nearest resize by these whole factors gives each pixel that many times."""
    rule = how.grid, how.rounding
    if rule == ("origin", "down"):  # The position 1/2 rounds down, but 2/3 goes to the next pixel.
        return max(factors) <= 2
    return rule in (("origin", "floor"), ("centres", "up"), ("centres", "down"))


def _as_upsampling(
    x: IrValue, shape: Shape, how: Sampling, scales: Sequence[float | None]
) -> IrValue | None:
    """The resize as an UpSampling layer, or None if that would give another result."""
    factors: list[Any] = [new // old for old, new in zip(x.shape, shape)]
    for factor, old, new in zip(factors, x.shape, shape):
        if not isinstance(factor, int) or factor * old != new:
            return None  # The layer takes only fixed, whole factors.
    if any(scale not in (None, factor) for scale, factor in zip(scales, factors)):
        return None  # A scale of 2.1 also makes 8 pixels of 4, but at other positions.
    keeps_batch_and_channels = factors[0] == factors[-1] == 1
    spatial_rank = x.rank - 2
    if not keeps_batch_and_channels or spatial_rank not in (1, 2, 3) or max(factors) <= 1:
        return None
    spatial_factors = factors[1:-1]
    size = spatial_factors[0] if spatial_rank == 1 else spatial_factors  # In 1D it is no list.
    spec = LayerSpec(f"UpSampling{spatial_rank}D", {"size": size})
    if how.method == "nearest" and _only_repeats(how, factors):
        return layer("upsample", spec, [x], shape)
    # Only UpSampling2D can interpolate, and it does so on the grid "centres".
    if spatial_rank == 2 and how.method == "bilinear" and how.grid == "centres":
        return layer("upsample", spec.changed(interpolation="bilinear"), [x], shape)
    return None


def resize(x: IrValue, shape: Shape, how: Sampling, scales: Sequence[float | None] = ()) -> IrValue:
    """Resizes `x` to `shape`, with an UpSampling layer if possible, and otherwise axis by axis.

    `scales` has the factor for each axis, if the sizes were rounded from such factors.
    """
    if how.grid not in ("centres", "origin", "corners"):
        raise UnsupportedError(f"it resizes on the grid {how.grid!r}")
    if upsampled := _as_upsampling(x, shape, how, scales):
        return upsampled
    for axis, (new_size, scale) in enumerate(zip(shape, scales or [None] * x.rank)):
        if new_size != x.shape[axis]:
            positions = _positions(x, axis, new_size, scale, how.grid)
            may_shrink_to_one = (
                dims.lowest(new_size) < 2 and dims.lowest(new_size - x.shape[axis]) < 0
            )
            if how.one_pixel_is_the_first and may_shrink_to_one:
                has_several = x.graph.constant(dims.minimum(new_size - 1, 1), "int32")
                positions = computing.multiply(positions, computing.cast(has_several, "float32"))
            x = _resized_along(x, axis, positions, how, is_scaled=bool(scale))
    return x
