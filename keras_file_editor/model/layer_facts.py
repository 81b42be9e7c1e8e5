"""What is known about Keras's built-in layers without importing Keras.

tests/test_layer_facts.py holds these tables against the installed Keras.
"""

from collections.abc import Mapping
from typing import Any

_RANKS = ("1D", "2D", "3D")
_KERNEL_AND_BIAS = ("kernel", "bias")
_RECURRENT = ("kernel", "recurrent_kernel", "bias")

# Each class's own weights, in the order in which they are stored, with every option switched on.
ROLES: dict[str, tuple[str, ...]] = {
    "Dense": _KERNEL_AND_BIAS,
    "EinsumDense": _KERNEL_AND_BIAS,
    **{f"Conv{rank}": _KERNEL_AND_BIAS for rank in _RANKS},
    **{f"Conv{rank}Transpose": _KERNEL_AND_BIAS for rank in _RANKS},
    **{f"DepthwiseConv{rank}": _KERNEL_AND_BIAS for rank in _RANKS[:2]},
    **{f"SeparableConv{r}": ("depthwise_kernel", "pointwise_kernel", "bias") for r in _RANKS[:2]},
    "Embedding": ("embeddings",),
    "BatchNormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "LayerNormalization": ("gamma", "beta"),
    "GroupNormalization": ("gamma", "beta"),
    "RMSNormalization": ("scale",),
    "Normalization": ("mean", "variance", "count"),
    "PReLU": ("alpha",),
    "SpectralNormalization": ("kernel", "vector_u"),
    **dict.fromkeys(("LSTMCell", "GRUCell", "SimpleRNNCell", "ConvLSTMCell"), _RECURRENT),
}
KNOWN_ROLES = {role for roles in ROLES.values() for role in roles} | {"kernel_scale"}
OPTIONAL_ROLES = {"bias": "use_bias", "gamma": "scale", "beta": "center"}
STATISTICS = {"moving_mean", "moving_variance", "mean", "variance", "count", "vector_u"}
GATES = {"LSTMCell": 4, "GRUCell": 3, "ConvLSTMCell": 4}
CELLS = {
    **{name: f"{name}Cell" for name in ("LSTM", "GRU", "SimpleRNN")},
    **{f"ConvLSTM{rank}": "ConvLSTMCell" for rank in _RANKS},
}
MODELS = {"Sequential", "Functional", "Model"}
LOOKUPS = {"TextVectorization", "StringLookup", "IntegerLookup"}
# The sublayers of attention, in the order in which they are built.
ATTENTION = {
    "MultiHeadAttention": ("query_dense", "key_dense", "value_dense", "output_dense"),
    "GroupedQueryAttention": ("_query_dense", "_key_dense", "_value_dense", "_output_dense"),
}
WRAPPERS = {"TimeDistributed", "SpectralNormalization", "Bidirectional", "RNN", "StackedRNNCells"}
OPTIMIZERS = {
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion"),
    *("LossScaleOptimizer", "Muon", "Nadam", "RMSprop", "SGD"),
}
# The classes that can hold weights or assets, and the commonest of the others.
BUILT_IN_CLASSES = {
    *(*ROLES, *CELLS, *MODELS, *LOOKUPS, *ATTENTION, *WRAPPERS),
    *("Attention", "AdditiveAttention", "InputLayer", "Dropout", "Flatten", "Reshape", "Lambda"),
    *("Activation", "Add", "Concatenate", "Multiply", "ReLU", "Softmax", "Rescaling"),
}

_FLOAT8 = tuple(
    f"{tensor}_{part}"
    for tensor in ("inputs", "kernel", "outputs_grad")
    for part in ("scale", "amax_history")
)


def quantization_mode(options: Mapping[str, Any]) -> str | None:
    policy = options.get("dtype")
    if isinstance(policy, dict) and isinstance(policy.get("config"), dict):
        mode = policy["config"].get("mode")
        policy = f"{mode}_from_" if mode else policy["config"].get("name")
    if isinstance(policy, str) and "_from_" in policy:
        return policy.partition("_from_")[0].partition("/")[0]
    return None


def configured_roles(class_name: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of a layer's own weights, from its config. Empty where they are not known."""
    roles = ROLES.get(class_name, ())
    if class_name == "EinsumDense":
        options = {**options, "use_bias": options.get("bias_axes") is not None}
    elif options.get("rms_scaling"):
        options = {**options, "scale": True, "center": False}
    roles = tuple(role for role in roles if options.get(OPTIONAL_ROLES.get(role, ""), True))
    mode = quantization_mode(options)
    if mode is None or roles[:1] not in (("kernel",), ("embeddings",)):
        return roles
    if mode == "float8":
        return (*roles, *_FLOAT8)
    return (*roles, f"{roles[0]}_scale") if mode in ("int8", "int4") else ()
