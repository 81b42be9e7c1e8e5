"""What is known about Keras's built-in layers, as data, so that file work needs no Keras.

tests/model/test_layer_facts.py holds this table against the installed Keras.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .graph import Component

Settings = Mapping[str, Any]


class WeightFacts(NamedTuple):
    """
    Attributes:
        role: Its name in Keras, such as `kernel`.
        input_axis: The axis that has an entry for each feature of the layer's input, if one has.
        exists: Says from the layer's settings whether the layer has it.
        trains: False for a statistic.
    """

    role: str
    input_axis: int | None = None
    exists: Callable[[Settings], Any] = lambda settings: True
    trains: bool = True


class LayerFacts(NamedTuple):
    """
    Attributes:
        weights: Its own, in the order in which they are stored.
        gates: For each equal block of its weights' last axis, the setting that activates it.
        cell: The class of the cell that holds a recurrent layer's weights.
        projections: {key: name} of attention's EinsumDense layers, in the order they are built.
        keeps_features: Whether each output feature is made from the same input feature alone.
    """

    weights: tuple[WeightFacts, ...] = ()
    gates: tuple[str, ...] = ()
    cell: str | None = None
    projections: Mapping[str, str] = {}
    keeps_features: bool = False

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(weight.role for weight in self.weights)


def _unless_off(setting: str) -> Callable[[Settings], Any]:
    return lambda settings: settings.get(setting, True)


def _if_on(setting: str) -> Callable[[Settings], Any]:
    return lambda settings: settings.get(setting)


_RANKS = ("1D", "2D", "3D")
_BIAS = WeightFacts("bias", exists=_unless_off("use_bias"))
_GAMMA = WeightFacts("gamma", -1, lambda s: s.get("scale", True) or s.get("rms_scaling"))
_BETA = WeightFacts("beta", -1, lambda s: s.get("center", True) and not s.get("rms_scaling"))
_RECURRENT = (WeightFacts("kernel", -2), WeightFacts("recurrent_kernel"), _BIAS)
_PLAIN, _GATE = "activation", "recurrent_activation"
_LSTM_GATES = (_GATE, _GATE, _PLAIN, _GATE)
_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")


def _affine(*kernels: WeightFacts) -> LayerFacts:
    return LayerFacts((*kernels, _BIAS), (_PLAIN,))


def _statistics(*roles: str) -> tuple[WeightFacts, ...]:
    return tuple(WeightFacts(role, -1, trains=False) for role in roles)


def _attention(prefix: str) -> LayerFacts:
    keys = f"{prefix}query", f"{prefix}key", "_gate", f"{prefix}value", f"{prefix}output"
    names = "query", "key", "gate", "value", "attention_output"
    return LayerFacts(projections={f"{key}_dense": name for key, name in zip(keys, names)})


LAYERS: dict[str, LayerFacts] = {
    "Dense": _affine(WeightFacts("kernel", -2)),
    "EinsumDense": LayerFacts(
        (
            WeightFacts("kernel"),
            WeightFacts("bias", exists=lambda s: s.get("bias_axes") is not None),
        ),
        (_PLAIN,),
    ),
    **{f"Conv{rank}": _affine(WeightFacts("kernel", -2)) for rank in _RANKS},
    **{f"Conv{rank}Transpose": _affine(WeightFacts("kernel", -1)) for rank in _RANKS},
    **{
        f"DepthwiseConv{rank}": LayerFacts(
            (WeightFacts("kernel", -2), _BIAS._replace(input_axis=-1)),
            (_PLAIN,),
            keeps_features=True,
        )
        for rank in _RANKS[:2]
    },
    **{
        f"SeparableConv{rank}": _affine(
            WeightFacts("depthwise_kernel", -2), WeightFacts("pointwise_kernel", -2)
        )
        for rank in _RANKS[:2]
    },
    "Embedding": LayerFacts((WeightFacts("embeddings"),)),
    "ReversibleEmbedding": LayerFacts(
        (
            WeightFacts("embeddings"),
            WeightFacts("reverse_embeddings", exists=lambda s: not s.get("tie_weights", True)),
        )
    ),
    "BatchNormalization": LayerFacts(
        (
            *(_GAMMA, _BETA, *_statistics("moving_mean", "moving_variance")),
            *(weight._replace(exists=_if_on("renorm")) for weight in _statistics(*_RENORM)),
        ),
        keeps_features=True,
    ),
    "LayerNormalization": LayerFacts((_GAMMA, _BETA), keeps_features=True),
    "GroupNormalization": LayerFacts((_GAMMA, _BETA)),
    "RMSNormalization": LayerFacts((WeightFacts("scale", -1),), keeps_features=True),
    "Normalization": LayerFacts(
        tuple(
            weight._replace(exists=lambda s: s.get("mean") is None)
            for weight in (*_statistics("mean", "variance"), WeightFacts("count", trains=False))
        )
    ),
    "PReLU": LayerFacts((WeightFacts("alpha", -1),), keeps_features=True),
    "SpectralNormalization": LayerFacts(
        (WeightFacts("kernel"), WeightFacts("vector_u", trains=False))
    ),
    "LSTMCell": LayerFacts(_RECURRENT, _LSTM_GATES),
    "GRUCell": LayerFacts(_RECURRENT, (_GATE, _GATE, _PLAIN)),
    "SimpleRNNCell": LayerFacts(_RECURRENT, (_PLAIN,)),
    "ConvLSTMCell": LayerFacts(_RECURRENT, _LSTM_GATES),
    **{name: LayerFacts(cell=f"{name}Cell") for name in ("LSTM", "GRU", "SimpleRNN")},
    **{f"ConvLSTM{rank}": LayerFacts(cell="ConvLSTMCell") for rank in _RANKS},
    "MultiHeadAttention": _attention(""),
    "GroupedQueryAttention": _attention("_"),
}


def of(class_name: str | None) -> LayerFacts:
    """The facts about a class. One that is not in the table has none."""
    return LAYERS.get(class_name or "") or LayerFacts()


WITH_WEIGHTS = {name for name, facts in LAYERS.items() if facts.weights}
RECURRENT = {name for name, facts in LAYERS.items() if facts.cell}
ATTENTION = {name for name, facts in LAYERS.items() if facts.projections}
KNOWN_ROLES = {role for facts in LAYERS.values() for role in facts.roles} | {"kernel_scale"}
STATISTICS = {w.role for facts in LAYERS.values() for w in facts.weights if not w.trains}
# The settings that decide which weights a layer has.
SWITCHES = ("use_bias", "scale", "center", "bias_axes", "renorm", "tie_weights")
MODELS = {"Sequential", "Functional", "Model"}
LOOKUPS = {"TextVectorization", "StringLookup", "IntegerLookup"}
WRAPPERS = {"TimeDistributed", "SpectralNormalization", "Bidirectional", "RNN", "StackedRNNCells"}
# The classes that can hold weights or assets, and the commonest of the others.
BUILT_IN_CLASSES = {
    *(*LAYERS, *MODELS, *LOOKUPS, *WRAPPERS),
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
