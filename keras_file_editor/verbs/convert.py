"""Saving for another reader: Keras 2, an older Keras 3, or TensorFlow.js."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import formats
from ..base import names, text
from ..base.errors import KerasFileError, RepairError, about_file, warn
from ..edits.config_edits import with_config
from ..edits.plan import as_caution
from ..exporters import reader_layout, weights_alone
from ..exporters.downgrade import downgrade
from ..exporters.reader_layout import FlatLayers
from ..formats.interface import Format
from ..formats.keras_files import legacy
from ..model.checkpoint import Checkpoint, Document, Node
from ..model.config import write_config
from ..model.provenance import JAVASCRIPT, Layout, Provenance, Reader, parse_version
from ..model.training_state import training_state, weight_places
from ..runtime import built_ins
from ..runtime.reference import Reference
from ..tensors.transforms import cast
from ..versions import readers
from ..versions.interface import Migration
from ..versions.passes import masks
from . import old_files, planning, references
from .fitting_model import fitting_model
from .from_trace import MayRun
from .workspace import Workspace

_SHOWN = 10  # Refusals in one message.
_FLOAT32 = np.dtype("float32")
_ALONE = "For a reader that has your code, save the weights alone, as `.weights.h5`."
_OTHER_WAYS_TO_A_BROWSER = (
    "A graph model has no such limits, though it cannot be trained. Load the model in Keras, call "
    '`model.export("saved_model")`, and run `tensorflowjs_converter --input_format=tf_saved_model '
    "saved_model web_model`; `tf.loadGraphModel` loads the result. Or call "
    '`model.export("model.onnx", format="onnx")`, and run that with ONNX Runtime Web.'
)
Custom = Mapping[str, Any]


class Converted(NamedTuple):
    checkpoint: Checkpoint
    left_out: list[str]


def _repaired(saved: Checkpoint, model: Reference | None, custom: Custom) -> Checkpoint:
    """The file as the installed Keras would save it, if that loses nothing."""
    plan = planning.work_out(saved, model, {}, custom).plan
    if plan.losses:
        raise RepairError(
            f"its weights do not fit its model exactly. Call `repair` first.\n{plan}",
            file=saved.label,
        )
    for caution in plan._cautions:
        warn(f"{saved.label}: {as_caution(caution)}")
    return plan._applied_to(saved)


def _rebuilt_if_need_be(saved: Checkpoint, custom: Custom, may_run: MayRun) -> Checkpoint:
    """A model that only a trace gives is rebuilt first. Any other goes straight to the reader."""
    plan = planning.work_out(saved, None, {}, custom, may_run=may_run).plan
    is_rebuilt = any(step.action == "rebuild" for step in plan.steps)
    return plan._applied_to(saved) if is_rebuilt and not plan.losses else saved


def _refusal(saved: Checkpoint, migration: Migration) -> RepairError:
    """The error that lists what the reader cannot take, and says which reader or way could."""
    refused = [
        change for change in migration.changes if change.effect in ("refused", "unknown class")
    ]
    lines = [f"it cannot be written for {migration.reader}."]
    for change in refused[:_SHOWN]:
        lines.append(names.printable(f"  Layer {change.layer!r}: {change.message}"))
    if others := refused[_SHOWN:]:
        lines.append(f"  ... and {len(others):,} more.")
    newer = (reader for reader in readers.known() if reader.version > migration.reader.version)
    able_readers = (r for r in newer if not downgrade(saved, migration.custom, r).has_refused)
    if migration.reader.is_javascript:
        lines.append(_OTHER_WAYS_TO_A_BROWSER)
    elif oldest := next(able_readers, None):
        lines.append(f"The oldest target that can take it is {oldest}.")
    else:
        lines.append(
            "No newer target can take it either. Put a built-in layer in its place with "
            f"`replace_layer`. {_ALONE}"
        )
    return RepairError("\n".join(lines), file=saved.label)


def _as_legacy(layers: FlatLayers, reader: Reader, config: Any = None) -> Checkpoint:
    """A legacy `.h5` checkpoint of these layers.

    A bfloat16 weight, and for TensorFlow.js every weight, is cast to float32, in `layers` itself.
    """
    attributes = {"keras_version": f"{reader.number}.0", "backend": "tensorflow"}
    if config is not None:
        attributes["model_config"] = json.dumps(config)
    for weights in layers.values():
        for name, weight in weights.items():
            # TensorFlow.js reads only float32 weights, and no old Keras reads bfloat16.
            # NumPy lacks that dtype too, so it reports it as the kind "V", for raw bytes.
            if reader.is_javascript or weight.tensor.dtype.kind == "V":
                weights[name] = replace(weight, tensor=cast(weight.tensor, _FLOAT32, repr(name)))
    return legacy.read(legacy.listing_of(layers, attributes))


def _whole(saved: Checkpoint, custom: Custom, reader: Reader) -> Converted:
    """The file's own model, with its config and its weights, as the reader needs it."""
    current = _repaired(saved, None, custom)
    model = current.architecture
    if not model or not model.graph or not model.is_built_in:
        raise RepairError(
            f"it is a model of a custom class, which {reader} does not have. {_ALONE}",
            file=saved.label,
        )
    # `downgrade` upgrades an old file itself, so `current` then only gives the metadata. Going by
    # way of today's Keras would add operations for its masks, and then more for the reader's.
    source = saved if old_files.needs_upgrade(saved, custom) else current
    migration = downgrade(source, custom, reader)
    if migration.has_refused:
        raise _refusal(source, migration)
    left_out = migration.left_out
    root, config = reader_layout.tree(migration.model), write_config(migration.model)
    if reader.is_before(3):  # Keras 2 and TensorFlow.js get a legacy file.
        layers = reader_layout.flat_lists(migration.model, root)
        return Converted(_as_legacy(layers, reader, config), left_out)
    metadata = {**(current.metadata.value if current.metadata else {})}
    metadata["keras_version"] = f"{reader.number}.0"
    written = Checkpoint(
        root, config=Document.of(config), members=current.members, neighbours=current.neighbours
    )
    return Converted(written.with_metadata(Document.of(metadata)), left_out)


