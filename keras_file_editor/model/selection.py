"""The part of a graph that the user has asked for, and the part to advise if the whole fails."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import KerasFileError
from .trace import NotRunnableError, Port, TracedOp, upstream


class Selection(NamedTuple):
    """
    Attributes:
        outputs, inputs: The names of the tensors at which `extract` has cut the graph.
        bound: The value that `bind_input` has given an input, by its name.
    """

    outputs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    bound: Mapping[str, Any] = {}

    def then(self, later: Selection) -> Selection:
        inputs = tuple(dict.fromkeys([*self.inputs, *later.inputs]))
        return Selection(later.outputs or self.outputs, inputs, {**self.bound, **later.bound})


WHOLE_GRAPH = Selection()


class BadSelectionError(KerasFileError):
    """The graph has no such tensor, or that cannot take the value."""


class NeedsSelectionError(NotRunnableError):
    """The graph cannot be rebuilt as it is. `advised` is a part of it that can, if one is known."""

    def __init__(self, reason: str, advised: Selection = WHOLE_GRAPH) -> None:
        super().__init__(reason)
        self.advised = advised


def _name_of(port: Port) -> str:
    return "".join(port.op.output_names[port.number : port.number + 1])


def _has_weights(ops: Iterable[TracedOp]) -> bool:
    return any(op.weight and op.weight.tensor.ndim > 1 for op in ops)


def _downstream(sources: Collection[TracedOp], ops: list[TracedOp]) -> set[TracedOp]:
    reached = set(sources)
    for op in ops:
        if op.type != "Shape" and any(port.op in reached for port in op.inputs):
            reached.add(op)
    return reached


def cut_without(obstacles: Collection[TracedOp], outputs: list[Port]) -> Selection:
    """A cut that leaves these operations out and keeps weights, or else `WHOLE_GRAPH`.

    An obstacle ahead of every weight, such as audio decoding, is cut off at the front. The others,
    such as a detector's post-processing, are cut off at the end.
    """
    ops = upstream(outputs)
    weighted = _downstream([op for op in ops if _has_weights([op])], ops)
    in_front = [op for op in obstacles if op not in weighted]
    behind = _downstream([op for op in obstacles if op in weighted], ops)
    computed = _downstream([op for op in ops if op.type == "Placeholder"], ops)

    ends = [*(port for op in ops if op in behind for port in op.inputs), *outputs]
    ends = [
        port
        for port in ends
        if port.op not in behind and port.op in computed and port.op in weighted
    ]
    dropped = set(upstream(Port(op) for op in in_front))
    used = (port for op in upstream(ends) if op not in dropped for port in op.inputs)
    starts = [port for port in used if port.op in dropped and port.op in computed]
    starts = [port for port in starts if port.op.type != "Placeholder"]
    names = [tuple(dict.fromkeys(map(_name_of, side))) for side in (ends if behind else (), starts)]
    if not ends or "" in (*names[0], *names[1]) or not computed.issuperset(in_front):
        return WHOLE_GRAPH
    return Selection(outputs=names[0], inputs=names[1])


def constant_for(
    name: str, value: Any, shape: Sequence[int | None] | None, dtype: str
) -> np.ndarray:
    """The value in the input's dtype. One number fills a shape that is fixed."""
    try:
        given = np.asarray(value)
        array = given.astype(dtype)
        if given.dtype.kind not in "biuf" or ("float" not in dtype and np.any(array != given)):
            raise ValueError
        if shape is None:
            return array
        own = (1,) * (len(shape) - array.ndim) + array.shape
        return np.broadcast_to(
            array, [fixed or size for fixed, size in zip(shape, own, strict=True)]
        )
    except (TypeError, ValueError):
        described = dtype if shape is None else f"{dtype} of the shape {tuple(shape)}"
        raise BadSelectionError(f"{name!r} is {described}, so it cannot be {value!r}.") from None
