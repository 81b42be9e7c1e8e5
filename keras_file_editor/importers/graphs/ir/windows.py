"""Convolutions, pooling and resizing. Their tensors always have the channels last."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ops import windows as keras_windows
from ....ops.sizes import UnsupportedError
from ....ops.tables import TENSORFLOW
from . import calls, computing, dims, rearranging
from .dims import Dim, Shape
from .graph import IrValue
from .layers import LayerSpec, layer

Widths = Sequence[Sequence[Any]]
_NUDGE = 1e-3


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
        lost = self.spans if padding == "valid" else [0] * len(self.sizes)
        steps = zip(x.shape[1:-1], lost, self.strides, strict=True)
        return [(size - span - 1) // stride + 1 for size, span, stride in steps]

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
    if y.op == "conv_by_tensor":
        return y["window"]
    settings = y["layer"].settings
    sizes = settings.get("kernel_size") or settings["pool_size"]
    rates = settings.get("dilation_rate") or [1] * len(sizes)
    return Window(tuple(sizes), tuple(settings["strides"]), tuple(rates))


def pad_sides(x: IrValue, widths: Widths, value: float = 0) -> IrValue:
    return rearranging.pad(x, [(0, 0), *widths, (0, 0)], value=value)


def pad_for_maximum(x: IrValue, widths: Widths) -> IrValue:
    """With the lowest number there is, which no maximum takes."""
    return pad_sides(x, widths, -65504.0 if x.dtype == "float16" else -3e38)


def sliding(
    op: str, spec: LayerSpec, x: IrValue, window: Window, padding: str, channels: Dim
) -> IrValue:
    """The node for a convolution or a pooling, whose class name lacks its rank so far."""
    settings: dict[str, Any] = {"strides": list(window.strides), "padding": padding}
    if op == "pool":
        settings["pool_size"] = list(window.sizes)
    else:
        settings |= {"kernel_size": list(window.sizes), "dilation_rate": list(window.rates)}
    class_name = f"{spec.class_name.removesuffix('D').rstrip('123')}{len(window.sizes)}D"
    spec = LayerSpec(class_name, {**spec.settings, **settings}, spec.weights, spec.name)
    return layer(op, spec, [x], (x.shape[0], *window.output_sizes(x, padding), channels))


def conv(
    x: IrValue,
    kernel: IrValue,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    *,
    is_depthwise: bool = False,
) -> IrValue:
    """The kernel is as Keras has it. Fewer inputs in it than `x` has channels mean groups."""
    *sizes, inputs, outputs = dims.fixed(kernel.shape)
    window, weight = Window(tuple(sizes), tuple(strides), tuple(rates)), x.graph.as_weight(kernel)
    channels = inputs * outputs if is_depthwise else outputs
    if weight is None:
        shape = (x.shape[0], *window.output_sizes(x, padding), channels)
        settings = {"window": window, "padding": padding, "is_depthwise": is_depthwise}
        return x.graph.add("conv_by_tensor", [x, kernel], shape, x.dtype, **settings)
    if not isinstance(x.shape[-1], int):
        x = rearranging.reshape(x, (*x.shape[:-1], inputs))
    if is_depthwise:
        spec = LayerSpec("DepthwiseConv", {"depth_multiplier": outputs})
    else:
        spec = LayerSpec("Conv", {"filters": outputs, "groups": x.shape[-1] // inputs})
    return sliding(
        "conv", spec.changed({"kernel": weight}, use_bias=False), x, window, padding, channels
    )


def conv_transpose(
    x: IrValue, kernel: IrValue, strides: Sequence[int], rates: Sequence[int], crops: Widths
) -> IrValue:
    """`crops` says how much is cut off each side of the full result. Less than 0 adds zeros."""
    *sizes, filters, _ = dims.fixed(kernel.shape)
    window, weight = Window(tuple(sizes), tuple(strides), tuple(rates)), x.graph.as_weight(kernel)
    overlaps = [span + 1 - stride for span, stride in zip(window.spans, strides)]
    as_same = [(max(n, 0) // 2, n - max(n, 0) // 2) for n in overlaps]
    padding = "same" if any(overlaps) and [*map(tuple, crops)] == as_same else "valid"
    extra = [0 if padding == "same" else max(n, 0) for n in overlaps]
    grown = [size * stride + more for size, stride, more in zip(x.shape[1:-1], strides, extra)]
    shape = (x.shape[0], *grown, filters)
    settings: dict[str, Any] = {"strides": list(strides), "dilation_rate": list(rates)}
    settings["padding"] = padding
    if weight is None:
        function = functools.partial(keras_windows.transposed_by_keras, **settings)
        result = calls.call(function, x, kernel, result=(shape, x.dtype))[0]
    else:
        settings |= {"filters": filters, "kernel_size": sizes, "use_bias": False}
        spec = LayerSpec(f"Conv{len(sizes)}DTranspose", settings, {"kernel": weight})
        result = layer("conv_transpose", spec, [x], shape)
    if padding == "same":
        return result
    # Where the kernel is shorter than the stride, Keras has added zeros at the end already.
    return pad_sides(result, [(-a, min(n, 0) - b) for (a, b), n in zip(crops, overlaps)])


def pool(
    kind: str, x: IrValue, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> IrValue:
    """`kind` is "Max" or "Average"."""
    window = Window(tuple(sizes), tuple(strides), (1,) * len(sizes))
    return sliding("pool", LayerSpec(f"{kind}Pooling"), x, window, padding, x.shape[-1])


def depth_to_space(x: IrValue, block: int) -> IrValue:
    shape = (x.shape[0], x.shape[1] * block, x.shape[2] * block, x.shape[3] // block**2)
    function = functools.partial(TENSORFLOW["depth_to_space"], block_size=block)
    return calls.call(function, x, result=(shape, x.dtype))[0]


def space_to_depth(x: IrValue, block: int) -> IrValue:
    batch, height, width, channels = x.shape
    blocks = rearranging.reshape(
        x, (batch, height // block, block, width // block, block, channels)
    )
    moved = rearranging.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return rearranging.reshape(moved, (batch, height // block, width // block, channels * block**2))


class Sampling(NamedTuple):
    """How a resize finds each new pixel among the old ones.

    Attributes:
        method: "nearest", "bilinear" or "bicubic".
        grid: Which points of the two images lie on each other: "centres", "origin" or "corners".
        rounding: For "nearest", which of two neighbours: "floor", "ceil", "up" or "down" at a tie.
        sharpness: The coefficient of the cubic polynomial.
    """

    method: str
    grid: str
    rounding: str = "floor"
    sharpness: float = -0.75


def _positions(x: IrValue, axis: int, new: Dim, scale: float | None, grid: str) -> IrValue:
    """For each new pixel along the axis, where it lies among the old ones."""
    graph, shift = x.graph, 1 if grid == "corners" else 0
    sizes = [
        computing.cast(graph.constant(n - shift, "int32"), "float32") for n in (x.shape[axis], new)
    ]
    step = computing.divide(sizes[0], computing.apply("maximum", sizes[1], 1))
    counted = computing.cast(rearranging.arange(graph, new), "float32")
    if grid == "centres":
        counted = computing.add(counted, 0.5)
    if scale and grid != "corners":
        placed = computing.divide(counted, scale)
    else:
        placed = computing.multiply(counted, step)
    return computing.subtract(placed, 0.5) if grid == "centres" else placed


def _cubic_share(distance: IrValue, tap: int, sharpness: float) -> IrValue:
    """Keys's kernel, for the pixel `tap` places after the one just before the position."""
    d = computing.apply("abs", computing.subtract(distance, tap))
    coefficients = [sharpness + 2, -sharpness - 3, 0, 1]
    if tap not in (0, 1):
        coefficients = [sharpness * each for each in (1, -5, 8, -4)]
    share = computing.multiply(d, coefficients[0])
    for coefficient in coefficients[1:3]:
        share = computing.multiply(computing.add(share, coefficient), d)
    return computing.add(share, coefficients[3])


