"""The passes in the order in which they run, and the running of them over a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..analysis.findings import Finding
from ..base.errors import KerasFileError, RepairError, about_file
from ..model.checkpoint import Checkpoint
from ..model.config import read_config
from ..model.graph import Component, map_nested
from ..model.live import LiveModel
from ..model.placement import freeze_as_keras_2_does
from ..model.provenance import Layout, Reader, parse_version
from ..runtime import built_ins
from ..runtime.keras_internals import import_keras
from . import attaching
from .interface import Attached, Change, Migration, Pass
from .passes import (
    addons,
    application_layers,
    axis_list,
    bilinear_upsampling,
    build_config,
    changed_layers,
    compile_settings,
    cudnn,
    dict_order,
    dtype_policy,
    functions,
    graph_nodes,
    hard_sigmoid,
    input_width,
    javascript_dilation,
    keras1_channel_order,
    keras1_names,
    keras3_operations,
    lambda_masks,
    library_wrappers,
    locally_connected,
    masks,
    own_classes,
    own_functions,
    recurrent_defaults,
    removed_arguments,
    removed_classes,
    renamed_arguments,
    renamed_classes,
    resizing,
    sequential_input,
    shared_layers,
    slash_in_name,
    spreading_training,
    supplied_names,
    theano_kernels,
    theano_padding,
    training_argument,
    training_branches,
    unknown_set_up,
)

# These give the layers the class names and settings by which their weights are found. They run
# before the weights are attached, and need no backend.
BEFORE_ATTACHING = (
    library_wrappers.PASS,
    sequential_input.SEQUENTIAL_INPUT,
    keras1_channel_order.PASS,
    keras1_names.PASS,
    cudnn.PASS,
    renamed_classes.BATCH_NORMALIZATION,
)

# Each runs over the whole model before the next one starts.
PASSES: tuple[Pass, ...] = (
    own_classes.PASS,
    build_config.PASS,
    slash_in_name.PASS,
    graph_nodes.NESTED_MODEL_INDEX,
    graph_nodes.LIST_FORM_NODES,
    graph_nodes.SINGLE_OUTPUT,
    training_branches.PASS,
    shared_layers.PASS,
    keras3_operations.PASS,
    supplied_names.PASS,
    own_functions.ACTIVATIONS,
    own_functions.LOSSES_AND_METRICS,
    addons.PASS,
    application_layers.PASS,
    locally_connected.PASS,
    removed_classes.PASS,
    renamed_classes.PASS,
    dtype_policy.PASS,
    renamed_arguments.PASS,
    unknown_set_up.PASS,
    input_width.PASS,
    sequential_input.SEQUENTIAL_BUILD,
    javascript_dilation.PASS,
    recurrent_defaults.PASS,
    axis_list.PASS,
    theano_kernels.PASS,
    theano_padding.PASS,
    bilinear_upsampling.PASS,
    changed_layers.PASS,
    resizing.RANDOM_CROP,
    resizing.PASS,
    hard_sigmoid.PASS,
    compile_settings.OPTIMIZER_ARGUMENTS,
    compile_settings.LOSS_ARGUMENTS,
    removed_arguments.PASS,
    training_argument.PASS,
    graph_nodes.CALL_ARGUMENTS,
    # These three ask Keras for shapes, so every layer must be in Keras 3's form by now.
    lambda_masks.PASS,
    functions.PASS,
    locally_connected.WEIGHTS,
    masks.PASS,
    spreading_training.PASS,
)


# These need no backend.
ABOUT_WEIGHTS = recurrent_defaults.PASS, hard_sigmoid.PASS
_WITHIN_KERAS_3 = (
    graph_nodes.SINGLE_OUTPUT,
    own_functions.ACTIVATIONS,
    resizing.RANDOM_CROP,
    training_argument.PASS,
)


def with_plain_lists(value: Any) -> Any:
    """A legacy file marks its tuples, shapes and arrays."""

    def unmarked(item: Any) -> Any:
        if (
            isinstance(item, dict)
            and item.keys() == {"type", "value"}
            and item["type"] == "ndarray"
        ):
            return item["value"]
        is_marked = isinstance(item, dict) and item.get("class_name") in (
            "__tuple__",
            "TensorShape",
        )
        return with_plain_lists(item["items"]) if is_marked and "items" in item else item

    return map_nested(unmarked, value)


def _run(each: Pass, component: Component, migration: Migration) -> list[Change]:
    """Run one pass on one component, if the file is from before the pass's change.

    Returns what it said.
    """
    if each.changed_in and not migration.crosses(component, *each.changed_in):
        return []
    name = component.name
    try:
        return [Change(each.name, name, *note) for note in each.rewrite(component, migration)]
    except KerasFileError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise KerasFileError(
            f"the rule {each.name} failed on the layer {name!r} ({error!r}). If Keras wrote this "
            "config, please report that as a bug in keras-file-editor."
        ) from error


def run(passes: tuple[Pass, ...], migration: Migration) -> None:
    """Run each pass over the whole model, and add what it says to `migration.changes`."""
    components = list(migration.model.walk())
    for each in passes:
        changes = [c for component in components for c in _run(each, component, migration)]
        migration.changes += dict.fromkeys(changes)
        # A pass may have added components. One adds an InputLayer without a note.
        if changes or each is sequential_input.SEQUENTIAL_INPUT:
            components = list(migration.model.walk())


def _model_of(checkpoint: Checkpoint) -> Component:
    """A fresh copy of the config's model. A file without one gets a model without layers."""
    if checkpoint.config is None or checkpoint.architecture is None:
        return Component("", {})
    config = checkpoint.config.value
    if checkpoint.provenance.is_old:
        config = with_plain_lists(config)
        training = with_plain_lists(checkpoint.training_config)
        if settings := compile_settings.settings_of(config, training):
            config["compile_config"] = settings
    return read_config(config)


