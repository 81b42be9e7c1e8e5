"""Keras 1's names for classes and arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component
from ..interface import Migration, Note, Pass, refusal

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
_WINDOW_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_PENALTIES = ("L1L2Regularizer", "WeightRegularizer", "ActivityRegularizer")
_CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")
_BOUNDS = {"m": "max_value", "high": "max_value", "low": "min_value"}


def _penalty_or_constraint(value: Any) -> Any:
    """A Keras 1 regularizer or constraint as a `Component`. Any other value stays as it is.

    Keras 1 puts the class under `name`, beside the arguments: `{"name": "MaxNorm", "m": 2}`.
    """
    kind = value.get("name") if isinstance(value, dict) else None
    if kind in _PENALTIES:
        return Component("L1L2", {k: value.get(k, 0.0) for k in ("l1", "l2")})
    if kind in _CONSTRAINTS:
        arguments = {_BOUNDS.get(key, key): item for key, item in value.items() if key != "name"}
        return Component(kind, arguments)
    return value


def _replace_merge(layer: Component) -> Note:
    """Turn a `Merge` into the layer for its mode, such as `Add` for "sum", or refuse it."""
    mode = layer.settings.get("mode")
    # A Merge with `layers` starts a Sequential, and holds the models that it joins.
    if not isinstance(mode, str) or mode not in _MERGES or "layers" in layer.settings:
        return refusal("This kind of Keras 1 Merge has no counterpart.")
    layer.class_name = _MERGES[mode]
    settings = {"name": layer.settings.get("name")}
    if mode == "concat":
        settings["axis"] = layer.settings.get("concat_axis", -1)
    elif mode == "dot":
        settings["axes"] = layer.settings["dot_axes"]
    layer.settings = settings
    return Note(f"Keras 1's Merge is {layer.class_name} now.")


def _rename_arguments(settings: dict[str, Any], kind: str) -> None:
    """Give the settings of a layer of the class `kind` their Keras 2 names, in place."""
    for old in list(settings):
        if old in _WITHOUT_EFFECT or (old == "input_dim" and kind != "Embedding"):
            del settings[old]
        elif old in _ARGUMENTS:
            new = _ARGUMENTS[old]
            if kind == "Embedding":
                new = new.replace("kernel_", "embeddings_")
            settings[new] = settings.pop(old)
    if kind == "Embedding":
        settings.pop("dropout", None)  # It acted in training only, as Keras 2 also ruled.
    elif "output_dim" in settings:
        settings["units"] = settings.pop("output_dim")
    if window_keys := [key for key in _WINDOW_SIZES if key in settings]:
        settings["kernel_size"] = [settings.pop(key) for key in window_keys]
    if ordering := settings.pop("dim_ordering", None):
        settings["data_format"] = "channels_first" if ordering == "th" else "channels_last"
    if "input_dtype" in settings:
        dtype_key = "dtype" if kind == "InputLayer" else "input_dtype"
        settings[dtype_key] = settings.pop("input_dtype")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give a Keras 1 layer the class name and the argument names that it has had since Keras 2."""
    if layer.graph or not (migration.crosses(layer, 2) or layer.class_name == "Merge"):
        return  # Keras 2.0 still had Merge.
    before = layer.class_name, dict(layer.settings)
    kind = layer.class_name = _CLASSES.get(layer.class_name, layer.class_name)
    if kind == "Merge":
        yield _replace_merge(layer)
        return
    if kind == "BatchNormalization" and layer.settings.pop("mode", 0):
        yield refusal("Keras 1's BatchNormalization modes 1 and 2 have no counterpart.")
    _rename_arguments(layer.settings, kind)
    for key, value in layer.settings.items():
        if key.endswith(("_regularizer", "_constraint")):
            layer.settings[key] = _penalty_or_constraint(value)
    if before != (kind, layer.settings):
        yield Note("Keras 1's class and argument names are gone.")


PASS = Pass("keras1_names", _rewrite, changed_in=(3,))
