"""Which saved layer is which of the model's.

Names pair what they can. The rest is paired so as to keep the most weights unchanged, then to
resize the most, without breaking a known order. Layers that hold others are paired whole, unless
opening them keeps more. Two answers that tie are both returned, and so are both where opening
would overrule a name.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

import numpy as np

from ..model.checkpoint import Weight
from . import alignment, layer_weights
from .answers import (
    Answer,
    Pair,
    combined,
    pairs_named_with_unnamed,
    tie_if_a_spare_layer_fits,
    tie_if_names_disagree,
)
from .candidates import LEVELS, Region, holder_signature, may_pair_whole, pairwise
from .evidence import Evidence
from .named_pairs import NamedPairs
from .parts import Part

_MOST_DEEP_COMPARISONS = 400


def _weights(part: Part) -> list[Weight]:
    return [w for unit in part.walk() if not unit.members for w in unit.node.weights.values()]


class Matcher:
    """The search for the pairs that `named_pairs` leaves open.

    Args:
        inputs: The model inputs that feed a part, for the parts that may not change inputs.
    """

    def __init__(
        self,
        saved: Part,
        wanted: Part,
        named_pairs: NamedPairs,
        inputs: Mapping[Part, frozenset[str]],
    ) -> None:
        self.saved, self.wanted, self.inputs, self.named_pairs = saved, wanted, inputs, named_pairs
        classes = [{part.class_key for part in root.walk()} for root in (saved, wanted)]
        self.lasting_classes = (classes[0] & classes[1]) - {None}
        self.scores: dict[tuple[int, int], int] = {}
        self.numbers: dict[Hashable, int] = {}
        self.signature = functools.cache(self._signature)

    def answer(self) -> Answer:
        """The best pairs for the two whole models, with those that names and hints had settled."""
        direct = [part for part in self.named_pairs.reasons if part in self.named_pairs.settled]
        settled = [
            self.pair(part, self.named_pairs.partner[part], self.named_pairs.reasons[part])
            for part in direct
        ]
        is_free = not {self.saved, self.wanted} & self.named_pairs.settled
        return combined(
            [self.pair(self.saved, self.wanted, Evidence.NONE) if is_free else Answer(), *settled]
        )

    def pair(self, saved: Part, wanted: Part, reason: Evidence) -> Answer:
        """The best answer for two parts that are taken to be the same, with all that is inside
        them.

        It first pairs what they hold as it is, then with nested models and lists opened, and then
        with custom blocks opened too. It stops as soon as nothing could score higher.
        """
        head = (Pair(saved, wanted, reason),)
        if saved.structure == wanted.structure == "unit":
            if reason is not Evidence.HINT and not layer_weights.may_pair(saved, wanted):
                return Answer()
            keys = layer_weights.pair_weights(saved, wanted, {})[0]
            return Answer(layer_weights.score(saved, wanted, keys), head)
        best, ceilings = None, {self._best_possible_score(saved), self._best_possible_score(wanted)}
        for level, shapes in enumerate(LEVELS):
            inside = (p for root in (saved, wanted) for p in root.walk() if p is not root)
            if level and not any(part.structure == shapes[-1] for part in inside):
                continue
            found = self._solve(Region(saved, wanted, level, self.named_pairs), reason)
            if best is None:
                best = found
            elif found.score > best.score:
                best = tie_if_names_disagree(found, best)
            elif level == 1 and found.score == best.score and pairs_named_with_unnamed(best):
                best = tie_if_a_spare_layer_fits(best, found)
            may_yet_tie = level == 0 and len(ceilings) > 1 and pairs_named_with_unnamed(best)
            if best.score >= min(ceilings) and not may_yet_tie:
                break
        assert best
        return combined([Answer(0, head if saved.members and wanted.members else ()), best])

    def _best_possible_score(self, part: Part) -> int:
        """The score if every unsettled weight in the part were kept unchanged."""
        if not part.members:
            return layer_weights.KEPT * (len(part.node.weights) + part.holds_assets)
        return sum(
            self._best_possible_score(m) for m in part.members if m not in self.named_pairs.settled
        )

    def _solve(self, region: Region, reason: Evidence) -> Answer:
        """The best answer for one region: its anchors, and the best alignment of the other
        items.
        """
        anchored = []
        for saved, (wanted, evidence) in region.anchors.items():
            if evidence is Evidence.ATTRIBUTE_NAME and reason.extends_to_sublayers:
                evidence = reason
            if saved not in self.named_pairs.settled:
                anchored.append(self.pair(saved, wanted, evidence))
        rows, columns = region.free(region.left), region.free(region.right)
        if not rows or not columns:
            return combined(anchored)
        *orders, keeps_sides = region.orders(rows, columns)
        gains = self._gains(rows, columns) * region.allowed(rows, columns)
        found = alignment.align(gains * keeps_sides, *orders)
        if not keeps_sides.all():
            # A named layer that moved past these looks the same as one removed and one added.
            freer = alignment.align(gains, *orders)
            if freer.score // layer_weights.KEPT > found.score // layer_weights.KEPT:
                found = freer._replace(rival=found.pairs)
        if found.rival is None:
            found = found._replace(rival=_better_out_of_order(gains, found.pairs))

        def answers(pairs: alignment.Pairs) -> Answer:
            chosen = [self.pair(rows[i], columns[j], Evidence.SEARCH) for i, j in sorted(pairs)]
            return combined([*anchored, *chosen])

        answer = answers(found.pairs)
        return answer if found.rival is None else answer._replace(rival=answers(found.rival).pairs)

    def _signature(self, part: Part, sized: bool) -> int:
        """A number that is equal for parts which would score alike against any other part.

        With `sized`, the shapes of their weights must be equal too. So the many equal blocks of a
        transformer are scored once.
        """
        described: Hashable
        if not part.members:
            shapes = tuple(w.tensor.shape for w in part.node.weights.values()) if sized else ()
            described = layer_weights.form(part), shapes
        else:
            described = (
                part.structure,
                part.class_key,
                *(
                    (self.signature(m, sized), *m.names, *sorted(m.attributes), m.order)
                    + ((m,) if m in self.named_pairs.partner else ())
                    for m in part.members
                ),
            )
        return self.numbers.setdefault(described, len(self.numbers))

    def _gains(self, rows: list[Part], columns: list[Part]) -> np.ndarray:
        """`[i, j]` is the score for pairing saved part i with the model's part j, or 0 if they may
        not pair.
        """
        gains = np.zeros((len(rows), len(columns)), np.int64)
        forms: list[dict[int, list[int]]] = [{}, {}]
        for side, parts in zip(forms, (rows, columns)):
            for index, part in enumerate(parts):
                side.setdefault(self.signature(part, False), []).append(index)
        for i in forms[0].values():
            for j in forms[1].values():
                if self._are_candidates(rows[i[0]], columns[j[0]]):
                    block = self._gains_of_form([rows[k] for k in i], [columns[k] for k in j])
                    gains[np.ix_(i, j)] = block
        ours, theirs = ([self.inputs.get(part) for part in parts] for parts in (rows, columns))
        return gains * pairwise(
            ours, theirs, lambda first, second: not first or not second or bool(first & second)
        )

    def _are_candidates(self, saved: Part, wanted: Part) -> bool:
        """Whether the classes of the two parts allow the search to pair them."""
        classes = {saved.class_key, wanted.class_key}
        if saved.members or wanted.members:
            stays = saved.structure == "block" and len(classes & self.lasting_classes) == 2
            return not stays and may_pair_whole(holder_signature(saved), holder_signature(wanted))
        # Two classes that both sides still have were not renamed into each other.
        return len(classes & self.lasting_classes) < 2 and layer_weights.may_pair(saved, wanted)

    def _gains_of_form(self, rows: list[Part], columns: list[Part]) -> np.ndarray:
        """`_gains` for rows that differ only in their sizes, against columns that do too.

        Plain layers are scored by their shapes, all at once. Holders are scored by pairing what is
        inside them, unless there are too many different ones.
        """
        saved, wanted = rows[0], columns[0]
        resize = bool(saved.members) or layer_weights.may_resize(saved, wanted)
        distinct = [{self.signature(part, True): part for part in side} for side in (rows, columns)]
        if (
            not saved.members
            and saved.node.weights
            and (roles := layer_weights.possible_roles(saved, wanted))
        ):
            keys = layer_weights.by_role(saved, wanted, roles[0])
            left = [[part.node.weights[key] for key, _ in keys] for part in rows]
            right = [[part.node.weights[key] for _, key in keys] for part in columns]
            return layer_weights.gains_by_shape(left, right, resize=resize)
        is_many = len(distinct[0]) * len(distinct[1]) > _MOST_DEEP_COMPARISONS
        if is_many and len(_weights(saved)) == len(_weights(wanted)) > 0:
            return layer_weights.gains_by_shape(
                [*map(_weights, rows)], [*map(_weights, columns)], resize=resize
            )
        for first, saved in distinct[0].items():
            for second, wanted in distinct[1].items():
                if (first, second) not in self.scores:
                    score = self.pair(saved, wanted, Evidence.NONE).score
                    whole = (
                        score
                        == self._best_possible_score(saved)
                        == self._best_possible_score(wanted)
                    )
                    self.scores[first, second] = score if resize or whole else 0
        table = np.array([[self.scores[a, b] for b in distinct[1]] for a in distinct[0]])
        places = [{signature: i for i, signature in enumerate(side)} for side in distinct]
        picks = (
            [at[self.signature(p, True)] for p in side] for at, side in zip(places, (rows, columns))
        )
        return table[np.ix_(*picks)]


def _better_out_of_order(gains: np.ndarray, pairs: alignment.Pairs) -> alignment.Pairs | None:
    """A rival for pairs that resize a layer although another layer would fit it unchanged.

    That other layer was passed over only because of its place in the order, which is too weak a
    reason. None if there is no such layer.
    """
    held = [np.zeros(size, np.int64) for size in gains.shape]
    for row, column in pairs:
        held[0][row] = held[1][column] = gains[row, column]
    resized = [side % layer_weights.KEPT > 0 for side in held]
    better = (
        (gains > held[0][:, None]) & (gains > held[1][None, :]) & (gains % layer_weights.KEPT == 0)
    )
    candidates = np.argwhere(better & (resized[0][:, None] | resized[1][None, :]))
    if not len(candidates):
        return None
    row, column = map(int, candidates[0])
    rest = (pair for pair in pairs if pair[0] != row and pair[1] != column)
    return frozenset([*rest, (row, column)])