def _resized_along(
    x: IrValue, axis: int, positions: IrValue, how: Sampling, is_scaled: bool
) -> IrValue:
    """Each new pixel is made of the old ones around its position: one, two or four of them."""

    def pixels(places: IrValue) -> IrValue:
        inside = computing.clip(
            computing.cast(places, "int32"), 0, x.graph.constant(x.shape[axis] - 1, "int32")
        )
        return rearranging.take(x, inside, axis)

    if how.method == "nearest":
        function = "floor" if how.rounding in ("floor", "up") else "ceil"
        shift = {"up": 0.5, "down": -0.5}.get(how.rounding, 0)
        if not positions.is_constant and is_scaled:
            # A compiler multiplies by 1 / 1.5 for a division, and 3 then gives 1.9999999.
            shift += _NUDGE if function == "floor" else -_NUDGE
        return pixels(computing.apply(function, computing.add(positions, shift)))
    before = computing.apply("floor", positions)
    distance = computing.cast(computing.subtract(positions, before), x.dtype)
    distance = rearranging.reshape(distance, (-1, *[1] * (x.rank - 1 - axis)))
    if how.method == "bilinear":
        first, second = pixels(before), pixels(computing.add(before, 1))
        return computing.add(first, computing.multiply(computing.subtract(second, first), distance))
    parts = (
        computing.multiply(
            pixels(computing.add(before, tap)), _cubic_share(distance, tap, how.sharpness)
        )
        for tap in range(-1, 3)
    )
    return functools.reduce(computing.add, parts)


def _only_repeats(how: Sampling, factors: list[int]) -> bool:
    """Whether a nearest resize by these whole factors gives each pixel that many times."""
    rule = how.grid, how.rounding
    is_halfway = rule == ("origin", "down") and max(factors) <= 2
    return rule in (("origin", "floor"), ("centres", "up"), ("centres", "down")) or is_halfway


def resize(x: IrValue, shape: Shape, how: Sampling, scales: Sequence[float | None] = ()) -> IrValue:
    """`scales` has the factor for each axis, if the sizes were rounded from those."""
    if how.grid not in ("centres", "origin", "corners"):
        raise UnsupportedError(f"it resizes on the grid {how.grid!r}")
    factors: list[Any] = [new // old for old, new in zip(x.shape, shape)]
    is_whole = all(
        isinstance(n, int) and n * old == new for n, old, new in zip(factors, x.shape, shape)
    )
    is_whole = is_whole and all(scale in (None, n) for scale, n in zip(scales, factors))
    if is_whole and factors[0] == factors[-1] == 1 and 2 < x.rank < 6 and max(factors) > 1:
        size = factors[1] if x.rank == 3 else factors[1:-1]
        spec = LayerSpec(f"UpSampling{x.rank - 2}D", {"size": size})
        if how.method == "nearest" and _only_repeats(how, factors):
            return layer("upsample", spec, [x], shape)
        if (how.method, how.grid, x.rank) == ("bilinear", "centres", 4):
            return layer("upsample", spec.changed(interpolation="bilinear"), [x], shape)
    for axis, (new, scale) in enumerate(zip(shape, scales or [None] * x.rank)):
        if new != x.shape[axis]:
            x = _resized_along(x, axis, _positions(x, axis, new, scale, how.grid), how, bool(scale))
    return x
