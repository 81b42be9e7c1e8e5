"""Where a module's gradient does not follow its computation. An export keeps none of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ...base.ordering import inputs_first
from .calling import FlatModule, evaluating, without_fast_path
from .stable_functions import reads_data


class Gradients(NamedTuple):
    """What autograd recorded for one call of a module.

    Attributes:
        reached: The `id` of each parameter that gets a gradient.
        is_stopped: Whether `detach` or `no_grad` cuts off a tensor that would get one.
        own_functions: The names of the `autograd.Function`s that the gradient passes.
        has_hooks: Whether a hook gets to see, and perhaps change, a gradient.
    """

    reached: set[int]
    is_stopped: bool
    own_functions: list[str]
    has_hooks: bool


class _Watcher(TorchFunctionMode):
    """Notices when `detach` or `no_grad` cuts off a tensor that requires a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_a_stop = self.has_seen_a_hook = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        self.has_seen_a_hook |= name == "register_hook"
        is_cut = name == "detach" or reads_data(function, args) or not torch.is_grad_enabled()
        if is_cut and torch.is_tensor(result) and result.is_floating_point():
            tensors = filter(torch.is_tensor, pytree.tree_leaves(args))
            self.has_seen_a_stop |= any(tensor.requires_grad for tensor in tensors)
        return result


def of(module: FlatModule) -> Gradients:
    """Calls the module on its example, and reads the graph that autograd has recorded."""
    with evaluating(module), without_fast_path(), torch.enable_grad(), _Watcher() as watcher:
        outputs = module(*module.tensors_for(module.example))
    # Each step of autograd's graph lists (an earlier step or None, the number of its output).
    steps = inputs_first(
        [output.grad_fn for output in outputs if output.grad_fn],
        lambda step: [earlier for earlier, _ in step.next_functions if earlier],
    )
    # A step with a `variable` is the one that adds the gradient to that parameter.
    reached = {id(step.variable) for step in steps if hasattr(step, "variable")}
    reached |= {id(output) for output in outputs}  # An output may be a parameter itself.
    custom_functions = {
        type(step).__name__.removesuffix("Backward")
        for step in steps
        if isinstance(step, torch.autograd.function.BackwardCFunction)
    }
    hooked = (part._backward_hooks for part in (*module.modules(), *module.parameters()))
    has_hooks = watcher.has_seen_a_hook or any(hooked)
    return Gradients(reached, watcher.has_seen_a_stop, sorted(custom_functions), has_hooks)
