"""What `save` writes besides the weights: which config, and which optimizer state."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import formats
from ..analysis import stored_shapes, vocabularies
from ..analysis.loading import Loading
from ..base import names
from ..base.errors import KerasFileError, warn
from ..edits import optimizer_slots
from ..edits.config_edits import CONFIG_EDITS, RenameLayer, rename_at, with_config
from ..edits.model_edit import EditModel
from ..edits.rebuild import Rebuild
from ..edits.weight_edits import DeleteObject
from ..formats.interface import Format, Target
from ..model.checkpoint import Checkpoint, Document, Node, assemble
from ..model.config import read_config, write_config
from ..model.placement import placed_layers
from ..model.provenance import Layout
from ..model.training_state import training_state, weight_places
from . import results
from .fitting_model import fitting_model
from .workspace import Workspace

if TYPE_CHECKING:
    from ..runtime.reference import Reference


def _shapes(root: Node) -> dict[str, tuple[int, ...]]:
    return {path: shape for path, (_, shape) in weight_places(root).items()}


def _with_new_names(config: Document, checkpoint: Checkpoint, workspace: Workspace) -> Document:
    """The model's config, with the names that the user has given to the same layers."""
    renames = (edit for edit in workspace.session.history() if isinstance(edit, RenameLayer))
    given = {edit.new_name for edit in renames}
    renamed = {path: node.name for path, node in checkpoint.root.walk() if node.name in given}
    if not renamed:
        return config
    model = read_config(config.value)
    for path, name in renamed.items():
        if name and name not in {layer.name for layer in model.walk()}:
            rename_at(model, path, name)
    return Document.of(write_config(model))


def _with_models_config(
    checkpoint: Checkpoint, target: Path, model: Reference, workspace: Workspace
) -> Checkpoint:
    from . import load_check

    assert model.documents
    config = _with_new_names(model.documents[0], checkpoint, workspace)
    checkpoint = replace(checkpoint, task_config=model.task_config or checkpoint.task_config)
    checkpoint = _with_vocabularies(with_config(checkpoint, config, model.documents[1]), model)
    problem = load_check.why_unloadable(checkpoint, model.custom_objects)
    if problem and load_check.keeps_unfit_compile_settings(checkpoint, model):
        warn(f"{target} leaves out the file's compile settings: {problem}")
        return load_check.without_compile_settings(checkpoint)
    # A missing vocabulary gets a warning of its own, so it is not reported here.
    if problem and not vocabularies.lacking(checkpoint):
        warn(f"`load_model` will fail on {target}, though `load_weights` will work: {problem}")
    return checkpoint


def _warn_if_unloadable(checkpoint: Checkpoint, target: Path, workspace: Workspace) -> None:
    """For a config that stays. Only a layer that the user has replaced can be in doubt."""
    problem = workspace.load_problems.get(workspace.view)
    edits = workspace.session.history()
    last_repair = max((i for i, edit in enumerate(edits) if isinstance(edit, Rebuild)), default=-1)
    if any(isinstance(edit, CONFIG_EDITS) for edit in edits[last_repair + 1 :]):
        problem = next(stored_shapes.misfits(checkpoint), None)
        # Only Keras knows the shapes that pass between layers, and a save never imports it.
        if not problem and "keras" in sys.modules and not checkpoint.provenance.is_old:
            from . import load_check

            problem = load_check.why_unloadable(checkpoint, workspace.custom_objects)
    # A missing vocabulary gets a warning of its own, so it is not reported here.
    if problem and not vocabularies.lacking(checkpoint):
        warn(f"`load_model` will fail on {target}: {problem} `repair` shows what would mend that.")


def _advice_on_deleted_layers(checkpoint: Checkpoint, workspace: Workspace) -> str:
    """For layers that `delete_object` took out of the weights, and that the config still has."""
    deleted: list[str] = []
    for edit in workspace.session.history():
        if isinstance(edit, DeleteObject):
            deleted.append(edit.path)
        elif isinstance(edit, Rebuild | EditModel):  # These give the layers new paths.
            deleted = []
    if not deleted:
        return ""
    layers = {
        path: placed.layer.name for path, placed in placed_layers(checkpoint.architecture).items()
    }
    if checkpoint.provenance.layout is Layout.FLAT:
        layers = {str(name): name for name in layers.values()}
    left = [layers[path] for path in deleted if layers.get(path) and not checkpoint.root.get(path)]
    if not left:
        return ""
    return (
        f"`delete_object` removes only what is stored for a layer, so the model still has "
        f"{', '.join(map(repr, left))}. To take a layer out, use `remove_layer` (`--remove-layer`)."
    )


def _configured(
    checkpoint: Checkpoint,
    target: Path,
    model: Reference | None,
    workspace: Workspace,
    *,
    changed: bool,
) -> tuple[Checkpoint, str | None]:
    """The checkpoint with the config to write, and what to say about it afterwards."""
    if checkpoint.config and (not changed or checkpoint.config_source == "user"):
        _warn_if_unloadable(checkpoint, target, workspace)
        if deleted := _advice_on_deleted_layers(checkpoint, workspace):
            warn(f"{target}: {deleted}")
        return checkpoint, None
    if model and model.documents:
        note = f"{target} has the config of the model {model.model.name!r}, which its weights fit."
        return _with_models_config(checkpoint, target, model, workspace), note
    advice = (
        f"The model {model.model.name!r} cannot give one: implement its `get_config`."
        if model
        else "Pass the model that the weights fit as `reference_model`."
    )
    if checkpoint.config is None:
        raise KerasFileError(
            f"it needs a model config, and {checkpoint.label} has none. {advice} Or save "
            "as `.weights.h5`.",
            file=target,
        )
    if (
        _shapes(checkpoint.root) != _shapes(checkpoint.baseline)
        or checkpoint.config_source == "outdated"
    ):
        warn(
            f"{target} keeps a config that no longer describes its weights, so `load_model` "
            f"will fail on it, and `load_weights` needs a model that they now fit. {advice} "
            f"{_advice_on_deleted_layers(checkpoint, workspace)}".rstrip()
        )
    elif model:
        warn(f"{target} keeps the config that the file had. {advice}")
    return checkpoint, None


