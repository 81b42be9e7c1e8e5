"""The passes in the order in which they run, and the running of them over a model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..analysis.findings import Finding
from ..base.errors import KerasFileError, about_file
from ..model.checkpoint import Checkpoint
from ..model.config import read_config
from ..model.graph import Component, map_nested
from ..model.live import LiveModel
from ..model.provenance import parse_version
from ..runtime import built_ins
from ..runtime.keras_internals import import_keras
from ..tensors.tensor import Tensor
from .interface import Change, Migration, Pass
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
    keras1_channel_order,
    keras1_names,
    keras3_operations,
    masks,
    recurrent_defaults,
    removed_arguments,
    removed_classes,
    renamed_arguments,
    renamed_classes,
    sequential_input,
    slash_in_name,
    theano_kernels,
    theano_padding,
    training_branches,
)

# Each runs over the whole model before the next one starts.
PASSES: tuple[Pass, ...] = (
    sequential_input.SEQUENTIAL_INPUT,
    keras1_channel_order.PASS,
    keras1_names.PASS,
    build_config.PASS,
    slash_in_name.PASS,
    graph_nodes.NESTED_MODEL_INDEX,
    graph_nodes.LIST_FORM_NODES,
    graph_nodes.SINGLE_OUTPUT,
    training_branches.PASS,
    keras3_operations.PASS,
    addons.PASS,
    application_layers.PASS,
    removed_classes.PASS,
    cudnn.PASS,
    renamed_classes.PASS,
    dtype_policy.PASS,
    renamed_arguments.PASS,
    sequential_input.SEQUENTIAL_BUILD,
    recurrent_defaults.PASS,
    axis_list.PASS,
    theano_kernels.PASS,
    theano_padding.PASS,
    bilinear_upsampling.PASS,
    changed_layers.PASS,
    hard_sigmoid.PASS,
    compile_settings.OPTIMIZER_ARGUMENTS,
    compile_settings.LOSS_ARGUMENTS,
    removed_arguments.PASS,
    graph_nodes.CALL_ARGUMENTS,
    # These two ask Keras for shapes, so every layer must be in Keras 3's form by now.
    functions.PASS,
    masks.PASS,
)


_ABOUT_WEIGHTS = keras1_names.PASS, cudnn.PASS, recurrent_defaults.PASS, hard_sigmoid.PASS


def _with_plain_lists(value: Any) -> Any:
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
        return _with_plain_lists(item["items"]) if is_marked and "items" in item else item

    return map_nested(unmarked, value)


def _stored(checkpoint: Checkpoint, migration: Migration, layer: Component) -> list[Tensor]:
    path = migration.saved_paths.get(layer)
    nodes = (
        node for _, node in checkpoint.root.walk() if node.layer and node.layer.config_path == path
    )
    return [weight.tensor for node in nodes for weight in node.weights.values()]


def _run(each: Pass, component: Component, migration: Migration) -> list[Change]:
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


def migrate(
    checkpoint: Checkpoint, custom: Mapping[str, Any] | None = None, *, weights_only: bool = False
) -> Migration | None:
    """The checkpoint's model for the installed Keras. None if it has no config of a model.

    With `weights_only`, just the passes that bear on the weights run, and they need no backend.
    """
    if not weights_only:
        import_keras()
    if checkpoint.config is None or checkpoint.architecture is None:
        return None
    config, source = _with_plain_lists(checkpoint.config.value), checkpoint.provenance
    if source.is_old:
        training = _with_plain_lists(checkpoint.training_config)
        if settings := compile_settings.settings_of(config, training):
            config["compile_config"] = settings
    target = parse_version(built_ins.version())
    assert target
    migration = Migration(read_config(config), source, target, custom or {})
    migration.stored = functools.partial(_stored, checkpoint, migration)
    components = list(migration.model.walk())
    with about_file(checkpoint.label):
        for each in _ABOUT_WEIGHTS if weights_only else PASSES:
            changes = [c for component in components for c in _run(each, component, migration)]
            migration.changes += dict.fromkeys(changes)
            # A pass may have added components. The first adds an InputLayer without a note.
            if changes or each is PASSES[0]:
                components = list(migration.model.walk())
    return migration


def judge(saved: Checkpoint, model: LiveModel) -> list[Finding]:
    """Where old weights would predict differently in the user's model, once for each reason."""
    found: dict[str, Finding] = {}
    for judge_one in (dict_order.find_reordered, *(each.judge for each in PASSES if each.judge)):
        for finding in judge_one(saved, model):
            found.setdefault(finding.message, finding)
    return list(found.values())
