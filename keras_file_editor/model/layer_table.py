"""One record for each of Keras's built-in layer classes, so that file work needs no Keras.

tests/model/test_layer_facts.py holds the weights against the installed Keras, and
tests/analysis/test_every_argument.py holds the settings against what the layers compute.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .layer_record import LayerFacts, Settings, WeightFacts

_RANKS = ("1D", "2D", "3D")


def _unless_off(setting: str) -> Callable[[Settings], Any]:
    return lambda settings: settings.get(setting, True)


def _if_any_is_on(*names: str) -> Callable[[Settings], Any]:
    return lambda settings: any(settings.get(name) for name in names)


def _always(settings: Settings) -> bool:
    return True


def _set_up(*weights: str) -> tuple[str, ...]:
    """The settings that say how these weights start, and how training treats them."""
    kinds = ("initializer", "regularizer", "constraint")
    return tuple(f"{weight}_{kind}" for weight in weights for kind in kinds)


def _statistics(*roles: str) -> tuple[WeightFacts, ...]:
    return tuple(WeightFacts(role, -1, trains=False) for role in roles)


# Layers with a kernel

_BIAS = WeightFacts("bias", exists=_unless_off("use_bias"))
# Keras saves a kernel with its LoRA factors merged into it, and loads the factors as zeros.
_LORA = ("lora_rank", "lora_alpha")


def _affine(*weights: WeightFacts, kernels: tuple[str, ...] = ("kernel",)) -> LayerFacts:
    return LayerFacts(
        weights,
        gates=("activation",),
        harmless_settings=(*_set_up(*kernels, "bias"), *_LORA),
        size_settings=("units", "filters", "use_bias", "bias_axes"),
        keeps_rank=True,
    )


_KERNEL = WeightFacts("kernel", -2, sizes={"units": -1, "filters": -1})
_CONVOLUTION = _affine(_KERNEL, _BIAS)
_DEPTHWISE = _affine(
    WeightFacts("kernel", -2), _BIAS._replace(input_axis=-1), kernels=("depthwise", "kernel")
)._replace(keeps_features=True)
_SEPARABLE = _affine(
    WeightFacts("depthwise_kernel", -2),
    WeightFacts("pointwise_kernel", -2, sizes={"filters": -1}),
    _BIAS,
    kernels=("depthwise", "pointwise", "kernel"),
)
_EMBEDDING = LayerFacts(
    (WeightFacts("embeddings", sizes={"input_dim": 0, "output_dim": 1}),),
    harmless_settings=(*_set_up("embeddings"), *_LORA, "input_length", "weights"),
    size_settings=("input_dim", "output_dim"),
    takes_ids=True,
    treats_steps_alike=True,
)

_WITH_KERNELS = {
    "Dense": _CONVOLUTION._replace(treats_steps_alike=True),
    "EinsumDense": _affine(
        WeightFacts("kernel"),
        WeightFacts("bias", exists=lambda settings: settings.get("bias_axes") is not None),
    )._replace(keeps_rank=False),
    **{f"Conv{rank}": _CONVOLUTION for rank in _RANKS},
    **{
        f"Conv{rank}Transpose": _affine(WeightFacts("kernel", -1, sizes={"filters": -2}), _BIAS)
        for rank in _RANKS
    },
    **{f"DepthwiseConv{rank}": _DEPTHWISE for rank in _RANKS[:2]},
    **{f"SeparableConv{rank}": _SEPARABLE for rank in _RANKS[:2]},
    "Embedding": _EMBEDDING,
    "ReversibleEmbedding": _EMBEDDING._replace(
        weights=(
            WeightFacts("embeddings"),
            WeightFacts("reverse_embeddings", exists=lambda s: not s.get("tie_weights", True)),
        )
    ),
}

# Normalization

_GAMMA = WeightFacts("gamma", -1, lambda s: s.get("scale", True) or s.get("rms_scaling"))
_BETA = WeightFacts("beta", -1, lambda s: s.get("center", True) and not s.get("rms_scaling"))
_RENORM = _statistics("moving_stddev", "renorm_mean", "renorm_stddev")
_SCALES_AND_SHIFTS = LayerFacts(
    (_GAMMA, _BETA),
    harmless_settings=_set_up("gamma", "beta"),
    size_settings=("center", "scale"),
    keeps_rank=True,
)

_NORMALIZATIONS = {
    "BatchNormalization": _SCALES_AND_SHIFTS._replace(
        weights=(
            _GAMMA,
            _BETA,
            *_statistics("moving_mean", "moving_variance"),
            *(weight._replace(exists=_if_any_is_on("renorm")) for weight in _RENORM),
        ),
        harmless_settings=(
            *_set_up("gamma", "beta"),
            *("moving_mean_initializer", "moving_variance_initializer"),
            # These say how the statistics are updated, and no call reads its own update.
            *("momentum", "renorm_momentum", "synchronized"),
        ),
        training_settings=("renorm", "renorm_clipping"),
        acts_in_training=_unless_off("trainable"),  # A frozen one keeps to its moving statistics.
        works_along_axis=True,
        keeps_features=True,
    ),
    "LayerNormalization": _SCALES_AND_SHIFTS._replace(works_along_axis=True, keeps_features=True),
    "GroupNormalization": _SCALES_AND_SHIFTS,
    "RMSNormalization": LayerFacts(
        (WeightFacts("scale", -1),), works_along_axis=True, keeps_features=True, keeps_rank=True
    ),
    "Normalization": LayerFacts(
        tuple(
            weight._replace(exists=lambda settings: settings.get("mean") is None)
            for weight in (*_statistics("mean", "variance"), WeightFacts("count", trains=False))
        ),
        preprocesses=True,
        keeps_rank=True,
    ),
    "PReLU": LayerFacts(
        (WeightFacts("alpha", -1),),
        harmless_settings=_set_up("alpha"),
        keeps_features=True,
        keeps_rank=True,
    ),
    "SpectralNormalization": LayerFacts(
        (WeightFacts("kernel"), WeightFacts("vector_u", trains=False)),
        wraps="layer",
        training_settings=("power_iterations",),
        acts_in_training=_always,
    ),
    "UnitNormalization": LayerFacts(works_along_axis=True, keeps_rank=True),
}

# Recurrent layers and attention

_PLAIN, _GATE = "activation", "recurrent_activation"
_CELL = LayerFacts(
    (_KERNEL, WeightFacts("recurrent_kernel"), _BIAS),
    harmless_settings=(
        *_set_up("kernel", "recurrent", "bias"),
        "unit_forget_bias",
        *("implementation", "use_cudnn", "unroll"),  # These pick among equal implementations.
    ),
    size_settings=("units", "filters", "use_bias"),
    training_settings=("dropout", "recurrent_dropout", "seed"),
    acts_in_training=_if_any_is_on("dropout", "recurrent_dropout"),
)
_LSTM_CELL = _CELL._replace(gates=(_GATE, _GATE, _PLAIN, _GATE))
_RECURRENT = _CELL._replace(weights=(), is_recurrent=True, reads_mask=True)


def _headed_attention(prefix: str) -> LayerFacts:
    keys = f"{prefix}query", f"{prefix}key", "_gate", f"{prefix}value", f"{prefix}output"
    names = "query", "key", "gate", "value", "attention_output"
    return LayerFacts(
        projections={f"{key}_dense": name for key, name in zip(keys, names)},
        harmless_settings=(
            *_set_up("kernel", "bias"),
            *("flash_attention", "query_shape", "key_shape", "value_shape"),
        ),
        size_settings=("use_bias",),
        training_settings=("dropout", "seed"),
        acts_in_training=_if_any_is_on("dropout"),
        keeps_rank=True,
        reads_mask=True,
    )


_DOT_ATTENTION = LayerFacts(
    training_settings=("dropout", "seed"),
    acts_in_training=_if_any_is_on("dropout"),
    keeps_rank=True,
    reads_mask=True,
)

_FOR_SEQUENCES = {
    "LSTMCell": _LSTM_CELL,
    "GRUCell": _CELL._replace(gates=(_GATE, _GATE, _PLAIN)),
    "SimpleRNNCell": _CELL._replace(gates=(_PLAIN,)),
    "ConvLSTMCell": _LSTM_CELL,
    **{name: _RECURRENT._replace(cell=f"{name}Cell") for name in ("LSTM", "GRU", "SimpleRNN")},
    **{f"ConvLSTM{rank}": _RECURRENT._replace(cell="ConvLSTMCell") for rank in _RANKS},
    "RNN": LayerFacts(
        wraps="cell", harmless_settings=("unroll",), is_recurrent=True, reads_mask=True
    ),
    "StackedRNNCells": LayerFacts(wraps="cells"),
    "Bidirectional": LayerFacts(
        directions=("forward_layer", "backward_layer"),
        wraps="layer",
        is_recurrent=True,
        packs_features=True,
        reads_mask=True,
    ),
    "TimeDistributed": LayerFacts(wraps="layer"),
    "MultiHeadAttention": _headed_attention(""),
    "GroupedQueryAttention": _headed_attention("_"),
    "Attention": _DOT_ATTENTION,
    "AdditiveAttention": _DOT_ATTENTION,
}

# Layers that only act in training

_NOISE = LayerFacts(
    training_settings=("rate", "stddev", "noise_shape", "seed", "data_format"),
    acts_in_training=_if_any_is_on("rate", "stddev"),
    outside_training="returns its input",
    keeps_rank=True,
)
_AUGMENTATION = LayerFacts(
    acts_in_training=_always, outside_training="casts its input", preprocesses=True, keeps_rank=True
)
# AutoContrast and ContrastLimitedAdaptiveHistogramEqualization are not here: they always act.
_AUGMENTATIONS = """
    AugMix CutMix Equalization MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective RandomPosterization
    RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom
    Solarization
