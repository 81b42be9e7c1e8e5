"""The numbers that a module's code compares sizes with, as in `if x.size(2) > 256`.

An export keeps only the branch that the example took, so it must be tried on the other side too.
"""

from __future__ import annotations

import operator
from fractions import Fraction
from typing import Any

import torch

_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")


class SizeTests(torch.overrides.TorchFunctionMode):
    """Watches a module that is being traced, where each size is a tensor without axes.

    Attributes:
        factors: For each test, by how much the size must change to give the other answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.factors: set[Fraction] = set()

    def _note(self, comparison: str, size: int, bound: int) -> None:
        answer = getattr(operator, comparison)
        nearby = (bound - 1, bound, bound + 1)
        others = [n for n in nearby if n > 0 and answer(n, bound) != answer(size, bound)]
        if others and size > 0:
            self.factors.add(Fraction(min(others, key=lambda n: abs(n - size)), size))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if name in _COMPARISONS and len(args) == 2 and type(args[1]) is int:
            size, bound = args
            is_a_size = torch.is_tensor(size) and size.ndim == 0 and size.dtype == torch.int64
            # A size that equals the number is being checked, as in `assert channels == 3`.
            if is_a_size and not (name in ("eq", "ne") and int(size) == bound):
                self._note(name, int(size), bound)
        return function(*args, **(kwargs or {}))
