"""The rules in the order in which they run, and the running of them over a config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..base.errors import KerasFileError
from ..model import config_tree
from ..model.checkpoint import Checkpoint
from ..model.config_tree import Entry
from ..runtime.keras_internals import import_keras
from . import compiling, graphs, keras1, layers, meanings, tf_ops
from .context import Change, Context, Rule
from .writer import version_of, writer_of

# Each runs over the whole config before the next one starts.
RULES: tuple[Rule, ...] = (
    graphs.sequential_input,
    keras1.keras1_ordering,
    keras1.keras1_names,
    layers.stale_build_config,
    graphs.slash_in_name,
    graphs.nested_model_index,
    graphs.list_form_nodes,
    graphs.single_output,
    tf_ops.tf_op_layers,
    layers.application_layer,
    layers.removed_class,
    layers.cudnn_layer,
    layers.renamed_class,
    layers.bytecode,
    layers.dtype_policy,
    layers.renamed_argument,
    graphs.sequential_build,
    layers.changed_default,
    layers.axis_list,
    meanings.theano_kernels,
    meanings.theano_padding,
    meanings.bilinear_grid,
    meanings.hard_sigmoid,
    compiling.optimizer_arguments,
    compiling.loss_arguments,
    layers.removed_argument,
    graphs.call_arguments,
)


@dataclass
class Upgraded:
    config: Entry
    changes: list[Change]
    context: Context
    old_paths: dict[int, str]  # By the identity of an entry.
    old_names: dict[int, str | None]
    originals: list[Entry]  # Held, so that no new entry can take over one of those identities.


def _copied(value: Any) -> Any:
    """A copy in which legacy files' tuples and shapes are plain lists."""
    if isinstance(value, dict):
        if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
            return _copied(value["items"])
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _objects(config: Entry) -> list[Entry]:
    return [
        e
        for e in config_tree.entries(config)
        if config_tree.is_entry(e) and e["class_name"][:2] != "__"
    ]


def upgrade(checkpoint: Checkpoint, custom: frozenset[str]) -> Upgraded:
    """The checkpoint's config for the installed Keras, with what had to change."""
    assert checkpoint.config
    import_keras()  # The rules ask Keras what it accepts.
    config = _copied(checkpoint.config.value)
    context = Context(
        version_of(checkpoint) or (3, 0), checkpoint.is_flat, custom, writer_of(checkpoint)
    )
    if checkpoint.is_flat or context.version < (3,):
        training = (
            _copied(checkpoint.details.get("training_config")) if checkpoint.is_flat else None
        )
        if settings := compiling.settings_of(config, training):
            for key in ("metrics", "weighted_metrics"):
                settings[key] = compiling.plain_metrics(settings[key])
            config["compile_config"] = settings
    originals = _objects(config)
    old_names = {id(entry): config_tree.name_of(entry) for entry in originals}
    placed = config_tree.placed_layers(config).items()
    old_paths = {id(entry): path for path, (entry, _, _) in placed if id(entry) in old_names}
    changes: dict[Change, None] = {}
    objects = originals
    for rule in RULES:
        before = len(changes)
        for entry in objects:
            name = config_tree.name_of(entry)
            try:
                notes = list(rule(entry, config_tree.options_of(entry), context))
                changes.update(dict.fromkeys(Change(rule.__name__, name, *note) for note in notes))
            except KerasFileError:
                raise
            except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
                raise KerasFileError(
                    f"the rule {rule.__name__} failed on the layer {name!r} "
                    f"({error!r}). If Keras wrote this config, please report that as a bug in "
                    "keras-file-editor.",
                    file=checkpoint.label,
                ) from error
        objects = _objects(config) if len(changes) > before or rule is RULES[0] else objects
    return Upgraded(config, list(changes), context, old_paths, old_names, originals)
