"""The pairs that hints and chosen names settle, wherever in the two trees the parts are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from .evidence import Evidence
from .parts import Part


def _by_unique_name(root: Part) -> dict[str, Part]:
    counts = Counter(name for part in root.walk() for name in part.names)
    return {name: part for part in root.walk() for name in part.names if counts[name] == 1}


def _are_in_differently_named_blocks(saved: Part, wanted: Part) -> bool:
    """Whether two layers of one name sit in two blocks of one class that have different names.

    A class gives its sublayers the same names in every instance, so `old_block/fc` need not be
    `new_block/fc`.
    """
    return any(
        a.structure == b.structure == "block"
        and a.class_key == b.class_key
        and bool(a.names and b.names)
        and not {*a.names} & {*b.names}
        for a, b in zip(saved.above(), wanted.above())
    )


class NamedPairs:
    """The pairs that need no search.

    Attributes:
        partner: Both ways, for parts of either tree.
        reasons: Why, by the saved part.
        settled: Parts whose partner is certain, so that the search leaves them out.
    """

    def __init__(
        self,
        saved: Part,
        wanted: Part,
        hints: Mapping[Part, Part | None],
        evident: Mapping[Part, tuple[Part, Evidence]] | None = None,
    ) -> None:
        """`evident` holds the pairs that other evidence has settled, each with its reason.

        A part of either tree that `hints` pairs with None stays alone.
        """
        self.partner: dict[Part, Part] = {}
        self.reasons: dict[Part, Evidence] = {}
        self.settled: set[Part] = {*hints, *filter(None, hints.values())}
        self._dropped = {p for part, second in hints.items() if not second for p in part.walk()}
        for first, second in hints.items():
            if second:
                self._bind(first, second, Evidence.HINT)
        others = _by_unique_name(wanted)
        for name, first in _by_unique_name(saved).items():
            if name in others and not _are_in_differently_named_blocks(first, others[name]):
                self._bind(first, others[name], Evidence.LAYER_NAME)
        for first, (second, reason) in (evident or {}).items():
            self._bind(first, second, reason)
            self.settled |= {first, second}
        self._bind_holders(saved)

    def is_open(self, part: Part) -> bool:
        """Whether nothing is known yet about the layer or any layer inside it."""
        is_inside_a_pair = any(
            p in self.partner and p.structure not in ("group", "layers") and p.parent
            for p in part.above()
        )
        taken = (self.partner, self._dropped)
        return not is_inside_a_pair and not any(p in each for p in part.walk() for each in taken)

    def _bind(self, saved: Part, wanted: Part, reason: Evidence) -> None:
        """Record a pair, unless one of the two is already paired or dropped by a hint."""
        if not {saved, wanted} & self.partner.keys() and not {saved, wanted} & self._dropped:
            self.partner[saved], self.partner[wanted] = wanted, saved
            self.reasons[saved] = reason
            if saved.structure == wanted.structure == "unit":
                self.settled |= {saved, wanted}

    def _counterpart(self, holder: Part) -> Part | None:
        """The one part that holds the partners of this one's members."""
        found = {self.partner[m].parent for m in holder.members if m in self.partner}
        return found.pop() if len(found) == 1 else None

    def _bind_holders(self, saved: Part) -> None:
        """Pair two blocks of one class, not both named, if the paired members of each lie in the
        other.
        """
        for first in reversed([*saved.walk()]):
            second = self._counterpart(first)
            if not (second and first.parent and second.parent) or (first.names and second.names):
                continue
            if (first.structure, first.class_key) != (second.structure, second.class_key):
                continue
            if self._counterpart(second) is first:
                self._bind(first, second, Evidence.PAIRED_MEMBERS)

    def scope(self, part: Part, root: Part) -> frozenset[object]:
        """Labels for the named or paired holders around a part, below `root`.

        Two paired holders get the same label. So parts may pair only if the labels of one include
        the other's.
        """
        labels: set[object] = set()
        for holder in part.above() if part is not root else ():
            if holder is root:
                break
            if holder in self.partner and holder.structure != "layers":
                labels.add(frozenset((holder, self.partner[holder])))
            elif holder.names:
                labels.add(holder.names[0])
        return frozenset(labels)
