"""`load_into`: from the edited view to a model, with no file in between."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..analysis.compare import CAUTIONS
from ..analysis.loading import Loading
from ..base.errors import KerasFileError, warn
from ..edits import optimizer_slots
from ..edits.plan import as_caution
from ..model import preset
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..model.training_state import without_state
from ..runtime import keras_hub, load
from ..runtime.reference import Reference
from ..storage.windows import verified, windows_of
from . import fit, planning, references
from .compare import verdict
from .workspace import Workspace, is_saved


def load_fitting(checkpoint: Checkpoint, model: Reference) -> None:
    """Load a checkpoint that fits the model."""
    checkpoint, model = fit.as_loaded(checkpoint, model)
    if preset.is_adapter(model.checkpoint):
        return keras_hub.load_adapter(model.model, checkpoint)
    # Optimizer slots follow their weights, and state that cannot is dropped.
    settled, dropped = optimizer_slots.settled(checkpoint, model.checkpoint)
    optimizer_slots.warn_of_dropped(checkpoint, dropped)
    # Checksums are checked first, so that a damaged file leaves the model untouched.
    with verified(windows_of(weight.tensor for weight in settled.root.all_weights().values())):
        pass
    sources = Loading(settled, model.checkpoint).sources  # {model path: saved path}
    objects = {path: node for path, source in sources.items() if (node := settled.root.get(source))}
    load.load_into(model, settled, objects)


def load_view(workspace: Workspace, given: Any) -> None:
    """Load the edited view into the Keras model `given`, and warn of what its repairs warned of.

    The two are compared first, so that a refusal leaves the model untouched.
    """
    if is_saved(given):
        raise KerasFileError("Expected a Keras model to load into. Received: a saved model.")
    saved = workspace.view
    model = Reference.of_model(given, workspace.custom_objects, saved)
    result, repair, *_ = verdict(saved, model, workspace.custom_objects, by_keras=False)
    result.raise_for_errors()
    # A repair gives the view the model's config, after which a comparison sees no change.
    cautions: list[str] = []
    for state in workspace.session.states:
        cautions += workspace.cautions.get(state, ())
    cautions += [as_caution(w) for w in result.warnings if w.kind in CAUTIONS]
    for caution in dict.fromkeys(cautions):
        warn(f"{saved.label}: {caution}")
    if saved.provenance.layout is Layout.FLAT:  # The load needs Keras 3's layout.
        repair = repair or planning.work_out(saved, model, {}, workspace.custom_objects)
        saved = repair.plan._applied_to(saved)
    load_fitting(saved, model)


def runnable(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of a checkpoint in Keras 3's layout, built from its config and loaded."""
    model = references.of_config(saved, custom_objects, allocate=True)
    fit.against_model(saved, model).raise_for_errors()
    load_fitting(saved.with_root(without_state(saved.root)), model)
    return model
