"""Questions about Keras's built-in layers, answered from the table of their records."""

from __future__ import annotations

from .graph import Component
from .layer_record import LayerFacts, Settings
from .layer_table import LAYERS

_NO_FACTS = LayerFacts()
# Older releases of Keras 3 write this class under the name that it is exported by.
_OTHER_NAMES = {"GroupQueryAttention": "GroupedQueryAttention"}


def usual_name(class_name: str) -> str:
    return _OTHER_NAMES.get(class_name, class_name)


def of(class_name: str | None) -> LayerFacts:
    """The facts about a class. One that is not in the table has none."""
    return LAYERS.get(usual_name(class_name or ""), _NO_FACTS)


WITH_WEIGHTS = {name for name, facts in LAYERS.items() if facts.weights}
WITH_A_CELL = {name for name, facts in LAYERS.items() if facts.cell}
ATTENTION = {name for name, facts in LAYERS.items() if facts.projections}
LOOKUPS = {name for name, facts in LAYERS.items() if facts.is_lookup}
WRAPPERS = {name for name, facts in LAYERS.items() if facts.wraps}
MODELS = {"Sequential", "Functional", "Model"}
KNOWN_ROLES = {role for facts in LAYERS.values() for role in facts.roles} | {"kernel_scale"}
STATISTICS = {w.role for facts in LAYERS.values() for w in facts.weights if not w.trains}
# With these activations, each result depends on the whole last axis.
MIXING_ACTIVATIONS = ("softmax", "log_softmax", "sparsemax", "glu")
# The settings that decide which weights a layer has.
SWITCHES = ("use_bias", "scale", "center", "bias_axes", "renorm", "tie_weights")
# The classes that are recognised by a key or an automatic name: those that can hold weights or
# assets, and the commonest of the others. A saved plan lists the names that are not automatic, so
# a class that is added here could stop a released plan from fitting its files.
BUILT_IN_CLASSES = {
    *(*WITH_WEIGHTS, *WITH_A_CELL, *ATTENTION, *MODELS, *LOOKUPS, *WRAPPERS),
    *("Attention", "AdditiveAttention", "InputLayer", "Dropout", "Flatten", "Reshape", "Lambda"),
    *("Activation", "Add", "Concatenate", "Multiply", "ReLU", "Softmax", "Rescaling"),
}

_FLOAT8 = tuple(
    f"{tensor}_{part}"
    for tensor in ("inputs", "kernel", "outputs_grad")
    for part in ("scale", "amax_history")
)


def projections(class_name: str, settings: Settings) -> dict[str, str]:
    """{key: name} of the projections that an attention layer has."""
    listed = of(class_name).projections.items()
    return {key: name for key, name in listed if name != "gate" or settings.get("use_gate")}


def cell_with(gates: int) -> str | None:
    """The plain recurrent cell that has this many gates."""
    cells = ("LSTMCell", "GRUCell", "SimpleRNNCell")
    return next((cell for cell in cells if len(LAYERS[cell].gates) == gates), None)


def _quantization(settings: Settings) -> str:
    """Such as `int8`, or `int4/128` for blocks of 128. Empty for a float layer."""
    policy = settings.get("dtype")
    if isinstance(policy, Component):
        mode = policy.settings.get("mode")
        policy = f"{mode}_from_" if mode else policy.name
    return policy.partition("_from_")[0] if isinstance(policy, str) and "_from_" in policy else ""


def quantization_mode(settings: Settings) -> str | None:
    return _quantization(settings).partition("/")[0] or None


def configured_roles(class_name: str, settings: Settings) -> tuple[str, ...]:
    """The names of a layer's own weights, from its config. Empty where they are not known."""
    roles = tuple(weight.role for weight in of(class_name).weights if weight.exists(settings))
    wrapped = settings.get("layer")
    if roles and isinstance(wrapped, Component) and wrapped.class_name == "Embedding":
        return ("embeddings", *roles[1:])  # SpectralNormalization shares its layer's matrix.
    mode, _, block_size = _quantization(settings).partition("/")
    if not mode or roles[:1] not in (("kernel",), ("embeddings",)):
        return roles
    if mode == "float8":
        return (*roles, *_FLOAT8)
    if mode not in ("int8", "int4"):
        return ()
    has_blocks = block_size not in ("", "-1")
    if roles[0] == "kernel":
        return (*roles, "kernel_scale", *(("zero_point", "g_idx") if has_blocks else ()))
    found: list[str] = []
    for role in roles:
        found += [role, f"{role}_scale"]
        if has_blocks:
            found += [f"{role}_zero", "g_idx"] if role == "embeddings" else [f"{role}_zero"]
    return tuple(found)


def acts_in_training(layer: Component) -> bool:
    """Whether `training=True` changes what the layer, or a built-in one inside it, computes."""
    return any(of(part.class_name).acts_in_training(part.settings) for part in layer.walk())
