"""One repair as the command's flags ask for it, and the same for each of many models."""

import contextlib
import functools
import io
from pathlib import Path
from typing import Any, NamedTuple

from .. import formats
from ..analysis.verification import Verification
from ..base.errors import KerasFileError, RepairError
from ..editor import KerasFileEditor
from ..edits.plan import Plan
from ..verbs import results
from ..verbs.many_files import Outputs, Source
from ..views import json_results
from ..views.survey import Status
from . import options
from .survey import Outcome

_NOT_VERIFIED = "It runs, but only --original or a recording could verify it."


class Request(NamedTuple):
    allow: list[str]
    hints: dict[str, str | None]
    fill: float | None
    verifies: bool
    inputs: str | None
    expected: str | None
    signature: str | None = None

    def carry_out(self, editor: KerasFileEditor, model: Any) -> tuple[Plan, Verification | None]:
        from ..verbs.proving import MissedRecordingError

        repair = functools.partial(
            editor.repair,
            model,
            allow=self.allow,
            hints=self.hints,
            fill=self.fill,
            signature=self.signature,
        )
        try:
            plan = repair(inputs=self.inputs, expected=self.expected) if self.expected else repair()
        except MissedRecordingError:
            plan = repair()  # The verification below reports the miss, and nothing is written.
        if not self.verifies:
            return plan, None
        with options.quiet(True):
            return plan, editor.verify(inputs=self.inputs, expected=self.expected)


def _holds_the_same(editor: KerasFileEditor, path: Path) -> bool:
    try:
        with options.quiet(True), KerasFileEditor(path) as other:
            is_as_keras_needs_it = not other._view.packaging and not other._view.provenance.is_old
            return is_as_keras_needs_it and editor.diff(other).identical
    except (KerasFileError, OSError):
        return False


class ManyRepairs(NamedTuple):
    """
    Attributes:
        model: The reference for every file, if the user gave one.
        outputs: None if nothing is to be written.
        overwrite: Whether a result may replace a file that is no earlier result of its source.
    """

    request: Request
    model: Any
    outputs: Outputs | None
    as_folders: bool
    max_shard_size: float | None
    overwrite: bool

    def _write(self, source: Source, editor: KerasFileEditor, outputs: Outputs) -> Path:
        from ..verbs.save import save

        kind, _ = formats.default_output(editor._view, source.place.name)
        if editor._view.config and not kind.holds_model:  # The repair has given weights a model.
            kind = formats.named("keras")
        if self.as_folders:
            kind = formats.named("folder")
        for target in outputs.names_for(source, kind.suffixes[0] if kind.suffixes else ""):
            if not outputs.must_not_overwrite(target):
                break
            if _holds_the_same(editor, target):  # It needs no repair.
                return target
        outputs.require_outside_sources(target)
        origin = results.origin_for(target, source.path, source.place)
        if not self.overwrite:
            try:
                results.require_free_or_ours(target, origin)
            except RepairError:
                if _holds_the_same(editor, target):
                    return target
                raise
        target.parent.mkdir(parents=True, exist_ok=True)
        # The table says what `save` would say.
        with contextlib.redirect_stderr(io.StringIO()), results.overwriting(target, self.overwrite):
            save(
                editor._workspace,
                target,
                zipped=bool(kind.suffixes),
                max_shard_size=self.max_shard_size if kind.can_shard else None,
                made_from=origin,
            )
        return target

    def repair(self, source: Source, editor: KerasFileEditor) -> Outcome:
        plan, checked = self.request.carry_out(editor, self.model)
        details = json_results.of_repair(plan, checked)
        if checked is not None and not checked.ok:
            return Outcome("refused", 1, details, str(checked))
        output = str(self._write(source, editor, self.outputs)) if self.outputs else ""
        is_fine = not plan.steps and (self.model is not None or not source.architecture)
        losses = f"It is not exact: {', '.join(plan.losses)}." if plan.losses else ""
        is_verified = checked is not None and checked.is_independent
        if is_fine:
            return Outcome("fine", 0, details, "", output, is_verified)
        remarks = [losses]
        if checked is not None and not is_verified:
            remarks.append(_NOT_VERIFIED)
        status: Status = "repaired" if output else "needs repair"
        return Outcome(status, 0, details, " ".join(filter(None, remarks)), output, is_verified)
