"""Which value of an int8 weight each of its scales belongs to."""

from __future__ import annotations

import math

from ..tensors.tensor import Shape
from .layer_record import Settings


def scale_layout(
    kernel: Shape, scale: Shape, class_name: str | None, settings: Settings, role: str | None
) -> tuple[tuple[int, ...], Shape] | None:
    """How to lay an int8 layer's scale over its kernel: (the order of its axes, its shape)."""
    axes = tuple(range(len(scale)))
    shape: Shape | None = None
    if role == "embeddings":
        shape = (kernel[0], 1)
    elif class_name == "Dense" or role == "reverse_embeddings":
        shape = (1, kernel[-1])
    elif class_name == "EinsumDense":
        # The scale is stored in the layout of the layer's output.
        left, output = settings["equation"].replace("...", "").split("->")
        letters = left.split(",")[1]
        if len(scale) >= len(output):
            output = "." * (len(scale) - len(output)) + output
            axes = tuple(sorted(axes, key=lambda axis: letters.find(output[axis])))
            shape = tuple(scale[output.index(c)] if c in output else 1 for c in letters)
    if shape is None or math.prod(shape) != math.prod(scale):
        return None
    return (axes, shape) if all(a in (1, b) for a, b in zip(shape, kernel)) else None