def _warn_of_other_masks(model: Reference, custom: Custom, reader: Reader) -> None:
    """Warn if the same code would pass masks in another way under the reader."""
    if model.has_masks and (architecture := model.architecture):
        writer = Provenance(version=parse_version(built_ins.version()))
        if difference := masks.first_difference(Migration(architecture, writer, custom, reader)):
            warn(
                f"Under {reader} the layer {difference.layer.name!r} is given another mask, which "
                "weights cannot make up for. Write the whole model to keep its predictions."
            )


def _alone(
    saved: Checkpoint, given: Reference | None, custom: Custom, reader: Reader, kind: Format
) -> Converted:
    """The weights for the same model, as the user's own code builds it under the reader."""
    current = _repaired(saved, given, custom)
    model = given or references.of_config(current, custom)
    with about_file(saved.label):
        root = weights_alone.tree(current.root, model.checkpoint, reader)
    _warn_of_other_masks(model, custom, reader)
    # Before 2.12, Keras takes a `.weights.h5` for a legacy file.
    if reader.is_before(2, 12) or kind.layout is Layout.FLAT:
        written = _as_legacy(weights_alone.flat_lists(root, model.checkpoint), reader)
        # The weights that belong to the model itself, with those that train first.
        top_level = model.checkpoint.root.weights
        order = sorted(top_level, key=lambda key: not top_level[key].trainable)
        if order:
            written = written.with_weights("", {key: root.weights[key] for key in order})
        return Converted(written, [])
    if reader.is_before(3):
        root = weights_alone.with_keras_2_keys(root, model.checkpoint)
    return Converted(Checkpoint(root), [])


def _listed(converted: Converted) -> list[tuple[str, tuple[int, ...]]]:
    """The layer and the shape of each weight of a legacy file, in order."""
    listed = []
    for path, weight in converted.checkpoint.root.all_weights().items():
        layer_path, _key = names.split(path)
        listed.append((layer_path, weight.tensor.shape))
    return listed


def _whole_with_models_config(
    saved: Checkpoint, model: Reference, custom: Custom, reader: Reader
) -> Converted:
    """As `_whole`, for the file's weights in the user's model."""
    assert model.documents
    configured = with_config(_repaired(saved, model, custom), *model.documents)
    return _whole(configured.rebased(), {**custom, **model.custom_objects}, reader)


def _legacy_weights(
    saved: Checkpoint, model: Reference, custom: Custom, reader: Reader, kind: Format
) -> Converted:
    """A legacy file for weights that came without a config. It gets the model's, if that is safe.

    Weights that came alone must also load alone, and Keras 2 loads them by order. So the config is
    added only if the whole model lists its weights in the same order.
    """
    alone = _alone(saved, model, custom, reader, kind)
    if model.documents:
        with contextlib.suppress(RepairError):
            whole = _whole_with_models_config(saved, model, custom, reader)
            if _listed(whole) == _listed(alone):
                return whole
    return alone._replace(left_out=["the config, so load it with `load_weights`"])


