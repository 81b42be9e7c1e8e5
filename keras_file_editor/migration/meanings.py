"""The rules for settings that Keras 3 still takes, and computes something else for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..model import config_tree
from ..model.config_tree import Entry
from .context import Context, Note, built_in, refusal

SLOPE_CHANGED = "hard_sigmoid had the slope 0.2 and has 1/6 now, so its input is scaled by 1.2."
_OLD_SLOPE = 1.2
# Which of a cell's gates go through `recurrent_activation`; the others go through `activation`.
_GATES = {"LSTM": (True, True, False, True), "GRU": (True, True, False), "SimpleRNN": (False,)}
_AFFINE = re.compile(r"(Einsum)?Dense|(Depthwise|Separable)?Conv\dD(Transpose)?")
_WINDOWED = re.compile(r"(\w*Conv|ConvLSTM|MaxPooling|AveragePooling)([123])D(Transpose)?")
_MIRRORED = re.compile(r"Conv(LSTM)?\dD(Transpose)?|ConvLSTMCell")
MIRROR_CHANGED = "Theano mirrored a convolution's window, and Keras 3 does not."


def _become_steps(entry: Entry, *steps: Entry) -> None:
    """Put a Sequential in the layer's place, under its name."""
    name = config_tree.name_of(entry)
    entry.update(built_in("Sequential", "keras", name=name, layers=list(steps)))


def uses_hard_sigmoid(options: Mapping[str, Any]) -> bool:
    return "hard_sigmoid" in (options.get("activation"), options.get("recurrent_activation"))


def slope_factors(kind: str, options: Mapping[str, Any]) -> tuple[float, ...] | None:
    """For each gate's columns, what makes Keras 3's hard_sigmoid act as Keras 2's, if any does."""
    uses = [options.get(key) == "hard_sigmoid" for key in ("activation", "recurrent_activation")]
    family = "LSTM" if "LSTM" in kind else kind.removesuffix("Cell")
    if family == "LSTM" and uses[0]:
        return None  # It applies `activation` to its state too.
    if family in _GATES:
        return tuple(_OLD_SLOPE if uses[gate] else 1.0 for gate in _GATES[family])
    return (_OLD_SLOPE,) if _AFFINE.fullmatch(kind) else None


def hard_sigmoid(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if not uses_hard_sigmoid(options) or not context.is_before(entry, 3):
        return
    if entry["class_name"] == "Activation":
        slope = built_in("Rescaling", name=f"{options['name']}_slope", scale=_OLD_SLOPE, offset=0.0)
        _become_steps(
            entry, slope, {**built_in("Activation", **options), config_tree.REPLACED: True}
        )
    elif factors := slope_factors(entry["class_name"], options):
        context.scales[id(entry)] = factors
    else:
        yield refusal(
            "hard_sigmoid has another slope now, and no scaling of this layer makes up for it."
        )
        return
    yield Note(SLOPE_CHANGED, "silent")


def _per_axis(value: Any, rank: int) -> list[int]:
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def theano_mirrors(kind: str) -> bool:
    """Keras undid the mirroring for depthwise and separable convolutions only."""
    return bool(_MIRRORED.fullmatch(kind))


def theano_kernels(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """The kernels are turned round when the weights are unfolded."""
    is_theano = context.writer.is_theano and context.is_before(entry, 3)
    if is_theano and theano_mirrors(entry["class_name"]):
        yield Note(MIRROR_CHANGED, "silent")


def theano_pads_otherwise(kind: str, options: Mapping[str, Any]) -> bool:
    """Whether Theano's "same" put the window elsewhere than Keras 3's does."""
    is_same = options.get("padding") == "same" or "LSTM" in kind  # Its state is always padded.
    if not is_same or not (found := _WINDOWED.fullmatch(kind)):
        return False
    window = options.get("kernel_size") or options.get("pool_size")
    step = options.get("strides") or options.get("pool_size") or 1
    sizes, strides = (_per_axis(value, int(found[2])) for value in (window, step))
    if "Pooling" in kind:
        return found[1] == "AveragePooling" or {*sizes} != {3} or {*strides} != {1}
    return any(size > 1 and (size % 2 == 0 or step > 1) for size, step in zip(sizes, strides))


def theano_padding(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    kind = entry["class_name"]
    is_theano = context.writer.is_theano and context.is_before(entry, 3)
    if not is_theano or not theano_pads_otherwise(kind, options):
        return
    rank = int(kind.removesuffix("Transpose")[-2])
    is_known = kind == f"Conv{rank}D" and not (rank == 3 and context.is_before(entry, 1, 2))
    if not is_known or {*_per_axis(options.get("dilation_rate", 1), rank)} != {1}:
        yield refusal('Theano padded this window otherwise for "same" than Keras 3 does.')
        return
    sides = [[size // 2, (size - 1) // 2] for size in _per_axis(options["kernel_size"], rank)]
    place = {"padding": sides[0]} if rank == 1 else {"padding": sides}
    if options.get("data_format") == "channels_first":
        place["data_format"] = options["data_format"]
    _become_steps(
        entry,
        built_in(f"ZeroPadding{rank}D", name=f"{options['name']}_padding", **place),
        built_in(kind, **{**options, "padding": "valid"}),
    )
    yield Note('Theano padded otherwise for "same", so the padding becomes a layer.', "silent")


def is_bilinear(kind: str, options: Mapping[str, Any]) -> bool:
    return kind == "UpSampling2D" and options.get("interpolation") == "bilinear"


def bilinear_grid(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """On the old grid, doubling is repeating each pixel and averaging it with the next."""
    is_old = context.writer.is_standalone and context.is_before(entry, 3)
    if not is_old or not is_bilinear(entry["class_name"], options):
        return
    doublings = [math.log2(size) for size in _per_axis(options["size"], 2)]
    if context.writer.is_theano or not all(n.is_integer() and n < 16 for n in doublings):
        yield refusal("Bilinear upsampling used another grid in standalone Keras 2.")
        return
    steps = []
    for index in range(int(max(doublings))):
        size = [2 if index < count else 1 for count in doublings]
        name = f"{options['name']}_{index}"
        layout: dict[str, Any] = {"data_format": options.get("data_format")}
        mean: dict[str, Any] = layout | {"pool_size": size, "strides": 1, "padding": "same"}
        steps += [
            built_in("UpSampling2D", name=f"{name}_repeat", size=size, **layout),
            built_in("AveragePooling2D", name=f"{name}_mean", **mean),
        ]
    if steps:
        _become_steps(entry, *steps)
        yield Note(
            "Bilinear upsampling went by pixel corners and goes by centres now, so it is "
            "spelled out in layers.",
            "silent",
        )
