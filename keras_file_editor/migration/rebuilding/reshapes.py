"""What the samples add to the sizes that a Reshape is given.

In `reshape(x, (shape(y)[0], -1, 8))`, nothing in the graph says that `y` has the batch size of `x`.
If the two are equal in both samples, Keras's own Reshape layer can do the job. The check of
the whole
model then tests the result.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...model.trace import Port, TracedOp
from ..functions.sizes import NO_AXIS, Size
from .samples import Samples


def clarified(op: TracedOp, tensor: Any, given: Any, samples: Samples | None) -> list[Any]:
    sizes = list(given) if isinstance(given, list) else given.tolist()
    for axis, fixed in enumerate(Port(op).shape or ()):
        sizes[axis] = sizes[axis] if fixed is None else fixed
    if not any(isinstance(size, Size) for size in sizes):
        return sizes
    before = list(zip(*samples.shapes_of(op.inputs[0]))) if samples else []
    after = list(zip(*samples.shapes_of(Port(op)))) if samples else []
    before = before if after else []
    fixed_product = math.prod(size for size in tensor.shape if size)
    for axis, size in enumerate(sizes):
        if not isinstance(size, Size) and size != -1:
            continue
        equal = [n for n, seen in enumerate(before) if seen == after[axis] and not tensor.shape[n]]
        if equal and len(set(after[axis])) > 1:
            sizes[axis] = Size.of(tensor, axis if axis in equal else equal[0])
        elif size == -1 and after and len(after[axis]) > len(set(after[axis])):
            sizes[axis] = after[axis][0] if fixed_product % after[axis][0] == 0 else size
        elif isinstance(size, Size) and size.tensor is not tensor:
            sizes[axis] = replace(size, axis=NO_AXIS)
    return sizes
