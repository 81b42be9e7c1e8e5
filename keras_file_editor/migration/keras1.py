"""Keras 1's names for classes and arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ..model import config_tree
from ..model.config_tree import Entry
from .context import Context, Note, refusal

_CLASSES = {
    **{f"{k}Convolution{rank}D": f"Conv{rank}D" for k in ("", "Atrous") for rank in (1, 2, 3)},
    "SeparableConvolution2D": "SeparableConv2D",
    "TimeDistributedDense": "Dense",
}
_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
}
_ARGUMENTS = {
    "bias": "use_bias",
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    "pool_length": "pool_size",
    "border_mode": "padding",
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
    "length": "size",
    "sigma": "stddev",
    "p": "rate",
    "atrous_rate": "dilation_rate",
}
# These only say how weights start out, how a sum is arranged, or what the input shape says too.
_WITHOUT_EFFECT = (
    "init",
    "inner_init",
    "forget_bias_init",
    "beta_init",
    "gamma_init",
    "consume_less",
    "input_length",
)
_PENALTIES = ("L1L2Regularizer", "WeightRegularizer", "ActivityRegularizer")
_CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")
_ORDERED = re.compile(r"(ZeroPadding|UpSampling|Cropping)[23]D")
_BOUNDS = {"m": "max_value", "high": "max_value", "low": "min_value"}


def _penalty_or_constraint(value: Any) -> Any:
    """Keras 1 puts the class under `name`, beside the arguments."""
    kind = value.get("name") if isinstance(value, dict) else None
    if kind in _PENALTIES:
        return {"class_name": "L1L2", "config": {k: value.get(k, 0.0) for k in ("l1", "l2")}}
    if kind in _CONSTRAINTS:
        arguments = {_BOUNDS.get(key, key): item for key, item in value.items() if key != "name"}
        return {"class_name": kind, "config": arguments}
    return value


def keras1_ordering(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Some layers did not save where the channels are, so the model's other layers must say."""
    if not context.is_before(entry, 2) or not config_tree.is_model(entry):
        return
    inside = [each for each in config_tree.entries(entry) if config_tree.is_entry(each)]
    said = {config_tree.options_of(each).get("dim_ordering") for each in inside} - {None}
    for each in inside:
        settings = config_tree.options_of(each)
        if _ORDERED.fullmatch(each["class_name"]) and "dim_ordering" not in settings:
            if config_tree.REPLACED in each:
                continue
            if len(said) != 1:
                name = config_tree.name_of(each)
                yield refusal(f"Its layer {name!r} does not say where the channels are.")
                continue
            (settings["dim_ordering"],) = said
            if said == {"th"}:
                yield Note("Padding, cropping and upsampling had the channels first.", "silent")


def keras1_names(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if not context.is_before(entry, 2) or ("layers" in options and entry["class_name"] != "Merge"):
        return
    before = entry["class_name"], dict(options)
    kind = entry["class_name"] = _CLASSES.get(entry["class_name"], entry["class_name"])
    if kind == "Merge":
        if options.get("mode") not in _MERGES or "layers" in options:
            yield refusal("This kind of Keras 1 Merge has no counterpart.")
            return
        entry["class_name"] = _MERGES[options["mode"]]
        axis = {"axis": options.get("concat_axis", -1)} if options["mode"] == "concat" else {}
        axis = {"axes": options["dot_axes"]} if options["mode"] == "dot" else axis
        entry["config"] = {"name": options.get("name"), **axis}
        yield Note(f"Keras 1's Merge is {entry['class_name']} now.")
        return
    if kind == "BatchNormalization" and options.pop("mode", 0):
        yield refusal("Keras 1's BatchNormalization modes 1 and 2 have no counterpart.")
    for old in [*options]:
        if old in _WITHOUT_EFFECT or (old == "input_dim" and kind != "Embedding"):
            del options[old]
        elif old in _ARGUMENTS:
            new = _ARGUMENTS[old].replace(
                "kernel_", "embeddings_" if kind == "Embedding" else "kernel_"
            )
            options[new] = options.pop(old)
    for key, value in options.items():
        if key.endswith(("_regularizer", "_constraint")):
            options[key] = _penalty_or_constraint(value)
    if kind == "Embedding":
        options.pop("dropout", None)  # It acted in training only, as Keras 2 also ruled.
    elif "output_dim" in options:
        options["units"] = options.pop("output_dim")
    window = [
        key
        for key in ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
        if key in options
    ]
    options.update({"kernel_size": [options.pop(key) for key in window]} if window else {})
    if ordering := options.pop("dim_ordering", None):
        options["data_format"] = "channels_first" if ordering == "th" else "channels_last"
    if "input_dtype" in options:
        options["dtype" if kind == "InputLayer" else "input_dtype"] = options.pop("input_dtype")
    if before != (kind, options):
        yield Note("Keras 1's class and argument names are gone.")
