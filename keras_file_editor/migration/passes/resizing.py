"""Two image layers changed in Keras 3.6.

- `Resizing` rounds whole numbers now. Keras 2 gave floats, and in between it went by the backend.
- Outside training, `RandomCrop` resized its input. From Keras 3.8 it leaves it as it is.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...model import layer_facts
from ...model.checkpoint import Checkpoint
from ...model.graph import Component, Value, built_in
from ..interface import Migration, Note, Pass, inexpressible, refusal, replace_with_sequential

INTERPOLATIONS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")  # On every backend.


def may_get_whole_numbers(layer: Component) -> bool:
    return any(_may_be_whole(value) for call in layer.calls for value in call.inputs)


def _may_be_whole(value: Value) -> bool:
    while call := value.producer:
        if layer_facts.of(value.layer.class_name).weights or value.layer.class_name == "Rescaling":
            return False
        value = call.inputs[0]
    return "int" in str(value.layer.settings.get("dtype"))


def _interpolates(layer: Component) -> bool:
    return layer.class_name == "Resizing" and layer.settings.get("interpolation") != "nearest"


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name in migration.custom:
        return
    if layer.class_name == "RandomCrop" and migration.source.is_before(2, 7):
        yield refusal("Outside training, RandomCrop resized in a way that no layer does now.")
    elif layer.class_name == "RandomCrop":
        keys = layer.settings.keys() & {"name", "dtype", "height", "width", "data_format"}
        kept = {key: layer.settings[key] for key in sorted(keys)}
        layer.replace_with(built_in("Resizing", crop_to_aspect_ratio=True, **kept))
        yield Note(
            f"RandomCrop no longer resizes outside training, so a Resizing layer takes the place "
            f"of {layer.name!r}. To train on, crop the images at random yourself.",
            "left out",
        )
    if migration.source.is_before(3) and _interpolates(layer) and may_get_whole_numbers(layer):
        # Rescaling by one is a cast to float.
        cast = built_in("Rescaling", name=f"{layer.name}_cast", scale=1.0, offset=0.0)
        replace_with_sequential(layer, cast, built_in("Resizing", **layer.settings))
        yield Note("Resizing gave floats for whole numbers, and rounds them now.", "silent")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    reader, method = migration.reader, layer.settings.get("interpolation")
    if layer.class_name == "RandomCrop" and reader.is_before(3, 8):
        yield inexpressible(f"Outside training, RandomCrop changes its input in {reader}.")
    if layer.is_operation or not reader.is_before(3, 6):
        return
    dtypes = (migration.rewriter.describe(call.inputs[0])["dtype"] for call in layer.calls)
    differs = reader.is_before(3) or not migration.source.is_before(3, 6)
    if differs and _interpolates(layer) and any("int" in dtype for dtype in dtypes):
        yield inexpressible(f"Resizing treats whole numbers in another way in {reader}.")
    resizes = layer.class_name in ("Resizing", "UpSampling2D")
    if resizes and method == "area" and not reader.is_before(3):
        yield inexpressible(f"{reader} cannot resize by 'area'.")


def doubts(saved: Checkpoint) -> list[Finding]:
    """No repair is certain for Keras 3.0 to 3.5, whose files do not name their backend."""
    writer, model = saved.provenance, saved.architecture
    if model is None or not writer.is_at_least(3) or not writer.is_before(3, 6):
        return []
    message = (
        f"it rounds the whole numbers that it resizes. Keras {writer.stated_version} gave floats "
        "on JAX and rounded down on TensorFlow, so each pixel may differ by up to 1."
    )
    fix = "check with verify(inputs=..., expected=...) that this does not matter to you"
    return [
        Finding("unchecked", "", message, fix, layer.name)
        for layer in model.walk()
        if _interpolates(layer) and may_get_whole_numbers(layer)
    ]


PASS = Pass("resizing", _rewrite, changed_in=(3, 6), reverse=_reverse)
