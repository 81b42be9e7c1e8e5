"""Layers that an older reader has, but cannot load or run with some settings or shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...model.graph import Call, Component
from ...model.mask_rules import DOT_ATTENTION, RECURRENT
from ...model.provenance import Version
from ...versions.interface import Migration, Note, Pass, inexpressible

Shape = list[int | None]


class Use(NamedTuple):
    """One layer in the model that is being converted."""

    layer: Component
    migration: Migration

    def shape(self, tensor: Any) -> Shape:
        return self.migration.rewriter.describe(tensor)["shape"]

    @property
    def input_shapes(self) -> list[Shape]:
        """The shape of the first input of each call."""
        return [self.shape(call.inputs[0]) for call in self.layer.calls]


def _enlarges_a_narrow_image(use: Use) -> bool:
    """Whether cropping an input to the target's aspect ratio would leave less than one pixel."""
    ratio = use.layer.settings["height"] / use.layer.settings["width"]
    for shape in use.input_shapes:
        # An image is (..., height, width, channels). A free size is never too small.
        height, width = (size or math.inf for size in shape[-3:-1])
        if width * ratio < 1 or height / ratio < 1:
            return True
    return False


def _has_two_widths(use: Use) -> bool:
    """Whether attention is ever called with a query and a value whose last axes differ."""

    def widths(call: Call) -> set[int | None]:
        tensors = dict(zip(("query", "value"), call.args)) | call.kwargs
        return {use.shape(tensors[role])[-1] for role in ("query", "value")}

    return any(len(widths(call)) > 1 for call in use.layer.calls)


def _returns_scores(use: Use) -> bool:
    return any(call.kwargs.get("return_attention_scores") for call in use.layer.calls)


def _encodes_a_column(use: Use) -> bool:
    is_one_hot = use.layer.settings.get("output_mode") == "one_hot"
    return is_one_hot and any(shape[-1] == 1 for shape in use.input_shapes)


def _has_steps_of_two_shapes(use: Use) -> bool:
    step_shapes = {tuple(shape[2:]) for shape in use.input_shapes}  # After the batch and the time.
    return len(step_shapes) > 1


def _unrolls_free_steps(use: Use) -> bool:
    unrolls = any(each.settings.get("unroll") for each in use.layer.walk())
    return unrolls and any(None in shape[1:] for shape in use.input_shapes)  # Besides the batch.


def _has_a_frozen_unlike_direction(use: Use) -> bool:
    """Whether a Bidirectional's two layers are of different kinds, and only the first is frozen.

    Keras 2 lists the weights that train first, and takes the first half for `layer`'s.
    """
    sides = [use.layer.settings.get(key) for key in ("layer", "backward_layer")]
    both = [side for side in sides if isinstance(side, Component)]
    kinds = {(side.class_name, side.settings.get("reset_after")) for side in both}
    trains = [side.settings.get("trainable", True) for side in both]
    return len(kinds) > 1 and trains == [False, True]


def _has_several_axes_of_size_1(use: Use) -> bool:
    """Whether a Concatenate's inputs have more axes of size 1 than Keras 3.3 can load.

    It sets those aside, apart from the batch axis and the joined one, and loses count if there are
    several: more than two if it joins the last axis, and otherwise more than one.
    """
    for shape in use.input_shapes:
        joined_axis = use.layer.settings.get("axis", -1) % len(shape)
        count = sum(size == 1 for axis, size in enumerate(shape) if axis not in (0, joined_axis))
        most_that_load = 2 if joined_axis == len(shape) - 1 else 1
        if count > most_that_load:
            return True
    return False


class Limit(NamedTuple):
    """Readers from `first` up to, but without, `end` cannot take such a layer."""

    classes: set[str]
    first: Version
    end: Version
    applies: Callable[[Use], Any]
    message: str  # It follows "Keras 2.15 cannot".


_LIMITS = (
    Limit({"CenterCrop"}, (2,), (3, 5), _enlarges_a_narrow_image, "enlarge so narrow an image"),
    Limit(
        {"GroupNormalization"},
        (2,),
        (2, 13),
        lambda use: use.layer.settings.get("axis", -1) != -1,
        "normalize groups on another axis than -1",
    ),
    Limit({"TimeDistributed"}, (2,), (3,), _has_steps_of_two_shapes, "call it on two shapes"),
    Limit(RECURRENT, (2,), (3,), _unrolls_free_steps, "unroll a number of steps that is not fixed"),
    Limit(
        {"Bidirectional"},
        (2,),
        (3,),
        _has_a_frozen_unlike_direction,
        "load two unlike directions if only the first is frozen",
    ),
    Limit({"CategoryEncoding"}, (3,), (3, 4), _encodes_a_column, "give a column the same shape"),
    Limit(
        {"Concatenate"},
        (3,),
        (3, 4),
        _has_several_axes_of_size_1,
        "load a Concatenate of tensors with several axes of size 1",
    ),
    Limit(DOT_ATTENTION, (3,), (3, 8), _returns_scores, "load attention that returns its scores"),
    Limit(
        {"MultiHeadAttention"},
        (3,),
        (3, 7),
        _has_two_widths,
        "attend with a query and a value that differ in width",
    ),
    Limit(
        {"MultiHeadAttention"},
        (3,),
        (3, 7),
        lambda use: use.layer.settings.get("output_shape"),
        "load attention with an `output_shape`",
    ),
)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse the layer if one of the `_LIMITS` holds for it and for the reader."""
    reader = migration.reader
    for limit in _LIMITS:
        is_concerned = (
            layer.class_name in limit.classes and limit.first <= reader.version < limit.end
        )
        if is_concerned and not layer.is_operation and limit.applies(Use(layer, migration)):
            yield inexpressible(f"{reader} cannot {limit.message}.")


PASS = Pass("reader_limits", _rewrite)
