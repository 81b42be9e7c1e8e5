"""Which of the models that an editor has met its weights fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base.errors import KerasFileError
from .workspace import Workspace, is_saved

if TYPE_CHECKING:
    from ..runtime.reference import Reference


def fitting_model(workspace: Workspace, given: Any) -> Reference | None:
    """The model that the view's weights fit, or None if none is known.

    A `given` model must fit. Without one, these are tried in turn: the model of the latest repair,
    the constructor's, and those given to `compare`, of which exactly one must fit.
    """
    groups = []
    for group in [workspace.repaired_for], [workspace.model], workspace.compared:
        groups.append([candidate for candidate in group if candidate is not None])
    if given is None and not any(groups):
        return None
    from . import fit, planning

    if given is not None:
        model = planning.reference_for(given, workspace)
        fit.against_model(workspace.view, model).raise_for_errors()
        return model
    for group in groups:
        models = []
        for candidate in group:
            try:
                models.append(planning.reference_for(candidate, workspace))
            except (KerasFileError, OSError):
                if not is_saved(candidate):  # A file may be gone by now, which stops no save.
                    raise
        fitting = [model for model in models if fit.against_model(workspace.view, model).ok]
        if len(fitting) == 1:
            return fitting[0]
    return None
