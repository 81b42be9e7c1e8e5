"""Real layers for the plain patterns of a trace, such as a Dense for MatMul, BiasAdd and Relu."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...model.graph import Component, built_in
from ...model.owned import OwnedWeight
from ...model.trace import Port, Trace, TracedOp, TracedWeight, constant_at, without_identities
from ...ops import windows
from ...ops.sizes import UnsupportedError
from ...ops.tables import TENSORFLOW
from ...tensors import recipes
from .dropout import dropout_ending_in
from .graph_ops import hash_buckets
from .replacement import Replacement
from .samples import Samples

_ACTIVATIONS = {
    op: op.lower() for op in ("Relu", "Relu6", "Tanh", "Sigmoid", "Softmax", "Elu", "Selu")
}
# The scopes that TensorFlow's own functions open inside a layer's.
_FUNCTION_SCOPE = re.compile(
    r"(Tensordot|Conv1D|convolution|depthwise|embedding_lookup|batchnorm)(_\d+)?"
)
_KERAS_EPSILON = 1e-3
_CONVOLUTIONS = {"Conv2D": "Conv", "Conv3D": "Conv", "DepthwiseConv2dNative": "DepthwiseConv"}


def _weight_at(port: Port) -> TracedWeight | None:
    weight = without_identities(port).op.weight
    return weight if weight and weight.tensor.dtype == np.float32 else None


def _transposed(weight: TracedWeight, axes: tuple[int, ...]) -> OwnedWeight:
    owned = OwnedWeight(weight.recipe, weight.tensor)
    return owned.rewritten(functools.partial(recipes.Transposed, axes=axes))


def neutral_statistics(shape: tuple[int, ...], epsilon: float) -> list[OwnedWeight]:
    """With this mean and variance, a BatchNormalization only applies its gamma and beta."""
    values = {"moving_mean": 0.0, "moving_variance": 1 - epsilon}
    return [OwnedWeight.new(recipes.Filled(shape, "float32", v), r) for r, v in values.items()]


class Patterns:
    """`frozen` has the paths of the weights in layers that did not train."""

    def __init__(self, trace: Trace, samples: Samples | None, frozen: set[str]) -> None:
        self.ops, self.samples, self.frozen = trace.ops, samples, frozen
        self.users: dict[Port, list[TracedOp | None]] = {
            port: [None] for port in trace.output_ports
        }
        for op in self.ops:
            for port in op.inputs:
                self.users.setdefault(port, []).append(op)
        self.layers: dict[str, Component] = {}

    def trains(self, weight: TracedWeight) -> bool:
        return weight.trains and weight.path not in self.frozen

    def next_op(self, port: Port, *types: str) -> TracedOp | None:
        """The one operation that uses the port, if it has one of these types."""
        users = self.users.get(port, [])
        if len(users) != 1 or users[0] is None:
            return None
        if users[0].type == "Identity":
            return self.next_op(Port(users[0]), *types)
        return users[0] if users[0].type in types else None

    def layer_call(
        self,
        op: TracedOp,
        layer: Component,
        weights: dict[str, tuple[TracedWeight, OwnedWeight | None]],
        given: Port,
        result: Port,
    ) -> Replacement:
        """Two calls with the same weights and settings are calls of one layer.

        `weights` has, by its role, each weight of the file and what it is rearranged to, if it is.
        """
        paths = [weight.path for weight, _ in weights.values()]
        # A converter stores equal constants once, such as two biases of zeros. Each layer
        # gets its own.
        shared = frozenset(weight.path for weight, _ in weights.values() if not weight.is_constant)
        key = repr(
            [layer.class_name, layer.settings, paths, [w and w.recipe for _, w in weights.values()]]
        )
        if key not in self.layers:
            owned = [
                OwnedWeight((changed or weight).recipe, (changed or weight).tensor, role)
                for role, (weight, changed) in weights.items()
            ]
            layer.set_weights(owned)
            layer.settings["trainable"] = any(self.trains(each) for each, _ in weights.values())
            scope = [name for name in op.scope if not _FUNCTION_SCOPE.fullmatch(name)]
            if scope:
                layer.settings["name"] = scope[-1]
            self.layers[key] = layer
        return Replacement(self.layers[key], [given], {result: 0}, weights=shared)

    def bias_after(
        self, port: Port, size: int, is_last_axis: bool
    ) -> tuple[TracedWeight, Port] | None:
        """(the bias that is added to the port, the sum). Keras 3 reshapes a bias first."""
        add = self.next_op(port, "BiasAdd", "Add", "AddV2")
        if add is None:
            return None
        is_on_last_axis = not windows.has_channels_first(add.attributes.get("data_format"))
        for other in map(without_identities, add.inputs):
            shape = constant_at(other.op.inputs[1]) if other.op.type == "Reshape" else None
            if shape is not None and shape[-1:] == [size]:
                other = other.op.inputs[0]
            elif (
                other.op.type == "Squeeze"
                and without_identities(other.op.inputs[0]).op.type == "Reshape"
            ):
                other = without_identities(other.op.inputs[0]).op.inputs[0]
            bias = _weight_at(other)
            if bias and bias.tensor.shape == (size,) and is_on_last_axis == is_last_axis:
                return bias, Port(add)
        return None

    def with_bias_and_activation(
        self,
        op: TracedOp,
        layer: Component,
        kernel: tuple[TracedWeight, OwnedWeight | None],
        size: int,
        given: Port,
        result: Port,
    ) -> Replacement:
        weights = {"kernel": kernel}
        is_last_axis = layer.settings.get("data_format") != "channels_first"
        found = self.bias_after(result, size, is_last_axis)
        if found and self.trains(found[0]) == self.trains(kernel[0]):
            weights["bias"], result = (found[0], None), found[1]
        layer.settings["use_bias"] = "bias" in weights
        if activation := self.next_op(result, *_ACTIVATIONS):
            layer.settings["activation"], result = _ACTIVATIONS[activation.type], Port(activation)
        return self.layer_call(op, layer, weights, given, result)

    def unflattened(self, op: TracedOp) -> tuple[Port, Port] | None:
        """TensorFlow applies a Dense to more than two axes by a reshape before and one after it.

        Returns (the tensor before the first, the tensor after the second).
        """
        before, after = op.inputs[0].op, self.next_op(Port(op), "Reshape")
        if before.type != "Reshape" or after is None:
            return None
        given, result = before.inputs[0], Port(after)
        if self.samples:
            shapes = zip(*map(self.samples.shapes_of, (given, Port(before), result)))
            is_same = all(x[:-1] == y[:-1] and x[-1:] == flat[-1:] for x, flat, y in shapes)
        else:
            is_same = op.scope[-1:] == ("Tensordot",) and given.shape is not None
            is_same = is_same and (given.shape or ())[:-1] == (result.shape or ())[:-1]
        return (given, result) if is_same else None

    def matrix_product(self, op: TracedOp) -> Replacement | None:
        is_transposed = op.attributes.get("transpose_b") or op.attributes.get("adj_y")
        if op.attributes.get("transpose_a") or op.attributes.get("adj_x"):
            return None
        given, result = (op.type == "MatMul" and self.unflattened(op)) or (op.inputs[0], Port(op))
        matrix = without_identities(op.inputs[1])
        while matrix.op.type in ("Reshape", "Transpose") and self.leaves_a_matrix_alone(matrix.op):
            matrix = without_identities(matrix.op.inputs[0])
        kernel = _weight_at(matrix)
        if kernel and kernel.tensor.ndim == 2 and not _weight_at(given):
            changed = _transposed(kernel, (1, 0)) if is_transposed else None
            units = (changed or kernel).tensor.shape[1]
            layer = built_in("Dense", units=units)
            return self.with_bias_and_activation(op, layer, (kernel, changed), units, given, result)
        if result.op is op:
            return None
        product = functools.partial(TENSORFLOW["matmul"], transpose_b=bool(is_transposed))
        return Replacement(product, [given, op.inputs[1]], {result: 0})

    @staticmethod
    def leaves_a_matrix_alone(op: TracedOp) -> bool:
        """Keras 2's `K.dot` transposes and reshapes a kernel, to no effect if it has two axes."""
        if op.type == "Transpose":
            return bool(constant_at(op.inputs[1]) == [0, 1])
        return bool(op.shapes) and op.shapes[0] == op.inputs[0].shape and None not in op.shapes

    def spacing(self, port: Port) -> list[np.ndarray]:
        if (fixed := constant_at(port)) is not None:
            return [np.array(fixed)]
        if self.samples is None:
            raise UnsupportedError("the padding of a dilated convolution shows only in a run")
        return self.samples.values_of(port)

    def dilation(self, spread: TracedOp, gathered: TracedOp) -> tuple[list[int], list[list[int]]]:
        """TensorFlow dilates by moving pixels into the batch and back. It pads the end up to a
        multiple of the rate, and crops that off again. Returns (the rates, the padding proper).
        """
        rates = constant_at(spread.inputs[1])
        pairs = zip(*(self.spacing(op.inputs[2]) for op in (spread, gathered)))
        first, *others = [(padding - crops).tolist() for padding, crops in pairs]
        if any(other != first for other in others) or rates != constant_at(gathered.inputs[1]):
            raise UnsupportedError("it moves pixels into the batch for more than a dilation")
        return rates, first

    def around_convolution(self, op: TracedOp) -> tuple[Port, Port, dict[str, TracedOp]]:
        """(input, result, the operations between them by type), for the usual wrappings.

        A Conv1D is a Conv2D between an ExpandDims and a Squeeze. A dilation may lie inside or
        outside those.
        """
        given, result = op.inputs[0], Port(op)
        around: dict[str, TracedOp] = {}
        closing = {"ExpandDims": "Squeeze", "SpaceToBatchND": "BatchToSpaceND"}
        while given.op.type in closing and given.op.type not in around:
            opening, after = given.op, self.next_op(result, closing[given.op.type])
            if after is None or (opening.type == "ExpandDims" and not _adds_height(opening, op)):
                break
            around |= {opening.type: opening, after.type: after}
            given, result = opening.inputs[0], Port(after)
        return given, result, around

    def convolution(self, op: TracedOp) -> Replacement | None:
        given, result, around = self.around_convolution(op)
        data_format, rank = op.attributes.get("data_format"), 3 if op.type == "Conv3D" else 2
        strides = windows.spatial(op.attributes["strides"], rank, data_format)
        rates = windows.spatial(op.attributes.get("dilations"), rank, data_format)
        padding, matrix = op.attributes["padding"].lower(), op.inputs[1]
        if padding == "explicit":
            return None
        widths = None
        if "SpaceToBatchND" in around:
            dilated, widths = self.dilation(around["SpaceToBatchND"], around["BatchToSpaceND"])
            rates, strides = [1] * (rank - len(dilated)) + dilated, [1] * rank
        if "ExpandDims" in around:
            rank, strides, rates, widths = 1, strides[1:], rates[1:], widths and widths[-1:]
            matrix = without_identities(matrix).op.inputs[0]
        kernel = _weight_at(matrix)
        if widths and kernel:
            spans = [(size - 1) * rate for size, rate in zip(kernel.tensor.shape, rates)]
            if widths == [[span // 2, span - span // 2] for span in spans]:
                padding, widths = "same", None
        widths = widths if np.any(widths) else None
        if kernel is None or widths:
            if not around:
                return None
            is_depthwise = op.type == "DepthwiseConv2dNative"
            function = windows.depthwise_convolution if is_depthwise else windows.convolution
            how = strides, [[0, 0], *widths, [0, 0]] if widths else padding, data_format, rates
            return Replacement(lambda x, w: function(x, w, *how), [given, matrix], {result: 0})
        *size, depth, count = kernel.tensor.shape
        layer = built_in(
            f"{_CONVOLUTIONS[op.type]}{rank}D",
            kernel_size=size,
            strides=strides,
            padding=padding,
            data_format=windows.keras_format(data_format),
            dilation_rate=rates,
        )
        if op.type == "DepthwiseConv2dNative":
            layer.settings["depth_multiplier"], count = count, count * depth
        else:
            channels = (given.shape or (None, None))[
                1 if windows.has_channels_first(data_format) else -1
            ]
            layer.settings |= {"filters": count, "groups": (channels or depth) // depth}
        return self.with_bias_and_activation(op, layer, (kernel, None), count, given, result)

    def transposed_convolution(self, op: TracedOp) -> Replacement | None:
        kernel, data_format = _weight_at(op.inputs[1]), op.attributes.get("data_format")
        if kernel is None or op.attributes["padding"] == "EXPLICIT":
            return None
        *size, count, _ = kernel.tensor.shape
        strides = windows.spatial(op.attributes["strides"], len(size), data_format)
        given, result = op.inputs[2], Port(op)
        first = 2 if windows.has_channels_first(data_format) else 1
        sizes = zip((given.shape or ())[first:], (result.shape or ())[first:], size, strides)
        is_same = op.attributes["padding"] == "SAME"
        for old, new, width, stride in sizes:
            if old and new and new != old * stride + (0 if is_same else max(width - stride, 0)):
                return None
        layer = built_in(
            f"Conv{len(size)}DTranspose",
            filters=count,
            kernel_size=size,
            strides=strides,
            padding=op.attributes["padding"].lower(),
            data_format=windows.keras_format(data_format),
            dilation_rate=windows.spatial(op.attributes.get("dilations"), len(size), data_format),
        )
        return self.with_bias_and_activation(op, layer, (kernel, None), count, given, result)

    def embedding(self, op: TracedOp) -> Replacement | None:
        table, axis = _weight_at(op.inputs[0]), constant_at(op.inputs[2]) if op.inputs[2:] else 0
        if not table or table.tensor.ndim != 2 or axis != 0 or op.attributes.get("batch_dims"):
            return None
        rows, width = table.tensor.shape
        layer = built_in("Embedding", input_dim=rows, output_dim=width)
        return self.layer_call(op, layer, {"embeddings": (table, None)}, op.inputs[1], Port(op))

    def batch_normalization(self, op: TracedOp) -> Replacement | None:
        roles = "gamma", "beta", "moving_mean", "moving_variance"
        found = {role: _weight_at(port) for role, port in zip(roles, op.inputs[1:])}
        weights: dict[str, Any] = {role: (w, None) for role, w in found.items() if w}
        left_out = [(constant_at(op.inputs[1]), 1), (constant_at(op.inputs[2]), 0)]
        for role, (values, neutral) in zip(roles, left_out):
            if role not in weights and (values is None or np.any(np.not_equal(values, neutral))):
                return None
        if op.attributes.get("is_training") or not {*roles[2:]} <= weights.keys():
            return None
        layer = built_in(
            "BatchNormalization",
            axis=1 if windows.has_channels_first(op.attributes.get("data_format")) else -1,
            epsilon=float(f"{op.attributes['epsilon']:.6g}"),
            scale="gamma" in weights,
            center="beta" in weights,
        )
        return self.layer_call(op, layer, weights, op.inputs[0], Port(op))

    def normalization(self, op: TracedOp) -> Replacement | None:
        """`tf.nn.batch_normalization` is `x * factor + (beta - mean * factor)`, where the factor is
        `rsqrt(variance + epsilon) * gamma`. Both kinds of normalization layer use it.
        """
        try:
            given, factor = _operands(op.inputs[0], "Mul")
            beta, shift = _operands(op.inputs[1], "Sub")
            mean, same_factor = _operands(shift, "Mul")
            root, gamma = _operands(factor, "Mul")
            variance, epsilon = _operands(_operands(root, "Rsqrt")[0], "AddV2")
        except _NoMatchError:
            return None
        found = {"gamma": gamma, "beta": beta, "moving_mean": mean, "moving_variance": variance}
        weights = {role: weight for role, port in found.items() if (weight := _weight_at(port))}
        if factor != same_factor or not isinstance(constant_at(epsilon), float):
            return None
        if {weight.tensor.shape for weight in weights.values()} != {(given.shape or ())[-1:]}:
            return None
        if len(weights) == 4:
            class_name = "BatchNormalization"
        elif [*weights] == ["gamma", "beta"] and _are_moments(given, mean, variance):
            class_name = "LayerNormalization"
        else:
            return None
        layer = built_in(class_name, epsilon=float(f"{constant_at(epsilon):.6g}"))
        return self.layer_call(
            op, layer, {r: (w, None) for r, w in weights.items()}, given, Port(op)
        )

    def scale_and_shift(self, op: TracedOp) -> Replacement | None:
        """What a converter leaves of a BatchNormalization that it could not fold into a kernel."""
        product = op.inputs[0].op
        if product.type != "Mul" or self.next_op(op.inputs[0], op.type) is not op:
            return self.normalization(op)
        given, scale, shift = product.inputs[0], *map(_weight_at, (product.inputs[1], op.inputs[1]))
        if not (scale and shift and scale.is_constant and shift.is_constant) or _weight_at(given):
            return self.normalization(op)
        shape = scale.tensor.shape
        if not shape == shift.tensor.shape == (given.shape or ())[-1:]:
            return None
        layer = built_in("BatchNormalization")
        found = self.layer_call(
            op, layer, {"gamma": (scale, None), "beta": (shift, None)}, given, Port(op)
        )
        if found.callee is layer:
            layer.set_weights([*layer.weights(), *neutral_statistics(shape, _KERAS_EPSILON)])
        return found

    def prelu(self, op: TracedOp) -> Replacement | None:
        slopes, shape = _weight_at(op.inputs[1]), op.inputs[0].shape
        if not slopes or not shape or slopes.tensor.ndim != len(shape) - 1:
            return None
        shared = [axis for axis, size in enumerate(slopes.tensor.shape, 1) if size != shape[axis]]
        layer = built_in("PReLU", shared_axes=shared or None)
        return self.layer_call(op, layer, {"alpha": (slopes, None)}, op.inputs[0], Port(op))

    def hash_of_numbers(self, op: TracedOp) -> Replacement | None:
        """A Hashing layer writes whole numbers out as text by itself."""
        written = op.inputs[0].op
        if written.type != "AsString" or "int" not in written.inputs[0].dtype:
            return None
        return Replacement(functools.partial(hash_buckets, op), written.inputs, {Port(op): 0})

    def dropout(self, op: TracedOp) -> Replacement | None:
        """Dropout that acts in predictions too, as for Monte Carlo estimates."""
        found = dropout_ending_in(op)
        if found is None:
            return None
        return Replacement(found.layer(), [found.given], {Port(op): 0}, {"training": True})

    def replacements(self) -> Iterator[Replacement]:
        finders = {
            **dict.fromkeys(("MatMul", "BatchMatMulV2"), self.matrix_product),
            **dict.fromkeys(_CONVOLUTIONS, self.convolution),
            "AddV2": self.scale_and_shift,
            "PRelu": self.prelu,
            **dict.fromkeys(("SelectV2", "Mul"), self.dropout),
            "StringToHashBucketFast": self.hash_of_numbers,
            "StringToHashBucketStrong": self.hash_of_numbers,
            "Conv2DBackpropInput": self.transposed_convolution,
            **dict.fromkeys(("ResourceGather", "GatherV2"), self.embedding),
            **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV3"), self.batch_normalization),
        }
        for op in self.ops:
            try:
                found = finders[op.type](op) if op.type in finders else None
            except UnsupportedError:  # Its operations are then translated or refused one by one.
                continue
            if found:
                yield found


def _adds_height(expand: TracedOp, convolution: TracedOp) -> bool:
    """Whether the input and the kernel have each been given a height of 1 for a Conv2D."""
    kernel = without_identities(convolution.inputs[1]).op
    axes = (
        (2, -2)
        if windows.has_channels_first(convolution.attributes.get("data_format"))
        else (1, -3)
    )
    is_kernel_expanded = kernel.type == "ExpandDims" and constant_at(kernel.inputs[1]) == 0
    is_2d = convolution.type != "Conv3D"
    return is_2d and is_kernel_expanded and constant_at(expand.inputs[1]) in axes


class _NoMatchError(Exception):
    """The operations around a port are not those of the pattern."""


def _operands(port: Port, op_type: str) -> list[Port]:
    if port.op.type != op_type:
        raise _NoMatchError
    return port.op.inputs


def _are_moments(given: Port, mean: Port, variance: Port) -> bool:
    """Whether these are what `tf.nn.moments` gives along the last axis."""
    try:
        averaged, axes = _operands(mean, "Mean")
        squares, same_axes = _operands(variance, "Mean")
        spread, centre = _operands(squares, "SquaredDifference")
        is_around_the_mean = _operands(centre, "StopGradient") == [mean]
    except _NoMatchError:
        return False
    last = [[-1], [len(given.shape or ()) - 1]]
    is_along_last = constant_at(axes) in last and constant_at(same_axes) in last
    is_kept = mean.op.attributes.get("keep_dims") and variance.op.attributes.get("keep_dims")
    return bool(is_kept and is_around_the_mean and is_along_last and averaged == spread == given)
