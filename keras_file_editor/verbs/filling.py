"""The plan that fills a model from weights that have already been paired with its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec

from ..analysis.findings import Finding
from ..base import names
from ..edits.fingerprint import Fingerprint
from ..edits.plan import Plan
from ..edits.rebuild import Rebuild, as_placed
from ..edits.steps import Parameters, Step
from ..matching import planner
from ..matching.evidence import Evidence
from ..matching.pairing import Match, Pairing
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint
from ..model.owned import OwnedObject, OwnedWeight
from ..runtime.reference import Reference


def filled(
    saved: Checkpoint,
    weights: Mapping[str, OwnedWeight],
    model: Reference,
    steps: Iterable[Step],
    warnings: list[Finding],
    fill: float | None,
) -> Repair:
    """The planner adds what is left: casts, resizes, and the weights that nothing fills.

    Args:
        weights: By the path of the model's weight that each is for.
        steps: How they were paired, and what of the file is dropped.
    """
    grouped: dict[str, dict[str, OwnedWeight]] = {}
    for path, weight in weights.items():
        owner, key = names.split(path)
        grouped.setdefault(owner, {})[key] = weight
    objects = {path: OwnedObject(weights=held) for path, held in grouped.items()}
    first = Rebuild(as_placed(objects), keeps_compile_settings=False)
    pairing = Pairing(first.apply(saved), model.checkpoint, (None, None))
    pairing.fill = fill
    matches = [
        Match(path, path, [(key, key) for key in held], Evidence.NONE)
        for path, held in grouped.items()
    ]
    second = planner.plan_for(pairing, matches, model, {}, is_own=True, is_upgraded=True)

    steps = list(steps)
    stored = saved.root.all_weights()
    used = {source for weight in weights.values() for source in weight.recipe.sources()}
    unused = {id(weight.tensor): weight.tensor.size for weight in stored.values()}
    for path in used:  # Tied weights are one tensor under two names.
        unused.pop(id(stored[path].tensor), None)
    has_drops = any(step.loss == "drop" for step in steps)
    dropped = second.plan.dropped + (sum(unused.values()) if has_drops else 0)
    # The paths of the stage in between mean nothing to the user.
    steps += [
        msgspec.structs.replace(s, source=None, target=s.target or s.source)
        for s in second.plan.steps
    ]
    counts = Parameters(second.plan.kept, dropped, second.plan.initialized)
    edits = [first, *second.plan._edits]
    plan = Plan(Fingerprint.of(saved), edits, steps, counts, model.notes, map(str, warnings))
    objection = None
    if not plan.kept:
        objection = "it would keep none of the file's weights. Check that this is the right model."
    return second._replace(plan=plan, warnings=warnings, matches=[], objection=objection)
