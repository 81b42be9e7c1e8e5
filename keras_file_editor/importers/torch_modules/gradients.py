"""Where a module's gradient does not follow its computation. An export keeps none of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ...base.ordering import inputs_first
from .calling import FlatModule, evaluating, without_fast_path


class Gradients(NamedTuple):
    """
    Attributes:
        reached: The `id` of each parameter that gets a gradient.
        is_stopped: Whether `detach` or `no_grad` cuts off a tensor that would get one.
        own_functions: The names of the `autograd.Function`s that the gradient passes.
    """

    reached: set[int]
    is_stopped: bool
    own_functions: list[str]


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.has_seen_a_stop = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_cut = getattr(function, "__name__", "") == "detach" or not torch.is_grad_enabled()
        if is_cut and torch.is_tensor(result) and result.is_floating_point():
            tensors = filter(torch.is_tensor, pytree.tree_leaves(args))
            self.has_seen_a_stop |= any(each.requires_grad for each in tensors)
        return result


def of(module: FlatModule) -> Gradients:
    """It makes one call on the example, and reads the graph that autograd has recorded."""
    with evaluating(module), without_fast_path(), torch.enable_grad(), _Watcher() as watcher:
        outputs = module(*module.tensors_for(module.example))
    steps = inputs_first(
        [each.grad_fn for each in outputs if each.grad_fn],
        lambda step: [earlier for earlier, _ in step.next_functions if earlier],
    )
    own = (step for step in steps if isinstance(step, torch.autograd.function.BackwardCFunction))
    return Gradients(
        {id(each) for each in outputs} | {id(s.variable) for s in steps if hasattr(s, "variable")},
        watcher.has_seen_a_stop,
        sorted({type(step).__name__.removesuffix("Backward") for step in own}),
    )
