"""Arguments that the target Keras does not take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component
from ...runtime import built_ins
from ..interface import Migration, Note, Pass, refusal

_ANY = object()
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
    **dict.fromkeys(("kernel_regularizer", "kernel_constraint", "axis"), (None,)),
    "groups": (1,),
    "value_range": _ANY,  # Only a layer that never used it has lost it.
    "oov_method": ("floormod",),
    "causal": (False,),
    # These describe the input, pick among equal implementations, or belong to what is off.
    **dict.fromkeys(
        ("query_shape", "key_shape", "value_shape", "input_length", "input_dtype"), _ANY
    ),
    **dict.fromkeys(("batch_input_shape", "implementation", "fused", "kernel_initializer"), _ANY),
    **dict.fromkeys(("renorm_clipping", "renorm_momentum", "trainable", "autocast", "dtype"), _ANY),
}


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    accepted = migration.accepted(layer)
    if accepted is None:
        if migration.crosses(layer, 3) and not layer.graph:
            layer.settings.pop("batch_input_shape", None)
        return
    for key in [key for key in layer.settings if key not in accepted and key in _NEUTRAL]:
        if key == "dtype" and layer.fields.get("module") == "keras.layers":
            continue
        is_unscaled = key == "lora_alpha" and layer.settings[key] == layer.settings.get("lora_rank")
        if _NEUTRAL[key] is _ANY or layer.settings[key] in _NEUTRAL[key] or is_unscaled:
            del layer.settings[key]
            yield Note(f"{layer.class_name} no longer takes `{key}`, which does nothing here.")
        else:
            version = built_ins.version()
            yield refusal(
                f"It has {key}={layer.settings[key]!r}, which Keras {version} lacks, and which "
                f"changes the result."
            )


PASS = Pass("removed_argument", _rewrite)
