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


def _unused_size(saved: Checkpoint, weights: Mapping[str, OwnedWeight]) -> int:
    """How many of the file's parameters none of `weights` is made from."""
    stored = saved.root.all_weights()
    # Tied weights are one tensor under two names, and count once.
    sizes = {id(weight.tensor): weight.tensor.size for weight in stored.values()}
    for weight in weights.values():
        for path in weight.recipe.sources():
            sizes.pop(id(stored[path].tensor), None)
    return sum(sizes.values())


def filled(
    saved: Checkpoint,
    weights: Mapping[str, OwnedWeight],
    model: Reference,
    steps: Iterable[Step],
    warnings: list[Finding],
    fill: float | None,
) -> Repair:
    """The repair that gives the model these weights.

    One edit puts them at the model's paths. The planner then adds what is left: casts, resizes,
    and the weights that nothing fills.

    Args:
        weights: By the path of the model's weight that each is for.
        steps: How they were paired, and what of the file is dropped.
    """
    by_owner: dict[str, dict[str, OwnedWeight]] = {}
    for path, weight in weights.items():
        owner, key = names.split(path)
        by_owner.setdefault(owner, {})[key] = weight
    objects = {path: OwnedObject(weights=by_key) for path, by_key in by_owner.items()}
    placing = Rebuild(as_placed(objects), keeps_compile_settings=False)
    pairing = Pairing(placing.apply(saved), model.checkpoint, configs=(None, None))
    pairing.fill = fill
    # Every weight is at the model's path now, so each layer and each key pairs with itself.
    matches = [
        Match(path, path, [(key, key) for key in by_key], Evidence.NONE)
        for path, by_key in by_owner.items()
    ]
    rest = planner.plan_for(pairing, matches, model, {}, is_own=True, is_upgraded=True)

    all_steps = list(steps)
    dropped = rest.plan.dropped
    if any(step.loss == "drop" for step in all_steps):
        dropped += _unused_size(saved, weights)
    # The paths of the stage in between mean nothing to the user.
    all_steps += [
        msgspec.structs.replace(step, source=None, target=step.target or step.source)
        for step in rest.plan.steps
    ]
    counts = Parameters(rest.plan.kept, dropped, rest.plan.initialized)
    edits = [placing, *rest.plan._edits]
    plan = Plan(Fingerprint.of(saved), edits, all_steps, counts, model.notes, map(str, warnings))
    objection = None
    if not plan.kept:
        objection = "it would keep none of the file's weights. Check that this is the right model."
    return rest._replace(plan=plan, warnings=warnings, matches=[], objection=objection)
