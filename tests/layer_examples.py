"""A small call of each built-in layer, and another value for each argument that one takes."""

import inspect
import re
from typing import NamedTuple

import keras
import numpy as np
from keras import layers as L
from keras import ops


class Example(NamedTuple):
    """`shapes` has one entry for each input. All sizes are 4, so that many changes still load."""

    shapes: list
    settings: dict = {}
    dtype: str = "float32"
    other_values: dict = {}


SEQUENCE, IMAGE = (4, 4), (8, 8, 3)
WORDS = ["a", "b", "c", "d"]
# These wrap code or files, are base classes, or take no tensors.
NOT_SWEPT = """
    FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper Layer Wrapper InputLayer MaxNumBoundingBoxes
""".split()
CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell", "StackedRNNCells")


def seeded_dropout_cell():
    return L.GRUCell(4, dropout=0.5, seed=1)


EXAMPLES = {
    "Activation": Example([SEQUENCE], {"activation": "tanh"}),
    **dict.fromkeys(
        ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"),
        Example([SEQUENCE] * 2),
    ),
    **dict.fromkeys(("Attention", "AdditiveAttention"), Example([SEQUENCE] * 2)),
    "Bidirectional": Example(
        [SEQUENCE],
        {"layer": lambda: L.GRU(4)},
        other_values={"layer": lambda: L.GRU(4, activation="relu")},
    ),
    "CategoryEncoding": Example([(4,)], {"num_tokens": 4}, "int32"),
    "Discretization": Example([(4,)], {"bin_boundaries": [0.0, 0.5]}),
    "Dot": Example([SEQUENCE] * 2, {"axes": 1}),
    "EinsumDense": Example([SEQUENCE], {"equation": "abc,cd->abd", "output_shape": (4, 4)}),
    "Embedding": Example([(4,)], {"input_dim": 4, "output_dim": 4}, "int32"),
    "ReversibleEmbedding": Example([(4,)], {"input_dim": 4, "output_dim": 4}, "int32"),
    "GroupNormalization": Example([SEQUENCE], {"groups": 1}),
    "GroupedQueryAttention": Example(
        [SEQUENCE] * 2, {"head_dim": 4, "num_query_heads": 4, "num_key_value_heads": 4}
    ),
    "HashedCrossing": Example([(1,)] * 2, {"num_bins": 4}, "int32"),
    "Hashing": Example([(4,)], {"num_bins": 4}, "int32", {"mask_value": 1}),
    "IntegerLookup": Example(
        [(4,)],
        {"vocabulary": [1, 2]},
        "int32",
        {"vocabulary": [2, 1], "mask_token": 0, "oov_token": -2},
    ),
    "Lambda": Example([SEQUENCE], {"function": lambda: ops.sin}),
    "MelSpectrogram": Example([(64,)], {"fft_length": 16, "sequence_stride": 8, "num_mel_bins": 4}),
    "MultiHeadAttention": Example([SEQUENCE] * 2, {"num_heads": 4, "key_dim": 4}),
    "Normalization": Example([SEQUENCE], {"mean": 0.5, "variance": 2.0}),
    "Permute": Example([SEQUENCE], {"dims": (1, 2)}),
    "Pipeline": Example([SEQUENCE], {"layers": lambda: [L.Rescaling(2.0)]}),
    "RNN": Example([SEQUENCE], {"cell": seeded_dropout_cell}),
    "RandomCrop": Example([IMAGE], {"height": 4, "width": 4}),
    "RandomPosterization": Example([IMAGE], {"factor": 4}, other_values={"factor": 2}),
    "RepeatVector": Example([(4,)], {"n": 2}),
    "Equalization": Example([(4, 4, 1)], {"bins": 4, "value_range": (-3, 3)}),
    "Softmax": Example([(4,)]),
    "Reshape": Example([SEQUENCE], {"target_shape": (2, 8)}),
    "Rescaling": Example([SEQUENCE], {"scale": 2.0}, other_values={"scale": 3.0}),
    "STFTSpectrogram": Example([(32, 1)], {"frame_length": 8}, other_values={"mode": "real"}),
    "SpectralNormalization": Example([SEQUENCE], {"layer": lambda: L.Dense(4)}),
    "StackedRNNCells": Example([SEQUENCE], {"cells": lambda: [seeded_dropout_cell()]}),
    "StringLookup": Example([(4,)], {"vocabulary": WORDS}, "string"),
    "TextVectorization": Example([(1,)], {"vocabulary": WORDS}, "string"),
    "TimeDistributed": Example([SEQUENCE], {"layer": lambda: L.Dense(4)}),
}
# For the other classes, the values of the arguments that have no default.
REQUIRED = {
    **dict.fromkeys(("units", "filters", "height", "width"), 4),
    **dict.fromkeys(("kernel_size", "pool_size", "output_size", "n"), 2),
    **dict.fromkeys(("rate", "stddev", "factor", "height_factor", "width_factor"), 0.5),
}


def first_feature_is_positive(x):
    return ops.greater(ops.reshape(x, (-1, 4, int(np.prod(x.shape[2:]))))[:, :, 0], 0)


