"""Hints as users write them, with `*` and tuples, turned into pairs of plain paths."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..base import names
from ..base.errors import KerasFileError
from ..model import addressing
from ..model.checkpoint import Checkpoint
from ..model.training_state import without_state

Side = str | tuple[str, ...]  # A tuple holds the parts of a fused layer.
Hints = Mapping[Any, Side | None]  # By saved `Side`. None: it has no place in the model.
Captures = tuple[str, ...]


def paths_of(side: Side | None) -> tuple[str, ...]:
    return (side,) if isinstance(side, str) else side or ()


def as_text(side: Side | None) -> str | None:
    """As `--hint` and JSON have it."""
    return None if side is None else ",".join(paths_of(side))


def with_paths(side: Side, others: Mapping[str, str]) -> Side:
    return _side([others.get(path, path) for path in paths_of(side)])


def _side(paths: list[str]) -> Side:
    return paths[0] if len(paths) == 1 else tuple(paths)


class _Tree:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.label, root = checkpoint.label, without_state(checkpoint.root)
        objects = (path for path, node in root.walk() if path and node.holds_data())
        self.paths = dict.fromkeys([*objects, *root.all_weights()])
        self.words = {node.name for _, node in checkpoint.root.walk()} | self.paths.keys()

    def patterns(self, side: Any) -> list[str]:
        if isinstance(side, str):
            return [side] if side in self.words else [part.strip() for part in side.split(",")]
        is_listed = isinstance(side, tuple | list) and all(isinstance(p, str) for p in side)
        if not is_listed or not side:
            raise KerasFileError(
                f"Expected a path or a tuple of paths in a hint. Received: {side!r}"
            )
        return list(side)

    def stars(self, pattern: str) -> int:
        return 0 if pattern in self.words else pattern.count("*")

    def matches(self, patterns: list[str]) -> dict[Captures, Side]:
        """By what the stars stand for, wherever all the patterns match. A star stops at a slash."""
        found = []
        for pattern in patterns:
            form = re.compile("([^/]*)".join(map(re.escape, pattern.strip("/").split("*"))))
            found.append({m.groups(): m[0] for m in map(form.fullmatch, self.paths) if m})
            if not found[-1]:
                advice = addressing.suggest(pattern, self.paths)
                raise KerasFileError(
                    f"nothing matches the hint {pattern!r}. {advice}", file=self.label
                )
        common = [key for key in found[0] if all(key in others for others in found)]
        if not common:
            raise KerasFileError(f"nothing matches all of {patterns}.", file=self.label)
        common.sort(key=lambda captures: [*map(names.natural, captures)])
        return {key: _side([each[key] for each in found]) for key in common}


def _are_counted(found: Mapping[Captures, Side]) -> bool:
    """Whether the matches differ only in their numbers, which then give their order."""
    return len({tuple(re.sub(r"_?\d+", "", part) for part in key) for key in found}) == 1


def _in_step(
    sources: dict[Captures, Side], targets: dict[Captures, Side], hint: str
) -> Iterator[tuple[Side, Side]]:
    """By what the stars stand for, or else one by one, as after a block's class is renamed."""
    is_parallel = len(sources) == len(targets) and _are_counted(sources) and _are_counted(targets)
    if sources.keys() != targets.keys() and is_parallel:
        return zip(sources.values(), targets.values())
    if not sources.keys() & targets.keys():
        raise KerasFileError(
            f"The hint {hint} matches {len(sources)} in the file and {len(targets)} in the model, "
            "under other keys, so nothing says which is which. Spell out the part that differs."
        )
    return ((source, targets[key]) for key, source in sources.items() if key in targets)


def expand(given: Mapping[Any, Any], saved: Checkpoint, model: Checkpoint) -> Hints:
    """A hint without a star outranks one with."""
    if not given:
        return {}
    ours, theirs = _Tree(saved), _Tree(model)
    starred: dict[Side, Side | None] = {}
    plain: dict[Side, Side | None] = {}
    for source, target in given.items():
        sources, targets = ours.patterns(source), [] if target is None else theirs.patterns(target)
        hint = f"{source!r}: {target!r}"
        if len(sources) > 1 and len(targets) > 1:
            raise KerasFileError(f"The hint {hint} has several paths on both sides.")
        counts = {*map(ours.stars, sources), *map(theirs.stars, targets)}
        if len(counts) > 1:
            raise KerasFileError(f"Each path of the hint {hint} needs the same number of `*`.")
        if counts == {0}:
            plain |= {_side(sources): _side(targets)} if targets else dict.fromkeys(sources)
        elif targets:
            starred |= _in_step(ours.matches(sources), theirs.matches(targets), hint)
        else:
            starred |= {p: None for side in ours.matches(sources).values() for p in paths_of(side)}
    taken = [{p for side in sides for p in paths_of(side)} for sides in (plain, plain.values())]
    return {
        source: target
        for source, target in starred.items()
        if taken[0].isdisjoint(paths_of(source)) and taken[1].isdisjoint(paths_of(target))
    } | plain
