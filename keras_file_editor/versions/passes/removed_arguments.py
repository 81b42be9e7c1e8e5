"""Arguments that the installed Keras, or another reader, does not take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component
from ...model.provenance import Reader
from ...runtime import built_ins
from .. import readers
from ..interface import Migration, Note, Pass, inexpressible, refusal

_ANY = object()
_ATTENTION_SHAPES = ("query_shape", "key_shape", "value_shape")
# The values at which an argument does nothing, so that a Keras without it computes the same.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        ("time_major", "dynamic", "sparse", "ragged", "optional", "renorm"), (False, None)
    ),
    **dict.fromkeys(
        ("use_gate", "antialias", "rms_scaling", "synchronized", "invert"), (False, None)
    ),
    **dict.fromkeys(
        ("pad_to_aspect_ratio", "flash_attention", "enable_caching_device"), (False, None)
    ),
    **dict.fromkeys(("noise_shape", "quantization_config", "input_axes", "output_axes"), (None,)),
    **dict.fromkeys(("output_padding", "sliding_window", "salt", "lora_alpha", "seed"), (None,)),
    **dict.fromkeys(
        ("virtual_batch_size", "adjustment", "type_spec", "activity_regularizer"), (None,)
    ),
    "axis": (None,),
    # Keras 2's separable and depthwise convolutions took these, and never used them.
    **dict.fromkeys(("kernel_regularizer", "kernel_constraint"), _ANY),
    **dict.fromkeys(("softmax_robust_masking", "robust_masking"), (False,)),
    "rng_type": _ANY,
    "groups": (1,),
    "value_range": _ANY,  # Only a layer that never used it has lost it.
    "oov_method": ("floormod",),
    "causal": (False,),
    # These describe the input, pick among equal implementations, or belong to what is off.
    **dict.fromkeys((*_ATTENTION_SHAPES, "input_length", "input_dtype"), _ANY),
    **dict.fromkeys(("batch_input_shape", "implementation", "fused", "kernel_initializer"), _ANY),
    **dict.fromkeys(("renorm_clipping", "renorm_momentum", "trainable", "autocast", "dtype"), _ANY),
}
# What only training uses, what the masks pass has seen to, and what has a computed default.
_NEUTRAL_FOR_READERS: dict[str, Any] = {
    **dict.fromkeys(("seed", "use_cudnn", "synchronized", "zero_output_for_mask"), _ANY),
    "data_format": ("channels_last",),
    "dilation_rate": ([1], [1, 1], [1, 1, 1]),
}
_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Drop each known argument that the installed Keras lacks, or refuse it if it has an effect."""
    accepted = migration.accepted(layer)
    if accepted is None:  # A custom layer. Its base class no longer takes an input shape.
        if migration.crosses(layer, 3) and not layer.graph:
            layer.settings.pop("batch_input_shape", None)
        return
    for key in [key for key in layer.settings if key not in accepted and key in _NEUTRAL]:
        if key == "dtype" and layer.fields.get("module") == "keras.layers":
            continue  # A layer keeps its dtype, whatever its signature says.
        # LoRA scales by alpha / rank.
        is_unscaled = key == "lora_alpha" and layer.settings[key] == layer.settings.get("lora_rank")
        if _NEUTRAL[key] is _ANY or layer.settings[key] in _NEUTRAL[key] or is_unscaled:
            del layer.settings[key]
            yield Note(f"{layer.class_name} no longer takes `{key}`, which does nothing here.")
        else:
            version = built_ins.version()
            value = layer.settings[key]
            shown = f"{value.class_name}(...)" if isinstance(value, Component) else repr(value)
            yield refusal(
                f"It has {key}={shown}, which Keras {version} lacks, and which changes the result."
            )


def _does_nothing(layer: Component, key: str) -> bool:
    """Whether a reader that lacks this argument computes the same without it."""
    value = layer.settings[key]
    defaults = built_ins.defaults(layer.class_name, layer.fields.get("module")) or {}
    if value is None or (key in defaults and value == defaults[key]):
        return True
    if layer.is_operation:
        return key == "name" or (key == "data_format" and value == "channels_last")
    neutral = _NEUTRAL_FOR_READERS.get(key) or _NEUTRAL.get(key, ())
    return neutral is _ANY or value in neutral


def _fit_to_reader(part: Component, key: str, reader: Reader) -> bool:
    """Change an initializer, regularizer or constraint into the form that the reader takes.

    `key` is the layer's setting that has it. Returns False if the reader cannot use it.
    """
    if reader.is_javascript and part.class_name in ("L1", "L2"):
        # TensorFlow.js has only the combined class.
        part.class_name, part.settings = "L1L2", {"l1": 0.0, "l2": 0.0, **part.settings}
    accepted = readers.arguments_of(reader, part)
    if not accepted:
        return False
    if reader.is_javascript:
        is_simple = all(isinstance(value, int | float | None) for value in part.settings.values())
        # TensorFlow.js would apply a constraint to the weights as it loads them.
        if not is_simple or key.endswith("_constraint"):
            return False
    extra = part.settings.keys() - accepted
    if not all(_does_nothing(part, argument) for argument in extra):
        return False
    part.settings = {k: v for k, v in part.settings.items() if k not in extra}
    return True


def _for_training(layer: Component, migration: Migration) -> Iterator[Note]:
    """Leave out the layer's initializers, regularizers and constraints that the reader lacks."""
    reader = migration.reader
    accepted = readers.arguments_of(reader, layer) or ()
    for key in [key for key in layer.settings if key.endswith(_FOR_TRAINING)]:
        part = layer.settings[key]
        if key in accepted:
            if isinstance(part, Component) and _fit_to_reader(part, key, reader):
                continue
            if isinstance(part, str) and key.endswith("_initializer"):
                continue  # It is given by name, such as "zeros".
        del layer.settings[key]
        if part is not None and not key.endswith("initializer"):  # The weights are all there.
            yield Note(f"a {key} that {reader} cannot use", "left out")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Drop the arguments that the reader lacks where they do nothing.

    Refuse the others, and a class that it lacks.
    """
    reader, name = migration.reader, readers.name_of(layer) or ""
    if layer.graph:
        layer.settings = {k: v for k, v in layer.settings.items() if k in ("name", "trainable")}
    if not name.startswith("layers.") and not layer.is_operation:
        return
    if (accepted := readers.arguments(reader, name)) is None:
        yield inexpressible(f"{reader} has no {layer.class_name}.")
        return
    yield from _for_training(layer, migration)
    for key in "lora_rank", "lora_alpha":  # Keras saves the kernel with LoRA merged into it.
        layer.settings.pop(key, None)
    for key in [key for key in layer.settings if key not in accepted]:
        if key == "name" and not layer.is_operation:
            continue  # Every layer takes a name.
        if key in _ATTENTION_SHAPES and reader.is_before(3):  # Its `from_config` takes them.
            continue
        if _does_nothing(layer, key):
            del layer.settings[key]
        else:
            yield inexpressible(f"It has {key}={layer.settings[key]!r}, which {reader} lacks.")


PASS = Pass("removed_argument", _rewrite, reverse=_reverse)
