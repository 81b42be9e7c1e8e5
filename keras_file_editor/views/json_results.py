"""Results as the commands print them with `--json`."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from ..analysis.findings import Comparison
from ..analysis.verification import Verification
from ..base.errors import KerasFileError, RepairError
from ..edits.plan import Plan
from ..matching.hints import as_text
from .diff import Diff


def of_comparison(result: Comparison) -> dict[str, Any]:
    groups = {"errors": result.errors, "misplaced": result.misplaced, "warnings": result.warnings}
    listed = {key: [dataclasses.asdict(f) for f in found] for key, found in groups.items()}
    return {**result, "ok": result.ok, **listed, "cause": result.cause, "outlook": result.outlook}


def of_diff(result: Diff) -> dict[str, Any]:
    listed = [dataclasses.asdict(found) for found in result.differences]
    return {"identical": result.identical, "differences": listed}


def of_plan(plan: Plan) -> dict[str, Any]:
    parameters = {"kept": plan.kept, "dropped": plan.dropped, "initialized": plan.initialized}
    steps = msgspec.to_builtins(plan.steps)
    found = {"steps": steps, "losses": plan.losses, "parameters": parameters, "notes": plan.notes}
    return found | {"proof": plan.proof}


def of_verification(result: Verification) -> dict[str, Any]:
    return {
        key: value for key, value in dataclasses.asdict(result).items() if not key.startswith("_")
    }


def of_repair(plan: Plan, checked: Verification | None) -> dict[str, Any]:
    return of_plan(plan) | ({} if checked is None else {"verification": of_verification(checked)})


def of_refusal(error: RepairError) -> dict[str, Any]:
    answers = [{as_text(a): as_text(b) for a, b in each.items()} for each in error.hints]
    return {"refused": str(error), "allow": error.allow, "hints": answers}


def of_error(error: Exception) -> dict[str, Any]:
    if isinstance(error, KerasFileError):
        return {"ok": False, "error": str(error), "file": error.file, "path": error.path}
    file = getattr(error, "filename", None)
    message = f"{getattr(error, 'strerror', '')}: {file}" if file else str(error)
    return {"ok": False, "error": message, "file": file and str(file), "path": None}
