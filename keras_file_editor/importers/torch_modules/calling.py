"""Calling a module on a flat list of arrays, and leaving it as it was."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...base.errors import KerasFileError
from ...model.trace import NotRunnableError, Port
from .packing import FullLength
from .size_tests import SizeTests

Shape = tuple[int | None, ...]


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Puts the module in `eval` mode, and then restores its modes, buffers and the random state."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.random.fork_rng(devices=[]):  # Only the CPU's generator, and no GPU's.
            with contextlib.suppress(NotImplementedError):  # An exported program has only one mode.
                module.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
        for buffer, values in buffers:
            if not buffer.is_sparse and not torch.equal(buffer, values):
                buffer.data.copy_(values)


def _as_tensor(item: Any) -> Any:
    return torch.from_numpy(item.copy()) if isinstance(item, np.ndarray) else item


def _as_array(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _positional_names(module: Any, count: int) -> list[str]:
    """The names of the first `count` arguments of `forward`. Any beyond those are numbered."""
    if isinstance(module, torch.jit.ScriptModule):
        after_self = module.forward.schema.arguments[1:]
        names = [argument.name for argument in after_self]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [
            argument.name
            for argument in parameters
            if argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]
    return [*names[:count], *(f"input_{number}" for number in range(len(names), count))]


def _checked_shape(name: str, given: Any, tensor: Any) -> Shape:
    """The shape that the user gave, or else the example's with a free batch."""
    if given is None:
        return (None, *tensor.shape[1:]) if tensor.ndim else ()  # A scalar has no batch.
    is_a_shape = isinstance(given, Sequence) and len(given) == tensor.ndim
    if not is_a_shape or any(
        size not in (None, actual) for size, actual in zip(given, tensor.shape)
    ):
        raise KerasFileError(
            f"The example for {name!r} has the shape {tuple(tensor.shape)}. In `shapes`, expected "
            f"that with None for each free size. Received: {given!r}"
        )
    return tuple(given)


def _shapes_by_name(shapes: Any, keys: list[str]) -> dict[str, Any]:
    """The user's `shapes`, which may be a sequence, a dict or None, by the arguments' names."""
    if isinstance(shapes, Sequence) and len(shapes) > len(keys):
        raise KerasFileError(f"Expected a shape for each of {keys}. Received: {shapes!r}")
    by_name = dict(shapes) if isinstance(shapes, Mapping) else dict(zip(keys, shapes or ()))
    if unknown := by_name.keys() - {*keys}:
        raise KerasFileError(f"`shapes` names {unknown.pop()!r}, and the inputs are {keys}.")
    return by_name


class FlatModule(torch.nn.Module):
    """The user's module, with its tensors as positional arguments and as a flat result.

    Attributes:
        names: Those of the arguments that are tensors. Any other keeps its value from the example.
        example: Their values in the example.
        shapes: Their shapes, with None for a free size.
        output_keys: If the module gives a dict of tensors, its keys.
        parts_that_show_dropout: Submodules to export as in training, which changes only a rate.
        shows_every_dropout: Whether no other part of the user's own calls a dropout.
    """

    def __init__(self, module: Any, inputs: Any, shapes: Any) -> None:
        super().__init__()
        self.module, self._by_keyword = module, isinstance(inputs, Mapping)
        if not isinstance(inputs, Mapping | tuple | list):  # It is one tensor, given alone.
            inputs = (inputs,)
            if isinstance(shapes, Sequence) and not any(isinstance(s, Sequence) for s in shapes):
                shapes = (shapes,)  # (None, 3) stands for ((None, 3),).
        keys = list(inputs) if self._by_keyword else _positional_names(module, len(inputs))
        values = inputs.values() if self._by_keyword else inputs
        self._arguments = dict(zip(keys, map(_as_tensor, values)))
        self.names = [key for key, value in self._arguments.items() if torch.is_tensor(value)]
        others = [value for key, value in self._arguments.items() if key not in self.names]
        if not self.names or any(map(torch.is_tensor, pytree.tree_leaves(others))):
            raise KerasFileError(
                "Expected `inputs` as a tensor, a tuple of tensors or a dict of keywords, with no "
                "list or dict of tensors inside. Wrap a module that takes one in another module."
            )
        by_name = _shapes_by_name(shapes, keys)
        tensors = [self._arguments[name] for name in self.names]
        self.example = [*map(_as_array, tensors)]
        self.shapes = [_checked_shape(n, by_name.get(n), x) for n, x in zip(self.names, tensors)]
        self.output_keys: list[str] = []
        self.packing = FullLength()
        self.size_tests = SizeTests()
        self.parts_that_show_dropout: frozenset[Any] = frozenset()
        self.shows_every_dropout = False

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        """Calls the module, and flattens its result. For a dict, it also sets `output_keys`."""
        given = self._arguments | dict(zip(self.names, tensors))
        result = self.module(**given) if self._by_keyword else self.module(*given.values())
        if isinstance(result, Mapping) and all(map(torch.is_tensor, result.values())):
            self.output_keys = [*map(str, result)]
            return tuple(result.values())
        leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        if others := [leaf for leaf in leaves if not torch.is_tensor(leaf)]:
            raise TypeError(
                f"it gives a {type(others[0]).__name__}, which is no tensor. For a model from "
                "transformers, set `config.use_cache = False`"
            )
        return tuple(leaves)

    def tensors_for(self, arrays: Sequence[np.ndarray]) -> tuple[Any, ...]:
        """The arrays as tensors, each with the dtype and the device of the example's."""
        likes = (self._arguments[name] for name in self.names)
        return tuple(_as_tensor(np.asarray(x)).to(like) for x, like in zip(arrays, likes))

    def predict(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            with evaluating(self), torch.no_grad(), without_fast_path():
                with self.packing.within(self):
                    outputs = self(*self.tensors_for(arrays))
                return [*map(_as_array, outputs)]
        except Exception as error:  # It is the user's code.
            raise NotRunnableError(
                f"the module fails with {type(error).__name__}: {str(error)[:300]}"
            ) from error


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """Switches off PyTorch's fast path for attention.

    On that path, a transformer is one fused operator, and gives zeros for padded steps.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class ModuleRunner:
    """A `Runner` that gives the outputs alone."""

    def __init__(
        self, module: FlatModule, outputs: list[Port], has_fixed_draws: bool = False
    ) -> None:
        self._module, self._outputs = module, outputs

    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        return dict(zip(self._outputs, self._module.predict(inputs)))
