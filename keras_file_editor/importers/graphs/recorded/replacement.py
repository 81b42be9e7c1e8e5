"""One call of a recorded layer that takes the place of several operations of a trace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ....base.ordering import inputs_first
from ....model.graph import Component, find_all
from ....model.trace import Port, TracedOp


@dataclass(eq=False)
class Replacement:
    """A layer's call, and the trace's tensors that it gives.

    Attributes:
        layer: The layer, which owns its weights.
        args: Its arguments, with ports for the tensors. `kwargs` has its keywords.
        outputs: For each port that it stands for, which of its outputs that is.
        weights: The paths of the file's weights that its layer takes.
        own_scope: The scope of its operations.
    """

    layer: Component
    args: list[Any]
    outputs: dict[Port, int]
    kwargs: dict[str, Any] = field(default_factory=dict)
    weights: frozenset[str] = frozenset()
    own_scope: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[Port]:
        return list(find_all(Port, [self.args, self.kwargs]))

    @property
    def last_op(self) -> TracedOp:
        return max((port.op for port in self.outputs), key=lambda op: op.position)


Step = Replacement | TracedOp


def op_of(step: Step) -> TracedOp:
    return step.last_op if isinstance(step, Replacement) else step


def _steps(outputs: list[Port], replacements: list[Replacement]) -> list[Step]:
    """The steps that the outputs need with these replacements, in the trace's order if possible."""
    makers: dict[Port, Step] = {}
    for replacement in replacements:
        for port in replacement.outputs:
            makers.setdefault(port, replacement)

    def sources(step: Step) -> list[Step]:
        return [makers.get(port, port.op) for port in step.inputs]

    # The first walk finds the steps that are needed. The second orders them by their positions.
    needed = inputs_first([makers.get(port, port.op) for port in outputs], sources)
    return inputs_first(sorted(needed, key=lambda step: op_of(step).position), sources)


def _contested_weights(steps: list[Step]) -> set[str]:
    """The paths of the weights that several layers use, or a layer and a plain operation."""
    owners: dict[str, set[Component | None]] = {}
    for step in steps:
        if isinstance(step, Replacement):
            for path in step.weights:
                owners.setdefault(path, set()).add(step.layer)
        elif step.weight and not step.weight.is_constant:
            owners.setdefault(step.weight.path, set()).add(None)  # A plain operation reads it.
    return {path for path, its_owners in owners.items() if len(its_owners) > 1}


def choose_steps(outputs: list[Port], offered: Iterable[Replacement]) -> list[Step]:
    """The steps that compute the outputs, in order.

    Of two replacements for one port, the earlier is taken. But a weight can have only one owner.
    If an Embedding's matrix is also multiplied with directly, for one, the Embedding has to go.
    """
    replacements = list(offered)
    while True:
        steps = _steps(outputs, replacements)
        contested = _contested_weights(steps)
        rivals = [s for s in steps if isinstance(s, Replacement) and s.weights & contested]
        if not rivals:
            return steps
        replacements = [replacement for replacement in replacements if replacement not in rivals]
