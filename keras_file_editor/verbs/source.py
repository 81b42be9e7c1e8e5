"""`to_python`: the source code of a file's model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats
from ..base.blob import blob_bytes
from ..base.errors import KerasFileError, RepairError, about_file, warn
from ..exporters.source import classes
from ..exporters.source.idioms import listed
from ..exporters.source.module import source_code
from ..formats import outputs
from ..formats.interface import Target
from ..model import layer_facts, owners
from ..model.checkpoint import Checkpoint
from ..model.config import write_nested
from ..model.entries import entries
from ..model.graph import Component, Value
from ..model.trace import ATTRIBUTES, CLASSES, MODULES
from ..model.training_state import without_state
from ..runtime.screening import supplied_objects
from ..runtime.shapes import Shapes, Spec, recorded_inputs
from ..storage.files import Files
from ..versions.migrate import read_model
from . import planning, references
from .from_trace import MayRun
from .workspace import Workspace

_ALONG_THE_LAST_AXIS = ("BatchNormalization", "LayerNormalization", "Concatenate")
_LOADING = "`build().load_weights(path)` loads its `.keras` file."
_WITH_CLASSES = "`build().load_weights(path)` loads the `.weights.h5` beside it."
_AFTER_A_REPAIR = "It is repaired. `build().load_weights(path)` loads the repaired file."


def _write_vocabulary_in(layer: Component) -> None:
    """Put a lookup layer's stored vocabulary, and its IDF weights, into its settings.

    `load_weights` does not read an adapted vocabulary, so the code has to give it.
    """
    for owned in layer.objects.values():
        for blob in owned.assets.values():
            words = blob_bytes(blob).decode().split("\n")
            has_integers = layer.class_name == "IntegerLookup"
            layer.settings["vocabulary"] = [int(w) for w in words if w] if has_integers else words
        if owned.assets and owned.weights:  # Only in "tf_idf" mode does it have a weight.
            (idf_weights,) = owned.weights.values()
            count = len(layer.settings["vocabulary"])
            layer.settings["idf_weights"] = np.asarray(idf_weights.tensor)[:count].tolist()


def _restore_bidirectional_arguments(wrapper: Component) -> None:
    """Change a Bidirectional's settings back to the arguments that its author passed.

    It saves its own two copies of the layer that it was given, with prefixed names. The backward
    one is left out if it only mirrors the forward one.
    """
    sides = [wrapper.settings.get(key) for key in ("layer", "backward_layer")]
    for side, prefix in zip(sides, ("forward_", "backward_")):
        if isinstance(side, Component):
            side.settings.pop("zero_output_for_mask", None)  # The wrapper sets that itself.
            side.settings["name"] = (side.name or "").removeprefix(prefix)
    forward, backward = sides
    if isinstance(forward, Component) and isinstance(backward, Component):
        mirrored = {**write_nested(forward.settings), "go_backwards": True}
        is_mirrored = _without_ids(mirrored) == _without_ids(write_nested(backward.settings))
        if is_mirrored and forward.class_name == backward.class_name:
            del wrapper.settings["backward_layer"]


def _count_axes_from_the_end(layer: Component, specs: dict[Value, Spec]) -> None:
    """Put back the default where a built layer has saved it as a number, as `axis=[2]` for -1."""
    shapes = [specs.get(call.inputs[0], Spec(None)).shape for call in layer.calls if call.inputs]
    ranks = {len(shape or ()) for shape in shapes}
    is_called_on_one_rank = len(ranks) == 1
    if not is_called_on_one_rank or not layer.is_built_in or layer.is_operation:
        return
    (rank,) = ranks
    last_axis = rank - 1
    has_an_axis = layer.class_name in _ALONG_THE_LAST_AXIS
    if has_an_axis and listed(layer.settings.get("axis")) in ([last_axis], [-1]):
        layer.settings["axis"] = -1
    # On (batch, steps, features), attention goes along the steps by default.
    if rank == 3 and listed(layer.settings.get("attention_axes")) == [1]:
        layer.settings["attention_axes"] = None


def _without_ids(settings: Any) -> Any:
    """Remove each `shared_object_id` from `settings`, in place, and return them."""
    for entry in entries(settings):
        entry.pop("shared_object_id", None)
    return settings


def _recorded(saved: Checkpoint, key: str) -> dict[str, str]:
    """A table of names in the file's metadata, with `Block` for `package>Block`."""
    table = saved.metadata.value.get(key) if saved.metadata else None
    if not isinstance(table, dict):
        return {}
    return {layer: name.split(">")[-1] for layer, name in table.items() if isinstance(name, str)}


