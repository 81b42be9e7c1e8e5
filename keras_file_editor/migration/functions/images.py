"""TensorFlow's image functions, spelled out so that every backend computes them alike."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...runtime.keras_internals import import_keras
from .operands import UnsupportedError, fixed, is_whole, operands, require_small, shape_of


def _source_positions(old: int, new: int, grid: str) -> np.ndarray:
    steps = np.arange(require_small([new])[0], dtype="float32")
    if grid == "corners":
        return steps * np.float32((old - 1) / max(new - 1, 1))
    scale = np.float32(old / new)
    return steps * scale if grid == "origin" else (steps + 0.5) * scale - 0.5


def resize(images: Any, size: Any, method: Any, grid: str) -> Any:
    """`grid` is `centres` as in TensorFlow 2, or `origin` or `corners` as in TensorFlow 1."""
    ops = import_keras().ops
    if method not in ("bilinear", "nearest"):
        raise UnsupportedError(f"it resizes by the method {method!r}")
    if method == "bilinear" and images.dtype != "float32":
        images = ops.cast(images, "float32")
    for axis, new in zip((-3, -2), fixed(size), strict=True):
        old = fixed(shape_of(images)[axis])
        positions = _source_positions(old, new, grid)
        if method == "nearest":
            nearest = np.floor(positions + (0 if grid == "origin" else 0.5))
            images = ops.take(images, nearest.clip(0, old - 1).astype("int32"), axis=axis)
            continue
        low = np.floor(positions)
        before, after = (
            ops.take(images, (low + i).clip(0, old - 1).astype("int32"), axis=axis) for i in (0, 1)
        )
        share = (positions - low).astype("float32").reshape(-1, *[1] * (-axis - 1))
        images = before + (after - before) * share
    return images


def _reshaped(images: Any, *sizes: Any) -> Any:
    return import_keras().ops.reshape(images, (-1, *fixed(sizes)))


def depth_to_space(input: Any, block_size: int) -> Any:
    _, height, width, depth = shape_of(input)
    depth = fixed(depth) // block_size**2
    blocks = _reshaped(input, height, width, block_size, block_size, depth)
    moved = import_keras().ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return _reshaped(moved, height * block_size, width * block_size, depth)


def space_to_depth(input: Any, block_size: int) -> Any:
    height, width, depth = fixed(shape_of(input)[1:])
    height, width = height // block_size, width // block_size
    blocks = _reshaped(input, height, block_size, width, block_size, depth)
    moved = import_keras().ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return _reshaped(moved, height, width, depth * block_size**2)


def rgb_to_grayscale(images: Any) -> Any:
    if is_whole(images):
        raise UnsupportedError("it turns whole numbers to grey, which TensorFlow rescales")
    return import_keras().ops.matmul(*operands(images, [[0.2989], [0.5870], [0.1140]]))


def local_response_normalization(
    input: Any, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Any:
    ops, depth = import_keras().ops, fixed(shape_of(input)[-1])
    channels = np.arange(require_small([depth, depth])[0])
    is_near = np.abs(channels[:, None] - channels) <= depth_radius
    sums = ops.matmul(*operands(ops.square(input), is_near))
    return input / ops.power(sums * float(alpha) + float(bias), float(beta))
