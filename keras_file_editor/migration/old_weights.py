"""One old layer's weights under Keras 3's names, order and shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base.errors import RepairError
from ..formats.legacy import role_of
from ..model import layer_facts
from ..tensors import recipes
from ..tensors.tensor import Shape
from . import meanings

_KERAS1 = re.compile(
    r"(?:^|_)([WUb](?:_[ifcozrh])?|gamma|beta|running_mean|running_std|alphas"
    r"|depthwise_kernel|pointwise_kernel)(?::\d+)?$"
)
_KERAS1_ROLES = {
    **{"W": "kernel", "U": "recurrent_kernel", "b": "bias", "alphas": "alpha"},
    **{"running_mean": "moving_mean", "running_std": "moving_variance"},
}
_GATE_ORDER = "ifcozrh"
_ORDER = (
    "depthwise_kernel",
    "pointwise_kernel",
    "kernel",
    "embeddings",
    "recurrent_kernel",
    "bias",
    "gamma",
    "beta",
)


class Old(NamedTuple):
    """A saved weight, or one made from several."""

    recipe: recipes.Recipe
    role: str
    scope: str  # What comes before the role in its stored name.
    shape: Shape


def of_stored(path: str, stored_name: str, shape: Shape, is_keras1: bool) -> Old:
    if is_keras1 and (found := _KERAS1.search(stored_name)):
        return Old(recipes.Saved(path), found[1], stored_name[: found.start()], shape)
    return Old(recipes.Saved(path), role_of(stored_name), stored_name.rpartition("/")[0], shape)


def with_gates_joined(weights: list[Old]) -> list[Old]:
    """Keras 1 has an array for each gate, in another order than they are used in."""
    groups: dict[tuple[str, str], list[Old]] = {}
    for weight in weights:
        letter = weight.role[0] if re.fullmatch(r"[WUb]_.", weight.role) else weight.role
        groups.setdefault((weight.scope, _KERAS1_ROLES.get(letter, letter)), []).append(weight)
    joined = []
    for (scope, role), parts in groups.items():
        if len(parts) == 1:
            joined.append(parts[0]._replace(role=role))
        else:
            parts.sort(key=lambda part: _GATE_ORDER.find(part.role[-1]))
            shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
            joined.append(Old(recipes.Joined([part.recipe for part in parts]), role, scope, shape))
    return joined


def class_from_roles(weights: list[Old]) -> str:
    """The class that the weights' names give away, or ''."""
    shapes = {weight.role: weight.shape for weight in weights}
    if len(recurrent := shapes.get("recurrent_kernel", ())) == 2 and recurrent[0]:
        return {4: "LSTMCell", 3: "GRUCell", 1: "SimpleRNNCell"}.get(
            recurrent[1] // recurrent[0], ""
        )
    if len(recurrent) > 2:
        return "ConvLSTMCell"
    if "depthwise_kernel" in shapes:
        family = "SeparableConv" if "pointwise_kernel" in shapes else "DepthwiseConv"
        return f"{family}{len(shapes['depthwise_kernel']) - 2}D"
    return "BatchNormalization" if "moving_mean" in shapes else ""


def _with_lora_merged(weights: list[Old], options: Mapping[str, Any]) -> list[Old]:
    by_role = {weight.role: weight for weight in weights}
    for role in ("kernel", "embeddings"):
        if (
            options.get("lora_rank")
            and {role, f"lora_{role}_a", f"lora_{role}_b"} <= by_role.keys()
        ):
            first, second = (by_role.pop(f"lora_{role}_{half}").recipe for half in "ab")
            factor = (options.get("lora_alpha") or options["lora_rank"]) / options["lora_rank"]
            merged = recipes.LowRankSum(by_role[role].recipe, first, second, factor)
            by_role[role] = by_role[role]._replace(recipe=merged)
    return (
        list(by_role.values())
        if len(by_role) < len(weights) == len({w.role for w in weights})
        else weights
    )


