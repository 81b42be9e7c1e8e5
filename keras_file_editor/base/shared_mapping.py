"""Changing one entry of a large mapping without copying it, as every edit in a history does."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import TypeVar

Item = TypeVar("Item")
_SMALL = 64


class _Patched(Mapping[str, Item]):
    """A shared dict, with other values for a few of its keys."""

    def __init__(self, base: Mapping[str, Item], patch: dict[str, Item]) -> None:
        self.base, self.patch = base, patch

    def __getitem__(self, key: str) -> Item:
        return self.patch[key] if key in self.patch else self.base[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)

    def items(self) -> ItemsView[str, Item]:
        return {**self.base, **self.patch}.items()

    def values(self) -> ValuesView[Item]:
        return {**self.base, **self.patch}.values()


def with_entry(mapping: Mapping[str, Item], key: str, value: Item) -> Mapping[str, Item]:
    """The mapping with `value` under `key`. The given one is left as it is."""
    base, patch = (mapping.base, mapping.patch) if isinstance(mapping, _Patched) else (mapping, {})
    patch = {**patch, key: value}
    # At this size, copying the patch costs as much as now and then folding it in.
    if key not in base or len(base) < _SMALL or len(patch) ** 2 > len(base):
        return {**base, **patch}
    return _Patched(base, patch)
