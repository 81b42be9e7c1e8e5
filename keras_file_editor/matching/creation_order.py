"""Pairing unnamed layers by the order in which they were made.

The number in `dense_7` means nothing, but `dense_7` was made before `dense_8`. That order survives
what a layer's position does not, such as a Dropout on one branch or a renamed attribute.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..model.automatic_names import creation_number
from ..model.checkpoint import Node
from ..tensors.tensor import Shape
from . import alignment, layer_weights
from .candidates import pairwise
from .named_pairs import NamedPairs
from .parts import Part


def _candidates(part: Part, root: Node) -> Iterator[Part]:
    """The layers that the author's code made one by one.

    A built-in layer such as attention makes its own sublayers, so it counts as one.
    """
    is_container = part.structure in ("layers", "group") or not part.path
    inner = (each for each in part.walk() if each is not part and not each.members)
    has_unnamed = part.kind is None and any(root[p.path].name and not p.names for p in inner)
    if part.members and (is_container or (part.structure == "block" and has_unnamed)):
        for member in part.members:
            if member.path != part.path:
                yield from _candidates(member, root)
    elif part.path:
        yield part


def _by_class(tree: Part, root: Node, known: NamedPairs) -> dict[str, list[Part]]:
    """{class: its unpaired layers, in the order of the numbers in their automatic names}"""
    numbered: dict[str, list[tuple[int, Part]]] = {}
    for part in filter(known.is_open, _candidates(tree, root)):
        if found := creation_number(root[part.path].name):
            numbered.setdefault(found[0], []).append((found[1], part))
    return {
        stem: [part for _, part in sorted(listed, key=lambda item: item[0])]
        for stem, listed in numbered.items()
        # A number that comes twice shows that the model was put together from several runs.
        if len({number for number, _ in listed}) == len(listed)
    }


def _shapes(part: Part) -> tuple[Shape, ...]:
    units = (unit for unit in part.walk() if not unit.members)
    return tuple(weight.tensor.shape for unit in units for weight in unit.node.weights.values())


def _gain(saved: tuple[Shape, ...], wanted: tuple[Shape, ...]) -> int:
    """The score for pairing two layers with these weight shapes: high for each equal shape, and 1
    for an equal rank.
    """
    if not saved or not wanted or len(saved[0]) != len(wanted[0]):
        return 0
    return sum(
        layer_weights.KEPT if a == b else int(len(a) == len(b)) for a, b in zip(saved, wanted)
    )


class CreationOrder(NamedTuple):
    """
    Attributes:
        certain: The pairs that every best alignment has.
        answers: Two whole alignments, where more than one is best.
    """

    certain: dict[Part, Part]
    answers: list[dict[Part, Part]]


def pair_by_creation(
    trees: tuple[Part, Part], roots: tuple[Node, Node], known: NamedPairs
) -> CreationOrder:
    """Align each class's layers by that order and by shapes alone."""
    saved, wanted = (_by_class(tree, root, known) for tree, root in zip(trees, roots))
    certain: dict[Part, Part] = {}
    answers: list[dict[Part, Part]] = [{}, {}]
    for stem, rows in saved.items():
        # Only the model knows its classes, and so which names are automatic.
        columns = [part for part in wanted.get(stem, ()) if not part.names]
        if not columns:
            continue
        gains = pairwise([*map(_shapes, rows)], [*map(_shapes, columns)], _gain, np.int64)
        scopes = (
            [known.scope(p, tree) for p in parts] for parts, tree in zip((rows, columns), trees)
        )
        gains *= pairwise(next(scopes), next(scopes), lambda a, b: a <= b or b <= a)
        found = alignment.of_two_chains(gains)
        rival = found.pairs if found.rival is None else found.rival
        for answer, pairs in zip(answers, (found.pairs, rival)):
            answer |= {rows[i]: columns[j] for i, j in pairs}
        certain |= {
            rows[i]: columns[j] for i, j in found.pairs & rival if gains[i, j] >= layer_weights.KEPT
        }
    return CreationOrder(certain, answers if answers[0] != answers[1] else [])


def crosses_a_list(pairs: Iterable[tuple[Part, Part]]) -> bool:
    """Whether these pairs would reverse the order of two members of one list."""
    places: dict[object, list[tuple[int, int]]] = {}
    for saved, wanted in pairs:
        for first, second in itertools.product((saved, *saved.above()), (wanted, *wanted.above())):
            if first.order and second.order:
                lists = first.parent, first.order[0], second.parent, second.order[0]
                places.setdefault(lists, []).append((first.order[1], second.order[1]))
    return any(
        earlier[1] > later[1]
        for listed in places.values()
        for earlier, later in itertools.pairwise(sorted(listed))
    )
