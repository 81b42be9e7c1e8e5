"""PyTorch functions whose ONNX form overflows, or has a NaN gradient, where PyTorch has neither.

`logaddexp(a, b)` is exported as `log(exp(a) + exp(b))`, which is infinite from 89 on. While a
module is exported, each of these is replaced by a form that stays right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional


def _log1p(input: Any) -> Any:
    """`log(1 + x)`. The sum rounds a small x, so this divides by what it really added."""
    total = 1 + input
    is_rounded_away = total == 1
    added = torch.where(is_rounded_away, torch.ones_like(total), total - 1)
    return torch.where(is_rounded_away, input, torch.log(total) * (input / added))


def _expm1(input: Any) -> Any:
    """`exp(x) - 1`, by its Taylor series near 0, where the subtraction would lose digits."""
    series = input * (1 + input * (1 / 2 + input * (1 / 6 + input / 24)))
    return torch.where(input.abs() < 0.05, series, torch.exp(input) - 1)


def _logaddexp(input: Any, other: Any) -> Any:
    return torch.logsumexp(torch.stack(torch.broadcast_tensors(input, other)), 0)


def _log_sigmoid(input: Any) -> Any:
    return -functional.softplus(-input)


def _cross_entropy_of_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
    **deprecated: Any,
) -> Any:
    """The binary cross-entropy, with `-log(sigmoid(x))` written as `softplus(-x)`."""
    if any(value is not None for value in deprecated.values()):  # `size_average` or `reduce`.
        return NotImplemented
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * functional.softplus(-input) + (1 - target) * functional.softplus(input)
    losses = losses if weight is None else losses * weight
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _length(x: Any, dim: int, keepdim: bool = False) -> Any:
    """The L2 norm. It is exported as ReduceL2, which we rebuild with a gradient of 0 at zeros."""
    return torch.linalg.vector_norm(x, dim=dim, keepdim=keepdim)


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    """The Euclidean distance between each row of `x1` and each row of `x2`."""
    if p != 2:
        return NotImplemented
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)  # (..., rows of x1, rows of x2, features)
    return _length(differences, dim=-1)


def _pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return _length(x1 - x2 + eps, dim=-1, keepdim=keepdim) if p == 2 else NotImplemented


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    first, second = (
        x / _length(x, dim, keepdim=True).clamp_min(eps) for x in torch.broadcast_tensors(x1, x2)
    )
    return (first * second).sum(dim)


def _std(*args: Any, **kwargs: Any) -> Any:
    """The root of the variance. Where that is 0, PyTorch's gradient is 0 and a root's infinite."""
    variance = torch.var(*args, **kwargs)
    is_zero = variance == 0
    root = torch.sqrt(torch.where(is_zero, torch.ones_like(variance), variance))
    return torch.where(is_zero, torch.zeros_like(root), root)


def _atan2(input: Any, other: Any) -> Any:
    """`atan2(y, x)`. PyTorch exports it by way of `atan(y / x)`, which is wrong where y is 0."""
    y, x = torch.broadcast_tensors(input, other)
    is_steep = y.abs() > x.abs()
    larger, smaller = torch.where(is_steep, y, x), torch.where(is_steep, x, y)
    angle = torch.atan(smaller / torch.where(larger == 0, torch.ones_like(larger), larger))
    # `1 / y` also shows the sign of a zero.
    half_turn = torch.where(1 / y < 0, -math.pi, math.pi).to(angle.dtype)
    flat_angle = torch.where(1 / x < 0, angle + half_turn, angle)
    return torch.where(is_steep, half_turn / 2 - angle, flat_angle)


def _roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    """An exported roll does not wrap around an axis that is shorter than the shift."""
    shifts, dims = (each if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if None in dims or all(isinstance(shift, int) and abs(shift) < 2 for shift in shifts):
        return NotImplemented
    for shift, dim in zip(shifts, dims):
        size = input.size(dim)
        places = torch.arange(size, device=input.device)
        input = input.index_select(dim, (places - shift) % size)
    return input


def _embedding_bag(input: Any, weight: Any, **options: Any) -> Any:
    """For bags of equal length, a lookup and a reduction. PyTorch would export a loop."""
    others = ("offsets", "max_norm", "per_sample_weights", "padding_idx")
    if input.dim() != 2 or any(options.get(key) is not None for key in others):
        return NotImplemented
    reduction = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[options["mode"]]
    return reduction(functional.embedding(input, weight), 1)


def _interpolate(input: Any, size: Any = None, mode: str = "nearest", **options: Any) -> Any:
    """For fixed sizes. onnxruntime rounds some positions to another pixel than PyTorch does."""
    if size is None or mode != "nearest":
        return NotImplemented
    old_sizes = [int(each) for each in input.shape[2:]]
    sizes = [*map(int, size if isinstance(size, Sequence) else [size] * len(old_sizes))]
    if not any(new % old for old, new in zip(old_sizes, sizes)):  # That is an UpSampling layer.
        return NotImplemented
    for axis, (old, new) in enumerate(zip(old_sizes, sizes), start=2):
        positions = np.arange(new, dtype="float32") * (np.float32(old) / np.float32(new))
        input = input.index_select(axis, torch.tensor(positions.astype("int64").clip(max=old - 1)))
    return input


def _pooling(reduce: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """For a pooling whose window is the input's own size, as in `max_pool1d(x, x.size(2))`.

    While a module is traced, such a size is a tensor. An exporter takes only a fixed window.
    """

    def over_everything(input: Any, kernel_size: Any, *others: Any, **options: Any) -> Any:
        window = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size] * rank
        is_traced = all(map(torch.is_tensor, window))
        has_options = any(others[1:]) or options.get("padding") or options.get("return_indices")
        if not is_traced or has_options or [*map(int, window)] != [*map(int, input.shape[-rank:])]:
            return NotImplemented
        return reduce(input, tuple(range(-rank, 0)), keepdim=True)

    return over_everything


def reads_data(function: Any, args: Any) -> bool:
    """Whether the call is `x.data` for a computed tensor, which is the old way to `detach`."""
    is_the_getter = getattr(function, "__self__", None) is torch.Tensor.data
    return is_the_getter and len(args) == 1 and not isinstance(args[0], torch.nn.Parameter)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.log1p, torch.Tensor.log1p), _log1p),
    **dict.fromkeys((torch.expm1, torch.Tensor.expm1), _expm1),
    **dict.fromkeys((torch.logaddexp, torch.Tensor.logaddexp), _logaddexp),
    **dict.fromkeys((torch.std, torch.Tensor.std), _std),
    **dict.fromkeys((torch.atan2, torch.Tensor.atan2, torch.arctan2, torch.Tensor.arctan2), _atan2),
    functional.embedding_bag: _embedding_bag,
    functional.logsigmoid: _log_sigmoid,
    functional.binary_cross_entropy_with_logits: _cross_entropy_of_logits,
    functional.max_pool1d: _pooling(torch.amax, rank=1),
    functional.max_pool2d: _pooling(torch.amax, rank=2),
    functional.avg_pool1d: _pooling(torch.mean, rank=1),
    functional.avg_pool2d: _pooling(torch.mean, rank=2),
    torch.cdist: _cdist,
    functional.pairwise_distance: _pairwise_distance,
    functional.cosine_similarity: _cosine_similarity,
}

_FOR_FREE_SIZES = dict.fromkeys((torch.roll, torch.Tensor.roll), _roll)
_FOR_FIXED_SIZES: dict[Any, Callable[..., Any]] = {functional.interpolate: _interpolate}


class StableFunctions(torch.overrides.TorchFunctionMode):
    """A context in which PyTorch calls each replacement, unless that gives `NotImplemented`."""

    def __init__(self, has_free_sizes: bool) -> None:
        super().__init__()
        self._replacements = _REPLACEMENTS | (
            _FOR_FREE_SIZES if has_free_sizes else _FOR_FIXED_SIZES
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if reads_data(function, args):  # An exporter would take its values for constants.
            return args[0].detach()
        if function in self._replacements:
            result = self._replacements[function](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return function(*args, **(kwargs or {}))