def read_model(
    checkpoint: Checkpoint,
    custom: Mapping[str, Any] | None = None,
    *,
    reader: Reader | None = None,
    wanted: LiveModel | None = None,
) -> Migration:
    """The checkpoint's model as a graph whose layers own their weights. This needs no backend.

    Args:
        reader: The Keras that the model is to be taken on to, if that is not the installed one.
        wanted: The user's model, if the weights are to go into that.
    """
    migration = Migration(_model_of(checkpoint), checkpoint.provenance, custom or {}, reader)
    migration.is_for_users_model = wanted is not None
    with about_file(checkpoint.label):
        if attaching.has_keras_paths(checkpoint):  # Its keys are made from the old class names.
            migration.attached = attaching.attach_weights(checkpoint, migration.model, wanted)
        if checkpoint.provenance.is_old:
            run(BEFORE_ATTACHING, migration)
        if checkpoint.provenance.is_before(3):
            freeze_as_keras_2_does(migration.model)
        if checkpoint.provenance.layout in (Layout.FLAT, Layout.TENSORFLOW):
            try:
                migration.attached = attaching.attach_weights(checkpoint, migration.model, wanted)
            except RepairError as error:  # `compare` can still say what is wrong with the config.
                migration.attached = Attached(failure=error)
        if library_wrappers.has_dropped_ranges(migration):
            steps = *migration.attached.steps, library_wrappers.RANGES_DROPPED
            migration.attached = migration.attached._replace(steps=steps)
    return migration


def migrate(
    checkpoint: Checkpoint,
    custom: Mapping[str, Any] | None = None,
    *,
    reader: Reader | None = None,
    wanted: LiveModel | None = None,
    passes: tuple[Pass, ...] = PASSES,
) -> Migration:
    """`read_model`, and then the passes that bring the model to the installed Keras."""
    if passes is PASSES:
        import_keras()
    migration = read_model(checkpoint, custom, reader=reader, wanted=wanted)
    if checkpoint.architecture:
        with about_file(checkpoint.label):
            run(passes, migration)
    return migration


def judge(saved: Checkpoint, model: LiveModel) -> list[Finding]:
    """Where old weights would predict differently in the user's model, once for each reason."""
    found: dict[str, Finding] = {}
    for judge_one in (dict_order.find_reordered, *(each.judge for each in PASSES if each.judge)):
        for finding in judge_one(saved, model):
            found.setdefault(finding.message, finding)
    return list(found.values())


def changed_meanings(saved: Checkpoint, custom: Mapping[str, Any]) -> list[Finding]:
    """What the installed Keras would load without a word from another release of Keras 3."""
    if saved.provenance.version in (None, parse_version(built_ins.version())):
        return []
    migration = Migration(_model_of(saved), saved.provenance, custom)
    run(_WITHIN_KERAS_3, migration)
    return [
        *(
            Finding("changed_meaning", "", change.message, "repair()", change.layer)
            for change in migration.changes
            if change.rule != own_functions.ACTIVATIONS.name or change.effect == "refused"
        ),
        *changed_masks(saved, saved.architecture),
        *resizing.rounding_warnings(saved),
    ]


def changed_masks(saved: Checkpoint, model: Component | None) -> list[Finding]:
    """Whether the installed Keras passes this model's masks on as the file's writer did.

    `model` is the file's own, or the user's.
    """
    if model is None or saved.provenance.version is None:
        return []
    try:
        found = masks.first_difference(Migration(model, saved.provenance, {}))
    except KerasFileError:  # A custom layer hides a shape.
        return []
    if found is None:
        return []
    writer = f"Keras {saved.provenance.stated_version or 2}"
    message = (
        f"{'it is' if found.is_certain else 'it may be'} given another mask than under {writer}, "
        "which changes the predictions for padded inputs."
    )
    if found.is_certain and model is saved.architecture:
        return [Finding("changed_meaning", "", message, "repair()", found.layer.name)]
    fix = "pass that layer its mask as an argument, and check with verify(inputs=..., expected=...)"
    return [Finding("unchecked", "", message, fix, found.layer.name)]
