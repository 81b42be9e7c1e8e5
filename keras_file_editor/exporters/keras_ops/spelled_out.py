"""Keras operations in terms of simpler ones, for a reader that lacks them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras

Options = Mapping[str, Any]
_GELU_SLOPE = math.sqrt(2 / math.pi)  # Of the approximate GELU, the only one that a reader lacks.


def _relu(x: Any, options: Options) -> Any:
    settings = {key: options.get(key) for key in ("max_value", "negative_slope", "threshold")}
    return import_keras().layers.ReLU(**settings, dtype=x.dtype)(x)


def _normalize(x: Any, options: Options) -> Any:
    """`x` divided by its L2 norm, or by `epsilon` if that is larger."""
    ops, epsilon = import_keras().ops, options.get("epsilon") or 1e-7  # Keras's default.
    if options.get("order") != 2:
        raise UnsupportedError("of another order than 2")
    squares = ops.sum(ops.square(x), axis=options.get("axis"), keepdims=True)
    return x * ops.rsqrt(ops.maximum(squares, epsilon**2))


def _glu(x: Any, options: Options) -> Any:
    ops = import_keras().ops
    values, gates = ops.split(x, 2, options["axis"])
    return values * ops.sigmoid(gates)


def _moved(x: Any, sources: Any, places: Any) -> Any:
    """`moveaxis(x, sources, places)` as a transpose."""
    moved_axes = [source % x.ndim for source in sources]
    order = [axis for axis in range(x.ndim) if axis not in moved_axes]
    for place, source in sorted(zip([p % x.ndim for p in places], sources)):
        order.insert(place, source % x.ndim)
    return import_keras().ops.transpose(x, order)


def axis_by_axis(x: Any, keys: list[Any]) -> Any:
    """`x[a, b]` one axis at a time, since Keras before 3.3 cannot load several indices."""
    ops, axis = import_keras().ops, 0
    for place, key in enumerate(keys):
        if key is ...:
            # The keys after `...` are for the last axes. A None adds an axis, and uses none up.
            later_indices = [later for later in keys[place + 1 :] if later is not None]
            axis = x.ndim - len(later_indices)
            continue
        if not isinstance(key, int | slice | None):
            raise UnsupportedError("with anything but numbers and slices")
        if key is None:
            x = ops.expand_dims(x, axis)
        elif isinstance(key, int):
            x = ops.take(x, key, axis)
            continue  # That axis is gone, so the next one has its number.
        elif key != slice(None):
            if x.shape[axis] is None:
                raise UnsupportedError("along an axis of unknown size")
            sliced_indices = list(range(x.shape[axis])[key])
            x = ops.take(x, sliced_indices, axis)
        axis += 1
    return x


def _listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]


def formulas() -> dict[str, Callable[[Any, Options], Any]]:
    """By the operation's class, a function of its one tensor and its options."""
    ops = import_keras().ops
    return {
        "ReLU": _relu,
        "Normalize": _normalize,
        "Glu": _glu,
        "Swapaxes": lambda x, o: _moved(x, [o["axis1"], o["axis2"]], [o["axis2"], o["axis1"]]),
        "Moveaxis": lambda x, o: _moved(x, _listed(o["source"]), _listed(o["destination"])),
        "Square": lambda x, o: x * x,
        "Negative": lambda x, o: x * -1,
        "Absolute": lambda x, o: ops.maximum(x, x * -1),
        "Abs": lambda x, o: ops.maximum(x, x * -1),
        "Log2": lambda x, o: ops.log(x) / math.log(2),
        "Log10": lambda x, o: ops.log(x) / math.log(10),
        "HardSigmoid": lambda x, o: ops.relu6(x + 3) / 6,
        "HardSilu": lambda x, o: x * ops.hard_sigmoid(x),
        "HardTanh": lambda x, o: ops.clip(x, -1, 1),
        "Gelu": lambda x, o: x * (ops.tanh((x + x * x * x * 0.044715) * _GELU_SLOPE) + 1) / 2,
        "Mish": lambda x, o: x * ops.tanh(ops.softplus(x)),
        "LogSigmoid": lambda x, o: ops.softplus(x * -1) * -1,
        "TanhShrink": lambda x, o: x - ops.tanh(x),
        "Celu": lambda x, o: ops.elu(x / o["alpha"]) * o["alpha"],
        "Elu": lambda x, o: ops.relu(x) + ops.elu(ops.relu(x * -1) * -1) * o["alpha"],
        "Squareplus": lambda x, o: (x + ops.sqrt(x * x + o["b"])) / 2,
        "SoftShrink": lambda x, o: ops.relu(x - o["threshold"]) - ops.relu(x * -1 - o["threshold"]),
        "HardShrink": lambda x, o: ops.where(ops.abs(x) > o["threshold"], x, 0.0),
        "SparseSigmoid": lambda x, o: (ops.clip(x, -1, 1) + 1) / 2,
        "SparsePlus": lambda x, o: ops.square(ops.clip(x, -1, 1) + 1) / 4 + ops.relu(x - 1),
    }
