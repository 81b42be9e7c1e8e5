"""From a PyTorch module's weights to those of its Keras layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from ...base import names
from ...base.errors import RepairError
from ...model.checkpoint import Node
from ...model.live import live
from ...model.owned import OwnedWeight
from ...tensors import recipes
from .modules import CONVOLUTION, LINEAR, PROJECTIONS, Module, Weights
from .places import NORM_ROLES, Place, Shape, shapes_by_role

_PYTORCH_GATE_FOR_EACH_OF_KERAS = (1, 0, 2)  # Keras has update, reset, new; PyTorch reset first.


def _kernel(weight: OwnedWeight) -> OwnedWeight:
    """(out, in, ...) becomes (..., in, out), and a transposed convolution's (in, out, ...)
    likewise.
    """
    axes = (*range(2, weight.tensor.ndim), 1, 0)
    return weight.rewritten(functools.partial(recipes.Transposed, axes=axes))


def _shaped(weight: OwnedWeight, shape: Shape | None) -> OwnedWeight:
    """In the layer's own shape, if it has as many values. Otherwise the plan will say so."""
    if shape in (None, weight.tensor.shape) or math.prod(shape or ()) != weight.tensor.size:
        return weight
    return weight.rewritten(functools.partial(recipes.Reshaped, shape=shape))


def _with_channels_last(weight: OwnedWeight, shape: Shape, module: Module) -> OwnedWeight:
    """A parameter that spans an image, such as a LayerNorm's (C, H, W), becomes (H, W, C)."""
    sizes = [size for size in weight.tensor.shape if size != 1]
    wanted = [size for size in shape if size != 1]
    if len(sizes) < 2 or sorted(sizes) != sorted(wanted):
        return _shaped(weight, shape)
    # (T, F) is a sequence's in both libraries, unless only its transpose fits.
    is_an_image = len(sizes) > 2 or weight.tensor.ndim > 3 or sizes != wanted
    if is_an_image and [*sizes[1:], sizes[0]] == wanted:
        axes = (*range(1, len(sizes)), 0)
        moved = functools.partial(recipes.Transposed, axes=axes)
        return _shaped(_shaped(weight, tuple(sizes)).rewritten(moved), shape)
    if sizes != wanted:
        raise RepairError(
            f"{module.name!r} has the shape {weight.tensor.shape}, and the model's weight for it "
            f"{shape}. Give that weight the same axes, with an image's channels last."
        )
    return _shaped(weight, shape)


def _in_keras_gate_order(weight: OwnedWeight) -> OwnedWeight:
    size = weight.tensor.shape[0] // 3

    def reordered(whole: recipes.Recipe) -> recipes.Recipe:
        gates = _PYTORCH_GATE_FOR_EACH_OF_KERAS
        return recipes.Concatenated(
            [recipes.Sliced(whole, 0, n * size, (n + 1) * size) for n in gates], 0
        )

    return weight.rewritten(reordered)


def _cell(module: Module, ending: str, cell: Node) -> Weights:
    if module.kind == "GRUCell" and not live(cell).options.get("reset_after", True):
        raise RepairError(f"PyTorch's GRU {module.name!r} needs a layer with `reset_after=True`.")
    roles = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    held = [module.weights[role + ending] for role in roles if role + ending in module.weights]
    if module.kind == "GRUCell":
        held = [*map(_in_keras_gate_order, held)]
    weights = dict(zip(("kernel", "recurrent_kernel"), map(_kernel, held[:2])))
    if len(held) < 4:
        return weights
    if module.kind != "GRUCell":
        summed = held[2].rewritten(functools.partial(recipes.Calculated, "+"), held[3])
        return weights | {"bias": summed}
    rows = [_shaped(bias, (1, bias.tensor.size)) for bias in held[2:]]
    stacked = rows[0].rewritten(lambda *both: recipes.Concatenated([*both], 0), rows[1])
    return weights | {"bias": stacked}


def _linear(weights: Weights, prefix: str, wanted: dict[str, Shape]) -> Weights:
    """It also serves for a convolution, and for each projection of attention."""
    kernel = _kernel(weights[f"{prefix}weight"])
    is_regrouped = prefix or (kernel.tensor.ndim > 2 and kernel.tensor.shape[-2] == 1)
    found = {"kernel": _shaped(kernel, wanted["kernel"]) if is_regrouped else kernel}
    if bias := weights.get(f"{prefix}bias"):
        found["bias"] = _shaped(bias, wanted.get("bias"))
    elif "bias" in wanted and prefix:  # Keras has biases for all the projections, or for none.
        found["bias"] = OwnedWeight.new(recipes.Filled(wanted["bias"], "float32", 0.0))
    return found


def _by_part(module: Module, place: Place, model: Node) -> Iterator[tuple[str, Weights]]:
    for part, path in place.parts.items():
        wanted = shapes_by_role(model[path])
        if place.kind == "EinsumDense" and part in PROJECTIONS:
            yield path, _linear(module.weights, f"{part}_", wanted)
        elif place.kind.endswith("Cell"):
            yield path, _cell(module, part, model[path])
        elif part == "depthwise_kernel":
            yield path, {part: _shaped(_kernel(module.weights["weight"]), wanted[part])}
        elif part == "pointwise_kernel":
            found = _linear(module.weights, "", {**wanted, "kernel": wanted[part]})
            yield path, {part: found.pop("kernel"), **found}
        elif "embeddings" in wanted and place.kind != "PReLU":
            yield path, {"embeddings": module.weights["weight"]}
        elif place.kind in (LINEAR, CONVOLUTION):
            yield path, _linear(module.weights, "", wanted)
        else:
            roles = {NORM_ROLES[role]: role for role in wanted if role in NORM_ROLES}
            held = {roles[name]: w for name, w in module.weights.items() if name in roles}
            yield path, {r: _with_channels_last(w, wanted[r], module) for r, w in held.items()}


def converted(module: Module, place: Place, model: Node) -> dict[str, OwnedWeight]:
    """{the path of a weight in the model: what fills it}"""
    if place.kind == "PReLU":
        owner, key = names.split(place.path)
        (weight,) = module.weights.values()
        shape = model[owner].weights[key].tensor.shape
        return {place.path: _with_channels_last(weight, shape, module)}
    module, found = module.folded(is_transposed="Transpose" in place.base), {}
    for path, weights in _by_part(module, place, model):
        keys = {weight.role: key for key, weight in model[path].weights.items()}
        for role in weights.keys() & keys.keys():
            found[names.join(path, keys[role])] = replace(weights[role], role=role)
    return found
