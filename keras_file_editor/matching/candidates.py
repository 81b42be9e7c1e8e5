"""The layers inside two paired models or blocks, and which of them may pair with which."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .evidence import Evidence
from .named_pairs import NamedPairs
from .parts import OWN_WEIGHTS, Part

# How far to open: only what has no counterpart, then nested models and lists, then blocks too.
LEVELS = ((), ("group",), ("group", "block"))


def pairwise(
    left: Sequence[Hashable], right: Sequence[Hashable], test: Callable[..., Any], dtype: Any = bool
) -> np.ndarray:
    """`test` for every pair, called once for each pair of distinct values."""
    rows, columns = ({value: i for i, value in enumerate(dict.fromkeys(s))} for s in (left, right))
    table = np.array([[test(a, b) for b in columns] for a in rows], dtype).reshape(
        len(rows), len(columns)
    )
    return table[np.ix_([rows[value] for value in left], [columns[value] for value in right])]


def holder_signature(part: Part) -> tuple[str, str | None, frozenset[str]]:
    """What holders are compared by: (shape, class, the attribute names inside a custom block)."""
    inside = frozenset(a for member in part.members for a in member.attributes) - {OWN_WEIGHTS}
    return part.structure, part.class_key, inside if part.structure == "block" else frozenset()


def may_pair_whole(first: tuple, second: tuple) -> bool:
    """Whether two holders, given by `holder_signature`, are alike enough to pair without
    being opened.

    Two custom blocks are if they have the same class, or share over half of their attribute names.
    """
    if first[0] != second[0]:
        return False
    shared = first[2] & second[2]
    same_class = first[1] is not None and first[1] == second[1]
    return first[0] != "block" or same_class or 2 * len(shared) > min(len(first[2]), len(second[2]))


class OpenParts:
    """The parts of the file, or of the model, that are up for pairing.

    Opening one puts its members in its place.
    """

    def __init__(self, root: Part) -> None:
        self.root = root
        self.items = list(root.members) if root.members else [root] * (root.structure == "unit")

    def labels(self, part: Part, evidence: str) -> Iterable[str]:
        """A part's `names` or its `attributes`.

        The root's own are no evidence about what is inside it.
        """
        return () if part is self.root else getattr(part, evidence)

    def open(self, parts: set[Part]) -> None:
        self.items = [inner for p in self.items for inner in (p.members if p in parts else [p])]

    def before(self) -> np.ndarray:
        """`[i, k]` is true where item i is known to come before item k."""
        table = np.zeros((len(self.items),) * 2, bool)
        places = {part: index for index, part in enumerate(self.items)}

        def fill(part: Part, start: int) -> int:
            if part in places:
                return start + 1
            for chain, members in itertools.groupby(part.members, lambda m: m.order and m.order[0]):
                ends = list(itertools.accumulate(members, lambda at, m: fill(m, at), initial=start))
                start = ends[-1]
                for first, last in itertools.pairwise(ends) if chain is not None else ():
                    table[first:last, last:start] = True
            return start

        fill(self.root, 0)
        return table


class Region:
    """The members of two paired holders, opened until they can be paired with each other.

    Attributes:
        anchors: {saved item: (model item, why)} for the pairs that a name settles.
    """

    def __init__(self, saved: Part, wanted: Part, level: int, named_pairs: NamedPairs) -> None:
        self.left, self.right, self.named_pairs = OpenParts(saved), OpenParts(wanted), named_pairs
        self.anchors: dict[Part, tuple[Part, Evidence]] = {}
        self.taken: set[Part] = set()
        while self._open_where(lambda part: part.structure in ("layers", *LEVELS[level])):
            pass
        self._anchor()
        while self._open_unmatched():
            while self._open_where(lambda part: part.structure in ("layers", *LEVELS[level])):
                pass
            self._anchor()

    def _open_where(self, test: Callable[[Part], bool]) -> bool:
        """Open the holders on both sides that pass the test and are not paired yet.

        Returns whether there were any.
        """
        closed = self.taken | self.named_pairs.settled
        items = (part for side in (self.left, self.right) for part in side.items)
        opened = {part for part in items if part.members and part not in closed and test(part)}
        self.left.open(opened)
        self.right.open(opened)
        return bool(opened)

    def free(self, side: OpenParts) -> list[Part]:
        """The items of a side that no name has paired, which the search is left with."""
        return [p for p in side.items if p not in self.taken and not self.is_settled(p)]

    def is_settled(self, part: Part) -> bool:
        return part in self.named_pairs.settled and part not in (self.left.root, self.right.root)

    def _open_unmatched(self) -> bool:
        """Look inside the holders that cannot be paired whole. Returns whether there were any.

        If the file has `block/dense` and the model has only `dense`, `block` is opened, so that the
        two Dense layers can pair. That is done for two kinds of holder, in this order:

        1. One that contains a layer whose named partner is an item of the other side.
        2. One for which the other side has no holder of the same sort.
        """
        partners = (self.named_pairs.partner.get(p) for p in (*self.left.items, *self.right.items))
        around_a_partner = {holder for partner in partners if partner for holder in partner.above()}
        if self._open_where(around_a_partner.__contains__):
            return True

        saved, wanted = self.free(self.left), self.free(self.right)
        are_alike = pairwise(
            [*map(self._signature, saved)], [*map(self._signature, wanted)], may_pair_whole
        )
        has_its_like = np.append(are_alike.any(axis=1), are_alike.any(axis=0))
        unmatched = {
            part
            for part, is_matched in zip([*saved, *wanted], has_its_like)
            if not is_matched and part.structure != "attention"
        }
        # Nested models go first, because the counterpart of a block may be inside one.
        if self._open_where(lambda part: part in unmatched and part.structure == "group"):
            return True
        return self._open_where(unmatched.__contains__)

    def _signature(self, part: Part) -> tuple:
        """As `holder_signature`. But if the sides differ in their number of layers, a list
        is not taken for
        a nested model.
        """
        is_list = part.structure == "group" and all(m.structure != "layers" for m in part.members)
        return ("list", None, frozenset()) if is_list and self.is_uneven else holder_signature(part)

    @functools.cached_property
    def is_uneven(self) -> bool:
        """Whether the two sides have different numbers of layers with weights."""
        sides = self.left, self.right
        return len({sum(not p.members for p in side.root.walk()) for side in sides}) > 1

    def _anchor(self) -> None:
        """Pair the items that a name settles.

        First come the pairs that are known for the whole model. Then come items whose layer name,
        or else whose attribute name, occurs exactly once on each side of this region.
        """
        across = set(self.right.items)
        for part in self.left.items:
            partner = self.named_pairs.partner.get(part)
            if partner in across and part is not self.left.root:
                self._pin(part, partner, self.named_pairs.reasons[part])
        for evidence, reason in (
            ("names", Evidence.LAYER_NAME),
            ("attributes", Evidence.ATTRIBUTE_NAME),
        ):
            unique = []
            for side in self.left, self.right:
                free = [part for part in self.free(side) if part not in self.named_pairs.partner]
                counts = Counter(label for part in free for label in side.labels(part, evidence))
                unique.append(
                    {t: p for p in free for t in side.labels(p, evidence) if counts[t] == 1}
                )
            for label, part in unique[0].items():
                other = unique[1].get(label)
                if other and not self._names_keep_apart(part, other):
                    self._pin(part, other, reason)

    def _pin(self, saved: Part, wanted: Part, reason: Evidence) -> None:
        if not {saved, wanted} & self.taken:
            self.anchors[saved] = wanted, reason
            self.taken |= {saved, wanted}

    def _scopes(self, side: OpenParts, parts: list[Part]) -> list[frozenset[object]]:
        return [self.named_pairs.scope(part, side.root) for part in parts]

    def _names_keep_apart(self, saved: Part, wanted: Part) -> bool:
        """Whether two items have different chosen names, or lie inside differently named
        holders.
        """
        (first,), (second,) = self._scopes(self.left, [saved]), self._scopes(self.right, [wanted])
        renamed = saved.names and wanted.names and not {*saved.names} & {*wanted.names}
        return bool(renamed) or not (first <= second or second <= first)

    def allowed(self, rows: list[Part], columns: list[Part]) -> np.ndarray:
        """`[i, j]` says whether the names let the saved item i pair with the model's item j.

        They must not lie in differently named holders, or have different chosen names. An item
        whose name the other side has too may only pair with the item of that name.
        """
        scopes = self._scopes(self.left, rows), self._scopes(self.right, columns)
        table = pairwise(*scopes, lambda first, second: first <= second or second <= first)
        for evidence in "names", "attributes":
            left = [set(self.left.labels(part, evidence)) for part in rows]
            right = [set(self.right.labels(part, evidence)) for part in columns]
            shared = {
                label: i + 1 for i, label in enumerate(set().union(*left) & set().union(*right))
            }
            a, b = (
                np.array([max((shared.get(t, 0) for t in labels), default=0) for labels in side])
                for side in (left, right)
            )
            table &= a[:, None] == b[None, :]  # A label that both sides have is spoken for.
            if evidence == "names":
                table &= ~(np.outer([*map(bool, left)], [*map(bool, right)]) & (a == 0)[:, None])
        for parts, others, view in (rows, columns, table), (columns, rows, table.T):
            for index, part in enumerate(parts):
                partner = self.named_pairs.partner.get(part)
                if partner and part not in (self.left.root, self.right.root):
                    view[index] &= [partner in other.above() for other in others]
        return table

    def orders(self, rows: list[Part], columns: list[Part]) -> tuple[np.ndarray, ...]:
        """(the known order of the rows, that of the columns, the pairs that cross no anchor)

        If `b` is anchored, a saved layer before `b` should not pair with one that the model has
        after `b`.
        """
        left, right = self.left.before(), self.right.before()
        at = {p: i for side in (self.left, self.right) for i, p in enumerate(side.items)}
        free_saved, free_wanted = [at[part] for part in rows], [at[part] for part in columns]
        saved_anchors = np.array([at[part] for part in self.anchors], int)
        wanted_anchors = np.array([at[part] for part, _ in self.anchors.values()], int)

        def before(order: np.ndarray, first: Any, second: Any) -> np.ndarray:
            return order[np.ix_(first, second)]

        # An anchor that has changed places with another says nothing about the rest.
        swapped = before(left, saved_anchors, saved_anchors)
        swapped = swapped & before(right, wanted_anchors, wanted_anchors).T
        stayed = ~(swapped.any(0) | swapped.any(1))
        saved_anchors, wanted_anchors = saved_anchors[stayed], wanted_anchors[stayed]
        # A matrix product counts the anchors that lie after a row and before a column, or the
        # other way round. As floats, NumPy computes it much faster.
        ahead = before(left, free_saved, saved_anchors).astype("float32")
        behind = before(left, saved_anchors, free_saved).T.astype("float32")
        crossings = ahead @ before(right, wanted_anchors, free_wanted).astype("float32")
        crossings += behind @ before(right, free_wanted, wanted_anchors).T.astype("float32")
        row_order = before(left, free_saved, free_saved)
        return row_order, before(right, free_wanted, free_wanted), crossings == 0
