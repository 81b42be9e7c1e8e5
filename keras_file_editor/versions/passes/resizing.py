"""Two image layers that changed within Keras 3.

- `Resizing` rounds whole numbers from 3.6 on. Keras 2 gave floats, and in between it went by the
  backend.
- Outside training, `RandomCrop` resized its input up to 3.5, and leaves it as it is from 3.8 on.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...model import layer_facts
from ...model.checkpoint import Checkpoint
from ...model.graph import Component, built_in
from ...model.live import LiveModel
from ...runtime.keras_internals import import_keras
from ..interface import Migration, Note, Pass, inexpressible, refusal
from ..pass_tools import (
    built_in_layers,
    cast_to_float,
    caution,
    is_keras_own,
    replace_with_sequential,
)

INTERPOLATIONS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")  # On every backend.


def may_get_whole_numbers(layer: Component, *, if_unsure: bool = True) -> bool:
    """Whether the layer's input may have an integer dtype. `if_unsure` is for where nothing shows.

    It goes by the config alone. It follows each input back to a model's input or a cast, or to a
    layer that is known to give floats: a Rescaling, or one with weights.
    """
    seen, pending = set(), [value for call in layer.calls for value in call.inputs]
    is_unsure = not pending
    while pending:
        value = pending.pop()
        source, call = value.layer, value.producer
        if value in seen or layer_facts.of(source.class_name).weights:
            continue
        seen.add(value)
        if call is None or source.class_name == "Cast" or "dtype" in call.kwargs:
            # A model's input, which has no call, or a cast. Either one states the dtype.
            dtype = (call.kwargs.get("dtype") if call else None) or source.settings.get("dtype")
            if "int" in str(dtype):
                return True
            is_unsure |= dtype is None
        elif source.class_name != "Rescaling":
            # A Lambda or a nested model may cast without showing it.
            is_unsure |= source.class_name == "Lambda" or source.graph is not None
            pending += call.inputs
    return is_unsure and if_unsure


def _interpolates(layer: Component) -> bool:
    return layer.class_name == "Resizing" and layer.settings.get("interpolation") != "nearest"


def _with_a_cast(layer: Component, migration: Migration) -> Iterator[Note]:
    """Put a cast to floats before a Resizing that may get whole numbers: Keras 2 gave floats."""
    is_built_in = layer.class_name == "Resizing" and layer.class_name not in migration.custom
    if is_built_in and may_get_whole_numbers(layer):
        cast = cast_to_float(name=f"{layer.name}_cast")
        replace_with_sequential(layer, cast, built_in("Resizing", **layer.settings))
        yield Note("Resizing gave floats for whole numbers, and gives whole numbers now.", "silent")


def _goes_on_as_floats(layer: Component, migration: Migration) -> bool:
    """Whether every layer that uses this one's output casts it to floats anyway."""
    users = (
        each.class_name
        for each in migration.model.walk()
        if any(value.layer is layer for call in each.calls for value in call.inputs)
    )
    return all(kind == "Rescaling" or kind in layer_facts.WITH_WEIGHTS for kind in users)


def _resizing_for_a_reader(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse a resize that an older reader cannot make, or would round in another way."""
    reader, kind = migration.reader, layer.class_name
    if kind not in ("Resizing", "UpSampling2D") or not reader.is_before(3, 6):
        return
    if layer.settings.get("interpolation") == "area" and not reader.is_before(3):
        yield inexpressible(f"{reader} cannot resize by 'area'.")
    if _interpolates(layer):
        # Only a writer and a reader that are both from before 3.6 round alike. Keras 2 never
        # rounds.
        differs = reader.is_before(3) or not migration.source.is_before(3, 6)
    else:  # The nearest pixel is the same, but Keras 2 gives it as a float.
        differs = reader.is_before(3) and not _goes_on_as_floats(layer, migration)
    dtypes = (migration.rewriter.describe(call.inputs[0])["dtype"] for call in layer.calls)
    if kind == "Resizing" and differs and any("int" in dtype for dtype in dtypes):
        yield inexpressible(f"Resizing treats whole numbers in another way in {reader}.")


def _crop_as_resizing(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace an old RandomCrop by the Resizing that it was outside training."""
    if layer.class_name != "RandomCrop" or layer.class_name in migration.custom:
        return
    # Only from 2.7 to 3.5 did it do what a Resizing with `crop_to_aspect_ratio` does.
    if migration.source.is_before(2, 7) or migration.source.is_at_least(3, 6):
        yield refusal("Outside training, this release's RandomCrop did what no layer does now.")
        return
    keys = layer.settings.keys() & {"name", "dtype", "height", "width", "data_format"}
    kept = {key: layer.settings[key] for key in sorted(keys)}
    layer.replace_with(built_in("Resizing", crop_to_aspect_ratio=True, **kept))
    yield Note("RandomCrop no longer resizes outside training, as a Resizing layer does.", "silent")
    yield Note(
        f"A Resizing layer takes the place of the RandomCrop {layer.name!r}. To train on, crop the "
        "images at random yourself.",
        "left out",
    )


def _crop_for_a_reader(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name == "RandomCrop" and migration.reader.is_before(3, 8):
        yield inexpressible(
            f"Outside training, RandomCrop changes its input in {migration.reader}."
        )


def _judge_crop(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    """Warn of each RandomCrop in the user's model, if the weights were trained with the old one."""
    if not saved.provenance.is_before(3, 8):
        return
    for path, kind, _ in built_in_layers(model):
        if kind == "RandomCrop":
            message = "outside training, RandomCrop changed its input before Keras 3.8."
            fix = "for Keras 2.7 to 3.5, put Resizing(..., crop_to_aspect_ratio=True) there"
            yield caution(model, path, message, fix)


def rounding_warnings(saved: Checkpoint) -> list[Finding]:
    """A warning for each Resizing of whole numbers in a file from Keras 3.0 to 3.5.

    No repair is certain, because the result went by the backend, which those files do not name.
    """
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
        if _interpolates(layer) and may_get_whole_numbers(layer, if_unsure=False)
    ]


RANDOM_CROP = Pass(
    "random_crop",
    _crop_as_resizing,
    changed_in=(3, 8),
    judge=_judge_crop,
    reverse=_crop_for_a_reader,
)
PASS = Pass("resizing", _with_a_cast, changed_in=(3,), reverse=_resizing_for_a_reader)


def _refuse_other_methods(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse a resizing method that Keras 3 lacks, or lacks on this backend."""
    method = layer.settings.get("interpolation", "nearest")
    if not is_keras_own(layer, migration, "Resizing", "UpSampling2D") or method in INTERPOLATIONS:
        return
    if method != "area":
        yield refusal(f"Keras 3 cannot resize by {method!r}.")
    elif import_keras().backend.backend() != "tensorflow":
        why = "Keras 3 resizes by 'area' only on TensorFlow. Set KERAS_BACKEND=tensorflow."
        yield Note(why, "refused")


METHODS = Pass("resizing_method", _refuse_other_methods, changed_in=(3,))
