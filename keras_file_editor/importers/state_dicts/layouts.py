"""From a PyTorch module's weights to those of its Keras layer."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from ...base import names
from ...base.errors import RepairError
from ...model.checkpoint import Node
from ...model.live import live
from ...model.owned import OwnedWeight
from ...tensors import recipes
from .modules import CONVOLUTION, LINEAR, PROJECTIONS, Module, Weights
from .places import NORM_ROLES, Place, Shape, has_its_outputs_first, shapes_by_role

_PYTORCH_GATE_FOR_EACH_OF_KERAS = (1, 0, 2)  # Keras has update, reset, new; PyTorch reset first.


def _kernel(weight: OwnedWeight) -> OwnedWeight:
    """Moves a kernel's axes into Keras's order: (out, in, ...) becomes (..., in, out).

    A transposed convolution's (in, out, ...) likewise becomes (..., out, in).
    """
    axes = (*range(2, weight.tensor.ndim), 1, 0)
    return weight.rewritten(functools.partial(recipes.Transposed, axes=axes))


def _reshaped_if_possible(weight: OwnedWeight, shape: Shape | None) -> OwnedWeight:
    """Reshapes the weight to `shape`, if that holds the same number of values.

    Otherwise the weight stays as it is, and the plan reports the mismatch.
    """
    if shape is None or shape == weight.tensor.shape or math.prod(shape) != weight.tensor.size:
        return weight
    return weight.rewritten(functools.partial(recipes.Reshaped, shape=shape))


def _with_channels_last(weight: OwnedWeight, shape: Shape, module: Module) -> OwnedWeight:
    """Gives a parameter the model's `shape`, and moves its channels last if it spans an image.

    For example, a LayerNorm's (C, H, W) becomes (H, W, C). Axes of size 1 do not count.
    """
    sizes = [size for size in weight.tensor.shape if size != 1]
    wanted = [size for size in shape if size != 1]
    if len(sizes) < 2 or sorted(sizes) != sorted(wanted):
        return _reshaped_if_possible(weight, shape)
    # (T, F) is a sequence's in both libraries, unless only its transpose fits.
    is_an_image = len(sizes) > 2 or weight.tensor.ndim > 3 or sizes != wanted
    channels, *sides = sizes
    if is_an_image and [*sides, channels] == wanted:
        axes = (*range(1, len(sizes)), 0)
        moved = functools.partial(recipes.Transposed, axes=axes)
        squeezed = _reshaped_if_possible(weight, tuple(sizes))
        return _reshaped_if_possible(squeezed.rewritten(moved), shape)
    if sizes != wanted:
        raise RepairError(
            f"{module.name!r} has the shape {weight.tensor.shape}, and the model's weight for it "
            f"{shape}. Give that weight the same axes, with an image's channels last."
        )
    return _reshaped_if_possible(weight, shape)


def _in_keras_gate_order(weight: OwnedWeight) -> OwnedWeight:
    """Reorders the three gates that a GRU's weight has along its first axis."""
    size = weight.tensor.shape[0] // 3

    def reordered(whole: recipes.Recipe) -> recipes.Recipe:
        gates = _PYTORCH_GATE_FOR_EACH_OF_KERAS
        return recipes.Concatenated(
            [recipes.Sliced(whole, 0, gate * size, (gate + 1) * size) for gate in gates], 0
        )

    return weight.rewritten(reordered)


def _cell_bias(input_bias: OwnedWeight, recurrent_bias: OwnedWeight, is_gru: bool) -> OwnedWeight:
    """Joins PyTorch's two biases: Keras's GRU has them as two rows, and other cells their sum."""
    if not is_gru:
        return input_bias.rewritten(functools.partial(recipes.Calculated, "+"), recurrent_bias)
    first_row = _reshaped_if_possible(input_bias, (1, input_bias.tensor.size))
    second_row = _reshaped_if_possible(recurrent_bias, (1, recurrent_bias.tensor.size))
    return first_row.rewritten(lambda *rows: recipes.Concatenated(list(rows), 0), second_row)


