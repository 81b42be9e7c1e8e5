"""`fold_batch_norm`. Outside training, that layer is `x * scale + shift`, which a kernel can take
in.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...analysis.inference_settings import compute_dtype
from ...base import text
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import Component, Graph, Value
from ...model.owned import OwnedWeight
from ...model.owners import sharing_key
from ...runtime.shapes import Spec
from ...tensors import recipes
from ...tensors.surgery import Operator
from ...tensors.tensor import dtype_name
from . import finding
from .coupled_channels import dataflow_of
from .finding import Found
from .outcome import SAME, Outcome

Weights = dict[str, OwnedWeight]
_NO_KERNEL = "no Dense or convolution of the same model is next to it"
# A kernel that also takes the mean off subtracts two large numbers, and rounding grows by
# `mean / deviation`. These are the most that each precision bears.
_LARGEST_MEAN = {"float16": 4.0, "bfloat16": 4.0, "float32": 300.0}
_LARGEST_SCALE_IN_FLOAT16 = 256  # Beyond that, a scaled kernel may leave the range of float16.


class _NotFoldableError(Exception):
    """The message is a clause about the normalization."""


def _calculated(sign: Operator, left: OwnedWeight, right: OwnedWeight) -> OwnedWeight:
    return left.rewritten(functools.partial(recipes.Calculated, sign), right)


def _reshaped(weight: OwnedWeight, *shape: int) -> OwnedWeight:
    return weight.rewritten(functools.partial(recipes.Reshaped, shape=shape))


def _by_role(layer: Component) -> Weights:
    roles = layer_facts.configured_roles(layer.class_name, layer.settings)
    return dict(zip(roles, layer.weights(), strict=True))


class _Line(NamedTuple):
    scale: OwnedWeight
    shift: OwnedWeight


def _line_of(normalization: Component) -> _Line:
    weights, epsilon = _by_role(normalization), normalization.settings.get("epsilon", 1e-3)
    scale = weights["moving_variance"].rewritten(
        lambda variance: recipes.Calculated("**", recipes.Calculated("+", variance, epsilon), -0.5)
    )
    if "gamma" in weights:
        scale = _calculated("*", scale, weights["gamma"])
    shift = _calculated("*", weights["moving_mean"], scale).rewritten(
        lambda of: recipes.Calculated("*", of, -1.0)
    )
    return _Line(scale, _calculated("+", shift, weights["beta"]) if "beta" in weights else shift)


def _require_enough_precision(normalization: Component, *, folds_forwards: bool) -> None:
    """Raises if a kernel could not give what the normalization gives, for lack of digits."""
    weights, dtype = _by_role(normalization), str(compute_dtype(normalization))
    epsilon = normalization.settings.get("epsilon", 1e-3)
    deviation = np.sqrt(np.asarray(weights["moving_variance"].tensor, "float64") + epsilon)
    mean = np.abs(np.asarray(weights["moving_mean"].tensor, "float64"))
    loses_digits = folds_forwards and (mean > _LARGEST_MEAN.get(dtype, 1e9) * deviation).any()
    scale = np.maximum(deviation, 1 / deviation).max()
    if loses_digits or (dtype == "float16" and scale > _LARGEST_SCALE_IN_FLOAT16):
        raise _NotFoldableError(
            f"its statistics are too large or too small for a kernel in {dtype}"
        )


def _store(layer: Component, weights: Weights) -> None:
    """The new weights keep the kernel's dtype. Their optimizer slots start afresh."""
    if compute_dtype(layer) == "float16":
        largest = max(float(np.abs(np.asarray(each.tensor)).max()) for each in weights.values())
        if largest > float(np.finfo("float16").max):
            raise _NotFoldableError("the folded weights would be too large for float16")
    dtype = dtype_name(layer.weights()[0].tensor.dtype)
    layer.settings["use_bias"] = True
    listed = []
    for role in layer_facts.configured_roles(layer.class_name, layer.settings):
        weight = weights[role]
        if dtype_name(weight.tensor.dtype) != dtype:
            weight = weight.rewritten(functools.partial(recipes.Converted, dtype=dtype))
        listed.append(replace(weight, role=role))
    layer.set_weights(listed)


def _into_the_layer_before(layer: Component, line: _Line) -> None:
    weights, facts = _by_role(layer), layer_facts.of(layer.class_name)
    last = [each for each in facts.weights if each.role != "bias"][-1]
    kernel = weights[last.role]
    shape = kernel.shape[-2:]  # A depthwise kernel has (inputs, multiplier) for its outputs.
    if last.output_axis is not None:
        shape = (line.scale.tensor.size, *[1] * (-last.output_axis - 1))
    weights[last.role] = _calculated("*", kernel, _reshaped(line.scale, *shape))
    bias = line.shift
    if "bias" in weights:
        bias = _calculated("+", _calculated("*", weights["bias"], line.scale), line.shift)
    _store(layer, weights | {"bias": bias})


