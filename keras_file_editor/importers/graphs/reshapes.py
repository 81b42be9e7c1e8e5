"""What the samples add to the sizes that a Reshape is given.

In `reshape(x, (shape(y)[0], -1, 8))`, nothing in the graph says that `y` has the batch size of `x`.
If the two are equal in all the samples, Keras's own Reshape layer can do the job. The check of the
whole model then tests the result.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...model.trace import Port, TracedOp
from ...ops.sizes import NO_AXIS, Size, shape_of
from .samples import Samples


def _free_sizes(tensor: Any, shapes: list[tuple[int, ...]]) -> list[tuple[tuple[int, ...], Size]]:
    """(its value in each sample, the size) for each free axis that differs between the samples."""
    by_axis = enumerate(zip(*shapes))
    varying = [(n, seen) for n, seen in by_axis if not tensor.shape[n] and len(set(seen)) > 1]
    return [(seen, Size.of(tensor, axis)) for axis, seen in varying]


def _merged(tensor: Any, shapes: list[tuple[int, ...]], seen: tuple[int, ...]) -> Size | None:
    """The product of the tensor's first axes that has these values, as when steps join the
    batch.
    """
    for count in range(2, len(tensor.shape)) if len(set(seen)) > 1 else ():
        if tuple(math.prod(shape[:count]) for shape in shapes) == seen:
            product: Any = math.prod(shape_of(tensor)[:count])
            return replace(product, axis=NO_AXIS)
    return None


def clarified(
    op: TracedOp, tensor: Any, given: Any, samples: Samples | None, model_inputs: list[Any]
) -> list[Any]:
    sizes = list(given) if isinstance(given, list) else given.tolist()
    for axis, fixed in enumerate(Port(op).shape or ()):
        sizes[axis] = sizes[axis] if fixed is None else fixed
    if not any(isinstance(size, Size) for size in sizes):
        return sizes
    for axis, size in enumerate(sizes):
        if isinstance(size, Size) and size.tensor is not tensor:
            sizes[axis] = replace(size, axis=NO_AXIS)
    if samples is None or not samples.shapes_of(Port(op)):
        return sizes

    before = samples.shapes_of(op.inputs[0])
    own = _free_sizes(tensor, before)
    fixed_product = math.prod(size for size in tensor.shape if size)
    for axis, seen in enumerate(zip(*samples.shapes_of(Port(op)))):
        equal = [size for values, size in own if values == seen]
        if equal and (isinstance(sizes[axis], Size) or sizes[axis] == -1):
            sizes[axis] = next((size for size in equal if size.axis == axis), equal[0])
        elif sizes[axis] == -1 and len(seen) > len(set(seen)) == 1 and fixed_product % seen[0] == 0:
            sizes[axis] = seen[0]
        elif sizes[axis] == -1 and (merged := _merged(tensor, before, seen)):
            sizes[axis] = merged
        elif sizes[axis] == -1 and sizes[0] != Size(0):  # As when steps come out of the batch.
            for number, source in enumerate(model_inputs):
                free = _free_sizes(source, [each.inputs[number].shape for each in samples.drawn])
                for size in (size for values, size in free if values == seen):
                    sizes[axis] = replace(size, axis=NO_AXIS)
    return sizes
