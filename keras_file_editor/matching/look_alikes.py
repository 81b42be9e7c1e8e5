"""The layers among which a tie lies. The matcher gives two answers, and there may be more."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from .answers import Answer
from .evidence import Evidence
from .parts import Part


class LookAlikes(NamedTuple):
    """Layers with the same shapes, as {path: name}, in the file and in the model."""

    saved: dict[str, str | None]
    wanted: dict[str, str | None]

    @property
    def pairings(self) -> int:
        """In how many ways the smaller side can be given partners from the larger."""
        fewer, more = sorted((len(self.saved), len(self.wanted)))
        return math.perm(more, fewer)


def _shapes(part: Part) -> tuple[tuple[int, ...], ...]:
    return tuple(weight.tensor.shape for weight in part.node.all_weights().values())


def look_alikes(answer: Answer, trees: Iterable[Part], hinted: Iterable[str]) -> list[LookAlikes]:
    """For each shape that the answer and its rival disagree on, the layers that nothing settles.

    `hinted` are the saved paths that hints speak of.
    """
    pairs = [
        {p for p in each if not p.saved.members} for each in (answer.pairs, answer.rival or ())
    ]
    first, second = ({(pair.saved, pair.wanted) for pair in each} for each in pairs)
    settled = {
        part
        for pair in pairs[0]
        if pair[:2] in second and pair.reason is not Evidence.SEARCH
        for part in pair[:2]
    }
    saved, wanted = (
        [p for p in tree.walk() if not p.members and p not in settled] for tree in trees
    )
    saved = [part for part in saved if part.path not in {*hinted}]
    groups = [
        LookAlikes(
            *(
                {part.path: part.node.name for part in side if _shapes(part) == shapes}
                for side in (saved, wanted)
            )
        )
        for shapes in sorted({_shapes(part) for part, _ in first ^ second})
    ]
    return [group for group in groups if group.saved and group.wanted]
