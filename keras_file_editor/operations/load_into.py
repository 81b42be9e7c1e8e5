"""`load_into`: from the edited view to a model, with no file in between."""

from __future__ import annotations

from typing import Any

from ..analysis.loading import Loading
from ..base.errors import KerasFileError, warn
from ..edits import optimizer_slots
from ..model.checkpoint import Checkpoint
from ..runtime import load
from ..runtime.reference import Reference
from ..storage.windows import verified, windows_of
from . import fit, repair
from .compare import with_outlook
from .workspace import Workspace, is_saved


def load_fitting(checkpoint: Checkpoint, model: Reference) -> None:
    """Load a checkpoint that fits the model."""
    settled, dropped = optimizer_slots.settled(checkpoint, model.checkpoint)
    optimizer_slots.warn_of_dropped(checkpoint, dropped)
    # Checksums are checked first, so that a damaged file leaves the model untouched.
    with verified(windows_of(weight.tensor for weight in settled.root.all_weights().values())):
        pass
    sources = Loading(settled, model.checkpoint).sources
    objects = {path: node for path, source in sources.items() if (node := settled.root.get(source))}
    load.load_into(model.model, settled, objects)


def load_view(workspace: Workspace, given: Any) -> None:
    """Compare first, so that a refusal leaves the model untouched."""
    if is_saved(given):
        raise KerasFileError("Expected a Keras model to load into. Received: a saved model.")
    saved, model = workspace.view, Reference.of_model(given, workspace.custom_objects)
    with_outlook(fit.against_model(saved, model), saved, model, {}, False).raise_for_errors()
    for caution in repair.cautions_about(saved, model):
        warn(f"{saved.label}: {caution}")
    load_fitting(repair.as_keras3(saved, model), model)
