"""A matcher's answer, and when one from opened layers ties with one from whole layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from .evidence import Evidence
from .parts import Part


class Pair(NamedTuple):
    saved: Part
    wanted: Part
    reason: Evidence


class Answer(NamedTuple):
    score: int = 0
    pairs: tuple[Pair, ...] = ()  # Of composites too, ahead of what they hold.
    rival: tuple[Pair, ...] | None = None


def combined(answers: list[Answer]) -> Answer:
    """One answer from those for separate parts. If any of them is tied, so is the whole."""
    pairs = tuple(pair for answer in answers for pair in answer.pairs)
    rival = tuple(pair for a in answers for pair in (a.pairs if a.rival is None else a.rival))
    is_tied = any(answer.rival is not None for answer in answers)
    return Answer(sum(answer.score for answer in answers), pairs, rival if is_tied else None)


def _units_within(pairs: tuple[Pair, ...], holders: Mapping[Part, Part]) -> Counter[Part]:
    """For each saved holder in `holders`, how many of its layers stay inside its partner."""
    return Counter(
        holder
        for saved, wanted, _ in pairs
        if not saved.members
        for holder in saved.above()
        if holder in holders and holders[holder] in wanted.above()
    )


def tie_if_names_disagree(opened: Answer, whole: Answer) -> Answer:
    """`opened` keeps more weights than `whole`. It is only a tie if it also breaks up a named
    holder.

    Say the file and the model both have an `encoder`. Opening them may fit more shapes by moving a
    layer out of the encoder, but shapes alone do not outrank that name.
    """
    for pairs in whole.pairs, whole.rival or ():
        named = {
            p.saved: p.wanted for p in pairs if p.saved.members and p.reason is not Evidence.SEARCH
        }
        if _units_within(pairs, named) - _units_within(opened.pairs, named):
            return opened._replace(rival=pairs)
    return opened


def pairs_named_with_unnamed(answer: Answer) -> bool:
    """Whether the search has paired a layer that has a chosen name with one that has none."""
    return any(
        p.reason is Evidence.SEARCH and bool(p.saved.names) != bool(p.wanted.names)
        for p in answer.pairs
    )


def tie_if_a_spare_layer_fits(whole: Answer, opened: Answer) -> Answer:
    """`opened` scores as well as `whole`.

    That is a tie if it uses a layer that `whole` leaves over.
    """
    if whole.rival is not None:
        return whole
    used = {part for pair in whole.pairs for part in pair[:2]}
    for pairs in opened.pairs, opened.rival or ():
        if any(not p.saved.members and {p.saved, p.wanted} - used for p in pairs):
            return whole._replace(rival=pairs)
    return whole