def _keras1_kernel(kernel: Old, bias: Old | None, kind: str, options: Mapping[str, Any]) -> Old:
    """Keras 1 has a spare axis in one dimension, and puts filters first under Theano's ordering."""
    rank, shape = len(kernel.shape), kernel.shape
    axes = tuple(range(rank))
    if kind == "Conv1D" and rank == 4 and bias and bias.shape != shape[-1:] == (1,):
        axes, shape = (2, 1, 0, 3), shape[2::-1]  # As Keras 1.0 has it.
    elif kind == "Conv1D" and rank == 4 and shape[1] == 1:
        shape = (shape[0], *shape[2:])
    elif options.get("data_format") == "channels_first":
        axes = (*axes[2:], 1, 0)
        shape = tuple(shape[axis] for axis in axes)
    if bias and bias.shape != shape[-1:]:
        raise RepairError(
            f"The Keras 1 kernel {kernel.scope!r} has the shape {kernel.shape}, which is Theano's "
            "ordering. Pass a model whose convolutions have data_format='channels_first'."
        )
    if shape == kernel.shape and axes == tuple(range(rank)):
        return kernel
    return kernel._replace(recipe=recipes.Rearranged(kernel.recipe, axes, shape), shape=shape)


def _mirrored(weight: Old) -> Old:
    axes = tuple(range(len(weight.shape)))
    if len(axes) < 3:
        return weight
    return weight._replace(recipe=recipes.Rearranged(weight.recipe, axes, weight.shape, axes[:-2]))


def _from_cudnn(weights: list[Old], kind: str) -> list[Old]:
    """cuDNN has each gate's matrix transposed in memory, and two biases end to end."""
    gates = layer_facts.GATES.get(kind, 0)
    if not gates or [len(weight.shape) for weight in weights] != [2, 2, 1]:
        return weights
    *kernels, bias = weights
    width = kernels[0].shape[1]
    if bias.shape != (2 * width,) or width % gates:
        return weights
    converted, units = [], width // gates
    for kernel in kernels:
        rows = kernel.shape[0]
        recipe = recipes.Rearranged(kernel.recipe, (0, 1), (rows, gates, units))
        recipe = recipes.Rearranged(recipe, (1, 0, 2), (gates, units, rows))
        recipe = recipes.Rearranged(recipe, (2, 0, 1), kernel.shape)
        converted.append(kernel._replace(recipe=recipe))
    both = bias._replace(recipe=recipes.Rearranged(bias.recipe, (0,), (2, width)), shape=(2, width))
    if kind == "LSTMCell":
        both = both._replace(recipe=recipes.Summed(both.recipe), shape=(width,))
    return [*converted, both]


def in_keras3_form(
    weights: list[Old], kind: str, options: Mapping[str, Any], is_theano: bool
) -> list[Old]:
    weights = _with_lora_merged(weights, options)
    roles = layer_facts.configured_roles(kind, options)
    renames = {"kernel": "embeddings"} if kind == "Embedding" else {"depthwise_kernel": "kernel"}
    if "pointwise_kernel" not in {weight.role for weight in weights}:
        weights = [
            weight._replace(role=renames.get(weight.role, weight.role)) for weight in weights
        ]
    held = {weight.role: weight for weight in weights}
    if len(roles) == len(weights) and not held.keys() & layer_facts.KNOWN_ROLES:
        weights = [weight._replace(role=role) for weight, role in zip(weights, roles)]  # `param_0`
    elif kind in layer_facts.ROLES or held.keys() <= layer_facts.KNOWN_ROLES:
        order = roles if {*roles} == held.keys() else _ORDER
        weights = sorted(
            weights, key=lambda w: order.index(w.role) if w.role in order else len(order)
        )
    if not weights or weights[0].role != "kernel" or len(weights[0].shape) < 3:
        return _from_cudnn(weights, kind)
    if options.get("keras1"):
        if kind not in ("", "Conv1D", "Conv2D", "Conv3D"):
            raise RepairError(f"A {kind} from Keras 1 has no known exact conversion.")
        weights[0] = _keras1_kernel(weights[0], held.get("bias"), kind, options)
    if is_theano and (not kind or meanings.theano_mirrors(kind)):
        weights = [*map(_mirrored, weights)]
    return weights
