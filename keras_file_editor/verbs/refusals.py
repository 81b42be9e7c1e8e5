"""Saying what stops a file from loading, even after every upgrade."""

from __future__ import annotations

from ..analysis.findings import Finding
from ..base import names, text
from ..base.errors import KerasFileError, RepairError
from ..importers.graphs.rebuild import require_rebuildable
from ..model.checkpoint import Checkpoint
from ..model.config import write_config
from ..model.graph import TF_OP_LAYERS
from ..model.provenance import Layout
from ..model.selection import WHOLE_GRAPH, NeedsSelectionError, Selection
from ..ops.sizes import NEEDS_A_SIZE
from ..runtime.screening import unknown_names, unknown_names_error
from ..versions.interface import Change, Migration
from .ways_forward import for_a_part, ways_forward

_MOST_SHOWN = 10
_MOST_CUTS = 4
IF_RENAMED = " If it was renamed, use `rename_class`; or `replace_layer`."


def as_findings(changes: list[Change], *, keras_loads_it: bool) -> list[Finding]:
    """One finding for each message, however many layers it is about."""
    grouped: dict[str, list[Change]] = {}
    for change in changes:
        grouped.setdefault(change.message, []).append(change)
    findings = []
    for message, (first, *others) in grouped.items():
        if others:
            message += f" The same holds for {text.count(len(others), 'more layer')}."
        changes_meaning = first.effect == "silent"  # Keras builds the layer, but as another one.
        if changes_meaning and keras_loads_it:
            message += " Keras loads this without an error and predicts wrongly."
        kind = "changed_meaning" if changes_meaning else "config"
        # A refusal's message names the inner layer itself.
        layer = first.layer if first.effect == "refused" else first.inner_layer or first.layer
        findings.append(Finding(kind, "", message, layer=layer))
    return findings


class UnrepairableError(RepairError):
    """`obstacles` says what stops the load even after every upgrade, each in a sentence or two."""

    def __init__(self, saved: Checkpoint, obstacles: list[Finding], advice: str = "") -> None:
        lines = []
        for obstacle in obstacles[:_MOST_SHOWN]:
            where = f"Layer {obstacle.layer!r}: " if obstacle.layer else ""
            lines.append(f"  {where}{obstacle.message}")
        message = "\n".join(["it has no exact repair.", *map(names.printable, lines)])
        if len(obstacles) == 1 and obstacles[0].layer is None:  # It needs no heading and no list.
            message = obstacles[0].message
        super().__init__(message + advice, file=saved.label)
        self.obstacles, self.advice = obstacles, advice


def _missing_classes(migration: Migration) -> dict[str, str | None]:
    """{a class or function that nobody has supplied: a layer that uses it}"""
    # A missing loss or metric does not count, because the compile settings can be left out.
    config = {**write_config(migration.model), "compile_config": None}
    refused_layers = {change.layer for change in migration.changes if change.effect == "refused"}
    # A layer that a pass has refused, or has not reached, still has its old class.
    return {
        name: layer
        for name, layer in unknown_names(config, migration.custom).items()
        if layer not in refused_layers and name not in TF_OP_LAYERS
    }


def obstacles_in(migration: Migration) -> list[Finding]:
    """What stops the migrated model: first the missing classes, then what the passes refused."""
    refused = [change for change in migration.changes if change.effect == "refused"]
    refusals = as_findings(refused, keras_loads_it=False)
    if unknown := _missing_classes(migration):
        return [Finding("config", "", unknown_names_error(unknown).reason + IF_RENAMED), *refusals]
    blocked = [change for change in migration.changes if change.effect == "unknown class"]
    return refusals or as_findings(blocked, keras_loads_it=False)


def refusal_for(saved: Checkpoint, migration: Migration, obstacles: list[Finding]) -> RepairError:
    advice = ways_forward(saved, migration, _missing_classes(migration))
    return UnrepairableError(saved, obstacles, advice)


def _part_that_can_be_rebuilt(saved: Checkpoint, error: KerasFileError) -> Selection | None:
    """The cuts and bound inputs after which the graph can be rebuilt, or None if none are found.

    `error` advises the first. One obstacle may hide another, so each piece of advice is tried
    before it is given, and any further error adds its own.
    """
    advised = WHOLE_GRAPH
    for _ in range(_MOST_CUTS):
        # `advised` is (outputs, inputs, bound inputs). If all are empty, there is no advice.
        if not isinstance(error, NeedsSelectionError) or not any(error.advised):
            break
        advised = advised.then(error.advised)
        try:
            read_trace = saved.export.selected(advised).trace
            assert read_trace
            require_rebuildable(read_trace())
        except KerasFileError as another:
            error = another
        else:
            return advised
    return None


def not_rebuilt(
    saved: Checkpoint, error: KerasFileError, refusal: RepairError | None, *, has_run: bool
) -> RepairError:
    """The refusal for a file whose trace did not help either. `refusal` is that of its config."""
    why = f"It cannot be rebuilt from its traced graph: {error.reason}"
    if saved.has_a_graph_to_cut and (advised := _part_that_can_be_rebuilt(saved, error)):
        advice = "\nTo go on, " + for_a_part(saved, advised)
        return UnrepairableError(saved, [Finding("config", "", why)], advice)
    if NEEDS_A_SIZE in error.reason:
        why += " An export with fixed sizes may get past it."
    if not has_run:
        why += " `repair` may get further, because it may run the graph."
    if refusal is None:
        if saved.provenance.layout is Layout.EXPORT:  # Filling a model needs the rebuilt one too.
            why += " `export` still gives its weights, and hints can place each in your own model."
        else:
            why += " Write the model in Keras, and give it as a reference model (`--model`)."
        return UnrepairableError(saved, [Finding("config", "", why)])
    if isinstance(refusal, UnrepairableError):
        obstacles = [*refusal.obstacles, Finding("config", "", why)]
        return UnrepairableError(saved, obstacles, refusal.advice)
    return RepairError(refusal.reason + f"\n{names.printable(why)}", file=saved.label)
