"""Layers that TensorFlow.js lacks, or has with settings that it accepts and then ignores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...model import layer_facts
from ...model.graph import Component, Graph, Value, built_in
from ...model.mask_rules import makes_a_mask
from ...ops.saved_calls import SavedCall, as_json, python_value
from ...ops.sizes import UnsupportedError
from ...tensors import recipes
from ...versions.interface import Migration, Note, Pass, inexpressible
from ...versions.pass_tools import per_axis
from ..keras_ops.as_layers import reshaped


def _as_an_image(call: SavedCall, x: Value, kind: str, **settings: Any) -> Value:
    """Apply the 2D layer `kind` to a sequence, by way of an image of width 1."""
    _, steps, channels = call.shape(x)
    changed = call.add_layer(kind, reshaped(call, x, [steps, 1, channels]), **settings)
    new_steps = call.shape(changed)[1]
    return reshaped(call, changed, [new_steps, channels])


def _replacement_for(call: SavedCall, has_masks: bool) -> Value | None:
    """For a call that TensorFlow.js cannot make as it is, add layers that compute the same.

    Returns the tensor that takes the place of its output, or None if the call can stay.
    """
    layer, options, x = call.output.layer, call.options, call.args[0]
    if call.kind in ("ZeroPadding1D", "Cropping1D"):
        key = "cropping" if call.kind == "Cropping1D" else "padding"
        before_and_after = per_axis(options[key], 2)  # One number stands for both ends.
        sides = {key: [before_and_after, [0, 0]]}
        return _as_an_image(call, x, call.kind.replace("1D", "2D"), **sides)
    if call.kind == "UpSampling1D":
        return _as_an_image(call, x, "UpSampling2D", size=[options["size"], 1])
    if call.kind == "Flatten" and len(call.shape(x)) < 3:  # TensorFlow.js needs three axes.
        return reshaped(call, x, call.shape(call.output)[1:])
    if call.kind == "Subtract" and not has_masks:  # The Rescaling would drop a mask.
        minuend, subtrahend = x[0], x[1]
        return call.add_layer("Add", [minuend, call.add_layer("Rescaling", subtrahend, scale=-1.0)])
    if call.kind == "Conv1D" and options["padding"] == "causal":
        (size,), (rate,) = (per_axis(options[key], 1) for key in ("kernel_size", "dilation_rate"))
        steps_before = rate * (size - 1)
        padded = _as_an_image(call, x, "ZeroPadding2D", padding=[[steps_before, 0], [0, 0]])
        layer.calls[call.output.call_number].args = [padded]  # The layer stays, and reads this.
        return call.output
    if call.kind.startswith("Global") and options["keepdims"]:
        shape = call.shape(call.output)[1:]
        return reshaped(call, call.output, shape)
    return None


def _rewrite_calls(model: Component, migration: Migration) -> None:
    """Apply `_replacement_for` to a model's calls.

    Where the new layers now do the work of `padding="causal"` or `keepdims`, that is turned off.
    """
    graph, changed = model.graph, set()
    assert graph
    has_masks = any(map(makes_a_mask, migration.model.walk()))

    def make(layer: Component, number: int) -> Value | None:
        if layer.is_operation or layer.graph or not layer.calls[number].args:
            return None
        result = _replacement_for(SavedCall(migration.rewriter, graph, layer, number), has_masks)
        if result:
            changed.add(layer)
        return result

    migration.rewriter.replace_calls(model, make)
    for layer in changed:
        if layer.class_name == "Conv1D":
            layer.settings["padding"] = "valid"
        elif layer.class_name.startswith("Global"):
            layer.settings["keepdims"] = False


def _become(layer: Component, kind: str, **settings: Any) -> None:
    layer.replace_with(built_in(kind, name=layer.name, **settings))


def _normalization(layer: Component, migration: Migration) -> None:
    """Turn a Normalization over the last axis into a Rescaling by its statistics."""
    settings = python_value(layer.settings)
    stored = [np.asarray(weight.tensor) for weight in layer.weights()]
    # An adapted layer stores its mean, its variance and a count. Any other has them as settings.
    mean, variance = stored[:2] or (settings["mean"], settings["variance"])
    rank = _input_rank(layer, migration)
    has_several_values = np.size(mean) + np.size(variance) > 2  # Otherwise no axis matters.
    if has_several_values and np.ravel(settings["axis"]).tolist() not in ([-1], [rank - 1]):
        return
    mean = np.squeeze(mean)
    deviation = np.maximum(np.sqrt(np.squeeze(variance), dtype=float), 1e-7)  # Keras's epsilon.
    if settings.get("invert"):
        scale, offset = deviation, mean
    else:
        scale, offset = 1 / deviation, -mean / deviation
    _become(layer, "Rescaling", scale=as_json(scale), offset=as_json(offset))
    layer.set_weights([])


def _batch_normalization(layer: Component, migration: Migration) -> None:
    """Turn a BatchNormalization into a Rescaling, unless it is over the last of up to four axes.

    That is the only case that TensorFlow.js computes correctly.
    """
    settings, rank = layer.settings, _input_rank(layer, migration)
    axis = settings.get("axis", -1)
    if not rank or not isinstance(axis, int):  # It is inside a wrapper, or has a list of axes.
        return
    is_over_the_last_axis = axis % rank == rank - 1
    if rank <= 4 and is_over_the_last_axis:
        return
    roles = layer_facts.configured_roles(layer.class_name, settings)
    stored = (np.asarray(w.tensor, float) for w in layer.weights())
    weights = dict(zip(roles, stored))
    layer.set_weights([])
    scale = weights.get("gamma", 1) / np.sqrt(weights["moving_variance"] + settings["epsilon"])
    offset = weights.get("beta", 0) - weights["moving_mean"] * scale
    later_axes = rank - 1 - axis % rank
    shape = (-1, *[1] * later_axes)  # So that the values broadcast along `axis`.
    _become(
        layer,
        "Rescaling",
        scale=as_json(scale.reshape(shape)),
        offset=as_json(offset.reshape(shape)),
    )


def _grouped_convolution(layer: Component, migration: Migration) -> None:
    """Turn a Conv2D with a group for each input channel into a DepthwiseConv2D."""
    (kernel, *bias), settings = layer.weights(), layer.settings
    groups = settings["groups"]
    window, channels_per_group = kernel.tensor.shape[:2], kernel.tensor.shape[2]
    if channels_per_group != 1:
        return
    filters_per_group = settings["filters"] // groups
    shape = (*window, groups, filters_per_group)
    layer.set_weights([kernel.rewritten(lambda old: recipes.Reshaped(old, shape)), *bias])
    kept = "kernel_size strides padding data_format dilation_rate activation use_bias trainable"
    given = {key: settings[key] for key in kept.split() if key in settings}
    _become(layer, "DepthwiseConv2D", depth_multiplier=filters_per_group, **given)


def _swap_for_an_equivalent(layer: Component, migration: Migration) -> None:
    """Turn one layer into another that TensorFlow.js has, and that computes the same."""
    kind, settings = layer.class_name, layer.settings
    if kind == "Normalization":
        _normalization(layer, migration)
    elif kind == "BatchNormalization":
        _batch_normalization(layer, migration)
    elif kind == "Conv2D" and settings.get("groups", 1) > 1:
        _grouped_convolution(layer, migration)
    elif kind == "ReLU" and settings.get("max_value") is None:
        if settings.get("negative_slope") and not settings.get("threshold"):
            _become(layer, "LeakyReLU", negative_slope=settings["negative_slope"])
    elif kind == "Softmax" and layer.calls:  # Without calls it is in a wrapper, of unknown rank.
        last_axis = _input_rank(layer, migration) - 1
        if settings.get("axis") == last_axis:
            settings["axis"] = -1


def _input_rank(layer: Component, migration: Migration) -> int:
    """The rank of the layer's input, or 0 for a layer inside a wrapper."""
    ranks = (len(migration.rewriter.describe(call.inputs[0])["shape"]) for call in layer.calls)
    return max(ranks, default=0)


