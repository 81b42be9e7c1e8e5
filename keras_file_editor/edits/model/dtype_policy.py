"""`set_dtype_policy`."""

from __future__ import annotations

from dataclasses import replace

from ...analysis.inference_settings import compute_dtype
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import Component, built_in
from ...model.owned import OwnedWeight
from ...tensors import recipes
from . import finding
from .outcome import SAME, Outcome

_POLICIES = ("float32", "float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
_NEEDS_LOSS_SCALING = "mixed_float16"
_FIRST_LOSS_SCALE = 2.0**15  # Keras's default.


def _policy_name(layer: Component) -> str | None:
    policy = layer.settings.get("dtype")
    return policy.name if isinstance(policy, Component) else policy


def _has_a_float_policy(layer: Component) -> bool:
    """An input, an operation, a lookup and a quantized layer have another kind of dtype."""
    is_layer = "trainable" in layer.settings and not layer.is_operation
    is_special = layer_facts.of(layer.class_name).chooses_its_dtype
    if layer.graph and "dtype" not in layer.settings:  # Keras saves none for a Functional model.
        return False
    return is_layer and not is_special and _policy_name(layer) in (None, *_POLICIES)


def _follow_with_casts(model: Component, old_dtypes: dict[Component, str], dtype: str) -> None:
    """Keras gives a Sequential's input its first layer's dtype, and may save a layer's own cast."""
    for graph in (each.graph for each in model.walk() if each.graph):
        for layer in graph.layers:
            own = layer.settings.get("dtype")
            is_cast = layer.class_name in ("InputLayer", "Cast")
            if is_cast and own in ("float16", "bfloat16", "float64"):
                users = graph.consumers(layer)
                if users and all(old_dtypes.get(user) == own for user in users):
                    layer.settings["dtype"] = dtype


def _mend_loss_scaling(model: Component, policy: str) -> None:
    """Keras wraps the optimizer of a `mixed_float16` model, and the stored state must match."""
    compiled = model.fields.get("compile_config") or {}
    optimizer, state = compiled.get("optimizer"), model.optimizer
    if not isinstance(optimizer, Component):
        return
    is_wrapped = optimizer.class_name == "LossScaleOptimizer"
    if policy != _NEEDS_LOSS_SCALING:
        compiled["optimizer"] = optimizer.settings["inner_optimizer"] if is_wrapped else optimizer
        model.optimizer = state and replace(state, loss_scale=())
        return
    if not is_wrapped:
        wrapper = built_in("LossScaleOptimizer", "keras.optimizers", inner_optimizer=optimizer)
        compiled["optimizer"] = wrapper
    if state and not state.loss_scale:
        # Its own step count and learning rate are not used. Then come its counter and its scale.
        starts = ("int32", 0), ("float32", 0.0), ("int32", 0), ("float32", _FIRST_LOSS_SCALE)
        variables = tuple(OwnedWeight.new(recipes.Filled((), *start)) for start in starts)
        model.optimizer = replace(state, loss_scale=variables)


def set_dtype_policy(model: Component, policy: str, pattern: str | None) -> Outcome:
    if policy not in _POLICIES:
        raise KerasFileError(
            f"Expected one of {', '.join(_POLICIES)} as the policy. Received: {policy!r}. To "
            "quantize a model, use `model.quantize` in Keras."
        )
    tops = [model] if pattern is None else [f.layer for f in finding.matching(model, pattern)]
    layers = [layer for top in tops for layer in top.walk() if _has_a_float_policy(layer)]
    if not layers:
        raise KerasFileError(f"no layer that matches {pattern!r} computes in floats of its own.")
    old_dtypes = {layer: compute_dtype(layer) for layer in layers}
    for nested in (each for top in tops for each in top.walk() if each.layers):
        old_dtypes.setdefault(nested, compute_dtype(nested.layers[-1]))
    is_same = all((_policy_name(layer) or "float32") == policy for layer in layers)
    for layer in layers:
        layer.settings["dtype"] = policy
    _follow_with_casts(model, old_dtypes, policy.removeprefix("mixed_"))
    if pattern is None:
        _mend_loss_scaling(model, policy)
    effect = SAME if is_same else "the predictions change by rounding"
    return Outcome(effect, changed=set(layers), casts_weights=True, keeps_shapes=True)
