"""`to_python`: the source code of a file's model."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ..base.blob import blob_bytes
from ..base.errors import RepairError, about_file
from ..exporters.source.module import source_code
from ..formats import outputs
from ..model import layer_facts
from ..model.config import write_nested
from ..model.entries import entries
from ..model.graph import Component
from ..runtime.screening import supplied_objects
from ..runtime.shapes import Shapes, recorded_inputs
from ..versions.migrate import read_model
from . import planning, references
from .from_trace import MayRun
from .workspace import Workspace

_LOADING = "The model's code. `build().load_weights(path)` loads its `.keras` file."
_AFTER_A_REPAIR = "The repaired model's code. `build().load_weights(path)` loads the repaired file."


def _write_vocabulary_in(layer: Component) -> None:
    """`load_weights` does not read an adapted vocabulary, so the code has to give it."""
    for owned in layer.objects.values():
        for blob in owned.assets.values():
            words = blob_bytes(blob).decode().split("\n")
            is_whole = layer.class_name == "IntegerLookup"
            layer.settings["vocabulary"] = [int(w) for w in words if w] if is_whole else words
        if owned.assets and owned.weights:
            (idf_weights,) = owned.weights.values()
            count = len(layer.settings["vocabulary"])
            layer.settings["idf_weights"] = np.asarray(idf_weights.tensor)[:count].tolist()


def _as_it_was_given(wrapper: Component) -> None:
    """A Bidirectional saves its own two copies of the layer that it was given."""
    sides = [wrapper.settings.get(key) for key in ("layer", "backward_layer")]
    for side, prefix in zip(sides, ("forward_", "backward_")):
        if isinstance(side, Component):
            side.settings.pop("zero_output_for_mask", None)
            side.settings["name"] = (side.name or "").removeprefix(prefix)
    forward, backward = sides
    if isinstance(forward, Component) and isinstance(backward, Component):
        mirrored = {**write_nested(forward.settings), "go_backwards": True}
        is_mirrored = _without_ids(mirrored) == _without_ids(write_nested(backward.settings))
        if is_mirrored and forward.class_name == backward.class_name:
            del wrapper.settings["backward_layer"]


def _without_ids(settings: Any) -> Any:
    for entry in entries(settings):
        entry.pop("shared_object_id", None)
    return settings


def source_of(workspace: Workspace, target: Path | None) -> str:
    saved, custom = workspace.view, workspace.custom_objects
    if saved.config is None and not saved.export.trace:
        raise RepairError(references.why_no_model(saved), file=saved.label)
    plan = planning.work_out(saved, None, {}, custom, may_run=MayRun(workspace.original)).plan
    needs_repair = any(step.action != "leave out" for step in plan.steps)
    model = read_model(plan._applied_to(saved) if needs_repair else saved).model
    for layer in list(model.walk()):
        if layer.class_name in layer_facts.LOOKUPS:
            _write_vocabulary_in(layer)
        elif layer.class_name == "Discretization" and layer.settings.get("bin_boundaries"):
            layer.settings.pop("num_bins", None)  # Once adapted it has both, and takes only one.
        elif layer_facts.of(layer.class_name).directions:
            _as_it_was_given(layer)
    with about_file(saved.label):
        counts: Counter[Component] = Counter()
        if model.graph:
            specs = Shapes(custom, recorded_inputs(model)).refresh(model).specs
            counts = Counter(value.layer for value in specs if not value.call_number)
        summary = _AFTER_A_REPAIR if needs_repair else _LOADING
        code = source_code(model, supplied_objects(custom), counts, summary)
    if target:
        with outputs.replacing(target) as file:
            file.write(code.encode())
    return code