def _is_dilated(settings: dict[str, Any]) -> bool:
    return max(per_axis(settings.get("dilation_rate", 1), 1)) > 1


def _has_own_backward_layer(settings: dict[str, Any]) -> bool:
    """Whether a Bidirectional's two layers differ in more than their direction."""

    def described(layer: Component) -> Any:
        ignored = ("name", "go_backwards", "dtype", "seed")
        simple = {k: v for k, v in layer.settings.items() if not isinstance(v, Component)}
        return layer.class_name, {k: v for k, v in simple.items() if k not in ignored}

    backward = settings.get("backward_layer")
    return backward is not None and described(backward) != described(settings["layer"])


# {class: (whether these settings are beyond it, what it lacks)}
_LIMITS: dict[str, tuple[Callable[[dict[str, Any]], Any], str]] = {
    **dict.fromkeys(("GRU", "GRUCell"), (lambda s: s.get("reset_after", True), "with reset_after")),
    "Conv1D": (lambda s: s.get("padding") == "causal", "with causal padding in this place"),
    **dict.fromkeys(
        ("Conv2DTranspose", "Conv3DTranspose", "DepthwiseConv2D", "ConvLSTM2D"),
        (_is_dilated, "with dilation"),
    ),
    "ELU": (lambda s: s.get("alpha", 1) != 1, "with another alpha than 1"),
    "Softmax": (lambda s: s.get("axis", -1) != -1, "over another axis than the last"),
    "UpSampling2D": (lambda s: s.get("interpolation", "nearest") != "nearest", "on Keras's grid"),
    **dict.fromkeys(("Resizing", "CenterCrop"), (lambda s: True, "on Keras's grid")),
    "CategoryEncoding": (lambda s: True, "that leaves its input's shape alone"),
    "Bidirectional": (_has_own_backward_layer, "with a backward layer of its own"),
}


