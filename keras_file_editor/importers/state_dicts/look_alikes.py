"""Pairing the modules and layers that have the same shapes, where names have not paired them.

1. They pair by order if the modules' names are numbered and the layers come one after another.
2. Failing that, a normalization goes with the convolution that is listed before it.
3. Anything else is a tie. Its answers are listed with the likeliest first.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .modules import CONVOLUTION, Module
from .order import LayerOrder, is_module_before, without_numbers
from .places import Place

Answer = dict[Place, Module]
Order = tuple[int, ...]  # For each layer of a group, the number of the module that fills it.
_Item = TypeVar("_Item")
_NORMALIZATIONS = ("BatchNormalization", "LayerNormalization")
_MOST_ANSWERS_OF_A_GROUP = 128
_MOST_SEARCH_STEPS = 20_000


class Group(NamedTuple):
    """As many modules as layers, all of one shape. Each side is in an order that is possible."""

    modules: list[Module]
    places: list[Place]

    @property
    def is_of_normalizations(self) -> bool:
        return self.modules[0].kind in _NORMALIZATIONS  # All its modules are of one family.


def _in_order(items: list[_Item], is_before: Callable[[_Item, _Item], bool]) -> list[_Item]:
    """Sorts the items by `is_before`. Those that it does not order stay as they came."""
    ordered: list[_Item] = []
    for item in items:
        later_positions = (n for n, other in enumerate(ordered) if is_before(item, other))
        ordered.insert(next(later_positions, len(ordered)), item)
    return ordered


def _cuts(items: list[_Item], is_before: Callable[[_Item, _Item], bool]) -> set[int]:
    """The positions at which everything on the left is before everything on the right."""
    cuts = set()
    reach = 0  # The last position that some item so far is not before.
    for position, item in enumerate(items):
        reach = max(reach, position)
        for later in range(len(items) - 1, reach, -1):
            if not is_before(item, items[later]):
                reach = later
                break
        if reach == position:
            cuts.add(position + 1)
    return cuts


def _convolutions_by_file_order(modules: Sequence[Module]) -> dict[Module, Module]:
    """Maps each normalization to the convolution that the file lists right before it.

    In `conv1, conv2, bn1, bn2` that would mislead, so only one normalization may follow.
    """
    convolutions = {}
    for before, module, after in zip(modules, modules[1:], [*modules[2:], None]):
        is_alone = after is None or after.kind != module.kind
        if before.kind == CONVOLUTION and module.kind in _NORMALIZATIONS and is_alone:
            convolutions[module] = before
    return convolutions


def _convolutions_by_numbers(modules: Sequence[Module]) -> dict[Module, Module]:
    """Maps each normalization to the convolution with its holder and number: `a.bn2` to `a.conv2`.

    This is for a safetensors file, which has lost the order. The holder must have as many
    convolutions as normalizations of that kind.
    """
    by_holder: dict[str, list[Module]] = {}
    for module in modules:
        by_holder.setdefault(module.holder, []).append(module)
    convolutions = {}
    for siblings in by_holder.values():
        counts = Counter(module.kind for module in siblings)
        by_number = {_last_number(m): m for m in siblings if m.kind == CONVOLUTION}
        for module in siblings:
            if module.kind not in _NORMALIZATIONS or counts[module.kind] != counts[CONVOLUTION]:
                continue
            number = _last_number(module)
            if number is not None and module.key.isdecimal():
                number -= 1  # In an `nn.Sequential`, the convolution is the member before.
            if number in by_number:
                convolutions[module] = by_number[number]
    return convolutions


def _list_and_index(module: Module) -> tuple[str, int]:
    """Splits a name at its first number: `("blocks.", 2)` for `blocks.2.conv`. No number is 0."""
    parts = re.split(r"(\d+)", module.name, maxsplit=1)
    if len(parts) == 1:
        return module.name, 0
    list_name, index, _rest = parts
    return list_name, int(index)


def _counting_down(modules: list[Module]) -> Iterator[Order]:
    """For each list that the modules lie in, yields their order if that list runs backwards.

    A `forward` does that with `reversed(self.blocks)`.
    """
    split_names = [_list_and_index(module) for module in modules]
    list_names = [list_name for list_name, _ in split_names]
    indices = [index for _, index in split_names]
    for list_name in dict.fromkeys(list_names):
        members = [n for n, name in enumerate(list_names) if name == list_name]
        # The list's members take each other's positions, and all other modules keep theirs.
        backwards = dict(zip(members, sorted(members, key=lambda n: -indices[n])))
        yield tuple(backwards.get(n, n) for n in range(len(modules)))


def _orders_that_names_allow(modules: list[Module]) -> list[Order]:
    """The orders that put no module ahead of one that is before it, up to the search's limits."""
    complete: list[Order] = []
    pending: list[Order] = [()]
    for _ in range(_MOST_SEARCH_STEPS):
        if not pending or len(complete) == _MOST_ANSWERS_OF_A_GROUP:
            break
        chosen = pending.pop()
        if len(chosen) == len(modules):
            complete.append(chosen)
            continue
        remaining = [n for n in range(len(modules)) if n not in chosen]
        for candidate in reversed(remaining):  # So the earliest is the next to be popped.
            if not any(is_module_before(modules[n], modules[candidate]) for n in remaining):
                pending.append((*chosen, candidate))
    return complete


def _orders(group: Group) -> list[Order]:
    """The ways to pair a group, with the likeliest first.

    Those come first that keep the order of the names. That order is no proof, so the others follow.
    """
    allowed = _orders_that_names_allow(group.modules)
    permutations = itertools.permutations(range(len(group.places)))
    others = itertools.islice(permutations, _MOST_ANSWERS_OF_A_GROUP)
    # The plainest order leads. Next come those with one list backwards, and then all the rest.
    likeliest = allowed[:1]
    return list(dict.fromkeys([*likeliest, *_counting_down(group.modules), *allowed, *others]))