def _into_the_layer_after(layer: Component, line: _Line) -> None:
    weights = _by_role(layer)
    kernel, count = weights["kernel"], line.scale.tensor.size
    shares = _calculated("*", kernel, _reshaped(line.shift, count, 1))
    bias = _reshaped(shares, math.prod(kernel.shape[:-1]), kernel.shape[-1]).rewritten(
        recipes.Summed
    )
    weights["bias"] = _calculated("+", weights["bias"], bias) if "bias" in weights else bias
    _store(layer, weights | {"kernel": _calculated("*", kernel, _reshaped(line.scale, count, 1))})


def _is_a_plain_dropout(layer: Component) -> bool:
    """Whether the layer is a Dropout with one call, which drops nothing in a prediction."""
    is_a_dropout = layer.class_name == "Dropout" and layer.is_built_in
    return is_a_dropout and len(layer.calls) == 1 and not layer.calls[0].kwargs.get("training")


class _Folder:
    """For the normalizations of one graph. `shared` has the layers that other models have too."""

    def __init__(
        self,
        graph: Graph,
        specs: Mapping[Value, Spec],
        shared: set[object],
        with_own_masks: set[Component],
    ) -> None:
        self._specs, self._shared, self._with_own_masks = specs, shared, with_own_masks
        self.thawed: list[str | None] = []
        self.into_frozen_layers: list[str | None] = []
        self.unpenalized: dict[str | None, None] = {}
        self._users: dict[Value, list[Component | None]] = {
            value: [None] for value in graph.output_values
        }
        for layer in graph.layers:
            for value in (value for call in layer.calls for value in call.inputs):
                self._users.setdefault(value, []).append(layer)

    def _require_a_kernel_for(self, normalization: Component, neighbour: Component) -> Component:
        """Returns the layer with the kernel, which a TimeDistributed may hold."""
        layer, own = neighbour.innermost, normalization.innermost
        facts = layer_facts.of(layer.class_name)
        if not (layer.is_built_in and facts.ends_with_activation) or "equation" in layer.settings:
            raise _NotFoldableError(_NO_KERNEL)
        if len(neighbour.calls) > 1 or {sharing_key(neighbour), sharing_key(layer)} & self._shared:
            raise _NotFoldableError("the layer next to it is shared")
        if layer_facts.quantization_mode(layer.settings) or compute_dtype(layer) != compute_dtype(
            own
        ):
            raise _NotFoldableError("the layer next to it computes in another dtype")

        def rank_inside(wrapper: Component) -> int:
            """A TimeDistributed hides one axis."""
            shape = self._specs.get(Value(normalization), Spec(None)).shape or []
            return len(shape) - sum(each.class_name == "TimeDistributed" for each in wrapper.walk())

        axis = own.settings.get("axis", -1)
        from_the_end = axis if axis < 0 else axis - rank_inside(normalization)
        has_channels_first = layer.settings.get("data_format") == "channels_first"
        if from_the_end != (1 - rank_inside(neighbour) if has_channels_first else -1):
            raise _NotFoldableError("it works along another axis than the channels")
        return layer

    def _note_what_trains(self, normalization: Component, layer: Component) -> None:
        trained = normalization.innermost.settings.get("trainable", True)
        trains = layer.settings.get("trainable", True)
        if trained and not trains:
            self.into_frozen_layers.append(normalization.name)
        if trains and not trained:
            self.thawed.append(normalization.name)

    def _drop_penalties(self, layer: Component) -> None:
        """They were meant for the old scale. A `unit_norm` would undo the folding in one step."""
        for key, value in layer.settings.items():
            if value and key.endswith(("_constraint", "_regularizer")):
                layer.settings[key] = None
                self.unpenalized[layer.name] = None

    def _fold_backwards(self, normalization: Component) -> None:
        given = normalization.calls[0].inputs[0]
        layer = self._require_a_kernel_for(normalization, given.layer)
        if layer.settings.get("activation") not in (None, "linear"):
            raise _NotFoldableError("an activation comes before it")
        if len(self._users[given]) > 1:
            raise _NotFoldableError("its input is also used elsewhere")
        _require_enough_precision(normalization.innermost, folds_forwards=False)
        _into_the_layer_before(layer, _line_of(normalization.innermost))
        self._drop_penalties(layer)
        self._note_what_trains(normalization, layer)

    def _fold_forwards(self, normalization: Component) -> None:
        """Padding would have to be shifted too, so this needs a layer without any."""
        user, *others = self._users[Value(normalization)]
        while user and not others and _is_a_plain_dropout(user):
            user, *others = self._users[Value(user)]
        if user is None or others:
            raise _NotFoldableError
        layer = self._require_a_kernel_for(normalization, user)
        first = layer_facts.of(layer.class_name).weights[0]
        is_plain = (first.input_axis, first.output_axis) == (-2, -1) and layer.settings.get(
            "groups", 1
        ) == 1
        pads = (
            layer.settings.get("padding", "valid") != "valid"
            and math.prod(layer.weights()[0].shape[:-2]) > 1
        )
        if not is_plain or pads:
            raise _NotFoldableError("the convolution after it pads, or is no plain one")
        _require_enough_precision(normalization.innermost, folds_forwards=True)
        _into_the_layer_after(layer, _line_of(normalization.innermost))
        self._drop_penalties(layer)
        self._note_what_trains(normalization, layer)

    def fold(self, found: Found) -> None:
        normalization = found.layer
        if found.is_forced_to_train and layer_facts.acts_in_training(normalization):
            raise _NotFoldableError("it is called with `training=True`")
        if len(normalization.calls) != 1 or sharing_key(normalization) in self._shared:
            raise _NotFoldableError("it is shared")
        if normalization in self._with_own_masks:
            raise _NotFoldableError("it is given a mask, which it passes on")
        try:
            self._fold_backwards(normalization)
        except _NotFoldableError as reason:
            try:
                self._fold_forwards(normalization)
            except _NotFoldableError as second:
                raise (second if second.args and str(reason) == _NO_KERNEL else reason) from None
        self._drop_penalties(normalization.innermost)


