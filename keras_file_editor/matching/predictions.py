"""What a pairing means for the predictions: the rows to move, and what else has changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..analysis.dataflow import Dataflow, Op
from ..analysis.dataflow_builder import DataflowBuilder
from ..analysis.feature_order import FeatureOrder, Reordering
from ..analysis.findings import Finding
from ..analysis.inference_settings import held_models, kind_of
from ..analysis.model_changes import ModelChanges
from ..analysis.setting_differences import setting_findings
from ..base import names, text
from ..model import layer_facts
from ..model.graph import Component
from ..model.live import live
from ..model.provenance import Layout
from .evidence import Evidence
from .pairing import Match, Pairing


class Effects(NamedTuple):
    """
    Attributes:
        warnings: What may change the predictions, whatever is done to the weights.
        reorderings: By the path of the model's weight.
        counterparts: (saved layer, the model's) whose outputs should be equal.
    """

    warnings: list[Finding]
    reorderings: dict[str, Reordering]
    counterparts: list[tuple[str, str]]


def _grouped(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each message, however many layers it is about."""
    groups: dict[str, list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        groups.setdefault(finding.message, []).append(finding)
    found = []
    for first, *others in groups.values():
        more = f" The same holds for {text.count(len(others), 'more layer')}." if others else ""
        found.append(replace(first, message=first.message + more))
    return found


def _unnamed_look_alikes(pairing: Pairing, matches: list[Match]) -> Iterator[Finding]:
    """A file with neither names nor a config holds no evidence of which look-alike is which."""
    saved = pairing.saved
    if saved.provenance.stores_names or pairing.architectures[0]:
        return
    alike: dict[object, list[str]] = {}
    for match in matches:
        # An attribute's name is evidence, so only a list's members can be in doubt.
        listed = [
            p
            for p in names.ancestors(match.source)[1:]
            if not saved.root[names.split(p)[0]].is_object
        ]
        if match.keys and listed and match.reason is not Evidence.HINT:
            shapes = tuple(w.tensor.shape for w in saved.root[match.source].weights.values())
            stem = names.split_counter(names.split(listed[-1])[1])[0]
            alike.setdefault((stem, match.source[len(listed[-1]) :], shapes), []).append(listed[-1])
    if paths := next((paths for paths in alike.values() if len(paths) > 1), None):
        message = (
            f"it looks like {paths[1]!r}, and weights files from before Keras 3.6 store no layer "
            "names, so nothing shows whether such layers have changed places."
        )
        yield Finding("unchecked", paths[0], message, "check with verify(inputs=x, expected=y)")


def _transposed_kernels(pairing: Pairing) -> Iterator[Finding]:
    """A square kernel from Core ML has the shape of Keras's, with its axes swapped."""
    if not pairing.saved.export.kernels_start_with_outputs:
        return
    held, wanted = pairing.saved.root.all_weights(), pairing.model.root.all_weights()
    for (source, *_), (target, *_) in pairing.hinted.routes:
        tensor = held[source].tensor
        if wanted[target].role == "kernel" and tensor.ndim > 1 and 1 < len(tensor) < tensor.size:
            message = (
                "this format stores a kernel's output axis first, and Keras last, so it would "
                "load transposed."
            )
            fix = "leave out that hint, and give the kernel with its first axis moved to the end"
            yield Finding("unchecked", source, message, fix)


class _Comparer:
    """Compares two configs, and then the models that their layers hold, however deep those lie."""

    def __init__(
        self, pairing: Pairing, builders: list[DataflowBuilder], moves: Mapping[str, str]
    ) -> None:
        self._pairing, self._builders, self._moves = pairing, builders, moves
        self.findings: list[Finding] = []
        self.reorderings: dict[str, Reordering] = {}

    def graphs(self, saved: Dataflow, wanted: Dataflow) -> tuple[ModelChanges, FeatureOrder]:
        """Compare two dataflows, and note the findings and the rows to move."""
        changes = ModelChanges(saved, wanted, self._moves)
        order = FeatureOrder(changes, self._pairing.saved.root, self._pairing.model.root)
        self.findings += [*changes.findings, *order.findings]
        self.reorderings |= order.reorderings
        self._held_models(saved.settings, wanted.settings)
        for first, second in changes.matches:
            self._held_models(first.settings, second.settings)
        return changes, order

    def without_graphs(self, saved: Component, wanted: Component) -> None:
        """A subclassed model's config holds only the arguments of its class."""
        if saved.graph or wanted.graph:
            self._unchecked("only one side's config shows the wiring", None)
            return
        old, new = (
            {"its class": kind_of(model), **builder.settings_of_model(model)}
            for builder, model in zip(self._builders, (saved, wanted))
        )
        if old["its class"] != new["its class"]:  # Two classes need not have the same arguments.
            shared = old.keys() & new.keys()
            old, new = ({key: side[key] for key in shared} for side in (old, new))
        self.findings += setting_findings(old, new, "", None)
        self._held_models(old, new)

    def _unchecked(self, why: str, layer: str | None) -> None:
        message = f"{why}, so it could not be compared."
        self.findings.append(Finding("unchecked", "", message, "check with verify()", layer))

    def _held_models(self, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Compare the models that two paired layers have among their settings, as a VAE has its
        encoder.
        """
        for pair in zip(held_models(saved), held_models(wanted)):
            old, new = (
                builder.build(held.model, held.is_training)
                for builder, held in zip(self._builders, pair)
            )
            name, count = pair[1].model.name, len(self.findings)
            if old and new:
                self.graphs(old, new)
            else:
                self._unchecked("its wiring cannot be read", name)
            self.findings[count:] = [
                replace(finding, layer=finding.layer or name) for finding in self.findings[count:]
            ]


def _counterparts(
    changes: ModelChanges, shuffled: set[Op], weighted: Mapping[str, str]
) -> list[tuple[str, str]]:
    """(saved layer, the model's) for the layers whose outputs `verify` can expect to be equal.

    Those whose features or axes now come in another order are left out. `weighted` has the pairs by
    weights, for layers that the graphs say nothing about.
    """
    givers: list[dict[Op, list[tuple[str, Any]]]] = [{}, {}]
    for side, flow in zip(givers, (changes.saved, changes.wanted)):
        for path, port in flow.results.items():
            side.setdefault(port.op, []).append((path, port.axes))
    pairs, covered = [], set()
    for saved, wanted in changes.matches:
        if saved in givers[0] and wanted in givers[1]:
            (source, old_axes), (target, new_axes) = givers[0][saved][0], givers[1][wanted][0]
            covered |= {(0, source), (1, target)}
            if old_axes == new_axes and wanted not in shuffled:
                pairs.append((source, target))
    rest = (pair for pair in weighted.items() if not covered & {*enumerate(pair)})
    return [*pairs, *rest]


def effects(pairing: Pairing, matches: list[Match]) -> Effects:
    """What would change in the predictions if the file's weights went into the model by these
    matches.
    """
    moves = {
        match.source: match.target
        for match in matches
        if match.keys or live(pairing.model.root[match.target]).base in layer_facts.LOOKUPS
    }
    warnings = list(_unnamed_look_alikes(pairing, matches))
    if pairing.saved.provenance.layout is Layout.EXPORT:
        warnings = list(_transposed_kernels(pairing))
    comparer = _Comparer(pairing, [*filter(None, pairing.builders)], moves)
    if not pairing.both_flows:
        saved, wanted = pairing.architectures
        if saved and wanted:
            comparer.without_graphs(saved, wanted)
        pairs = [(match.source, match.target) for match in matches]
        return Effects([*warnings, *_grouped(comparer.findings)], comparer.reorderings, pairs)

    changes, order = comparer.graphs(*pairing.both_flows)
    whole = {m.source: m.target for m in matches if m.source in changes.saved.results}
    found = comparer.findings
    if in_graph := sorted(pairing.hinted.routed & changes.saved.results.keys()):
        message = (
            "a hint moves its weights to other layers, so the wiring and those layers' settings "
            "could not be compared."
        )
        found = [finding for finding in found if finding.kind != "graph"]
        found.append(Finding("unchecked", in_graph[0], message, "check with verify()"))
    return Effects(
        _grouped(found),
        comparer.reorderings,
        _counterparts(changes, order.shuffled, whole),
    )