""".split()

_FOR_TRAINING = {
    **dict.fromkeys(("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"), _NOISE),
    **{f"SpatialDropout{rank}": _NOISE for rank in _RANKS},
    **dict.fromkeys(_AUGMENTATIONS, _AUGMENTATION),
    "ActivityRegularization": LayerFacts(
        harmless_settings=("l1", "l2"), outside_training="returns its input"
    ),
    "Identity": LayerFacts(outside_training="returns its input"),
    "RandomCrop": LayerFacts(  # Outside training it crops the centre.
        training_settings=("seed",), acts_in_training=_always, preprocesses=True, keeps_rank=True
    ),
}

# Layers without weights

_MERGE = LayerFacts(is_merge=True, is_elementwise=True, is_commutative=True, keeps_rank=True)
_ELEMENTWISE = LayerFacts(is_elementwise=True, keeps_rank=True)
_SPATIAL = LayerFacts(is_spatial=True, keeps_rank=True)
_POOLINGS = ("Max", "Average", "AdaptiveMax", "AdaptiveAverage", "GlobalMax", "GlobalAverage")

_WITHOUT_WEIGHTS = {
    **dict.fromkeys(("Add", "Average"), _MERGE),
    # From Keras 3.4 on, these three change the values at masked steps.
    **dict.fromkeys(("Multiply", "Maximum", "Minimum"), _MERGE._replace(reads_mask=True)),
    "Subtract": _MERGE._replace(is_commutative=False),
    "Concatenate": LayerFacts(
        is_merge=True, works_along_axis=True, packs_features=True, keeps_rank=True
    ),
    **dict.fromkeys(("Activation", "ReLU", "LeakyReLU", "ELU"), _ELEMENTWISE),
    "Rescaling": _ELEMENTWISE._replace(preprocesses=True),
    "Softmax": LayerFacts(works_along_axis=True, keeps_rank=True, reads_mask=True),
    **{f"{kind}Pooling{rank}": _SPATIAL for kind in _POOLINGS for rank in _RANKS},
    "GlobalAveragePooling1D": _SPATIAL._replace(reads_mask=True),
    **{
        f"{kind}{rank}": _SPATIAL
        for kind in ("ZeroPadding", "Cropping", "UpSampling")
        for rank in _RANKS
    },
    **dict.fromkeys(("Resizing", "CenterCrop"), _SPATIAL._replace(preprocesses=True)),
    "RepeatVector": _SPATIAL,
    **dict.fromkeys(("Flatten", "Reshape"), LayerFacts(packs_features=True)),
    "Masking": LayerFacts(keeps_rank=True),
    # Its function gets `mask` and `training` if it has those parameters.
    "Lambda": LayerFacts(harmless_settings=("output_shape",), reads_mask=True),
}

# Layers that encode categories. `sparse` says how the same values are stored.

_LOOKUP = LayerFacts(
    harmless_settings=("sparse", "vocabulary_size", "has_input_vocabulary"),
    is_lookup=True,
    takes_ids=True,
    chooses_its_dtype=True,
)
_HASHING = LayerFacts(harmless_settings=("sparse",), takes_ids=True, chooses_its_dtype=True)

_ENCODERS = {
    **dict.fromkeys(("TextVectorization", "StringLookup", "IntegerLookup"), _LOOKUP),
    **dict.fromkeys(("Hashing", "HashedCrossing"), _HASHING),
    "Discretization": LayerFacts(
        harmless_settings=("sparse", "epsilon"), takes_ids=True, chooses_its_dtype=True
    ),
    "CategoryEncoding": LayerFacts(
        harmless_settings=("sparse",), takes_ids=True, preprocesses=True
    ),
}

_OTHERS = {
    "TernaryDense": LayerFacts(
        harmless_settings=_set_up("kernel", "bias"), size_settings=("units", "use_bias")
    ),
    # These two are private to `keras.applications`.
    "LayerScale": LayerFacts(harmless_settings=("init_values",), keeps_rank=True),
    "StochasticDepth": LayerFacts(
        training_settings=("drop_path_rate",),
        acts_in_training=_if_any_is_on("drop_path_rate"),
        keeps_rank=True,
    ),
}

LAYERS: dict[str, LayerFacts] = {
    **_WITH_KERNELS,
    **_NORMALIZATIONS,
    **_FOR_SEQUENCES,
    **_FOR_TRAINING,
    **_WITHOUT_WEIGHTS,
    **_ENCODERS,
    **_OTHERS,
}
