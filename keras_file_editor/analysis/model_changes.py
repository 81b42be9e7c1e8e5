"""What differs between two models' dataflows, once their layers with weights are paired."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..base import names
from . import op_kinds
from .dataflow import Dataflow, Op, Port, pair_inputs
from .findings import Finding
from .inference_settings import CUSTOM
from .setting_differences import in_the_code, setting_findings


class OpMatch(NamedTuple):
    """Two ops that stand in the same place.

    Attributes:
        inputs: For each input of the model's op, the pair of ops that feeds it, if there is one.
        slots: For each input of the model's op, which input of the saved op it is.
    """

    inputs: list[tuple[Op, Op] | None]
    slots: list[int]


def _about(op: Op) -> str:
    """What a message calls an op."""
    if op.kind == "Transpose" and op.is_substep:
        return "a change of the axes' order"
    if op.kind == "Cast" and op.is_substep:
        return f"a cast to {op.settings['dtype']} in {op.name!r}"
    return f"{op.kind.removeprefix('custom ')} {op.name!r}"


def _only_indexes_tables(flow: Dataflow, source: Op) -> bool:
    """Embedding casts its ids itself, so they may come as any type that holds them all."""
    users = [op for op in flow.ops if any(port.op is source for port in op.inputs)]
    holds_any_id = source.settings["dtype"] in ("int32", "int64", "float32", "float64")
    return holds_any_id and all(op.kind in ("Embedding", "NotEqual") for op in users)


def _with_axis_from_the_end(op: Op, rank: int | None) -> Mapping[str, Any]:
    if not rank or "axis" not in op.settings or op.is_custom:
        return op.settings
    return op.settings | {"axis": op_kinds.axis_from_the_end(op.kind, op.settings["axis"], rank)}


class ModelChanges:
    """Walks both dataflows in step, from the outputs back to the inputs.

    Attributes:
        findings: Of the kinds `setting` and `graph`.
        matches: By (saved op, the model's op).
        outputs: For each output of the model, the pair of ops that gives it, if there is one.
    """

    def __init__(self, saved: Dataflow, wanted: Dataflow, moves: Mapping[str, str]) -> None:
        """`moves` gives the model's path for each saved object whose weights it takes."""
        self.saved, self.wanted = saved, wanted
        self.findings: list[Finding] = []
        self.matches: dict[tuple[Op, Op], OpMatch] = {}
        self._pending: list[tuple[Op, Op]] = []
        self._labels: dict[Op, object] = {}  # Equal for ops that are known to be the same layer.
        self._skipped: set[Op] = set()  # Layers that the plan drops or initializes, and so names.
        self.findings += setting_findings(saved.settings, wanted.settings, "", None)
        self._label_layers(moves)
        self._compare_inputs()
        self._numbers: dict[object, int] = {}
        self._forms = [self._number_forms(with_settings) for with_settings in (True, False)]
        self.outputs = self._compare_outputs()
        while self._pending:
            if (pair := self._pending.pop()) not in self.matches:
                self.matches[pair] = self._compare_ops(*pair)

    def _label_layers(self, moves: Mapping[str, str]) -> None:
        """Give the calls of two paired layers one label.

        Layers with weights but no partner are skipped.
        """
        calls: list[dict[str, list[Op]]] = [{}, {}]
        for side, flow in zip(calls, (self.saved, self.wanted)):
            for op in flow.ops:
                if op.has_weights and op.path:
                    side.setdefault(op.path, []).append(op)
        pairs = {
            tuple(
                next((p for p in names.ancestors(path) if p in side), None)
                for side, path in zip(calls, move)
            )
            for move in moves.items()
        }
        counts = [Counter(pair[side] for pair in pairs) for side in (0, 1)]
        for source, target in sorted(pairs, key=str):
            if source and target and counts[0][source] == counts[1][target] == 1:
                first, second = calls[0][source], calls[1][target]
                self._labels |= dict.fromkeys((*first, *second), target)
                if len(first) == len(second) == 1:
                    self._pending.append((first[0], second[0]))
        for side, count in zip(calls, counts):
            self._skipped.update(op for path, ops in side.items() if not count[path] for op in ops)

    def _report(self, kind: str, op: Op | None, message: str, change: str = "") -> None:
        """`change` is what would set it back in the model's code."""
        path, name = (op and op.path) or "", (op and op.name) or None
        self.findings.append(
            Finding(kind, path, message, change and in_the_code(name, change), name)
        )

    def _compare_inputs(self) -> None:
        """Pair the inputs, and report a change in their number, order, shapes or dtypes."""
        pairs, _ = pair_inputs(self.saved, self.wanted)
        counts = len(self.saved.inputs), len(self.wanted.inputs)
        if counts[0] != counts[1]:
            self._report("graph", None, f"it has {counts[1]} inputs, and the file has {counts[0]}.")
        elif [*pairs.values()] != self.wanted.inputs and not self.wanted.input_names:
            self._report("graph", None, "it takes its inputs in another order than the file does.")
        for first, second in pairs.items():
            self._labels[first] = self._labels[second] = second
            old, new = first.settings["shape"], second.settings["shape"]
            if isinstance(old, list) and isinstance(new, list):
                sizes = zip(old[1:], new[1:])
                if len(old) != len(new) or any(a != b and None not in (a, b) for a, b in sizes):
                    shapes = f"{tuple(old[1:])} in the file and {tuple(new[1:])} in the model"
                    self._report("graph", second, f"this input has the shape {shapes}.")
            self._compare_input_dtypes(first, second)

    def _compare_input_dtypes(self, saved: Op, wanted: Op) -> None:
        old, new = saved.settings["dtype"], wanted.settings["dtype"]
        if old is None or new is None or old == new:
            return
        if _only_indexes_tables(self.saved, saved) and _only_indexes_tables(self.wanted, wanted):
            return
        self._report("graph", wanted, f"this input is {old} in the file and {new} in the model.")

    def _number_forms(self, with_settings: bool) -> dict[Op, int]:
        """A number for each op of both sides, equal where two ops compute the same from the same
        layers.

        Without `with_settings`, settings and the simple steps in between are ignored. That still
        tells which input of an Add is which when something on the way has changed.
        """
        forms: dict[Op, int] = {}
        for flow in self.saved, self.wanted:
            uses = Counter(self._labels.get(op) for op in flow.ops)
            for op in flow.ops:
                inputs = [(forms[port.op], port.output) for port in op.inputs]
                if op_kinds.is_commutative(op.kind) or op.kind == "Concatenate":
                    inputs.sort()
                form: object = (
                    op.kind,
                    tuple(inputs),
                    with_settings and repr(sorted(op.settings.items())),
                )
                if op in self._labels:  # A shared layer's calls differ by what they are given.
                    form = self._labels[op], uses[self._labels[op]] > 1 and tuple(inputs)
                if not with_settings and self._is_step(op):
                    forms[op] = inputs[0][0]
                else:
                    forms[op] = self._numbers.setdefault(form, len(self._numbers))
        return forms

    def _slots(self, saved: Sequence[Port], wanted: Sequence[Port]) -> list[int | None]:
        """For each of the model's ports, the saved one that is most like it."""
        slots: list[int | None] = [None] * len(wanted)
        for forms in self._forms:
            free: dict[tuple[int, int], list[int]] = {}
            for index in sorted({*range(len(saved))} - {*slots}):
                free.setdefault((forms[saved[index].op], saved[index].output), []).append(index)
            for index, port in enumerate(wanted):
                if slots[index] is None and (alike := free.get((forms[port.op], port.output))):
                    slots[index] = alike.pop(0)
        rest = iter(sorted({*range(len(saved))} - {*slots}))
        return [next(rest, None) if slot is None else slot for slot in slots]

    def _compare_outputs(self) -> list[tuple[Op, Op] | None]:
        """Report a change in the outputs' number, order or names.

        Returns the pair of ops behind each.
        """
        saved, wanted = self.saved.outputs, self.wanted.outputs
        slots, keys = (
            self._slots(saved, wanted),
            (self.saved.output_names, self.wanted.output_names),
        )
        if len(saved) != len(wanted):
            self._report(
                "graph", None, f"it has {len(wanted)} outputs, and the file has {len(saved)}."
            )
        elif slots != list(range(len(saved))):
            self._report("graph", None, "it gives its outputs in another order than the file does.")
        elif len(saved) > 1 and keys[0] != keys[1]:
            shown = [found or "not named" for found in keys]
            self._report(
                "graph", None, f"its outputs are {shown[1]}, and the file's are {shown[0]}."
            )
        return [
            None if slot is None else self._compare_ports(saved[slot], port, None)
            for slot, port in zip(slots, wanted)
        ]

    def _is_step(self, op: Op) -> bool:
        """Whether the op is a simple step: it has one input and is no paired layer, like an
        activation.
        """
        has_one_input = len({(port.op, port.output) for port in op.inputs}) == 1
        return (
            has_one_input
            and op not in self._labels
            and (op in self._skipped or len(op.inputs) == 1)
        )

    def _chain(self, port: Port) -> tuple[list[Op], Port]:
        """The steps that lead to a port, last first, and the port where they begin."""
        steps = []
        while self._is_step(port.op) and not port.output:
            op, port = port.op, port.op.inputs[0]
            is_its_activation = (
                op.is_substep and port.op in self._skipped and op.path == port.op.path
            )
            if op not in self._skipped and not is_its_activation:
                steps.append(op)
        return steps, port

    def _compare_ports(self, saved: Port, wanted: Port, user: Op | None) -> tuple[Op, Op] | None:
        """Report what differs on the way to two ports. Returns the nearest pair of ops."""
        (old, old_start), (new, new_start) = self._chain(saved), self._chain(wanted)
        first, second = old_start.op, new_start.op
        labels = self._labels.get(first), self._labels.get(second)
        is_same = labels[0] == labels[1] and old_start.output == new_start.output
        if labels[0] is None:
            is_same = is_same and first.kind == second.kind
        feeding: tuple[Op, Op] | None = (first, second) if is_same else None
        if feeding:
            self._pending.append(feeding)
        else:
            what = "its input" if user else "an output"
            self._report(
                "graph",
                user,
                f"{what} comes from {_about(first)} in the file, and from {_about(second)} in "
                "the model.",
            )
        old, new = old[::-1], new[::-1]
        kinds = [op.kind for op in old], [op.kind for op in new]
        for change, i, i_end, j, j_end in difflib.SequenceMatcher(
            None, *kinds, False
        ).get_opcodes():
            if change != "equal":
                self._report_steps(old[i:i_end], new[j:j_end], user)
                continue
            for pair in zip(old[i:i_end], new[j:j_end]):
                self._compare_settings(*pair)
                self.matches[pair], feeding = OpMatch([feeding], [0]), pair
        return feeding

    def _report_steps(self, removed: list[Op], added: list[Op], user: Op | None) -> None:
        """Report the steps that only the file has, or only the model, in front of `user`."""
        before = f" before {user.name!r}" if user else " before an output"
        for ops, has, lacks in (removed, "file", "model"), (added, "model", "file"):
            for op in ops:
                if op.is_substep and op.kind not in ("Transpose", "Cast"):
                    activation = op.settings.get("activation", op.kind)
                    message = (
                        f"it has the activation {activation!r} in the {has} and not in the {lacks}."
                    )
                    verb = "put back" if has == "file" else "leave out"
                    self._report("setting", op, message, f"{verb} the activation {activation!r}")
                else:
                    self._report(
                        "graph",
                        None,
                        f"the {has} has {_about(op)}{before}, and the {lacks} does not.",
                    )

    def _compare_settings(self, saved: Op, wanted: Op) -> None:
        """Report how two ops in the same place differ in their class or their settings."""
        if saved.kind != wanted.kind:
            kinds = [op.kind.removeprefix(CUSTOM) for op in (saved, wanted)]
            self._report(
                "setting",
                wanted,
                f"its class is {kinds[0]} in the file and {kinds[1]} in the model.",
                f"use {kinds[0]} again",
            )
        elif saved.has_weights and saved not in self._labels:
            self._report(
                "graph", wanted, "its weights come from other layers than the one in its place."
            )
        elif saved.kind != "Input":
            # After a custom layer, only one side may know how many axes the tensor has.
            rank = saved.inputs[0].rank or wanted.inputs[0].rank
            old, new = (_with_axis_from_the_end(op, rank) for op in (saved, wanted))
            self.findings += setting_findings(old, new, saved.path or "", wanted.name)

    def _compare_ops(self, saved: Op, wanted: Op) -> OpMatch:
        """Compare two ops in the same place, and the steps that lead to each of their inputs."""
        self._compare_settings(saved, wanted)
        counts = len(saved.inputs), len(wanted.inputs)
        if counts[0] != counts[1]:
            self._report(
                "graph",
                wanted,
                f"it has {counts[0]} inputs in the file and {counts[1]} in the model.",
            )
            return OpMatch([], [])
        slots = list(range(counts[0]))
        if op_kinds.is_commutative(wanted.kind) or wanted.kind == "Concatenate":
            slots = [slot or 0 for slot in self._slots(saved.inputs, wanted.inputs)]
        pairs = zip(slots, wanted.inputs)
        return OpMatch(
            [self._compare_ports(saved.inputs[s], port, wanted) for s, port in pairs], slots
        )
