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
    """
    Attributes:
        path: That of the layer. For a parameter or half of a SeparableConv, that of the weight.
        base: The layer's built-in class.
        shapes: {PyTorch's name for a weight: the shape that it would have there}
        parts: The objects that hold the weights, such as `{"query": ...}` or `{"_reverse": ...}`.
    """

    path: str
    kind: str
    base: str
    shapes: dict[str, Shape]
    parts: dict[str, str]


def shapes_by_role(node: Node) -> dict[str, Shape]:
    return {str(weight.role): weight.tensor.shape for weight in node.weights.values()}


def any_layout(shape: Shape) -> Shape:
    """The same for a parameter of (C, H, W) and one of (H, W, C), or of (1, C, 1, 1) and (C,)."""
    return tuple(sorted(size for size in shape if size != 1)) or (1,)


def _as_linear(node: Node, input_axes: int, prefix: str = "") -> dict[str, Shape]:
    held = shapes_by_role(node)
    inputs, outputs = math.prod(held["kernel"][:input_axes]), math.prod(held["kernel"][input_axes:])
    return {f"{prefix}weight": (outputs, inputs)} | (
        {f"{prefix}bias": (math.prod(held["bias"]),)} if "bias" in held else {}
    )


def _plain(path: str, node: Node, base: str) -> Place | None:
    held, parts = shapes_by_role(node), {"": path}
    if base == LINEAR or (base == "EinsumDense" and len(held.get("kernel", ())) == 2):
        return Place(path, LINEAR, base, _as_linear(node, 1), parts)
    if "embeddings" in held and len(held) == 1:
        return Place(path, "Embedding", base, {"weight": held["embeddings"]}, parts)
    if "Conv" in base and held.keys() <= {"kernel", "bias"}:
        *window, inputs, outputs = held["kernel"]
        first = (inputs * outputs, 1) if "Depthwise" in base else (outputs, inputs)
        bias = {"bias": held["bias"]} if "bias" in held else {}
        return Place(path, CONVOLUTION, base, {"weight": (*first, *window), **bias}, parts)
    if held.keys() <= NORM_ROLES.keys() and ("Normalization" in base or base == "PReLU"):
        shapes = {NORM_ROLES[role]: any_layout(shape) for role, shape in held.items()}
        kind = "BatchNormalization" if "running_mean" in shapes else "LayerNormalization"
        return Place(path, kind, base, shapes, parts)
    return None


def _separable(path: str, node: Node, base: str) -> Iterator[Place]:
    """PyTorch has two modules for it: a depthwise convolution, and a pointwise one."""
    keys = {weight.role: key for key, weight in node.weights.items()}
    held = shapes_by_role(node)
    *window, inputs, multiplier = held["depthwise_kernel"]
    depthwise = {"weight": (inputs * multiplier, 1, *window)}
    *window, inputs, outputs = held["pointwise_kernel"]
    pointwise = {"weight": (outputs, inputs, *window)}
    if "bias" in held:
        pointwise["bias"] = held["bias"]
    for role, shapes in ("depthwise_kernel", depthwise), ("pointwise_kernel", pointwise):
        yield Place(names.join(path, keys[role]), CONVOLUTION, base, shapes, {role: path})


def _recurrent(path: str, cells: dict[str, tuple[str, Node]]) -> Place:
    shapes: dict[str, Shape] = {}
    for ending, (_, cell) in cells.items():
        held = shapes_by_role(cell)
        shapes |= {f"weight_ih{ending}": held["kernel"][::-1]}
        shapes |= {f"weight_hh{ending}": held["recurrent_kernel"][::-1]}
        for side in ("ih", "hh") if "bias" in held else ():
            shapes[f"bias_{side}{ending}"] = held["bias"][-1:]
    base = str(live(cell).base)
    return Place(path, base, base, shapes, {ending: at for ending, (at, _) in cells.items()})


def _attention(path: str, node: Node, base: str) -> Place:
    keys = {key.lstrip("_"): key for key in node.children}
    shapes: dict[str, Shape] = {}
    parts = {}
    for name in PROJECTIONS:
        key = keys[f"{name}_dense"]
        shapes |= _as_linear(node.children[key], 2 if name == "output" else 1, f"{name}_")
        parts[name] = names.join(path, key)
    return Place(path, "EinsumDense", base, shapes, parts)


def _only_cell(path: str, node: Node | None) -> tuple[str, Node] | None:
    cell = node.children.get("cell") if node else None
    return (names.join(path, "cell"), cell) if cell and live(cell).base in _CELLS else None


def places_in(node: Node, path: str = "") -> Iterator[Place]:
    """In the order in which Keras stores them."""
    base = live(node).base or ""
    sides = {"": "forward_layer", "_reverse": "backward_layer"}
    cells = {
        ending: cell
        for ending, key in sides.items()
        if (cell := _only_cell(names.join(path, key), node.children.get(key)))
    }
    if base in layer_facts.ATTENTION and node.holds_data():
        yield _attention(path, node, base)
    elif len(cells) == 2:
        yield _recurrent(path, cells)
    elif cell := _only_cell(path, node):
        yield _recurrent(path, {"": cell})
    elif base.startswith("SeparableConv") and node.weights:
        yield from _separable(path, node, base)
    elif base in _CELLS and node.weights:
        yield _recurrent(path, {"": (path, node)})
    else:
        if node.weights and (place := _plain(path, node, base)):
            yield place
        elif base not in layer_facts.WITH_WEIGHTS:
            for key, weight in node.weights.items():
                shapes = {"value": any_layout(weight.tensor.shape)}
                yield Place(names.join(path, key), "PReLU", "", shapes, {"": path})
        for key, child in node.children.items():
            yield from places_in(child, names.join(path, key))
