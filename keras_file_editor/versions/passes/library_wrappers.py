"""Other libraries' wrappers whose registered name and settings fully say what they compute.

Each is taken off a legacy file's config before the weights are attached. `unwrapped_weights` then
folds the wrapper's own weights into those of its layer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ...base.errors import RepairError
from ...edits.steps import Step
from ...model.graph import Component, built_in
from ...model.owned import OwnedWeight
from ...model.provenance import Layout
from ...tensors import recipes
from ..interface import Migration, Note, Pass

WAS_WRAPPED = "was_wrapped_by"  # The field that holds the wrapper's class until the weights are in.
QUANTIZING = ("QuantizeWrapper", "QuantizeWrapperV2", "QuantizeLayer")
_QUANTIZATION_NOTE = (
    "The wrappers for quantization-aware training are taken off, so nothing is rounded to 8 bits "
    "any more. That changes the predictions a little."
)
RANGES_DROPPED = Step("drop", None, None, "the ranges that quantization rounded within", "drop")
Weights = list[OwnedWeight]


def has_dropped_ranges(migration: Migration) -> bool:
    """Whether this pass has taken off a quantization wrapper, whose ranges are then dropped."""
    changes = (change for change in migration.changes if change.rule == PASS.name)
    return any(change.effect == "left out" for change in changes)


def _without_ranges(weights: Weights) -> Weights:
    """A quantized layer's weights, without its wrapper's ranges and step count."""
    return [
        weight
        for weight in weights
        if weight.role != "optimizer_step" and not str(weight.role).endswith(("_min", "_max"))
    ]


def _masked(weights: Weights) -> Weights:
    """A pruned layer's weights, with each kernel multiplied by its pruning mask.

    The masks come in the order of the kernels that they prune.
    """
    masks = [weight for weight in weights if weight.role == "mask"]
    kept = []
    for weight in (w for w in weights if w.role not in ("mask", "threshold", "pruning_step")):
        if masks and weight.shape == masks[0].shape and weight.role != "bias":
            weight = weight.rewritten(functools.partial(recipes.Calculated, "*"), masks.pop(0))
        kept.append(weight)
    if masks:
        raise RepairError("a pruning mask fits none of its layer's weights.")
    return kept


def _clustered(weights: Weights) -> Weights:
    """A clustered layer's weights, with each value replaced by its nearest centroid."""
    centroids, kept = {}, []
    for weight in weights:
        role = str(weight.role)
        if role.startswith("cluster_centroids_"):
            centroids[role.removeprefix("cluster_centroids_")] = weight
        elif not role.startswith("pulling_indices_"):
            kept.append(weight)
    kept_roles = [weight.role for weight in kept]
    if any(kept_roles.count(role) != 1 for role in centroids):
        raise RepairError("it is not clear which weights of a layer its cluster centroids are for.")
    return [
        w.rewritten(recipes.Nearest, centroids[w.role]) if w.role in centroids else w for w in kept
    ]


def _normalized(weights: Weights) -> Weights:
    """The weights of the layer in a WeightNormalization, with its kernel worked out.

    The file has `g`, then `v`, then the layer's other weights, and then what served to initialize
    them. The kernel is `g * v / norm(v)`, over all axes but the last.
    """
    # `initialized` is a flag that the first call sets, and comes after the layer's own weights.
    end = [weight.role for weight in weights].index("initialized")
    if not np.asarray(weights[end].tensor):
        raise RepairError("a WeightNormalization in it was never called, so it has no scale yet.")
    g, v, *others = weights[:end]

    def kernel(direction: recipes.Recipe, length: recipes.Recipe) -> recipes.Recipe:
        columns = recipes.Reshaped(direction, (math.prod(v.shape[:-1]), v.shape[-1]))
        squares = recipes.Summed(recipes.Calculated("**", columns, 2))
        # Addons keeps the sum from falling below 1e-12, which only matters for a column of zeros.
        norm = recipes.Calculated("**", recipes.Calculated("+", squares, 1e-30), 0.5)
        return recipes.Calculated("*", direction, recipes.Calculated("/", length, norm))

    return [v.rewritten(kernel, g), *others]


_WEIGHT_RULES: dict[str, Callable[[Weights], Weights]] = {
    **dict.fromkeys(QUANTIZING, _without_ranges),
    "PruneLowMagnitude": _masked,
    "ClusterWeights": _clustered,
    "Addons>WeightNormalization": _normalized,
}
# What only that library's wrapper has in its config, so that a namesake is not taken for it.
_OWN_SETTINGS = {
    "QuantizeWrapper": "quantize_config",
    "QuantizeWrapperV2": "quantize_config",
    "QuantizeLayer": "quantizer",
    "PruneLowMagnitude": "pruning_schedule",
    "ClusterWeights": "cluster_centroids_init",
    "Addons>WeightNormalization": "data_init",
}


def unwrapped_weights(layer: Component, weights: Weights) -> Weights:
    """A layer's weights, from the flat list that the file has for it and its wrapper."""
    wrapper = layer.fields.pop(WAS_WRAPPED, None)
    return _WEIGHT_RULES[wrapper](weights) if wrapper else weights


def _unwrap_activation(layer: Component) -> None:
    """Give a quantized layer its plain activation back.

    Quantization puts a wrapper around an activation, or a placeholder where one was moved.
    """
    activation = layer.settings.get("activation")
    if isinstance(activation, Component) and activation.class_name == "QuantizeAwareActivation":
        activation = layer.settings["activation"] = activation.settings["activation"]
    if getattr(activation, "class_name", None) == "NoOpActivation":
        layer.settings["activation"] = "linear"


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace a wrapper by the layer inside it, and record the wrapper for `unwrapped_weights`."""
    wrapper, settings = layer.class_name, layer.settings
    if _OWN_SETTINGS.get(wrapper) not in settings or migration.source.layout is not Layout.FLAT:
        return
    # The user supplies the class, with or without its package, so it can stay.
    if wrapper.rpartition(">")[2] in migration.custom or wrapper in migration.custom:
        return
    if settings.get("preserve_sparsity") or settings.get("cluster_per_channel"):
        # With either setting, the file does not hold enough to work out the layer's weights.
        return
    inner = settings.get("layer", built_in("Identity"))  # A QuantizeLayer wraps no layer.
    # Losses, and the weights in the file, go by the wrapper's name.
    inner.settings |= {
        key: settings[key] for key in ("name", "batch_input_shape") if key in settings
    }
    wrapper_trains = settings.get("trainable", True)
    inner.settings["trainable"] = wrapper_trains and inner.settings.get("trainable", True)
    _unwrap_activation(inner)
    layer.replace_with(inner)
    layer.fields[WAS_WRAPPED] = wrapper
    migration.saved_classes[layer] = inner.class_name
    if wrapper in QUANTIZING:
        yield Note(_QUANTIZATION_NOTE, "left out")
    else:
        yield Note(f"{wrapper} is taken off, and what it computed is in its layer's weights.")


PASS = Pass("library_wrapper", _rewrite, changed_in=(3,))