def _lacks(layer: Component, migration: Migration) -> str | None:
    """Words such as "with dilation" for what TensorFlow.js cannot do in this layer.

    None if it can do it all.
    """
    is_beyond, what = _LIMITS.get(layer.class_name, (None, ""))
    if is_beyond and is_beyond(layer.settings):
        return what
    if layer.settings.get("data_format") == "channels_first":
        return "with channels first"
    if layer.class_name == "LayerNormalization" and _input_rank(layer, migration) > 4:
        return "for five axes"
    if layer.class_name == "Dense" and _input_rank(layer, migration) > 5:
        return "for six axes"
    # Inside a wrapper it has no calls, so `_batch_normalization` could not replace it.
    if layer.class_name == "BatchNormalization" and not layer.calls:
        return None if layer.settings.get("axis") == -1 else "over another axis than the last"
    if layer.class_name == "Conv3DTranspose":
        kernel_size = per_axis(layer.settings["kernel_size"], 3)
        strides = per_axis(layer.settings["strides"], 3)
        if any(stride > size for size, stride in zip(kernel_size, strides)):
            return "with strides beyond its kernel"
    return None


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    """Rewrite what can be rewritten for TensorFlow.js, and refuse what it still lacks."""
    if model is not migration.model or not migration.reader.is_javascript:
        return
    for layer in list(model.walk()):
        try:
            if layer.graph:
                _rewrite_calls(layer, migration)
            elif not layer.is_operation:
                _swap_for_an_equivalent(layer, migration)
        except UnsupportedError as error:  # Only making a Reshape raises this here.
            yield inexpressible(f"TensorFlow.js would need a Reshape {error.reason}.")
    for layer in model.walk():
        if not layer.is_operation and (what := _lacks(layer, migration)):
            yield inexpressible(
                f"Its layer {layer.name!r} is a {layer.class_name} {what}, which TensorFlow.js "
                "lacks."
            )
        is_bidirectional = bool(layer_facts.of(layer.class_name).directions)
        if is_bidirectional:  # TensorFlow.js makes the backward layer itself, from the forward one.
            layer.settings.pop("backward_layer", None)
    yield Note("Its layers are those that TensorFlow.js has.")


def _without_repeats(graph: Graph, tensors: list[Any], migration: Migration) -> list[Any]:
    """The tensors, with a copy in the place of each one that is in the list a second time."""

    def copied(value: Value) -> Value:
        layer = built_in("Activation", activation="linear")
        return migration.rewriter.add_call(graph, "copy", layer, value)

    return [copied(each) if each in tensors[:i] else each for i, each in enumerate(tensors)]


def _distinct_inputs(model: Component, migration: Migration) -> Iterator[Note]:
    """Give a layer copies in place of a tensor that it takes more than once.

    TensorFlow.js would free that tensor too early.
    """
    if model.graph and migration.reader.is_javascript:
        for call in [call for layer in model.layers for call in layer.calls]:
            # A merge layer, such as Add, takes all its tensors as one list.
            if call.args and isinstance(tensors := python_value(call.args[0]), list):
                call.args[0] = _without_repeats(model.graph, tensors, migration)
    return iter(())


PASS = Pass("javascript_layers", _rewrite)
DISTINCT_INPUTS = Pass("distinct_inputs", _distinct_inputs)