def _given_a_mask_by_their_author(model: Component) -> set[Component]:
    """The layers that are called with `mask=`, unless that is the mask which Keras attaches.

    Up to Keras 3.15, a config lists the attached mask as an argument too.
    """
    masked = {
        layer
        for layer in model.walk()
        if any(isinstance(call.kwargs.get("mask"), Value) for call in layer.calls)
    }
    if not masked:
        return masked
    _, flow = dataflow_of(model)
    for op in flow.ops:
        result = flow.results.get(op.path or "")
        if op.layer in masked and result and result.mask == op.inputs[0].mask:
            masked.remove(op.layer)
    return masked


def fold_batch_norm(
    model: Component,
    pattern: str | None,
    specs: Mapping[Value, Spec],
    imposed_modes: Mapping[Component, bool],
) -> Outcome:
    """`imposed_modes` has the layers that Keras gives an earlier call's `training=`."""
    chosen = finding.all_layers(model) if pattern is None else finding.matching(model, pattern)
    inside = {part for found in chosen for part in found.layer.walk()}
    entries = Counter(sharing_key(found.layer) for found in finding.all_layers(model))
    shared = {key for key, count in entries.items() if key and count > 1}
    with_own_masks = _given_a_mask_by_their_author(model)
    folders: dict[Graph, _Folder] = {}
    folded: dict[Graph, list[Component]] = {}
    left: dict[str, list[str]] = {}
    for found in finding.all_layers(model):
        own, graph = found.layer.innermost, found.around[-1].graph
        if (
            not graph
            or own not in inside
            or own.class_name != "BatchNormalization"
            or not own.is_built_in
        ):
            continue
        if graph not in folders:
            folders[graph] = _Folder(graph, specs, shared, with_own_masks)
        try:
            if sharing_key(found.around[-1]) in shared:
                raise _NotFoldableError("its model is shared")
            if imposed_modes.get(own):
                raise _NotFoldableError("it gets the `training=True` of an earlier call")
            folders[graph].fold(found)
            folded.setdefault(graph, []).append(found.layer)
        except _NotFoldableError as reason:
            left.setdefault(str(reason), []).append(found.name)
    sentences = [
        f"{text.quoted(names)} {'stay' if names[1:] else 'stays'}, because {reason}"
        for reason, names in left.items()
    ]
    if not (folded or left):
        raise KerasFileError("it has no BatchNormalization to fold.")
    for graph, layers in folded.items():
        graph.remove(*layers)
    count = text.count(sum(map(len, folded.values())), "normalization")
    effect = f"{SAME}, with {count} folded into kernels"
    if folded:
        effect += ". Training no longer normalizes there"
    if folded and model.optimizer:
        effect += ", and those kernels' optimizer slots start afresh"
    if unpenalized := [name for each in folders.values() for name in each.unpenalized]:
        effect += f", and the constraints and regularizers of {text.quoted(unpenalized)} are gone"
    if stilled := [name for each in folders.values() for name in each.into_frozen_layers]:
        effect += f". {text.quoted(stilled)} went into a frozen kernel, so nothing trains there now"
    if thawed := [name for each in folders.values() for name in each.thawed]:
        effect += (
            f". The scale and the shift of the frozen {text.quoted(thawed)} now train with a kernel"
        )
    return Outcome(". ".join([effect, *sentences]), keeps_shapes=True, keeps_activations=True)
