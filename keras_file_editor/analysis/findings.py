"""The result of a comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from ..base.errors import KerasFileError
from ..tensors.tensor import Shape


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that `compare` found.

    Attributes:
        kind: A fixed word, such as `missing_object` or `shape`. docs/api.md lists them.
        path: The object or weight, as the file has it or would have to have it.
        message: What is wrong, in words.
        fix: The call on the editor that would put it right, or else what to look at.
        layer: The layer's name, where it is known.
        weight: The weight's name, such as `kernel`, where it is known.
        saved_shape: The weight's shape in the file.
        model_shape: The weight's shape in the model.
    """

    kind: str
    path: str
    message: str
    fix: str = ""
    layer: str | None = None
    weight: str | None = None
    saved_shape: Shape | None = None
    model_shape: Shape | None = None

    @property
    def place(self) -> str:
        known = [f"layer {self.layer!r}"] if self.layer else []
        known += [self.weight] if self.weight else []
        if not self.path:
            return ", ".join(known) or "the model"
        return f"{self.path} ({', '.join(known)})" if known else self.path

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" + (f" Fix: {self.fix}" if self.fix else "")


class Comparison(dict[str, Any]):
    """What loading a file would do: a dict of `status`, `error_count` and `match_count`.

    Attributes:
        errors: Findings that make Keras raise, leave a weight out, or change the result.
        misplaced: Weights that Keras would load, but into another layer.
        warnings: Changed settings and wiring, casts, and training state that will be skipped.
        cause: What happened to the model or the file, in words. Empty if `ok`.
        outlook: Whether `repair` can fix what was found, in words. Empty if `ok`.
    """

    def __init__(
        self,
        source: str,
        match_count: int,
        errors: Iterable[Finding] = (),
        misplaced: Iterable[Finding] = (),
        warnings: Iterable[Finding] = (),
    ) -> None:
        self._source = source
        self.errors, self.misplaced, self.warnings = list(errors), list(misplaced), list(warnings)
        self.cause = self.outlook = ""
        self._respellings: tuple[str, ...] = ()  # How the errors start that are only old spellings.
        status = "error" if self.errors else "success"
        super().__init__(status=status, error_count=len(self.errors), match_count=match_count)

    @property
    def ok(self) -> bool:
        """True when there are neither errors nor misplaced weights."""
        return not self.errors and not self.misplaced

    def raise_for_errors(self) -> None:
        """Raise `KerasFileError`, with the findings, unless the comparison is `ok`."""
        if not self.ok:
            found = [*self.errors, *self.misplaced]
            lines = ["it does not fit the model:", *(f"  {f}" for f in found[:10])]
            lines += [f"  ... and {len(found) - 10} more."] if found[10:] else []
            raise KerasFileError("\n".join([*lines, self.outlook]).rstrip(), file=self._source)