def _cell(module: Module, suffix: str, cell: Node) -> Weights:
    """The weights for a recurrent cell. `suffix` is "_reverse" for the backward one, else ""."""
    is_gru = module.kind == "GRUCell"
    if is_gru and not live(cell).options.get("reset_after", True):
        raise RepairError(f"PyTorch's GRU {module.name!r} needs a layer with `reset_after=True`.")
    # "ih" is from the input to the hidden state, and "hh" from that state to itself.
    roles = [role + suffix for role in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    saved = [module.weights[role] for role in roles if role in module.weights]
    if is_gru:
        saved = [_in_keras_gate_order(weight) for weight in saved]
    kernels, biases = saved[:2], saved[2:]
    weights = dict(zip(("kernel", "recurrent_kernel"), map(_kernel, kernels)))
    if len(biases) == 2:
        weights["bias"] = _cell_bias(biases[0], biases[1], is_gru)
    return weights


def _kernel_and_bias(saved: Weights, prefix: str, shapes: dict[str, Shape]) -> Weights:
    """The weights for a Dense, a convolution, or one projection of an attention layer.

    Args:
        prefix: For a projection, the start of its names in `saved`, such as "query_". Else "".
        shapes: The shapes that the Keras layer has, by role.
    """
    kernel = _kernel(saved[f"{prefix}weight"])
    is_projection = bool(prefix)
    # A depthwise kernel is now (..., 1, inputs * multiplier). Keras has (..., inputs, multiplier).
    may_be_depthwise = kernel.tensor.ndim > 2 and kernel.tensor.shape[-2] == 1
    if is_projection or may_be_depthwise:
        kernel = _reshaped_if_possible(kernel, shapes["kernel"])
    weights = {"kernel": kernel}
    if bias := saved.get(f"{prefix}bias"):
        weights["bias"] = _reshaped_if_possible(bias, shapes.get("bias"))
    elif is_projection and "bias" in shapes:  # Keras has biases for all projections, or for none.
        weights["bias"] = OwnedWeight.new(recipes.Filled(shapes["bias"], "float32", 0.0))
    return weights


def _repeated(slope: OwnedWeight, shape: Shape) -> OwnedWeight:
    """The one slope of a default `nn.PReLU()`, repeated for each feature as Keras needs it."""
    ones = OwnedWeight.new(recipes.Filled(shape, slope.tensor.dtype.name, 1.0))
    return slope.rewritten(functools.partial(recipes.Calculated, "*"), ones)


def _normalization(module: Module, shapes: dict[str, Shape]) -> Weights:
    """The weights for a normalization or a PReLU layer that has these shapes."""
    keras_roles = {NORM_ROLES[role]: role for role in shapes if role in NORM_ROLES}
    weights = {}
    for pytorch_role, weight in module.weights.items():
        if pytorch_role in keras_roles:
            role = keras_roles[pytorch_role]
            if role == "alpha" and weight.tensor.size == 1:
                weights[role] = _repeated(weight, shapes[role])
            else:
                weights[role] = _with_channels_last(weight, shapes[role], module)
    return weights


def _weights_for_part(module: Module, place: Place, part: str, node: Node) -> Weights:
    """The weights, by Keras's roles, for one of `place.parts`. `node` is that part in the model."""
    shapes = shapes_by_role(node)
    if place.kind == "EinsumDense" and part in PROJECTIONS:  # The family of attention layers.
        return _kernel_and_bias(module.weights, f"{part}_", shapes)
    if place.kind.endswith("Cell"):
        return _cell(module, suffix=part, cell=node)
    if part == "depthwise_kernel":  # This and the next are the two halves of a SeparableConv.
        return {part: _reshaped_if_possible(_kernel(module.weights["weight"]), shapes[part])}
    if part == "pointwise_kernel":
        weights = _kernel_and_bias(module.weights, "", {**shapes, "kernel": shapes[part]})
        kernel = weights.pop("kernel")
        return {part: kernel, **weights}
    if "embeddings" in shapes:
        return {"embeddings": module.weights["weight"]}
    if place.base == "EinsumDense" and has_its_outputs_first(node):
        return _kernel_and_bias(module.weights, "", shapes) | {"kernel": module.weights["weight"]}
    if place.kind in (LINEAR, CONVOLUTION):
        return _kernel_and_bias(module.weights, "", shapes)
    return _normalization(module, shapes)


def converted(module: Module, place: Place, model: Node) -> dict[str, OwnedWeight]:
    """The module's weights in Keras's layout, by the paths that they fill in the model."""
    if place.kind == "PReLU":  # The family of single parameters, whose path is a weight's.
        owner, key = names.split(place.path)
        (weight,) = module.weights.values()
        shape = model[owner].weights[key].tensor.shape
        return {place.path: _with_channels_last(weight, shape, module)}
    # Compute any weight that PyTorch keeps in parts, as under weight normalization.
    folded = module.folded(is_transposed="Transpose" in place.base)
    by_path = {}
    for part, path in place.parts.items():
        weights = _weights_for_part(folded, place, part, model[path])
        key_by_role = {weight.role: key for key, weight in model[path].weights.items()}
        for role in weights.keys() & key_by_role.keys():
            by_path[names.join(path, key_by_role[role])] = replace(weights[role], role=role)
    return by_path