def _converted(
    saved: Checkpoint, model: Reference | None, custom: Custom, reader: Reader, kind: Format
) -> Converted:
    """The weights alone or the whole model, whichever the format `kind` calls for."""
    if saved.config is None and model is None:
        raise RepairError(
            f"it has no config, so nothing says how {reader} would look for its weights. Pass "
            "the model that they fit as `reference_model` (`--model`).",
            file=saved.label,
        )
    is_a_weights_file = not kind.holds_model and kind.layout is not Layout.FLAT  # A `.weights.h5`.
    if is_a_weights_file:
        return _alone(saved, model, custom, reader, kind)
    if model is None:
        return _whole(saved, custom, reader)
    is_a_legacy_h5 = not kind.holds_model and not reader.is_javascript  # Its config is optional.
    if saved.config is None and is_a_legacy_h5:
        return _legacy_weights(saved, model, custom, reader, kind)
    if not model.documents:
        raise RepairError(f"the model gives no config: implement its `get_config`. {_ALONE}")
    return _whole_with_models_config(saved, model, custom, reader)


def _has_training_state(saved: Checkpoint) -> bool:
    model = saved.architecture
    is_compiled = saved.training_config or (model and model.fields.get("compile_config"))
    states = training_state(saved.root)
    return bool(is_compiled) or any(saved.root[path].holds_data() for path in states)


def _names_of_own_data(saved: Checkpoint) -> set[str]:
    """The names of the files, datasets and attributes that the user has put beside the model."""
    found = {name for name in saved.members if not name.startswith("__MACOSX/")}
    found |= {f"assets/{name}" for name in saved.root.assets}
    is_legacy = saved.provenance.layout is Layout.FLAT
    root = saved.format_data.get("users_own", Node()) if is_legacy else saved.root
    found |= {key for key in root.groups.get("", {}) if not key.startswith("keras_")}
    return found | {names.join(path, key) for path, node in root.walk() for key in node.extras}


def _reader(keras_version: object) -> Reader:
    """The reader for a version such as "2.15". Warns if there is no record of that release."""
    given = keras_version if isinstance(keras_version, str) else ""
    version = parse_version(given) if re.fullmatch(r"\d+\.\d+(\.\w+)*", given) else None
    if version is None or not (2, 10) <= version < (4,):
        raise KerasFileError(
            'Expected `keras_version` as text, from "2.10" on, such as "2.15" or "3.3". '
            f"Received: {keras_version!r}"
        )
    if Reader(version) not in readers.known():
        nearest = max(reader for reader in readers.known() if reader.version <= version)
        warn(
            f"There is no record of what Keras {keras_version} can load, so the file is written "
            f"for {nearest}, the latest before it. Load it there to be sure."
        )
    return Reader(version)


def for_reader(
    workspace: Workspace,
    target: Path,
    given: Any,
    keras_version: str | None,
    zipped: bool,
    max_shard_size: float | None,
) -> tuple[Checkpoint, Format]:
    """What to write, and in which format. Without `keras_version`, it is for TensorFlow.js."""
    saved, files = workspace.view, workspace.files
    reader = JAVASCRIPT if keras_version is None else _reader(keras_version)
    kind = formats.format_for_reader(target, reader, zipped, max_shard_size)
    files.check_unchanged()
    is_outdated = saved.config_source == "outdated" or (
        weight_places(saved.root) != weight_places(saved.baseline)
    )
    model, custom = None, workspace.custom_objects
    if given is None and (saved.export.trace or workspace.original):
        saved = _rebuilt_if_need_be(saved, custom, MayRun(workspace.original))
    if given is not None:
        model = planning.reference_for(given, workspace)
    elif saved.config is None or is_outdated:
        model = fitting_model(workspace, None)
    written, left_out = _converted(saved, model, custom, reader, kind)
    if _has_training_state(saved):
        left_out = ["the optimizer and the compile settings, so compile it to train", *left_out]
    if lost := sorted(_names_of_own_data(saved) - _names_of_own_data(written)):
        left_out = [
            *left_out,
            f"what the file has beside its model: {text.some_of([*map(repr, lost)])}",
        ]
    if left_out:
        warn(f"{target} leaves out {'; '.join(dict.fromkeys(left_out))}.")
    # Before 2.12, Keras takes even a `.weights.h5` for a legacy file.
    if reader.is_before(2, 12) and not reader.is_javascript:
        kind = formats.named("legacy")
    return written, kind
