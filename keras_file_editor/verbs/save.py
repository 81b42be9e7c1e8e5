"""What `save` writes besides the weights: which config, and which optimizer state."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import formats
from ..analysis import stored_shapes, vocabularies
from ..analysis.loading import Loading
from ..base import names
from ..base.errors import KerasFileError, RepairError, warn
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
        names_in_use = {layer.name for layer in model.walk()}
        if name and name not in names_in_use:
            rename_at(model, path, name)
    return Document.of(write_config(model))


def _with_models_config(
    checkpoint: Checkpoint, target: Path, model: Reference, workspace: Workspace
) -> Checkpoint:
    """The checkpoint with the model's config and vocabularies. Warns if it will not load.

    The file's compile settings are left out if only they would stop the load.
    """
    from . import load_check

    assert model.documents
    models_config, metadata = model.documents
    config = _with_new_names(models_config, checkpoint, workspace)
    checkpoint = replace(checkpoint, task_config=model.task_config or checkpoint.task_config)
    checkpoint = _with_vocabularies(with_config(checkpoint, config, metadata), model)
    problem = load_check.why_unloadable(checkpoint, model.custom_objects)
    if problem and load_check.keeps_unfit_compile_settings(checkpoint, model):
        warn(f"{target} leaves out the file's compile settings: {problem}")
        return load_check.without_compile_settings(checkpoint)
    # A missing vocabulary gets a warning of its own, so it is not reported here.
    if problem and not vocabularies.lacking(checkpoint):
        warn(f"`load_model` will fail on {target}, though `load_weights` will work: {problem}")
    return checkpoint


def _warn_if_unloadable(checkpoint: Checkpoint, target: Path, workspace: Workspace) -> None:
    """Warn if `load_model` will fail on a checkpoint that keeps its own config.

    That is known from the latest repair, unless the user has edited the config since.
    """
    problem = workspace.load_problems.get(workspace.view)
    edits = workspace.session.history()
    last_repair = max((i for i, edit in enumerate(edits) if isinstance(edit, Rebuild)), default=-1)
    edits_since_repair = edits[last_repair + 1 :]  # All of them, if there was no repair.
    if any(isinstance(edit, CONFIG_EDITS) for edit in edits_since_repair):
        problem = next(stored_shapes.misfits(checkpoint), None)
        # Only Keras knows the shapes that pass between layers, and a save never imports it.
        if not problem and "keras" in sys.modules and not checkpoint.provenance.is_old:
            from . import load_check

            problem = load_check.why_unloadable(checkpoint, workspace.custom_objects)
    # A missing vocabulary gets a warning of its own, so it is not reported here.
    if problem and not vocabularies.lacking(checkpoint):
        warn(f"`load_model` will fail on {target}: {problem} `repair` shows what would mend that.")


def _deleted_paths(workspace: Workspace) -> list[str]:
    """What `delete_object` has deleted since the last edit that gave the layers new paths."""
    deleted: list[str] = []
    for edit in workspace.session.history():
        if isinstance(edit, DeleteObject):
            deleted.append(edit.path)
        elif isinstance(edit, Rebuild | EditModel):
            deleted = []
    return deleted


def _advice_on_deleted_layers(checkpoint: Checkpoint, workspace: Workspace) -> str:
    """Advice on the layers that `delete_object` took out of the weights, and that the config still
    has. It is empty if there are none.
    """
    deleted = _deleted_paths(workspace)
    if not deleted:
        return ""
    name_at = {
        path: placed.layer.name for path, placed in placed_layers(checkpoint.architecture).items()
    }
    if checkpoint.provenance.layout is Layout.FLAT:  # A legacy file's layers go by their names.
        name_at = {f"layers/{name}": name for name in name_at.values()}
    # The config has a layer at that path, and nothing has been stored there again.
    remaining = [
        name_at[path] for path in deleted if name_at.get(path) and not checkpoint.root.get(path)
    ]
    if not remaining:
        return ""
    return (
        "`delete_object` removes only what is stored for a layer, so the model still has "
        f"{', '.join(map(repr, remaining))}. To take a layer out, use `remove_layer` "
        "(`--remove-layer`)."
    )


def _configured(
    checkpoint: Checkpoint,
    target: Path,
    model: Reference | None,
    workspace: Workspace,
    *,
    changed: bool,
) -> tuple[Checkpoint, str | None]:
    """The checkpoint with the config to write, and what to say about it afterwards.

    The file's config stays if nothing has `changed`, or if the user wrote it. Otherwise the model's
    takes its place. If there is none, the file's stays, with a warning.
    """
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
    has_other_shapes = _shapes(checkpoint.root) != _shapes(checkpoint.baseline)
    if has_other_shapes or checkpoint.config_source == "outdated":
        warn(
            f"{target} keeps a config that no longer describes its weights, so `load_model` "
            f"will fail on it, and `load_weights` needs a model that they now fit. {advice} "
            f"{_advice_on_deleted_layers(checkpoint, workspace)}".rstrip()
        )
    elif model:
        warn(f"{target} keeps the config that the file had. {advice}")
    return checkpoint, None


def _warn_of_lost_meaning(checkpoint: Checkpoint, target: Path, kind: Format) -> None:
    """Warn if the format parts the weights from the config or the version that explains them.

    A legacy file takes no new config, and a weights file does not say that an old Keras wrote it.
    """
    if checkpoint.config is None:
        return
    if kind.layout is Layout.FLAT:
        # A legacy file loads by order, so only the sequence of the shapes counts.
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
    """The checkpoint with the model's vocabulary for each lookup layer that has none."""
    for path in vocabularies.lacking(checkpoint):
        theirs = model.checkpoint.root.get(path) or Node()
        for place, node in theirs.walk(path):
            ours = checkpoint.root.get(place) or Node(groups={"vars": {}})  # An empty layer.
            checkpoint = checkpoint.with_root(
                checkpoint.root.with_node(place, replace(ours, assets=node.assets))
            )
    return checkpoint


