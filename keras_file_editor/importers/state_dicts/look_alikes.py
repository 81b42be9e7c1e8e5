"""Pairing the modules and layers that have the same shapes, where names have not paired them.

1. They pair by order if the modules' names are numbered and the layers come one after another.
2. Failing that, a normalization goes with the convolution that is listed before it.
3. Anything else is a tie. Its answers are listed with the likeliest first.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .modules import CONVOLUTION, Module
from .order import LayerOrder, is_module_before, without_numbers
from .places import Place

Answer = dict[Place, Module]
_Item = TypeVar("_Item")
_NORMALIZATIONS = ("BatchNormalization", "LayerNormalization")
_MOST_ANSWERS_OF_A_GROUP = 128
_MOST_SEARCH_STEPS = 20_000


class Group(NamedTuple):
    """As many modules as layers, all of one shape. Each side is in an order that is possible."""

    modules: list[Module]
    places: list[Place]


def _in_order(items: list[_Item], is_before: Callable[[_Item, _Item], bool]) -> list[_Item]:
    """Each item after all that are before it, and otherwise in the order in which they came."""
    found: list[_Item] = []
    for item in items:
        later = (n for n, other in enumerate(found) if is_before(item, other))
        found.insert(next(later, len(found)), item)
    return found


def _cuts(items: list[_Item], is_before: Callable[[_Item, _Item], bool]) -> set[int]:
    """The positions at which everything on the left is before everything on the right."""
    cuts, reach = set(), 0
    for number, item in enumerate(items):
        later = range(len(items) - 1, max(number, reach), -1)
        reach = max(reach, next((n for n in later if not is_before(item, items[n])), number))
        if reach == number:
            cuts.add(number + 1)
    return cuts


def _convolutions_before(modules: Sequence[Module], keeps_order: bool) -> dict[Module, Module]:
    """{a normalization: the convolution that is listed before it}

    In `conv1, conv2, bn1, bn2` that would mislead, so only one normalization may follow. A
    safetensors file has lost the order, and there the two must have a holder or a number in common.
    """
    found = {}
    if keeps_order:
        for before, module, after in zip(modules, modules[1:], [*modules[2:], None]):
            is_alone = after is None or after.kind != module.kind
            if before.kind == CONVOLUTION and module.kind in _NORMALIZATIONS and is_alone:
                found[module] = before
        return found
    siblings: dict[str, list[Module]] = {}
    for module in modules:
        siblings.setdefault(module.name.rpartition(".")[0], []).append(module)
    for held in siblings.values():
        convolutions = {_last_number(each): each for each in held if each.kind == CONVOLUTION}
        for module in (each for each in held if each.kind in _NORMALIZATIONS):
            number = _last_number(module)
            if number is not None and module.name.rpartition(".")[2].isdecimal():
                number -= 1  # In an `nn.Sequential`, it is the next member.
            counts = [
                sum(each.kind == kind for each in held) for kind in (CONVOLUTION, module.kind)
            ]
            if number in convolutions and counts[0] == counts[1]:
                found[module] = convolutions[number]
    return found


def _counting_down(modules: list[Module]) -> Iterator[tuple[int, ...]]:
    """The orders in which `reversed(self.blocks)` calls them, for each list that they lie in."""
    lists = (re.split(r"(\d+)", module.name, maxsplit=1)[:2] for module in modules)
    blocks = [(parts[0], int(parts[1]) if parts[1:] else 0) for parts in lists]
    for name in dict.fromkeys(name for name, _ in blocks):
        members = [n for n, block in enumerate(blocks) if block[0] == name]
        backwards = dict(zip(members, sorted(members, key=lambda n: -blocks[n][1])))
        yield tuple(backwards.get(n, n) for n in range(len(modules)))


def _last_number(module: Module) -> int | None:
    found = re.search(r"\d{1,6}$", module.name)
    return int(found[0]) if found else None


class LookAlikes:
    """`modules` are all of the file's, in its order."""

    def __init__(
        self, modules: list[Module], keeps_order: bool, layers: LayerOrder, trusts_order: bool
    ) -> None:
        self._trusts_order = trusts_order
        self._layers, self._keeps_order = layers, keeps_order
        self._convolutions = _convolutions_before(modules, keeps_order)

    def _split(self, group: Group) -> list[Group]:
        """Cut the group wherever both sides have an order. A part of one pair is settled."""
        modules = _in_order(group.modules, is_module_before)
        places = _in_order(group.places, self._layers.is_before)
        cuts = _cuts(modules, is_module_before) & _cuts(places, self._layers.is_before)
        if self._keeps_order:  # A U-Net may define `up3, up2, up1`, and call them in that order.
            cuts = {cut for cut in cuts if {*modules[:cut]} == {*group.modules[:cut]}}
        if not self._trusts_order and modules and modules[0].kind not in _NORMALIZATIONS:
            cuts = {len(modules)}
        spans = itertools.pairwise([0, *sorted(cuts)])
        return [Group(modules[start:stop], places[start:stop]) for start, stop in spans]

    def _split_by_convolutions(self, group: Group, known: Mapping[Place, Module]) -> list[Group]:
        homes = {module: place for place, module in known.items()}
        pairs: Answer = {}
        for module in group.modules:
            convolution = self._convolutions.get(module)
            if convolution in homes:
                fed = self._layers.paths_fed_directly_by(homes[convolution])
                following = [place for place in group.places if place.path in fed]
                if len(following) == 1:
                    pairs[following[0]] = module
        # `bn1` may stand before `conv1`, and then the last convolution has no normalization.
        if not self._keeps_order and len(pairs) < len(group.modules):
            return [group]
        rest = Group(
            [module for module in group.modules if module not in pairs.values()],
            [place for place in group.places if place not in pairs],
        )
        return [*(Group([module], [place]) for place, module in pairs.items()), *self._split(rest)]

    def _orders(self, group: Group) -> list[tuple[int, ...]]:
        """The ways to pair a group, each as the number of the module for every layer.

        Those come first that keep what order there is. The rule is no proof, so the others follow.
        """
        modules, places = group
        found: list[tuple[int, ...]] = []
        pending: list[tuple[int, ...]] = [()]
        for _ in range(_MOST_SEARCH_STEPS):
            if not pending or len(found) == _MOST_ANSWERS_OF_A_GROUP:
                break
            chosen = pending.pop()
            if len(chosen) == len(modules):
                found.append(chosen)
                continue
            free = [n for n in range(len(modules)) if n not in chosen]
            firsts = [
                n for n in free if not any(is_module_before(modules[m], modules[n]) for m in free)
            ]
            pending += [(*chosen, number) for number in reversed(firsts)]
        others = itertools.islice(
            itertools.permutations(range(len(places))), _MOST_ANSWERS_OF_A_GROUP
        )
        return list(dict.fromkeys([*found[:1], *_counting_down(modules), *found, *others]))

    def _choices(self, groups: list[Group]) -> Iterator[Answer]:
        """Blocks that repeat were written by one piece of code, so first they all choose alike."""
        patterns = [tuple(without_numbers(m.name) for m in group.modules) for group in groups]
        orders = {p: self._orders(group) for p, group in dict(zip(patterns, groups)).items()}
        alike = (
            tuple(dict(zip(orders, choice))[pattern] for pattern in patterns)
            for choice in _likeliest_first(list(orders.values()))
        )
        seen = set()
        for choice in itertools.chain(alike, _likeliest_first([orders[p] for p in patterns])):
            if choice not in seen:
                seen.add(choice)
                yield {
                    place: group.modules[number]
                    for group, order in zip(groups, choice)
                    for place, number in zip(group.places, order)
                }

    def answers(self, groups: list[Group], known: Mapping[Place, Module]) -> Iterator[Answer]:
        """Every answer for the groups, together with the `known` pairs. One means no tie."""
        parts = [part for group in groups for part in self._split(group)]
        normalizations = [part for part in parts if part.modules[0].kind in _NORMALIZATIONS]
        others = [part for part in parts if part.modules[0].kind not in _NORMALIZATIONS]
        for choice in self._choices(others):
            so_far, smaller = {**known, **choice}, []
            for part in normalizations:
                smaller += self._split_by_convolutions(part, so_far) if part.modules[1:] else [part]
            yield from ({**so_far, **more} for more in self._choices(smaller))


def _likeliest_first(options: list[list[_Item]]) -> Iterator[tuple[_Item, ...]]:
    """One from each list. The fewer lists depart from their first option, the earlier it comes."""
    open_lists = [number for number, listed in enumerate(options) if listed[1:]]
    for count in range(len(open_lists) + 1):
        for departing in itertools.combinations(open_lists, count):
            yield from itertools.product(
                *(listed[1:] if n in departing else listed[:1] for n, listed in enumerate(options))
            )
