"""Going through a graph without recursion, so that its length does not matter."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def inputs_first(
    ends: Iterable[Item],
    inputs_of: Callable[[Item], Iterable[Item]],
    key: Callable[[Item], Hashable] = id,
) -> list[Item]:
    """The ends and all that they depend on, each once, and each after its own inputs.

    For `c = a + a` and `d = c * b`, the end `d` gives `[a, c, b, d]`. Two items with the same
    `key` are one item.
    """
    ordered: list[Item] = []
    seen: set[Hashable] = set()
    pending = [(end, False) for end in ends][::-1]
    while pending:
        item, has_its_inputs = pending.pop()
        if has_its_inputs:
            ordered.append(item)
        elif key(item) not in seen:
            seen.add(key(item))
            pending.append((item, True))
            pending += [(each, False) for each in inputs_of(item)][::-1]
    return ordered