def _paired(groups: list[Group], orders: Sequence[Order]) -> Answer:
    """The pairs that result from one order for each group."""
    answer = {}
    for group, order in zip(groups, orders):
        for place, module_number in zip(group.places, order):
            answer[place] = group.modules[module_number]
    return answer


def _choices(groups: list[Group]) -> Iterator[Answer]:
    """Yields each way to pair all the groups once, with the likeliest first.

    Blocks that repeat were written by one piece of code. So the first answers give one order to all
    the groups whose names differ only in numbers, and the later ones let each group have its own.
    """
    patterns = [tuple(without_numbers(m.name) for m in group.modules) for group in groups]
    one_group_by_pattern = dict(zip(patterns, groups))
    orders = {pattern: _orders(group) for pattern, group in one_group_by_pattern.items()}

    def alike_for_each_pattern() -> Iterator[tuple[Order, ...]]:
        for chosen in _likeliest_first(list(orders.values())):
            by_pattern = dict(zip(orders, chosen))
            yield tuple(by_pattern[pattern] for pattern in patterns)

    independent = _likeliest_first([orders[pattern] for pattern in patterns])
    seen = set()
    for choice in itertools.chain(alike_for_each_pattern(), independent):
        if choice not in seen:
            seen.add(choice)
            yield _paired(groups, choice)


def _last_number(module: Module) -> int | None:
    match = re.search(r"\d{1,6}$", module.name)
    return int(match[0]) if match else None


class LookAlikes:
    """Lists the ways to pair groups of modules and layers that have the same shapes.

    Args:
        modules: All of the file's modules, in its order.
        keeps_order: Whether that is the order in which PyTorch made them.
        trusts_order: Whether numbered names may settle a pair. They always may for normalizations.
    """

    def __init__(
        self, modules: list[Module], keeps_order: bool, layers: LayerOrder, trusts_order: bool
    ) -> None:
        self._trusts_order = trusts_order
        self._layers, self._keeps_order = layers, keeps_order
        if keeps_order:
            self._convolution_before = _convolutions_by_file_order(modules)
        else:
            self._convolution_before = _convolutions_by_numbers(modules)

    def _split(self, group: Group) -> list[Group]:
        """Cut the group wherever both sides have an order. A part of one pair is settled."""
        modules = _in_order(group.modules, is_module_before)
        places = _in_order(group.places, self._layers.is_before)
        cuts = _cuts(modules, is_module_before) & _cuts(places, self._layers.is_before)
        if self._keeps_order:  # A U-Net may define `up3, up2, up1`, and call them in that order.
            # So a cut only counts where the numbers and the file's order agree on what is first.
            cuts = {cut for cut in cuts if set(modules[:cut]) == set(group.modules[:cut])}
        if not self._trusts_order and modules and not group.is_of_normalizations:
            cuts = {len(modules)}  # The group stays whole.
        spans = itertools.pairwise([0, *sorted(cuts)])
        return [Group(modules[start:stop], places[start:stop]) for start, stop in spans]

    def _split_by_convolutions(self, group: Group, known: Mapping[Place, Module]) -> list[Group]:
        """Splits a group of normalizations, by the `known` layers of the convolutions before them.

        A normalization is settled if its convolution's layer feeds exactly one layer of the group.
        """
        place_of = {module: place for place, module in known.items()}
        pairs: Answer = {}
        for module in group.modules:
            convolution = self._convolution_before.get(module)
            if convolution in place_of:
                fed_paths = self._layers.paths_fed_directly_by(place_of[convolution])
                following = [place for place in group.places if place.path in fed_paths]
                if len(following) == 1:
                    pairs[following[0]] = module
        # `bn1` may stand before `conv1`, and then the last convolution has no normalization. So
        # pairs that come only from the numbers in names count only if they settle the whole group.
        if not self._keeps_order and len(pairs) < len(group.modules):
            return [group]
        settled = [Group([module], [place]) for place, module in pairs.items()]
        rest = Group(
            [module for module in group.modules if module not in pairs.values()],
            [place for place in group.places if place not in pairs],
        )
        return settled + self._split(rest)

    def answers(self, groups: list[Group], known: Mapping[Place, Module]) -> Iterator[Answer]:
        """Yields every answer for the groups, each with the `known` pairs. Several mean a tie.

        Normalizations are paired last, because they follow the choice for their convolutions.
        """
        parts = [part for group in groups for part in self._split(group)]
        normalizations = [part for part in parts if part.is_of_normalizations]
        others = [part for part in parts if not part.is_of_normalizations]
        for choice in _choices(others):
            so_far = {**known, **choice}
            narrowed = []
            for part in normalizations:
                if len(part.modules) > 1:
                    narrowed += self._split_by_convolutions(part, so_far)
                else:
                    narrowed.append(part)
            for normalization_pairs in _choices(narrowed):
                yield so_far | normalization_pairs


def _likeliest_first(options: list[list[_Item]]) -> Iterator[tuple[_Item, ...]]:
    """Yields what `itertools.product(*options)` does, in another order.

    The fewer lists depart from their first option, the earlier a combination comes.
    """
    with_a_choice = [number for number, items in enumerate(options) if len(items) > 1]
    for count in range(len(with_a_choice) + 1):
        for departing in itertools.combinations(with_a_choice, count):
            allowed = [
                items[1:] if number in departing else items[:1]
                for number, items in enumerate(options)
            ]
            yield from itertools.product(*allowed)
