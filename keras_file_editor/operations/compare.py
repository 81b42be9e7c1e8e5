"""`compare`: what loading would do, and whether `repair` can help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..analysis import legacy_loading
from ..analysis.compare import sort_findings
from ..analysis.findings import Comparison, Finding
from ..base.errors import KerasFileError, RepairError
from ..edits.steps import allow_argument
from ..matching import planner
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..runtime.reference import Reference
from ..tensors.tensor import leaves
from . import fit, references, repair
from .workspace import Workspace


def _by_graph(saved: Checkpoint, model: Reference) -> list[Finding]:
    """Unnamed look-alikes that Keras would load into another branch than their own."""
    pairing = planner.pairing_with(saved, model)
    if not pairing.depends_on_graph():
        return []
    try:
        found = pairing.matches({})
    except RepairError:
        message = "the graph has changed, and look-alike layers may have changed places with it."
        return [Finding("unchecked", "", message, "plan_repair(model) shows the answers")]
    homes = {match.source: match.target for match in planner.in_place(saved, model.checkpoint)}
    return [
        Finding(
            "misplaced",
            match.source,
            f"the graph in the config shows that it belongs at {match.target!r}.",
            "repair(model)",
            layer=saved.root[match.source].name,
        )
        for match in found
        if match.keys and homes.get(match.source) != match.target
    ]


def _by_stored_names(saved: Checkpoint, model: Reference) -> list[Finding]:
    """Weights that Keras's legacy loader, which goes by order alone, would misplace."""
    try:
        right = repair.as_keras3(saved, model).root.all_weights()
    except RepairError as error:
        message = (
            "its weights are not in the order in which their layers were made, as after freezing."
        )
        return [Finding("misplaced", "", message, "repair(model)")] if error.hints else []
    held, targets = saved.root.all_weights(), legacy_loading.flattened(model.checkpoint, saved)[1]
    wrong = [
        path.rpartition("/")[0]
        for path, target in targets.items()
        if target in right
        and not any(
            leaf is next(leaves(held[path].tensor)) for leaf in leaves(right[target].tensor)
        )
    ]
    message = (
        "its weights would load in the wrong order: it was frozen differently, or its layers "
        "have moved."
    )
    return [
        Finding("changed_meaning", p, message, "repair(model)", saved.root[p].name)
        for p in dict.fromkeys(wrong)
    ]


def with_outlook(
    result: Comparison,
    saved: Checkpoint,
    model: Reference | None,
    custom_objects: Mapping[str, Any],
    strict: bool,
) -> Comparison:
    """The comparison with what the graph adds to it, and with whether `repair` can help."""
    if result.ok and saved.provenance.layout is Layout.FLAT and model is None:
        own = references.of_config(saved, custom_objects)
        result = sort_findings(
            saved.label,
            result["match_count"],
            result.warnings + _by_stored_names(saved, own),
            strict,
        )
    if (
        result.ok
        and model
        and (
            more := (_by_stored_names if saved.provenance.layout is Layout.FLAT else _by_graph)(
                saved, model
            )
        )
    ):
        result = sort_findings(saved.label, result["match_count"], result.warnings + more, strict)
    if result.ok:
        return result
    argument = ["model"] if model else []
    try:
        found = repair.plan(saved, model, {}, custom_objects)
    except KerasFileError as error:
        needs_hints = isinstance(error, RepairError) and error.hints
        verdict = "needs `hints` for this" if needs_hints else "cannot fix this"
        result.outlook = f"repair {verdict}: {error.reason}"
        return result
    argument += [allow_argument(found.losses)] if found.losses else []
    result.outlook = (
        f"repair({', '.join(argument)}) can fix this{'' if found.losses else ' exactly'}."
    )
    if not found.steps:
        result.outlook = "repair has nothing to change here."
    result.outlook = "\n".join([result.outlook, *found.notes])
    return result


def compare_view(workspace: Workspace, given: Any, *, strict: bool) -> tuple[Comparison, str]:
    """The comparison, and the question that it answers."""
    view, custom_objects = workspace.view, workspace.custom_objects
    given = workspace.model if given is None else given
    if given is None:
        model = None
        result = fit.against_config(view, custom_objects, strict=strict)
        question = f"Comparing {view.label} with the model in its own config."
    else:
        model = repair.reference_for(given, custom_objects)
        result = fit.against_model(view, model, strict=strict)
        question = f"Comparing {view.label} with the model {model.model.name!r}."
        workspace.compared = [*(other for other in workspace.compared if other is not given), given]
    result = with_outlook(result, view, model, custom_objects, strict)
    workspace.remember(result)
    return result, question
