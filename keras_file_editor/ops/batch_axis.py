"""Whether the first axis of a model's tensors is still the batch's.

Keras can reshape to two free sizes only if one is the tensor's own first axis. A function that
says `shape(x)[0]` means the same only as long as nothing has folded another axis into that one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..runtime import symbolic
from ..runtime.keras_internals import import_keras
from .operands import is_tensor
from .sizes import NO_AXIS, Size, Sizes

_PROBE_SIZE = 7919  # No axis of a model is likely to have this size.


def _mapped(change: Callable[[Any], Any], nested: Any) -> Any:
    """The nested lists and dicts with `change` applied to each item. `Sizes` stay `Sizes`."""
    if isinstance(nested, dict):
        return {key: _mapped(change, item) for key, item in nested.items()}
    if type(nested) in (list, tuple, Sizes):
        return type(nested)(_mapped(change, item) for item in nested)
    return change(nested)


def _is_batch_size(item: Any) -> bool:
    return isinstance(item, Size) and item.axis == 0


def _has_free_batch(item: Any) -> bool:
    return is_tensor(item) and item.shape[:1] == (None,)


def _with_fixed_batch(item: Any) -> Any:
    """The argument as it would be for a batch of the size `_PROBE_SIZE`."""
    if _has_free_batch(item):
        return symbolic.placeholder((_PROBE_SIZE, *item.shape[1:]), item.dtype)
    return _PROBE_SIZE * item.factor if _is_batch_size(item) else item


class BatchAxis:
    """Makes the calls of known functions, and notices when one moves the batch off axis 0.

    The calls are only recorded at first. They are examined once a size of axis 0 is used.
    """

    def __init__(self) -> None:
        self._unchecked: list[tuple[Callable[..., Any], Any, Any]] = []
        self._has_moved = False

    def call(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """Call the function, and record the call."""
        given = _mapped(self._marked_if_batch_moved, [arguments, keywords])
        marked_arguments, marked_keywords = given
        result = function(*marked_arguments, **marked_keywords)
        self._unchecked.append((function, given, result))
        return result

    def _marked_if_batch_moved(self, item: Any) -> Any:
        """The argument, but a size of axis 0 gets `NO_AXIS` if an earlier call moved the batch."""
        if not _is_batch_size(item):
            return item
        while self._unchecked and not self._has_moved:
            self._has_moved = self._moves_the_batch(*self._unchecked.pop())
        return replace(item, axis=NO_AXIS) if self._has_moved else item

    @staticmethod
    def _moves_the_batch(function: Callable[..., Any], given: Any, result: Any) -> bool:
        """Whether a call gave a tensor whose free first axis is not the batch.

        The call is made again with a batch of an unusual size, to see whether that size comes out.
        """
        flatten = import_keras().tree.flatten
        if not any(map(_has_free_batch, flatten(result))):
            return False
        arguments, keywords = _mapped(_with_fixed_batch, given)
        probed = flatten(function(*arguments, **keywords))
        return any(
            _has_free_batch(free) and fixed.shape[:1] != (_PROBE_SIZE,)
            for free, fixed in zip(flatten(result), probed)
        )