def _write_weights(model: Component, target: Path, files: Files) -> None:
    """Write the model's weights to `target`. Raises if that file exists with other weights.

    The user has not typed this name, so nothing under it is replaced.
    """
    # A weights file holds no vocabularies. The code has them.
    objects = {path: replace(owned, assets={}) for path, owned in owners.place(model).items()}
    root = owners.tree_of(objects)
    if target.exists():
        ours, theirs = root.all_weights(), formats.read(target, files).root.all_weights()
        is_same = ours.keys() == theirs.keys() and all(
            np.array_equal(ours[path].tensor, theirs[path].tensor, equal_nan=True) for path in ours
        )
        if not is_same:
            raise KerasFileError(
                "it has other weights, and would be replaced. Delete it, or give the code another "
                "name.",
                file=target,
            )
        return
    weights = Checkpoint(root)
    kind = formats.target_format(weights, target, zipped=True, max_shard_size=None)
    formats.write(weights, kind, Target(target, files))


def _restore_arguments(model: Component) -> None:
    """Change the layers' saved settings into arguments that their constructors take."""
    for layer in list(model.walk()):
        if layer.class_name in layer_facts.LOOKUPS:
            _write_vocabulary_in(layer)
        elif layer.class_name == "Discretization" and layer.settings.get("bin_boundaries"):
            layer.settings.pop("num_bins", None)  # Once adapted it has both, and takes only one.
        elif layer_facts.of(layer.class_name).directions:  # Only a Bidirectional has those.
            _restore_bidirectional_arguments(layer)


def _module_docstring(with_classes: bool, needs_repair: bool) -> str:
    if with_classes:
        return _WITH_CLASSES
    return _AFTER_A_REPAIR if needs_repair else _LOADING


def source_of(workspace: Workspace, target: Path | None, with_classes: bool) -> str:
    """The code of the view's model, repaired if need be. It is also written to any `target`.

    Args:
        with_classes: Whether each custom layer or PyTorch module that was rebuilt from a graph
            becomes a Layer subclass again. The rebuild has recorded those in the file's metadata.
    """
    if with_classes and target is None:
        raise KerasFileError(
            "Classes store their weights under other keys, so a weights file is written beside the "
            "code. Give the code's file a name, such as `net.py`."
        )
    saved, custom = workspace.view, workspace.custom_objects
    if saved.config is None and not saved.export.trace:
        raise RepairError(references.why_no_model(saved), file=saved.label)
    plan = planning.work_out(saved, None, {}, custom, may_run=MayRun(workspace.original)).plan
    if plan.losses:
        kinds = ", ".join(plan.losses)
        warn(f"{saved.label}: The code is that of a repair which is not exact ({kinds}).")
    # A "leave out" step drops only what the code does not need, such as the compile settings.
    needs_repair = any(step.action != "leave out" for step in plan.steps)
    repaired = plan._applied_to(saved) if needs_repair else saved
    model = read_model(repaired.with_root(without_state(repaired.root))).model
    _restore_arguments(model)
    with about_file(saved.label):
        specs = Shapes(custom, recorded_inputs(model)).refresh(model).specs if model.graph else {}
        for layer in model.walk():
            _count_axes_from_the_end(layer, specs)
        class_names = {}
        if with_classes and model.graph:
            original_classes = _recorded(repaired, CLASSES)  # Such as {"block_1": "Block"}.
            module_by_layer = _recorded(repaired, MODULES)  # Only for a model from PyTorch.
            class_names = classes.find(model, original_classes, module_by_layer, specs)
        docstring = _module_docstring(with_classes, needs_repair)
        attribute_names = _recorded(repaired, ATTRIBUTES)  # What the classes called their layers.
        supplied = supplied_objects(custom)
        code = source_code(model, supplied, specs, class_names, docstring, attribute_names)
    if target:
        with outputs.replacing(target) as file:
            file.write(code.encode())
            if with_classes:
                weights_file = target.with_name(f"{target.stem}.weights.h5")
                _write_weights(model, weights_file, workspace.files)
    return code
