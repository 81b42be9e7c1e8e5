"""`set_dtype_policy`."""

from __future__ import annotations

from dataclasses import replace

from ...analysis.inference_settings import compute_dtype
from ...base import text
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import Component, built_in
from ...model.owned import OwnedWeight
from ...tensors import recipes
from . import finding, quantization
from .half_precision import must_stay_in_float32
from .outcome import SAME, Outcome

_POLICIES = ("float32", "float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
_HALF_PRECISION = ("float16", "bfloat16")
_NEEDS_LOSS_SCALING = "mixed_float16"
_FIRST_LOSS_SCALE = 2.0**15  # Keras's default.


def _policy_name(layer: Component) -> str | None:
    policy = layer.settings.get("dtype")
    return policy.name if isinstance(policy, Component) else policy


def _has_a_float_policy(layer: Component) -> bool:
    """An input, an operation and a lookup have another kind of dtype."""
    is_layer = "trainable" in layer.settings and not layer.is_operation
    is_special = layer_facts.of(layer.class_name).chooses_its_dtype
    if layer.graph and "dtype" not in layer.settings:  # Keras saves none for a Functional model.
        return False
    is_quantized = layer_facts.quantization_mode(layer.settings) is not None
    return (
        is_layer and not is_special and (is_quantized or _policy_name(layer) in (None, *_POLICIES))
    )


def _first_layer(layer: Component) -> Component:
    """The layer that gets a nested model's input. Any other layer is its own."""
    if layer.graph and (users := layer.graph.consumers(layer.graph.input_values[0].layer)):
        return _first_layer(users[0])
    return layer


def _follow_with_casts(model: Component, old_dtypes: dict[Component, str]) -> None:
    """Keras gives a Sequential's input its first layer's dtype, and may save a layer's own cast."""
    for graph in (each.graph for each in model.walk() if each.graph):
        for layer in graph.layers:
            own = layer.settings.get("dtype")
            is_cast = layer.class_name in ("InputLayer", "Cast")
            if is_cast and own in ("float16", "bfloat16", "float64"):
                users = graph.consumers(layer)
                if users and all(old_dtypes.get(user) == own for user in users):
                    dtypes = {compute_dtype(_first_layer(user)) for user in users}
                    layer.settings["dtype"] = dtypes.pop() if len(dtypes) == 1 else "float32"


def _retire_casts(model: Component, old_dtypes: set[str], new_dtype: str) -> None:
    """When a model leaves half precision, give its casts to that precision the new dtype too.

    `ops.cast(mask, x.dtype)` is saved as a cast to "float16", which would go on rounding.
    """
    if new_dtype in _HALF_PRECISION:
        return
    for layer in model.walk():
        dtype = layer.settings.get("dtype")
        if layer.class_name == "Cast" and dtype in _HALF_PRECISION and dtype in old_dtypes:
            layer.settings["dtype"] = new_dtype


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


def _starts_orthogonal(layer: Component) -> bool:
    """Keras runs an initializer even to load a layer, and has no QR in half precision for this."""
    initializers = (value for key, value in layer.settings.items() if key.endswith("initializer"))
    names = (each.class_name if isinstance(each, Component) else each for each in initializers)
    return any(str(name).lower().startswith("orthogonal") for name in names)


def _policies(
    model: Component, layers: list[Component], policy: str, pattern: str | None
) -> dict[Component, str]:
    """The policy that each of these layers can take, when the user asks for `policy`."""
    dtype = policy.removeprefix("mixed_")
    if dtype not in _HALF_PRECISION:
        return dict.fromkeys(layers, policy)
    delicate = must_stay_in_float32(model, dtype)
    policies = {}
    for layer in layers:
        is_named = pattern is not None and layer.name == pattern and not layer.graph
        if layer in delicate and not is_named and _policy_name(layer) != policy:
            policies[layer] = "float32"
        elif _starts_orthogonal(layer):
            policies[layer] = f"mixed_{dtype}"
        else:
            policies[layer] = policy
    return policies


def _effect(policies: dict[Component, str], policy: str) -> str:
    effect = "the predictions change by rounding"
    if policy in ("float16", "mixed_float16"):
        effect += ", as long as no value exceeds 65,504"
    reasons = {
        "float32": "stay in float32, since they handle raw data, ids or large values",
        f"mixed_{policy}": f"keep float32 weights, since Keras cannot initialize them in {policy}",
    }
    for other, reason in reasons.items():
        names = [repr(each.name) for each in policies if policies[each] == other and not each.graph]
        if names and other != policy:
            effect += f". These layers {reason}: {text.some_of(names)}"
    return effect


def set_dtype_policy(model: Component, policy: str, pattern: str | None) -> Outcome:
    if (mode := str(policy).partition("_from_")[0]) in quantization.MODES:
        raise quantization.use_keras_to_quantize(mode)
    if policy not in _POLICIES:
        raise KerasFileError(
            f"Expected one of {', '.join(_POLICIES)} as the policy. Received: {policy!r}"
        )
    tops = [model] if pattern is None else [f.layer for f in finding.matching(model, pattern)]
    layers = [layer for top in tops for layer in top.walk() if _has_a_float_policy(layer)]
    if not layers:
        which = "" if pattern is None else f" that matches {pattern!r}"
        raise KerasFileError(f"no layer{which} computes in floats of its own.")
    old_dtypes = {layer: compute_dtype(layer) for layer in layers}
    for nested in (each for top in tops for each in top.walk() if each.layers):
        old_dtypes.setdefault(nested, compute_dtype(nested.layers[-1]))
    is_same = all((_policy_name(layer) or "float32") == policy for layer in layers)
    policies, notes = _policies(model, layers, policy, pattern), []
    for layer, own_policy in policies.items():
        if quantized_as := layer_facts.quantization_mode(layer.settings):
            notes.append(quantization.dequantize(layer, quantized_as))
        layer.settings["dtype"] = own_policy
    _follow_with_casts(model, old_dtypes)
    if pattern is None:
        _retire_casts(model, set(old_dtypes.values()), policy.removeprefix("mixed_"))
        _mend_loss_scaling(model, policy)
    effect = SAME if is_same else _effect(policies, policy)
    return Outcome(effect, set(layers), notes=notes, casts_weights=True, keeps_shapes=True)
