"""Checking by shapes alone that Keras can build, compile and load a result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ..analysis.compare import LOADS_SILENTLY
from ..edits.rebuild import Rebuild
from ..edits.steps import Step
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint, Document
from ..runtime.build import require_compilable
from ..runtime.reference import Reference
from ..runtime.screening import UnbuildableError
from . import fit, references


def why_unloadable(result: Checkpoint, custom_objects: Mapping[str, Any]) -> str | None:
    """What `load_model` would raise for. None also where only the user's own code could tell."""
    if result.config is None:
        return None
    try:
        model = references.of_config(result, custom_objects)
    except UnbuildableError as error:
        if error.cause == "config":  # The config itself is at fault, and no missing code.
            return error.reason
        try:  # The model needs code that we do not run, but its compile settings can be tried.
            require_compilable(result.config.value.get("compile_config"), custom_objects)
        except UnbuildableError as error:
            return error.reason
        return None
    errors = fit.against_model(result, model, own=True).errors
    # A save mends the packaging, so that does not count.
    raising = [error for error in errors if error.kind not in (*LOADS_SILENTLY, "packaging")]
    return f"{raising[0].place}: {raising[0].message}" if raising else None


def without_compile_settings(result: Checkpoint) -> Checkpoint:
    assert result.config
    config = {key: v for key, v in result.config.value.items() if key != "compile_config"}
    return replace(result, config=Document.of(config))


def _has_compile_settings(config: Document | None) -> bool:
    return bool(config and config.value.get("compile_config"))


def keeps_unfit_compile_settings(result: Checkpoint, model: Reference) -> bool:
    """Whether a result that does not load would load without the file's compile settings.

    False if the compile settings are the model's own.
    """
    models_config, _metadata = model.documents or (None, None)
    if _has_compile_settings(models_config) or not _has_compile_settings(result.config):
        return False
    return why_unloadable(without_compile_settings(result), model.custom_objects) is None


def checked(repair: Repair, saved: Checkpoint, model: Reference) -> Repair:
    """The repair for the user's model, without the file's compile settings if those stop the load.

    Any other problem becomes a note. It lies in the model's config, so the weights are still good.
    """
    if not repair.plan._edits or not model.documents:  # Then the result gets no new config.
        return repair
    result = repair.plan._applied_to(saved)
    problem = why_unloadable(result, model.custom_objects)
    if problem is None:
        return repair
    if not keeps_unfit_compile_settings(result, model):
        note = f"`load_weights` will take the result, but `load_model` will fail on it: {problem}"
        return repair._replace(plan=repair.plan._with(more_notes=[note]), load_problem=problem)
    *earlier, last = repair.plan._edits
    assert isinstance(last, Rebuild)
    edits = [*earlier, msgspec.structs.replace(last, keeps_compile_settings=False)]
    step = Step("leave out", None, None, f"the compile settings are left out: {problem}")
    return repair._replace(plan=repair.plan._with(edits=edits, more_steps=[step]))
