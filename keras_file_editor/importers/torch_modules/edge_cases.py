"""Inputs on which an export may differ from its module, made from the user's example.

An export is a record of one call. It has lost every Python branch that the call did not take, and
some operators only agree for ordinary values: one exporter rounds `-15 // 7` towards zero.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ...model.trace import NotRunnableError
from .calling import FlatModule, Shape, evaluating

Arrays = list[np.ndarray]
_OTHER_SIZES: tuple[Callable[[int], int], ...] = (
    lambda size: size + 3,
    lambda size: size * 2,
    lambda size: size - 1,
    lambda size: size // 2,
)
_OTHER_VALUES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "large": lambda x: np.abs(x) * 1000,
    "small": lambda x: np.abs(x) / 1000,
    "negative": lambda x: -np.abs(x) - 1,
}
_READ_A_VALUE = ("__bool__", "__float__", "__int__", "item", "tolist", "numpy", "equal", "allclose")
_LONG_SEQUENCES = (1025, 512, 256, 128)
_MOST_VALUES = 2**21  # In the inputs for the other side of a test on a size.
_LONGEST_FOR_ATTENTION = 2049  # Its scores grow with the square of the length.
_HIDDEN = -1e4  # A float this low is a mask that is added to attention scores.


class Case(NamedTuple):
    """Inputs, and the module's outputs for them.

    A difference on a case that `is_rare` is told to the user, and refuses no import.
    """

    description: str
    inputs: Arrays
    outputs: Arrays
    is_rare: bool = False


def _resized(array: np.ndarray, shape: Shape, sizes: Sequence[int]) -> np.ndarray:
    """The array with these sizes along the free axes of `shape`, by cutting or repeating it."""
    for axis, old_size in enumerate(array.shape):
        if shape[axis] is None:
            array = np.take(array, np.arange(max(1, sizes[axis])) % old_size, axis)
    return array


def _with_other_sizes(module: FlatModule) -> Iterator[Arrays]:
    """Yields the example with all its free sizes changed, in each of several ways."""
    if not any(None in shape for shape in module.shapes):
        return
    for change in _OTHER_SIZES:
        yield [
            _resized(x, shape, [change(size) for size in x.shape])
            for x, shape in zip(module.example, module.shapes)
        ]


def with_free_sizes(module: FlatModule, batch: int, others: int | None = None) -> Arrays:
    """The example with this batch, and with this size along the other free axes."""
    return [
        _resized(x, shape, [batch, *(others or size for size in x.shape[1:])])
        for x, shape in zip(module.example, module.shapes)
    ]


def _with_long_sequences(module: FlatModule) -> Iterator[Arrays]:
    """Yields one long sample, at falling lengths, for a module that takes sequences."""
    most_free_axes = max(shape[1:].count(None) for shape in module.shapes)  # Beside the batch.
    if most_free_axes != 1:  # With more, it is an image.
        return
    for length in _LONG_SEQUENCES:
        arrays = with_free_sizes(module, batch=1, others=length)
        # Repeated steps would hide which of them the module has used.
        yield [_with_a_slope(x) if _is_measurement(x) else x for x in arrays]


def _with_a_slope(array: np.ndarray) -> np.ndarray:
    return array + np.linspace(0, 1, array.size, dtype=array.dtype).reshape(array.shape)


def _is_mask(array: np.ndarray) -> bool:
    """Whether it has axes beside the batch, and only holds 0, 1 and scores that hide a step."""
    return array.ndim > 1 and bool(np.all((array == 0) | (array == 1) | (array <= _HIDDEN)))


def _is_measurement(array: np.ndarray) -> bool:
    """Whether it holds floats that may take any value, as pixels do and a mask does not."""
    return array.dtype.kind == "f" and not _is_mask(array)


def _with_negative_numbers(example: Arrays) -> Iterator[Arrays]:
    """Yields the example once for each input of whole numbers, with that one made negative."""
    for place, array in enumerate(example):
        if array.dtype.kind == "i" and not _is_mask(array):
            yield [*example[:place], -array - 1, *example[place + 1 :]]


def _with_a_padded_sample(example: Arrays) -> Iterator[Arrays]:
    """Yields the example with its last sample hidden in every mask, if it has a mask."""
    arrays = [array.copy() for array in example]
    masks = [array for array in arrays if _is_mask(array)]
    for mask in masks:
        hidden = min(0, mask.min())  # 0, or a value such as -1e9 in a mask that is added.
        mask[-1] = hidden
    if masks:
        yield arrays


class _BranchWatcher(TorchFunctionMode):
    """Notices when Python reads a value that comes from these tensors, as `if x.max() > 1` does."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        super().__init__()
        self.derived = {id(tensor): tensor for tensor in tensors}  # Kept, so that no id is reused.
        self.has_seen_a_read = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(argument) in self.derived for argument in pytree.tree_leaves([args, kwargs])):
            self.has_seen_a_read |= getattr(function, "__name__", "") in _READ_A_VALUE
            made = filter(torch.is_tensor, pytree.tree_leaves(result))
            self.derived |= {id(tensor): tensor for tensor in made}
        return result