def _as_one_task(checkpoint: Checkpoint, model: Reference) -> Checkpoint:
    """A preset's backbone and head as the one model that Keras would save for the task."""
    from ..runtime.reference import Reference

    whole = Reference.of_model(model.model, model.custom_objects)
    # `model` and `whole` describe the same Keras objects under different paths.
    paths_in_whole = {id(saveable): path for path, saveable in whole.objects.items()}
    nodes = {}
    for target, source in Loading(checkpoint, model.checkpoint).sources.items():
        if node := checkpoint.root.get(source):
            nodes[paths_in_whole[id(model.objects[target])]] = replace(node, children={})
    joined = replace(checkpoint, root=assemble(nodes), task_config=None).rebased()
    return with_config(joined, *whole.documents) if whole.documents else joined


def write(checkpoint: Checkpoint, kind: Format, target: Target) -> None:
    """Write the checkpoint. The target may be one of the files that it is read from."""
    target.files.hold_beside(target.path)  # Keep open the files that the write may replace.
    try:
        formats.write(checkpoint, kind, target)
    except KeyboardInterrupt:  # The new file may be in place already.
        target.files.accept_changes()
        raise
    target.files.accept_changes()


def _ready_to_write(
    workspace: Workspace, target: Path, kind: Format, given: Any
) -> tuple[Checkpoint, str | None]:
    """The view with the config, vocabularies and optimizer state that the target is to have, and
    what to say about it afterwards.
    """
    checkpoint = workspace.view
    moved = weight_places(checkpoint.root) != weight_places(checkpoint.baseline)
    changed = moved or given is not None or checkpoint.config_source == "outdated"

    # Looking for a model may import Keras, so that is only done if the target needs one.
    needs_config = kind.holds_model and (changed or checkpoint.config is None)
    needs_slot_order = moved and "optimizer" in training_state(checkpoint.root).values()
    # A KerasHub task goes into one file, and not into a preset's folder, which has no suffix.
    is_task_file = checkpoint.task_config is not None and bool(kind.suffixes)
    needs_vocabulary = kind.holds_model and bool(vocabularies.lacking(checkpoint))
    needs_model = needs_config or needs_slot_order or needs_vocabulary or is_task_file
    model = fitting_model(workspace, given) if needs_model or given is not None else None
    if model and model.as_preset and is_task_file:
        checkpoint = _as_one_task(checkpoint, model)
        model, changed = None, False  # The checkpoint now has all that the model could give.

    checkpoint, dropped = optimizer_slots.settled(checkpoint, model.checkpoint if model else None)
    note = None
    _warn_of_lost_meaning(checkpoint, target, kind)
    if kind.holds_model:
        checkpoint, note = _configured(checkpoint, target, model, workspace, changed=changed)
        if model:
            checkpoint = _with_vocabularies(checkpoint, model)
        _warn_of_lacking_vocabularies(checkpoint, target)
    optimizer_slots.warn_of_dropped(checkpoint, dropped)
    return checkpoint, note


@contextlib.contextmanager
def _repaired_if_edited_in_an_old_form(workspace: Workspace) -> Iterator[None]:
    """No Keras loads an old model as an edit leaves it, so the block gets it repaired.

    The repair is taken back afterwards, so that `undo` still means the user's last edit.
    """
    session = workspace.session
    state_count = len(session.states)
    if workspace.view.provenance.has_old_config:
        from .edit_model import repair_first

        # If there is no exact repair, `target_format` tells the user to call `repair`.
        with contextlib.suppress(RepairError):
            if remark := repair_first(workspace):
                warn(remark)
    try:
        yield
    finally:
        while len(session.states) > state_count:
            session.undo()


def save(
    workspace: Workspace,
    target: Path,
    given: Any = None,
    keras_version: str | None = None,
    *,
    zipped: bool = True,
    max_shard_size: float | None = None,
    made_from: results.Origin | None = None,
) -> None:
    """Write the edited view.

    Args:
        given: The model that its weights fit, if the user named one.
        made_from: For a target whose name we derived, its source, which it records.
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
    with _repaired_if_edited_in_an_old_form(workspace):
        kind = formats.target_format(workspace.view, target, zipped, max_shard_size)
        workspace.files.check_unchanged()
        checkpoint, note = _ready_to_write(workspace, target, kind, given)
    if made_from:
        checkpoint = results.with_source(checkpoint, made_from, has_metadata=kind.holds_model)
    elif workspace.session.steps or given is not None:  # The user has changed it, so it is theirs.
        checkpoint = results.without_source(checkpoint)
    write(checkpoint, kind, Target(target, workspace.files, max_shard_size))
    if note:
        print(names.printable(note), file=sys.stderr)
