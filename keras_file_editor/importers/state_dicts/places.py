"""The layers of a Keras model, described as the PyTorch modules that would fill them.

A state dict does not say what its modules are. A (4, 1, 3, 3) weight could be a convolution's, a
depthwise one's or a transposed one's. So the matcher compares PyTorch's shapes on both sides, and
knows only families, for each of which one Keras class stands:

    Dense               Linear, and Embedding unless names tell it apart
    Conv2D              every convolution
    LayerNormalization  every module with one value for each feature, such as GroupNorm or PReLU
    EinsumDense         attention
    PReLU               a parameter that belongs to no such module, such as a class token
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...base import names
from ...model import layer_facts
from ...model.checkpoint import Node
from ...model.live import live
from .modules import CONVOLUTION, LINEAR, PROJECTIONS

Shape = tuple[int, ...]
NORM_ROLES = {
    **{"gamma": "weight", "beta": "bias", "alpha": "weight", "scale": "weight"},
    **{"moving_mean": "running_mean", "moving_variance": "running_var"},
}
_CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")


@dataclass(eq=False)
class Place:
    """What one PyTorch module can fill in the model: a layer, half of one, or a single weight.

    Attributes:
        path: That of the layer. For a parameter or half of a SeparableConv, that of the weight.
        kind: The Keras class that stands for its family.
        base: The layer's built-in class.
        shapes: {PyTorch's name for a weight: the shape that it would have there}
        parts: The paths of the objects that hold the weights, such as `{"query": ...}` or
            `{"_reverse": ...}`.
    """

    path: str
    kind: str
    base: str
    shapes: dict[str, Shape]
    parts: dict[str, str]


def shapes_by_role(node: Node) -> dict[str, Shape]:
    return {str(weight.role): weight.tensor.shape for weight in node.weights.values()}


def any_layout(shape: Shape) -> Shape:
    """The sizes other than 1, sorted, so that shapes compare as equal in any layout.

    (C, H, W) then equals (H, W, C), and (1, C, 1, 1) equals (C,).
    """
    return tuple(sorted(size for size in shape if size != 1)) or (1,)


def _as_linear(node: Node, input_axes: int, prefix: str = "") -> dict[str, Shape]:
    """The shapes that PyTorch's Linear would have. The kernel's first `input_axes` are inputs."""
    keras_shapes = shapes_by_role(node)
    inputs = math.prod(keras_shapes["kernel"][:input_axes])
    outputs = math.prod(keras_shapes["kernel"][input_axes:])
    shapes: dict[str, Shape] = {f"{prefix}weight": (outputs, inputs)}
    if "bias" in keras_shapes:
        shapes[f"{prefix}bias"] = (math.prod(keras_shapes["bias"]),)
    return shapes


def _as_convolution(keras_shapes: dict[str, Shape], is_depthwise: bool) -> dict[str, Shape]:
    """The shapes that PyTorch's convolution would have."""
    *window, inputs, outputs = keras_shapes["kernel"]
    channels = (inputs * outputs, 1) if is_depthwise else (outputs, inputs)
    shapes = {"weight": (*channels, *window)}
    if "bias" in keras_shapes:
        shapes["bias"] = keras_shapes["bias"]
    return shapes


def has_its_outputs_first(node: Node) -> bool:
    """Whether it is an EinsumDense such as "ac,dc->ad", whose kernel is (out, in) as in PyTorch."""
    operands, _, output = str(live(node).options.get("equation", "")).partition("->")
    _input, _, kernel = operands.partition(",")
    return len(kernel) == 2 and kernel[0] in output and kernel[1] not in output


def _plain(path: str, node: Node, base: str) -> Place | None:
    """The place for a Dense, an Embedding, a convolution or a normalization. None for any other."""
    keras_shapes, parts = shapes_by_role(node), {"": path}
    roles = keras_shapes.keys()
    if base == "EinsumDense" and has_its_outputs_first(node):
        shapes = {"weight" if role == "kernel" else role: s for role, s in keras_shapes.items()}
        return Place(path, LINEAR, base, shapes, parts)
    # Any other EinsumDense whose kernel is a matrix is a Dense.
    if base == LINEAR or (base == "EinsumDense" and len(keras_shapes.get("kernel", ())) == 2):
        return Place(path, LINEAR, base, _as_linear(node, input_axes=1), parts)
    if roles == {"embeddings"}:
        return Place(path, "Embedding", base, {"weight": keras_shapes["embeddings"]}, parts)
    if "Conv" in base and roles <= {"kernel", "bias"}:
        shapes = _as_convolution(keras_shapes, is_depthwise="Depthwise" in base)
        return Place(path, CONVOLUTION, base, shapes, parts)
    if roles <= NORM_ROLES.keys() and ("Normalization" in base or base == "PReLU"):
        shapes = {NORM_ROLES[role]: any_layout(shape) for role, shape in keras_shapes.items()}
        kind = "BatchNormalization" if "running_mean" in shapes else "LayerNormalization"
        return Place(path, kind, base, shapes, parts)
    return None


def _separable(path: str, node: Node, base: str) -> Iterator[Place]:
    """Yields two places, as PyTorch has a depthwise and a pointwise module for a SeparableConv."""
    keys = {weight.role: key for key, weight in node.weights.items()}
    keras_shapes = shapes_by_role(node)
    *window, inputs, multiplier = keras_shapes["depthwise_kernel"]
    depthwise = {"weight": (inputs * multiplier, 1, *window)}
    *window, inputs, outputs = keras_shapes["pointwise_kernel"]
    pointwise = {"weight": (outputs, inputs, *window)}
    if "bias" in keras_shapes:
        pointwise["bias"] = keras_shapes["bias"]
    for role, shapes in ("depthwise_kernel", depthwise), ("pointwise_kernel", pointwise):
        yield Place(names.join(path, keys[role]), CONVOLUTION, base, shapes, {role: path})


def _recurrent(path: str, cells: dict[str, tuple[str, Node]]) -> Place:
    """The place for a recurrent layer.

    `cells` has each cell's (path, node), by the suffix of PyTorch's names: "" or "_reverse".
    """
    shapes: dict[str, Shape] = {}
    parts = {}
    for suffix, (cell_path, cell) in cells.items():
        parts[suffix] = cell_path
        keras_shapes = shapes_by_role(cell)
        # PyTorch has both kernels transposed.
        shapes[f"weight_ih{suffix}"] = keras_shapes["kernel"][::-1]
        shapes[f"weight_hh{suffix}"] = keras_shapes["recurrent_kernel"][::-1]
        if "bias" in keras_shapes:
            # PyTorch has two vectors. Keras has one, or for a GRU both as the rows of a matrix.
            shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = keras_shapes["bias"][-1:]
    base = str(live(cell).base)  # Both directions have one class of cell, which is the family.
    return Place(path, base, base, shapes, parts)


def _attention(path: str, node: Node, base: str) -> Place:
    """The place for an attention layer, whose parts are its four projections."""
    keys = {key.lstrip("_"): key for key in node.children}  # Keras may store `_query_dense`.
    shapes: dict[str, Shape] = {}
    parts = {}
    for projection in PROJECTIONS:
        key = keys[f"{projection}_dense"]
        input_axes = 2 if projection == "output" else 1  # The output takes (heads, width).
        shapes |= _as_linear(node.children[key], input_axes, f"{projection}_")
        parts[projection] = names.join(path, key)
    return Place(path, "EinsumDense", base, shapes, parts)


def _only_cell(path: str, node: Node | None) -> tuple[str, Node] | None:
    """The (path, node) of a recurrent layer's cell, if that is one built-in cell."""
    cell = node.children.get("cell") if node else None
    if cell and live(cell).base in _CELLS:
        return names.join(path, "cell"), cell
    return None


def _cells_by_direction(path: str, node: Node) -> dict[str, tuple[str, Node]]:
    """The cells of a Bidirectional, by the suffix of PyTorch's names. Empty for another layer."""
    cells = {}
    for suffix, key in ("", "forward_layer"), ("_reverse", "backward_layer"):
        if cell := _only_cell(names.join(path, key), node.children.get(key)):
            cells[suffix] = cell
    return cells


def places_in(node: Node, path: str = "") -> Iterator[Place]:
    """Yields the places at and below `node`, in the order in which Keras stores them."""
    base = live(node).base or ""
    cells = _cells_by_direction(path, node)
    if base in layer_facts.ATTENTION and node.holds_data():
        yield _attention(path, node, base)
    elif len(cells) == 2:  # A Bidirectional.
        yield _recurrent(path, cells)
    elif cell := _only_cell(path, node):
        yield _recurrent(path, {"": cell})
    elif base.startswith("SeparableConv") and node.weights:
        yield from _separable(path, node, base)
    elif base in _CELLS and node.weights:  # A cell by itself, outside a recurrent layer.
        yield _recurrent(path, {"": (path, node)})
    else:
        if node.weights and (place := _plain(path, node, base)):
            yield place
        elif base not in layer_facts.WITH_WEIGHTS:  # Each weight of custom code is a place.
            for key, weight in node.weights.items():
                shapes = {"value": any_layout(weight.tensor.shape)}
                # "PReLU" is the family of single parameters.
                yield Place(
                    names.join(path, key), "PReLU", base="", shapes=shapes, parts={"": path}
                )
        for key, child in node.children.items():
            yield from places_in(child, names.join(path, key))