def branches_on_values(module: FlatModule) -> bool:
    """Whether the module's Python code reads a value that comes from its float inputs."""
    tensors = module.tensors_for(module.example)
    watched = [tensor for tensor, x in zip(tensors, module.example) if _is_measurement(x)]
    if not watched:
        return False
    with evaluating(module), torch.no_grad(), _BranchWatcher(watched) as watcher:
        module(*tensors)
    return watcher.has_seen_a_read


def _with_other_values(example: Arrays, change: Callable[[np.ndarray], np.ndarray]) -> Arrays:
    return [change(x) if _is_measurement(x) else x for x in example]


def _first_that_works(
    module: FlatModule, attempts: Iterable[Arrays]
) -> tuple[Arrays, Arrays] | None:
    """The first of the attempts that the module takes, as (inputs, outputs)."""
    for inputs in attempts:
        with contextlib.suppress(NotRunnableError):
            return inputs, module.predict(inputs)
    return None


def cases_for(module: FlatModule, has_branches: bool) -> Iterator[Case]:
    """Yields one edge case of each kind, as far as the module itself takes one."""
    attempts: dict[str, Iterable[Arrays]] = {
        "at other sizes": _with_other_sizes(module),
        "for a batch of one": [with_free_sizes(module, batch=1)],
        "for a long sequence": _with_long_sequences(module),
        "for whole numbers below 0": _with_negative_numbers(module.example),
        "for a sample that is all padding": _with_a_padded_sample(module.example),
    }
    if has_branches:
        for adjective, change in _OTHER_VALUES.items():
            changed = _with_other_values(module.example, change)
            attempts[f"for {adjective} values, on which its code branches"] = [changed]
    for description, candidates in attempts.items():
        if working := _first_that_works(module, candidates):
            inputs, outputs = working
            yield Case(description, inputs, outputs, is_rare="padding" in description)


def _is_affordable(module: FlatModule, factor: Fraction, has_attention: bool) -> bool:
    """Whether one sample can be run with its free sizes multiplied by the factor."""
    for x, shape in zip(module.example, module.shapes):
        free = [size * factor for size, fixed in zip(x.shape[1:], shape[1:]) if fixed is None]
        if math.prod(x.shape[1:]) * factor ** len(free) > _MOST_VALUES:
            return False
        if has_attention and math.prod(free) > _LONGEST_FOR_ATTENTION ** len(free):
            return False
    return True


def beyond_size_tests(module: FlatModule, has_attention: bool) -> tuple[list[Case], list[str]]:
    """Cases on the other side of each test on a size, and a note if one is too large to run."""
    if not any(None in shape[1:] for shape in module.shapes):
        return [], []
    cases, notes = [], []
    for factor in sorted(module.size_tests.factors):
        if not _is_affordable(module, factor, has_attention):
            notes.append(
                f"The module's code may branch on a size from {float(factor):,.0f} times the "
                "example's on. The model always takes the path that the example took."
            )
            break
        inputs = [
            _resized(x, shape, [1, *(math.ceil(size * factor) for size in x.shape[1:])])
            for x, shape in zip(module.example, module.shapes)
        ]
        inputs = [_with_a_slope(x) if _is_measurement(x) else x for x in inputs]
        if working := _first_that_works(module, [inputs]):
            cases.append(Case(f"for an input of the shape {inputs[0].shape}", *working))
    return cases, notes
