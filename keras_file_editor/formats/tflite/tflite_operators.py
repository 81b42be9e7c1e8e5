"""TFLite's operators as the TensorFlow operations that they stand for.

From there on they go through the same patterns and handlers as a SavedModel's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ...base.errors import KerasFileError
from ...model import elementwise
from ...model.trace import Port, Subgraph
from .tflite_stepwise import LIST_OPERATORS

_ACTIVATIONS = {1: "Relu", 3: "Relu6", 4: "Tanh"}
_RELU_N1_TO_1 = 2


class Operator(Protocol):
    """One operator of the model, and the means to write down what it computes."""

    options: Any

    @property
    def inputs(self) -> list[Port]: ...

    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> Port:
        """Add an operation. An input that is no port is a constant."""

    def kernel(self, number: int, axes: tuple[int, ...], shape: Any = None) -> Port:
        """That input, with its axes in this order, and then in this shape."""

    def optional(self, number: int) -> Port | None: ...

    def subgraph(self, number: int) -> Subgraph: ...


Lowering = Callable[[Operator], Port]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _activated(op: Operator, result: Port) -> Port:
    code = getattr(op.options, "fusedActivationFunction", 0)
    if code == _RELU_N1_TO_1:
        return op.emit("ClipByValue", result, -1.0, 1.0)
    return op.emit(_ACTIVATIONS[code], result) if code else result


# {TFLite's operator: TensorFlow's}. TensorFlow has no HardSwish, Gelu or PRelu, but we do.
_OPERATIONS = {
    **{each.tflite: each.tensorflow for each in elementwise.BY_NAME.values() if each.tflite},
    **{
        name: name.title().replace("_", "")
        for name in (
            *("ADD_N", "ARG_MAX", "ARG_MIN", "BROADCAST_TO", "CAST", "CUMSUM", "DEPTH_TO_SPACE"),
            *("EXPAND_DIMS", "FILL", "GATHER_ND", "GELU", "LEAKY_RELU", "LOG_SOFTMAX", "MEAN"),
            *("ONE_HOT", "PACK", "PAD", "RANGE", "RANK", "RESIZE_BILINEAR", "REVERSE_V2", "SELECT"),
            *("RESIZE_NEAREST_NEIGHBOR", "SELECT_V2", "SHAPE", "SLICE", "SPACE_TO_DEPTH", "SPLIT"),
            *("SPLIT_V", "SQUARED_DIFFERENCE", "SQUEEZE", "STRIDED_SLICE", "SUM", "TILE"),
            *("TRANSPOSE", "UNPACK", "ZEROS_LIKE", "BROADCAST_ARGS", "REVERSE_SEQUENCE"),
            *("COMPLEX_ABS", "REAL", "IMAG"),
        )
    },
    **{f"REDUCE_{name.upper()}": name for name in ("Max", "Min", "Prod", "Any", "All")},
    "BATCH_MATMUL": "BatchMatMulV2",
    "DEQUANTIZE": "Identity",
    "LOCAL_RESPONSE_NORMALIZATION": "LRN",
    "PADV2": "PadV2",
    "PRELU": "PRelu",
    "QUANTIZE": "Identity",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "RFFT2D": "RFFT2D",
    "TOPK_V2": "TopKV2",
    **{name: name.removeprefix("Flex") for name in LIST_OPERATORS},
}
# {TFLite's option: TensorFlow's attribute}. An operator has those that its options have.
_ATTRIBUTES = {
    **{name: name for name in ("alpha", "approximate", "axis", "beta", "bias", "num")},
    **{name: name for name in ("exclusive", "reverse")},
    **{f"{name}Mask": f"{name}_mask" for name in ("begin", "end", "ellipsis")},
    "adjX": "adj_x",
    "adjY": "adj_y",
    "alignCorners": "align_corners",
    "batchDim": "batch_dim",
    "seqDim": "seq_dim",
    "blockSize": "block_size",
    "halfPixelCenters": "half_pixel_centers",
    "keepDims": "keep_dims",
    "newAxisMask": "new_axis_mask",
    "radius": "depth_radius",
    "shrinkAxisMask": "shrink_axis_mask",
    "squeezeDims": "squeeze_dims",
}


def _plain(op_type: str, op: Operator) -> Port:
    attributes = {
        attribute: np.asarray(getattr(op.options, option)).tolist()
        for option, attribute in _ATTRIBUTES.items()
        if hasattr(op.options, option)
    }
    return _activated(op, op.emit(op_type, *op.inputs, **attributes))


LOWERINGS |= {name: functools.partial(_plain, op_type) for name, op_type in _OPERATIONS.items()}


@lowers("RESHAPE")
def _reshape(op: Operator) -> Port:
    return op.emit("Reshape", op.inputs[0], op.optional(1) or op.options.newShape)


@lowers("CONCATENATION")
def _concatenate(op: Operator) -> Port:
    return _activated(op, op.emit("ConcatV2", *op.inputs, op.options.axis))


@lowers("GATHER")
def _gather(op: Operator) -> Port:
    return op.emit("GatherV2", *op.inputs, op.options.axis, batch_dims=op.options.batchDims)


@lowers("EMBEDDING_LOOKUP")
def _embedding_lookup(op: Operator) -> Port:
    return op.emit("GatherV2", op.inputs[1], op.inputs[0], 0)


@lowers("SOFTMAX")
def _softmax(op: Operator) -> Port:
    (x,) = op.inputs
    return op.emit("Softmax", x if op.options.beta == 1 else op.emit("Mul", x, op.options.beta))


@lowers("MIRROR_PAD")
def _mirror_pad(op: Operator) -> Port:
    return op.emit("MirrorPad", *op.inputs, mode=("REFLECT", "SYMMETRIC")[op.options.mode])


@lowers("RELU_N1_TO_1")
def _clip_to_one(op: Operator) -> Port:
    return op.emit("ClipByValue", *op.inputs, -1.0, 1.0)


@lowers("RELU_0_TO_1")
def _clip_to_a_share(op: Operator) -> Port:
    return op.emit("ClipByValue", *op.inputs, 0.0, 1.0)


@lowers("L2_NORMALIZATION")
def _l2_normalize(op: Operator) -> Port:
    (x,) = op.inputs
    squares = op.emit("Sum", op.emit("Square", x), -1, keep_dims=True)
    return _activated(op, op.emit("Mul", x, op.emit("Rsqrt", op.emit("Maximum", squares, 1e-12))))


def _biased(op: Operator, result: Port, number: int) -> Port:
    bias = op.optional(number)
    return _activated(op, op.emit("BiasAdd", result, bias) if bias else result)


def _shape(port: Port) -> tuple[Any, ...]:
    if port.shape is None:
        raise KerasFileError("it does not say how many axes one of its tensors has.")
    return port.shape


@lowers("FULLY_CONNECTED")
def _dense(op: Operator) -> Port:
    x, width = op.inputs[0], _shape(op.inputs[1])[1]
    if op.options.weightsFormat:
        raise KerasFileError("one of its kernels is shuffled for a particular processor.")
    if not op.options.keepNumDims and _shape(x)[1:] != (width,):
        x = op.emit("Reshape", x, [-1, width])
    return _biased(op, op.emit("BatchMatMulV2", x, op.kernel(1, (1, 0))), 2)


def _window(options: Any) -> dict[str, Any]:
    rates = (getattr(options, f"dilation{axis}Factor", 1) for axis in "HW")
    return {
        "strides": [1, options.strideH, options.strideW, 1],
        "padding": ("SAME", "VALID")[options.padding],
        "dilations": [1, *rates, 1],
    }


def _sequence_behind(x: Port) -> Port | None:
    """The converter gives a sequence a height of 1, to use its operators for images."""
    if x.op.type not in ("ExpandDims", "Reshape") or not x.shape or x.shape[1:2] != (1,):
        return None
    before = x.op.inputs[0]
    return before if before.shape == (x.shape[0], *x.shape[2:]) else None


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(op: Operator) -> Port:
    """A kernel is (out, height, width, in), and a depthwise one (1, height, width, out)."""
    x, (count, height, width, depth) = op.inputs[0], _shape(op.inputs[1])
    op_type, shape = "Conv2D", [height, width, depth, count]
    if hasattr(op.options, "depthMultiplier"):
        channels = _shape(x)[-1]
        op_type, shape = "DepthwiseConv2dNative", [height, width, channels, depth // channels]
    sequence = _sequence_behind(x) if height == 1 else None
    if sequence is None:
        kernel = op.kernel(1, (1, 2, 3, 0), shape)
        return _biased(op, op.emit(op_type, x, kernel, **_window(op.options)), 2)
    # This is how TensorFlow itself writes a Conv1D, which is the pattern that is looked for.
    kernel = op.emit("ExpandDims", op.kernel(1, (1, 2, 3, 0), shape[1:]), 0)
    result = op.emit(op_type, op.emit("ExpandDims", sequence, 1), kernel, **_window(op.options))
    return op.emit("ExpandDims", _biased(op, op.emit("Squeeze", result, squeeze_dims=[1]), 2), 1)


@lowers("BATCH_TO_SPACE_ND")
def _end_of_dilation(op: Operator) -> Port:
    """In TensorFlow this follows the convolution directly. The converter puts the bias between."""
    x, *spacing = op.inputs
    if x.op.type == "Reshape" and (with_height := x.op.inputs[0]).op.type == "ExpandDims":
        shape = with_height.shape
        if shape and shape[1:2] == (1,) and x.shape == (shape[0], *shape[2:]):
            x = with_height.op.inputs[0]
    if x.op.type != "BiasAdd":
        return op.emit("BatchToSpaceND", x, *spacing)
    convolved, bias = x.op.inputs
    return op.emit("BiasAdd", op.emit("BatchToSpaceND", convolved, *spacing), bias)


@lowers("CONV_3D")
def _convolve_3d(op: Operator) -> Port:
    window = _window(op.options)
    window["strides"].insert(1, op.options.strideD)
    window["dilations"].insert(1, op.options.dilationDFactor)
    return _biased(op, op.emit("Conv3D", *op.inputs[:2], **window), 2)


@lowers("TRANSPOSE_CONV")
def _convolve_transposed(op: Operator) -> Port:
    inputs = op.inputs[0], op.kernel(1, (1, 2, 0, 3)), op.inputs[2]
    return _biased(op, op.emit("Conv2DBackpropInput", *inputs, **_window(op.options)), 3)


def _pooling(op_type: str) -> Lowering:
    def lower(op: Operator) -> Port:
        size = [1, op.options.filterHeight, op.options.filterWidth, 1]
        return _activated(op, op.emit(op_type, *op.inputs, ksize=size, **_window(op.options)))

    return lower


LOWERINGS |= {"MAX_POOL_2D": _pooling("MaxPool"), "AVERAGE_POOL_2D": _pooling("AvgPool")}


@lowers("WHILE", "IF")
def _loop_or_branch(op: Operator) -> Port:
    options = op.options
    if hasattr(options, "bodySubgraphIndex"):
        op_type, numbers = (
            "While",
            {"cond": options.condSubgraphIndex, "body": options.bodySubgraphIndex},
        )
    else:
        op_type, numbers = (
            "If",
            {"then_branch": options.thenSubgraphIndex, "else_branch": options.elseSubgraphIndex},
        )
    subgraphs = {name: op.subgraph(number) for name, number in numbers.items()}
    result = op.emit(op_type, *op.inputs)
    result.op.subgraphs = lambda: subgraphs
    return result


@lowers("DYNAMIC_UPDATE_SLICE")
def _update_slice(op: Operator) -> Port:
    return op.emit("DynamicUpdateSlice", *op.inputs)


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _fused_layer(op: Operator) -> Port:
    """An LSTM's inputs 1 to 4 are kernels, 5 to 8 recurrent kernels, and 12 to 15 biases."""
    is_an_lstm = hasattr(op.options, "cellClip")
    gates = [(n, n + 4, n + 11) for n in range(1, 5)] if is_an_lstm else [(1, 2, 3)]
    of_other_kinds = (9, 10, 11, 16, 17, 20, 21, 22, 23) if is_an_lstm else ()
    if not op.optional(1) or any(map(op.optional, of_other_kinds)):
        raise KerasFileError(
            "its LSTM has peepholes, a projection, a normalization or a coupled gate."
        )
    weights = [
        each
        for a, b, bias in gates
        for each in (op.kernel(a, (1, 0)), op.kernel(b, (1, 0)), op.optional(bias))
    ]
    activation = _ACTIVATIONS.get(op.options.fusedActivationFunction, "linear").lower()
    settings = {"time_major": op.options.timeMajor, "activation": activation}
    settings["cell_clip"] = op.options.cellClip if is_an_lstm else 0
    return op.emit(
        "SequenceLSTM" if is_an_lstm else "SequenceRNN", op.optional(0), *weights, **settings
    )
