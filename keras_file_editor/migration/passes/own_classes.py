"""A class of the author's that has the name of a built-in one.

A Keras 2 file has only a class's name, and many people wrote their own `LayerNormalization` or
`Attention`. Two things give such a class away: its config lacks a setting that Keras always saved,
or Keras 2 had no class of that name at all.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.graph import Component
from ...runtime.build import supplied_objects
from ..interface import Migration, Note, Pass

# For the classes that people wrote for themselves, the settings that every Keras 2 saved.
_ALWAYS_SAVED = {
    "LayerNormalization": ("axis", "epsilon", "center", "scale"),
    "GroupNormalization": ("groups", "axis", "epsilon", "center", "scale"),
    "BatchNormalization": ("axis", "epsilon", "momentum"),
    "UnitNormalization": ("axis",),
    "Normalization": ("axis",),
    "SpectralNormalization": ("power_iterations",),
    "Attention": ("use_scale",),
    "AdditiveAttention": ("use_scale",),
    "MultiHeadAttention": ("num_heads", "key_dim", "value_dim", "use_bias", "attention_axes"),
    "Embedding": ("input_dim", "output_dim", "mask_zero"),
    "PReLU": ("shared_axes",),
    "ReLU": ("max_value",),
    "LeakyReLU": ("alpha",),
    "ELU": ("alpha",),
    "Softmax": ("axis",),
    "Masking": ("mask_value",),
    "Rescaling": ("scale", "offset"),
    "Resizing": ("height", "width", "interpolation"),
    "Concatenate": ("axis",),
    "Dot": ("axes", "normalize"),
}
# Classes of Keras 3 whose names people had already given to layers of their own.
_NEW_IN_KERAS_3 = re.compile(
    r"RMSNormalization|Group(ed)?QueryAttention|ReversibleEmbedding|TernaryDense|Pipeline"
    r"|(Mel|STFT)Spectrogram|Adaptive(Average|Max)Pooling\dD|AutoContrast|Equalization|Solarization"
)


def _what_gives_it_away(layer: Component) -> str | None:
    if _NEW_IN_KERAS_3.fullmatch(layer.class_name):
        return "Keras 2 had no class of that name"
    wanted = _ALWAYS_SAVED.get(layer.class_name, ())
    if missing := [key for key in wanted if key not in layer.settings]:
        return f"Keras's own always saved `{missing[0]}`"
    return None


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    writer = migration.source
    if not migration.crosses(layer, 3) or writer.is_before(2) or writer.is_from_javascript:
        return
    is_a_layer = "name" in layer.settings and not layer.implied_by
    evidence = _what_gives_it_away(layer) if is_a_layer else None
    if evidence is None or layer.class_name in supplied_objects(migration.custom):
        return
    name = layer.class_name
    yield Note(
        f"Its class {name} is the author's own, and may compute something else than Keras's: "
        f"{evidence}. Port it to Keras 3, and give it when you open the file, as "
        f"custom_objects={{{name!r}: ...}}.",
        "refused",
    )


PASS = Pass("own_class", _rewrite)
