"""Giving the weights of rebuilt layers the regularizers and constraints that they had.

A regularizer is a function of its own in the SavedModel, so it can be read for any weight. A
constraint is only in a layer's recorded config, and that of an `add_weight` is nowhere.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ....base import names, text
from ....model import layer_facts
from ....model.config import read_nested
from ....model.graph import Component, built_in
from ....model.trace import Port, Trace, TracedWeight, constant_at, upstream, without_identities
from ....runtime import built_ins


def weight_behind(regularizer: Port) -> TracedWeight | None:
    """The weight that a regularizer's penalty is computed from, if there is exactly one."""
    weights = {op.weight for op in upstream([regularizer]) if op.weight}
    return weights.pop() if len(weights) == 1 else None


def _is_a_weight(port: Port) -> bool:
    return without_identities(port).op.weight is not None


def _factors(port: Port) -> Counter[str] | None:
    """`{"l1": a, "l2": b}` for `a * sum(abs(w)) + b * sum(w ** 2)`. None for anything else."""
    op = without_identities(port).op
    if constant_at(port) == 0:
        return Counter()
    if op.type == "L2Loss" and _is_a_weight(op.inputs[0]):
        return Counter({"l2": 0.5})  # `tf.nn.l2_loss(w)` is `sum(w ** 2) / 2`.
    if op.type == "Sum" and Port(op).shape == ():  # It sums over all axes.
        summed = op.inputs[0].op
        kind = {"Abs": "l1", "Square": "l2"}.get(summed.type)
        return Counter({kind: 1}) if kind and _is_a_weight(summed.inputs[0]) else None
    if op.type == "AddV2":
        first, second = map(_factors, op.inputs)
        return None if first is None or second is None else first + second
    if op.type == "Mul":
        for number, term in op.inputs, op.inputs[::-1]:  # The number may be on either side.
            if isinstance(factor := constant_at(number), float) and (inner := _factors(term)):
                return Counter({kind: factor * coefficient for kind, coefficient in inner.items()})
    return None


def known_regularizer(port: Port) -> Component | None:
    """The `L1L2` that gives this penalty. None if it is of another kind."""
    factors = _factors(port)
    if not factors:
        return None
    settings = {kind: float(f"{factors[kind]:.6g}") for kind in ("l1", "l2")}
    return built_in("L1L2", "keras.regularizers", **settings)


def _setting_stem(class_name: str, role: str | None) -> str:
    """How the settings for a weight start, such as `kernel` in `kernel_regularizer`."""
    if role == "kernel" and "Depthwise" in class_name:
        return "depthwise"
    return str(role).removesuffix("_kernel")


def _recorded_constraint(trace: Trace, path: str, stem: str) -> Component | None:
    """The built-in constraint that its layer's config has for the weight at `path`.

    For a class of the author's, such as a subclass of Dense, the weight must be called `stem` too.
    """
    holders = [layer for layer in trace.layers if path in layer.weights]
    if not holders:
        return None
    innermost = holders[-1].entry
    is_built_in = innermost["class_name"] in layer_facts.BUILT_IN_CLASSES
    _, weight_name = names.split(path)
    if not is_built_in and _setting_stem(class_name="", role=weight_name) != stem:
        return None
    saved = innermost["config"].get(f"{stem}_constraint")
    if not isinstance(saved, dict):
        return None
    if built_ins.module_of(saved["class_name"]) != "keras.constraints":
        return None
    return built_in(saved["class_name"], "keras.constraints", **read_nested(saved["config"]))


def _regularizers_by_weight(trace: Trace) -> dict[str, Port]:
    """{a weight's path: the penalty that its regularizer gives}"""
    training = trace.training(True)  # What `fit` computes, with `training=True`.
    if training is None:
        return {}
    return {weight.path: port for port in training.regularizers if (weight := weight_behind(port))}


def _restore_in_layer(layer: Component, trace: Trace, regularizers: dict[str, Port]) -> None:
    """Does `restore` for one layer's own weights, as far as its class has the settings."""
    accepted = built_ins.arguments(layer.class_name, "keras.layers", "__init__") or ()
    for weight in [*layer.weights(), *layer.weights("cell")]:  # An LSTM's settings are its cell's.
        stem = _setting_stem(layer.class_name, weight.role)
        for path in weight.recipe.sources():  # The file's weights that this one is made of.
            restored = {f"{stem}_constraint": _recorded_constraint(trace, path, stem)}
            if path in regularizers:
                restored[f"{stem}_regularizer"] = known_regularizer(regularizers[path])
            for key, value in restored.items():
                if value and key in accepted and not layer.settings.get(key):
                    layer.settings[key] = value


def _sources_of(layer: Component) -> set[str]:
    """The paths of the file's weights that the layer's weights, and its cell's, are made of."""
    weights = (weight for owned in layer.objects.values() for weight in owned.weights.values())
    return {path for weight in weights for path in weight.recipe.sources()}


def _has_a_constraint(settings: Mapping[str, Any]) -> bool:
    return any(value for key, value in settings.items() if key.endswith("_constraint"))


def restore(model: Component, trace: Trace) -> list[str]:
    """Sets the recorded regularizers and constraints on the model's layers that have none yet.

    It also freezes the layers that lay in a frozen one, which froze them in Keras 2 whatever their
    own flag said. Returns a note on the constraints that found no place, if there are any.
    """
    if not trace.layers:  # Only a file with Keras's record of its layers has any of that.
        return []
    regularizers = _regularizers_by_weight(trace)
    frozen = {path for layer in trace.layers if not layer.trains for path in layer.weights}
    constrained: set[str] = set()
    for layer in model.walk():
        _restore_in_layer(layer, trace, regularizers)
        sources = _sources_of(layer)
        if sources and sources <= frozen:
            layer.settings["trainable"] = False
        if any(_has_a_constraint(part.settings) for part in layer.walk() if not layer.graph):
            constrained |= sources
    lost = [
        layer.name
        for layer in trace.layers
        if _has_a_constraint(layer.entry["config"]) and layer.weights - frozen
        if constrained.isdisjoint(layer.weights)
    ]
    if not lost:
        return []
    return [
        f"The constraint of {text.quoted(lost)} is left out, because its weight no longer lies in "
        "a layer of that kind. To train with it, port the class that holds it, and give that in "
        "`custom_objects`."
    ]
