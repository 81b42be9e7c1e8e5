"""What a model computes at inference, as one flat list of ops.

Two ways to write one function give the same ops. Nested models and TimeDistributed are opened,
Dropout and the like are left out, a layer's activation is an op of its own, and channels-first
layers become channels-last ones between transpositions, which cancel wherever two meet.
`dataflow_builder.py` makes the list.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..model.automatic_names import is_automatic
from ..model.graph import Component
from .inference_settings import CUSTOM

Axes = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Op:
    """One call of a layer or an operation, or one of the model's inputs.

    Attributes:
        name: The layer that it comes from.
        path: Where that layer is in the checkpoint, if it is stored.
        has_weights: Whether the layer holds weights or assets.
        is_substep: Whether it is only part of its layer's work, such as the activation.
        number: Its place in the list. An op comes after those that feed it.
        output_names: The names that its author gave to the model's outputs that it computes.
        layer: What it is a call of, for an edit that has to change that.
    """

    kind: str
    settings: dict[str, Any]
    inputs: list[Port]
    name: str | None = None
    path: str | None = None
    has_weights: bool = False
    is_substep: bool = False
    number: int = 0
    output_names: list[str] = field(default_factory=list)
    layer: Component | None = None

    @property
    def is_custom(self) -> bool:
        return self.kind.startswith(CUSTOM)


class Port(NamedTuple):
    """One output of an op, as the next op sees it.

    Attributes:
        axes: A transposition that is yet to be made.
        shape: After that transposition, where the config records it.
        dtype: None where it is not known.
        mask: The formula of the mask that Keras has attached to it; see `automatic_masks.py`.
    """

    op: Op
    output: int = 0
    axes: Axes | None = None
    rank: int | None = None
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    mask: Any = None

    def transposed(self, axes: Sequence[int]) -> Port:
        """The port with one more transposition pending. Two that undo each other leave none."""
        both = tuple(self.axes[axis] if self.axes else axis for axis in axes)
        return self._replace(
            axes=None if both == tuple(range(len(both))) else both,
            rank=len(both),
            shape=self.shape and tuple(self.shape[axis] for axis in axes),
        )

    def untransposed(self) -> Port:
        return self.transposed(np.argsort(self.axes).tolist()) if self.axes else self


class Dataflow(NamedTuple):
    """
    Attributes:
        input_names, output_names: The keys, where the model takes or gives a dict.
        results: {path: what the layer gives}, for the layers that are called once.
        settings: Those of a model of the user's own class, beside its graph.
    """

    ops: list[Op]
    inputs: list[Op]
    outputs: list[Port]
    input_names: list[str] | None
    output_names: list[str] | None
    results: dict[str, Port]
    settings: dict[str, Any]

    @property
    def has_branches(self) -> bool:
        return len(self.outputs) > 1 or any(len({p.op for p in op.inputs}) > 1 for op in self.ops)


def pair_inputs(saved: Dataflow, wanted: Dataflow) -> tuple[dict[Op, Op], bool]:
    """{saved input: the model's}, and whether more than their position says so."""

    def chosen_names(flow: Dataflow) -> list[Any]:
        given = [op.name or "input" for op in flow.inputs]
        return flow.input_names or [None if is_automatic(n, "InputLayer") else n for n in given]

    def shapes(flow: Dataflow) -> list[Any]:
        return [str(op.settings["shape"]) for op in flow.inputs]

    for labels in chosen_names, shapes:
        first, second = (dict(zip(labels(flow), flow.inputs)) for flow in (saved, wanted))
        are_distinct = len(first) == len(saved.inputs) and len(second) == len(wanted.inputs)
        if are_distinct and (first.keys() <= second.keys() or second.keys() <= first.keys()):
            return {op: second[label] for label, op in first.items() if label in second}, True
    return dict(zip(saved.inputs, wanted.inputs)), len(saved.inputs) == len(wanted.inputs) == 1
