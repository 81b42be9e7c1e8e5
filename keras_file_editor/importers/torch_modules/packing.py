"""Packed sequences, as a padded batch with its lengths.

Packing sorts a batch by length and drops its padding, so the shapes depend on the data. A Keras
model cannot have that. It keeps the padding and masks it, which gives the same for each real step.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree

_PACK, _PAD = rnn.pack_padded_sequence, rnn.pad_packed_sequence


@contextlib.contextmanager
def _replacing(module: Any, replacements: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replaces these functions in PyTorch, and in the user's files that import them by name."""
    forwards = (getattr(type(part), "forward", None) for part in module.modules())
    namespaces = {}
    for loaded in list(sys.modules.values()):
        namespace = getattr(loaded, "__dict__", {})
        if _PACK.__name__ in namespace or _PAD.__name__ in namespace:
            namespaces[id(namespace)] = namespace
    for forward in filter(inspect.isfunction, forwards):  # Its file may use other names.
        namespace = inspect.unwrap(forward).__globals__
        namespaces[id(namespace)] = namespace
    with contextlib.ExitStack() as stack:
        for namespace in namespaces.values():
            for original, replacement in replacements.items():
                for name in [name for name, value in namespace.items() if value is original]:
                    stack.callback(namespace.__setitem__, name, original)
                    namespace[name] = replacement
        yield


class FullLength:
    """PyTorch's own packing, but for a batch in any order, and unpacking gives all steps back.

    Attributes:
        has_lengthened: Whether the module would have cut a batch to its longest sample.
    """

    def __init__(self) -> None:
        self.has_lengthened = False
        # A recurrent layer passes `batch_sizes` on, so that tells which batch a sequence is of.
        self._steps_by_batch_sizes: dict[Any, int] = {}

    def _pack(
        self, input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> Any:
        packed = _PACK(input, lengths, batch_first, enforce_sorted=False)
        self._steps_by_batch_sizes[packed.batch_sizes] = input.shape[1 if batch_first else 0]
        return packed

    def _pad(
        self,
        sequence: Any,
        batch_first: bool = False,
        padding_value: float = 0.0,
        total_length: int | None = None,
    ) -> Any:
        if total_length is None:
            self.has_lengthened = True
            total_length = self._steps_by_batch_sizes.get(sequence.batch_sizes)
        return _PAD(sequence, batch_first, padding_value, total_length)

    @contextlib.contextmanager
    def within(self, module: Any) -> Iterator[None]:
        with _replacing(module, {_PACK: self._pack, _PAD: self._pad}):
            yield
        self._steps_by_batch_sizes.clear()


class _Padded(NamedTuple):
    """What stands for a packed sequence in an export. `steps_first` is (steps, batch, features)."""

    steps_first: Any
    lengths: Any


def _as_padded(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Padded:
    if not torch.is_tensor(lengths):
        raise TypeError("give `pack_padded_sequence` its lengths as a tensor, and not as a list")
    return _Padded(input.transpose(0, 1) if batch_first else input, lengths)


def _unpacked(
    sequence: _Padded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Any, Any]:
    steps, lengths = sequence
    if padding_value:  # A recurrent layer has left zeros.
        is_padding = torch.arange(steps.shape[0])[:, None] >= lengths[None, :]
        steps = steps.masked_fill(is_padding[..., None], padding_value)
    return steps.transpose(0, 1) if batch_first else steps, lengths


class _KeepingAlive(torch.autograd.Function):
    """Gives `state`, and makes the export read `steps` too.

    The exporter fails on a packed sequence of which only the last state is used.
    """

    @staticmethod
    def forward(context: Any, state: Any, steps: Any) -> Any:
        return state.clone()

    @staticmethod
    def symbolic(graph: Any, state: Any, steps: Any) -> Any:
        return graph.op("CastLike", state, steps).setType(state.type())


def _forward_with_lengths(forward: Callable[..., Any], input: Any, hx: Any = None) -> Any:
    """A recurrent module's `forward`, which also takes a `_Padded`.

    The exporter turns "pack, run, unpack" into one operator that is given the lengths. That needs
    no sorted batch, but the call that is traced does. So every length is set to the full one, in a
    way that the trace does not see.
    """
    if not isinstance(input, _Padded):
        return forward(input, hx)
    lengths = input.lengths.to(torch.int64).clone()
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    lengths.fill_(input.steps_first.shape[0])
    torch._C._set_tracing_state(trace)
    outputs, states = forward(_PACK(input.steps_first, lengths), hx)
    steps_first, _lengths = _PAD(outputs)
    states = pytree.tree_map(lambda state: _KeepingAlive.apply(state, steps_first), states)
    return _Padded(steps_first, input.lengths), states


@contextlib.contextmanager
def as_padded_batches(module: Any) -> Iterator[None]:
    """While TorchScript traces the module, its packed sequences stay padded."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replacing(module, {_PACK: _as_padded, _PAD: _unpacked}))
        for part in module.modules():
            if type(part) in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
                forward = functools.partial(_forward_with_lengths, part.forward)
                stack.enter_context(mock.patch.object(part, "forward", forward))
        yield
