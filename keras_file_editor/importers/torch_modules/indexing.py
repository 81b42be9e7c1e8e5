"""Negative indices in `x[rows, columns]`, which the TorchScript exporter gets wrong.

It writes one gather at `rows * width + columns`, so a column of -1 reads from the row before.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree


def _axis_count(item: Any) -> int:
    """How many axes of the tensor one part of an index stands for. `...` counts as none."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if torch.is_tensor(item) and item.dtype == torch.bool else 1


def _is_list_of_places(item: Any) -> bool:
    return torch.is_tensor(item) and item.ndim > 0 and item.dtype in (torch.int32, torch.int64)


class IndicesFromTheStart(torch.overrides.TorchFunctionMode):
    """A context in which such indices are made positive first.

    Those that come from `arange` alone are left, so that the import can still see through them.
    They do not depend on the data, so the example would show any fault.
    """

    def __init__(self) -> None:
        super().__init__()
        # The tensors that come from `arange` alone, by their `id`. Holding them keeps Python from
        # giving the same `id` to a later tensor.
        self._from_arange: dict[int, Any] = {}

    def _from_the_start(self, x: Any, index: tuple[Any, ...]) -> tuple[Any, ...]:
        items, axis = [], 0
        for item in index:
            if item is Ellipsis:
                axis += x.ndim - sum(map(_axis_count, index))
            if _is_list_of_places(item) and id(item) not in self._from_arange:
                items.append(torch.where(item < 0, item + x.size(axis), item))
            else:
                items.append(item)
            axis += _axis_count(item)
        return tuple(items)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            x, index = args
            if sum(isinstance(item, list) or _is_list_of_places(item) for item in index) > 1:
                args = x, self._from_the_start(x, index)
        result = function(*args, **(kwargs or {}))
        # While a module is traced, a size is a tensor without axes.
        given = [x for x in pytree.tree_leaves([args, kwargs]) if torch.is_tensor(x) and x.ndim]
        is_from_arange = given and all(id(x) in self._from_arange for x in given)
        if torch.is_tensor(result) and (function is torch.arange or is_from_arange):
            self._from_arange[id(result)] = result
        return result