# For each argument, values to try in turn until the layer takes one that is not the example's.
# A new argument needs an entry here, and then the sweep shows whether its layer's record is right.
OTHER_VALUES = {
    name: values
    for names, values in [
        (
            """all_ops antialias autocast center crop_to_aspect_ratio expand_dims go_backwards
            invert keepdims mask_zero normalize pad_to_aspect_ratio pad_to_max_tokens periodic
            power_to_db ragged renorm reset_after return_sequences return_state rms_scaling sparse
            stateful synchronized tie_weights trainable unit_forget_bias unroll use_bias use_cudnn
            use_gate use_scale zero_output_for_mask flash_attention return_attention_scores
            use_causal_mask reverse""",
            [False, True],
        ),
        (
            """chain_depth depth_multiplier dilation_rate filters frame_step groups head_dim height
            key_dim lora_alpha lora_rank n num_bins num_chains num_heads num_key_value_heads
            num_oov_indices num_ops num_query_heads output_dim output_sequence_length salt seed
            sliding_window strides units value_dim width ngrams axes size
            power_iterations""",
            [2, 3],
        ),
        (
            """bins fft_length frame_length input_dim kernel_size max_tokens num_mel_bins num_tokens
            output_size pool_size sequence_length sequence_stride output_padding""",
            [3, 5, 32, 1],
        ),
        (
            """addition_factor alpha brightness_factor clip_limit contrast_factor dropout epsilon
            factor fill_value height_factor hue_factor l1 l2 logit_soft_cap mag_exp mask_value
            max_value mean min_power momentum negative_slope rate recurrent_dropout ref_power
            renorm_momentum saturation_factor sigma stddev threshold threshold_factor top_db
            variance width_factor x_factor y_factor""",
            [0.25],
        ),
        ("scale", [False, 0.25]),
        ("offset", [0.25, (0.4, 0.6)]),
        ("activation recurrent_activation", ["relu"]),
        ("axis attention_axes", [1, 2]),
        ("backward_layer", [lambda: L.GRU(4, go_backwards=True, activation="relu")]),
        ("bias_axes", ["d"]),
        ("bin_boundaries", [[0.0, 1.0]]),
        ("bounding_box_format", ["xyxy"]),
        ("cell", [lambda: L.GRUCell(4, dropout=0.25, seed=1)]),
        ("cells", [lambda: [L.GRUCell(4, activation="relu")]]),
        ("cropping", [1, 0, (0, 1), ((0, 1),) * 3]),
        ("data_format", ["channels_first"]),
        ("dims", [(2, 1)]),
        ("dtype reverse_dtype", ["bfloat16"]),
        ("encoding", ["latin-1"]),
        ("equation", ["abc,dc->abd"]),
        ("fill_mode", ["nearest"]),
        ("function", [lambda: ops.cos]),
        ("arguments", [{}]),
        ("idf_weights", [[1.0, 2.0]]),
        ("interpolation", ["nearest", "bilinear"]),
        ("layer", [lambda: L.Dense(4, "relu")]),
        ("layers", [lambda: [L.Rescaling(3.0)]]),
        ("mask_token oov_token", ["x"]),
        ("max_freq min_freq sampling_rate", [4000]),
        ("merge_mode", ["sum"]),
        ("mode", ["vertical"]),
        ("name", ["another_name"]),
        ("noise_shape", [(1, 1, 4)]),
        ("oov_method", ["farmhash"]),
        ("output_mode", ["count", "one_hot"]),
        ("output_shape", [(4, 4), (4,)]),
        ("padding", ["same", 2]),
        ("quantization_config", [lambda: keras.quantizers.Int8QuantizationConfig()]),
        ("renorm_clipping", [{"rmax": 1.0}]),
        ("scaling", ["spectrum"]),
        ("score_mode", ["concat"]),
        ("shared_axes", [[1]]),
        ("split", ["character"]),
        ("standardize", ["lower"]),
        ("target_shape", [(8, 2)]),
        ("tile_grid_size", [(2, 2)]),
        ("value_range", [(0, 1)]),
        ("vocabulary", [WORDS[::-1]]),
        ("vocabulary_dtype", ["int32"]),
        ("weights", [[np.ones((4, 4), "float32")]]),
        ("window", ["hamming"]),
    ]
    for name in names.split()
}
SET_UP = {"_initializer": "random_normal", "_regularizer": "l2", "_constraint": "non_neg"}
# The arguments of a call that are tensors, each made from the layer's first input.
TENSOR_ARGUMENTS = {
    **dict.fromkeys(("mask", "query_mask", "value_mask", "key_mask"), first_feature_is_positive),
    "attention_mask": lambda x: ops.greater(x, 0),
    "key": ops.square,
    "initial_state": lambda x: x[:, 0],
    "count_weights": lambda x: ops.cast(x, "float32"),
}


def layer_classes():
    found = (kind for kind in vars(L).values() if inspect.isclass(kind))
    layers = {kind.__name__: kind for kind in found if issubclass(kind, keras.Layer)}
    return {name: layers[name] for name in sorted(layers) if name not in NOT_SWEPT}


def named_parameters(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def constructor_arguments(kind):
    return list({**named_parameters(kind.__init__), "trainable": None, "dtype": None})


def call_arguments(kind):
    names = list(named_parameters(kind.call))[1:]
    return [name for name in names if name not in ("training", "value", "states")]


def other_values(kind, argument):
    """Raises a KeyError for an argument that nobody has judged."""
    own = EXAMPLES.get(kind.__name__, Example([])).other_values
    if argument in own:
        return [own[argument]]
    for ending, value in SET_UP.items():
        if argument.endswith(ending):
            return [value]
    if argument == "mask":  # Lambda's constructor takes a function for it.
        return []
    return OTHER_VALUES[argument]


def example_of(kind):
    name, parameters = kind.__name__, named_parameters(kind.__init__)
    seed = {"seed": 1} if "seed" in parameters else {}
    if name in EXAMPLES:
        return EXAMPLES[name]._replace(settings=EXAMPLES[name].settings | seed)
    required = {key: REQUIRED[key] for key, p in parameters.items() if p.default is p.empty}
    shape = SEQUENCE
    if rank := re.search(r"([123])D", name):
        shape = (4,) * (int(rank[1]) + 1 + name.startswith("ConvLSTM"))
    elif "image_preprocessing" in kind.__module__:
        shape = IMAGE
    return Example([shape], required | seed)
