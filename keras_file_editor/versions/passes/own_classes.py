"""A class of the author's that has the name of a built-in one.

A Keras 2 file has only a class's name, and many people wrote their own `LayerNormalization` or
`Attention`. Two things give such a class away: its config lacks a setting that Keras always saved,
or Keras 2 had no class of that name at all.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.graph import Component
from ...runtime import built_ins
from ...runtime.screening import supplied_objects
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
    "Huber": ("delta",),
    "CosineSimilarity": ("axis",),
    "BinaryCrossentropy": ("from_logits",),
    "CategoricalCrossentropy": ("from_logits",),
    "SparseCategoricalCrossentropy": ("from_logits",),
    "MaxNorm": ("max_value", "axis"),
    "MinMaxNorm": ("min_value", "max_value", "axis"),
    "UnitNorm": ("axis",),
}
# Classes of Keras 3 whose names people had already given to layers of their own.
_NEW_IN_KERAS_3 = re.compile(
    r"RMSNormalization|Group(ed)?QueryAttention|ReversibleEmbedding|TernaryDense|Pipeline"
    r"|(Mel|STFT)Spectrogram|Adaptive(Average|Max)Pooling\dD|AutoContrast|Equalization|Solarization"
    r"|Dice|Tversky|CTC|Circle"
)


def why_it_is_the_authors(component: Component, migration: Migration) -> str | None:
    """The evidence that a layer, loss or constraint with a built-in's name is the author's own.

    Returns None if it is Keras's, or if the user supplies it.
    """
    writer, name = migration.source, component.class_name
    # The tables above hold only for what Keras 2 wrote, and not for Keras 1 or TensorFlow.js.
    if not migration.crosses(component, 3) or writer.is_before(2) or writer.is_from_javascript:
        return None
    if name in supplied_objects(migration.custom):
        return None
    if _NEW_IN_KERAS_3.fullmatch(name):
        return "Keras 2 had no class of that name"
    if missing := [key for key in _ALWAYS_SAVED.get(name, ()) if key not in component.settings]:
        return f"Keras's own always saved `{missing[0]}`"
    return None


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse a layer of the author's own that has the name of a built-in one.

    A loss or a constraint changes no prediction, so other passes leave those out.
    """
    if built_ins.module_of(layer.class_name) != "keras.layers" or layer.implied_by:
        return
    # A script that writes configs by itself leaves out what is at its default, `trainable` too.
    is_from_a_script = "name" in layer.settings and "trainable" not in layer.settings
    evidence = why_it_is_the_authors(layer, migration)
    if evidence is None or is_from_a_script:
        return
    name = layer.class_name
    yield Note(
        f"Its class {name} is the author's own, and may compute something else than Keras's: "
        f"{evidence}. Port it to Keras 3, and give it when you open the file, as "
        f"custom_objects={{{name!r}: ...}}.",
        "refused",
    )


PASS = Pass("own_class", _rewrite)