def _warn_of_lost_meaning(checkpoint: Checkpoint, target: Path, kind: Format) -> None:
    """Where a format that takes no new config parts the weights from what explains them."""
    if checkpoint.config is None:
        return
    if kind.layout is Layout.FLAT:
        if [*_shapes(checkpoint.root).values()] != [*_shapes(checkpoint.baseline).values()]:
            warn(
                f"{target} keeps its config, which may no longer describe its weights: try "
                "`compare()`."
            )
    elif not kind.holds_model and checkpoint.provenance.is_old:
        from ..versions import weight_rules

        weight_rules.warn_if_version_is_lost(checkpoint, target)


def _warn_of_lacking_vocabularies(checkpoint: Checkpoint, target: Path) -> None:
    for path in vocabularies.lacking(checkpoint):
        warn(
            f"{target} has no vocabulary for the lookup layer at {path!r}, so it will not load. "
            "Call `adapt` or `set_vocabulary` on that layer in your model, and pass the model as "
            "`reference_model`."
        )


def _with_vocabularies(checkpoint: Checkpoint, model: Reference) -> Checkpoint:
    """A lookup layer without a vocabulary gets the model's."""
    for path in vocabularies.lacking(checkpoint):
        theirs = model.checkpoint.root.get(path) or Node()
        for place, node in theirs.walk(path):
            ours = checkpoint.root.get(place) or Node(groups={"vars": {}})
            checkpoint = checkpoint.with_root(
                checkpoint.root.with_node(place, replace(ours, assets=node.assets))
            )
    return checkpoint


def _as_one_task(checkpoint: Checkpoint, model: Reference) -> Checkpoint:
    """A preset's backbone and head as the one model that Keras would save for the task."""
    from ..runtime.reference import Reference

    whole = Reference.of_model(model.model, model.custom_objects)
    paths = {id(saveable): path for path, saveable in whole.objects.items()}
    nodes = {
        paths[id(model.objects[target])]: replace(node, children={})
        for target, source in Loading(checkpoint, model.checkpoint).sources.items()
        if (node := checkpoint.root.get(source))
    }
    joined = replace(checkpoint, root=assemble(nodes), task_config=None).rebased()
    return with_config(joined, *whole.documents) if whole.documents else joined


def write(checkpoint: Checkpoint, kind: Format, target: Target) -> None:
    """The target may be one of the files that the checkpoint is read from."""
    target.files.hold_beside(target.path)
    try:
        formats.write(checkpoint, kind, target)
    except KeyboardInterrupt:  # The new file may be in place already.
        target.files.accept_changes()
        raise
    target.files.accept_changes()


def save(
    workspace: Workspace,
    target: Path,
    given: Any = None,
    keras_version: str | None = None,
    *,
    zipped: bool = True,
    max_shard_size: float | None = None,
    made_from: Path | None = None,
) -> None:
    """Write the edited view.

    Args:
        given: The model that its weights fit, if the user named one.
        made_from: For a target whose name we derived, the source's place, which it records.
    """
    if zipped and target.suffix == ".onnx":
        from . import to_onnx

        to_onnx.save(workspace, target)
        return
    if keras_version is not None or (zipped and formats.is_for_javascript(target.name)):
        from . import convert

        saved, kind = convert.for_reader(
            workspace, target, given, keras_version, zipped, max_shard_size
        )
        write(results.without_source(saved), kind, Target(target, workspace.files, max_shard_size))
        return
    checkpoint, files, model_is_given = workspace.view, workspace.files, given is not None
    kind = formats.target_format(checkpoint, target, zipped, max_shard_size)
    files.check_unchanged()
    moved = weight_places(checkpoint.root) != weight_places(checkpoint.baseline)
    changed = moved or model_is_given or checkpoint.config_source == "outdated"
    is_whole = kind.holds_model
    needs_config = is_whole and (changed or checkpoint.config is None)
    needs_order = moved and "optimizer" in training_state(checkpoint.root).values()
    is_task_file = checkpoint.task_config is not None and bool(kind.suffixes)
    needs_vocabulary = is_whole and bool(vocabularies.lacking(checkpoint))
    needs_model = needs_config or needs_order or needs_vocabulary or is_task_file
    model = fitting_model(workspace, given) if needs_model or model_is_given else None
    if model and model.as_preset and is_task_file:
        checkpoint, model, changed = _as_one_task(checkpoint, model), None, False
    checkpoint, dropped = optimizer_slots.settled(checkpoint, model.checkpoint if model else None)
    note = None
    _warn_of_lost_meaning(checkpoint, target, kind)
    if is_whole:
        checkpoint, note = _configured(checkpoint, target, model, workspace, changed=changed)
        checkpoint = _with_vocabularies(checkpoint, model) if model else checkpoint
        _warn_of_lacking_vocabularies(checkpoint, target)
    optimizer_slots.warn_of_dropped(checkpoint, dropped)
    if made_from:
        checkpoint = results.with_source(checkpoint, made_from, has_metadata=kind.holds_model)
    elif workspace.session.steps or model_is_given:
        checkpoint = results.without_source(checkpoint)
    write(checkpoint, kind, Target(target, files, max_shard_size))
    if note:
        print(names.printable(note), file=sys.stderr)
