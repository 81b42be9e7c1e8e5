"""Hints as users write them, with `*` and tuples, turned into pairs of plain paths."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ..base import names
from ..base.advice import Advice
from ..base.errors import KerasFileError
from ..model import addressing
from ..model.checkpoint import Checkpoint, chosen_name
from ..model.training_state import without_state

HintPaths = str | tuple[str, ...]  # A tuple holds the parts of a fused layer.
Hints = Mapping[Any, HintPaths | None]  # By saved `HintPaths`. None: it has no place in the model.
Captures = tuple[str, ...]


def paths_of(side: HintPaths | None) -> tuple[str, ...]:
    return (side,) if isinstance(side, str) else side or ()


def as_text(side: HintPaths | None) -> str | None:
    """As `--hint` and JSON have it."""
    return None if side is None else ",".join(paths_of(side))


def as_flags(hints: Hints) -> list[str]:
    flags = []
    for source, target in hints.items():
        flags += ["--hint", as_text(source) or "", as_text(target) or "-"]
    return flags


def as_argument(hints: Hints) -> Advice:
    """`hints={...}`, or the same as flags."""
    forms = f"hints={dict(hints)!r}", shlex.join(as_flags(hints))
    return Advice(*map(names.printable, forms))


def with_paths(side: HintPaths, others: Mapping[str, str]) -> HintPaths:
    """The side with each of its paths replaced by the one that `others` gives for it, if any."""
    return _side([others.get(path, path) for path in paths_of(side)])


def _side(paths: list[str]) -> HintPaths:
    return paths[0] if len(paths) == 1 else tuple(paths)


class _Tree:
    """The paths and names of the file, or of the model, that a hint can refer to."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.label = checkpoint, checkpoint.label
        root = without_state(checkpoint.root)
        objects = (path for path, node in root.walk() if path and node.holds_data())
        self.paths = dict.fromkeys([*objects, *root.all_weights()])
        self.paths_by_name: dict[str, list[str]] = {}
        for path, node in root.walk():
            if node.name and path in self.paths:
                self.paths_by_name.setdefault(node.name, []).append(path)
        self.words = {node.name for _, node in checkpoint.root.walk()} | self.paths.keys()

    def patterns(self, side: Any) -> list[str]:
        """One side of a hint as a list. In a shell the parts of a fused layer come as `a,b,c`."""
        if isinstance(side, str):
            return [side] if side in self.words else [part.strip() for part in side.split(",")]
        is_listed = isinstance(side, tuple | list) and all(isinstance(p, str) for p in side)
        if not is_listed or not side:
            raise KerasFileError(
                f"Expected a path or a tuple of paths in a hint. Received: {side!r}"
            )
        return list(side)

    def path_of(self, word: str) -> str:
        with contextlib.suppress(KerasFileError):  # The pairing says what is wrong with it.
            return word if word in self.paths else addressing.find_object(self.checkpoint, word)
        return word

    def by_names(self, found: Mapping[Captures, HintPaths]) -> dict[Captures, HintPaths]:
        """The matches of a `*`, keyed by the chosen names of the blocks around each.

        Empty unless those names tell all the matches apart.
        """

        def chosen(side: HintPaths) -> Captures:
            above = names.ancestors(paths_of(side)[0])[:-1]
            nodes = ((path, self.checkpoint.root.get(path)) for path in above)
            return tuple(name for path, node in nodes if node and (name := chosen_name(path, node)))

        named = {chosen(side): side for side in found.values()}
        return named if len(named) == len(found) > 1 else {}

    def stars(self, pattern: str) -> int:
        return 0 if pattern in self.words else pattern.count("*")

    def matches(self, patterns: list[str]) -> dict[Captures, HintPaths]:
        """By what the stars stand for, wherever all the patterns match. A star stops at a slash.

        A pattern that matches no path is tried on the layers' names, as in `block*_query`.
        """
        found = []
        for pattern in patterns:
            form = re.compile("([^/]*)".join(map(re.escape, pattern.strip("/").split("*"))))
            by_path = {m.groups(): m[0] for m in map(form.fullmatch, self.paths) if m}
            by_name = {
                match.groups(): paths[0]
                for name, paths in self.paths_by_name.items()
                if len(paths) == 1 and (match := form.fullmatch(name))
            }
            found.append(by_path or by_name)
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


def _are_counted(found: Mapping[Captures, HintPaths]) -> bool:
    """Whether the matches differ only in their numbers, which then give their order."""
    return len({tuple(re.sub(r"_?\d+", "", part) for part in key) for key in found}) == 1


def _is_inside(side: HintPaths, holder: str) -> bool:
    return any(path != holder and names.is_within(path, holder) for path in paths_of(side))


def _in_step(
    trees: tuple[_Tree, _Tree], patterns: tuple[list[str], list[str]], gone: list[str]
) -> dict[HintPaths, HintPaths]:
    """Expand one hint with `*`, such as `blocks/*/fc` to `layers/*/dense`, into plain pairs.

    The matches on the two sides are paired by their blocks' chosen names if they have any.
    Otherwise they pair by what the `*` stands for, or in order if both sides are merely numbered.
    Matches inside `gone` are left out.
    """
    every, targets = (tree.matches(each) for tree, each in zip(trees, patterns))
    sources = {k: side for k, side in every.items() if not any(_is_inside(side, p) for p in gone)}
    named, others = trees[0].by_names(sources), trees[1].by_names(targets)
    if named and others and (named.keys() <= others.keys() or others.keys() <= named.keys()):
        return {source: others[key] for key, source in named.items() if key in others}
    is_counted = _are_counted(sources) and _are_counted(targets)
    if is_counted and len(sources) == len(targets) and sources.keys() != targets.keys():
        return dict(zip(sources.values(), targets.values()))
    has_shifted = is_counted and len(sources) < len(every) and sources.keys() != targets.keys()
    if has_shifted or not sources.keys() & targets.keys():
        raise KerasFileError(
            f"{patterns[0][0]!r} matches {len(sources)} in the file and {patterns[1][0]!r} "
            f"{len(targets)} in the model, under other keys, so nothing says which is which. "
            "Give each block a hint of its own."
        )
    return {source: targets[key] for key, source in sources.items() if key in targets}


def _require_same_blocks(starred: Hints, blocks: Mapping[str, str]) -> None:
    """Refuse if a `*` sends a sublayer to another block than a plain hint sends its block to."""
    for source, target in starred.items():
        for ours, theirs in blocks.items():
            if target and _is_inside(source, ours) != _is_inside(target, theirs):
                raise KerasFileError(
                    f"A `*` sends {source!r} to {target!r}, but another hint sends {ours!r} to "
                    f"{theirs!r}. Give each block a hint of its own."
                )


def expand(given: Mapping[Any, Any], saved: Checkpoint, model: Checkpoint) -> Hints:
    """The user's hints as pairs of plain paths. Where they overlap, one without `*` wins."""
    if not given:
        return {}
    ours, theirs = _Tree(saved), _Tree(model)
    starred: dict[HintPaths, HintPaths | None] = {}
    plain: dict[HintPaths, HintPaths | None] = {}
    with_stars = []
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
            with_stars.append((sources, targets))
        else:
            starred |= {p: None for side in ours.matches(sources).values() for p in paths_of(side)}
    gone = [ours.path_of(str(source)) for source, to in (starred | plain).items() if to is None]
    for patterns in with_stars:
        starred |= _in_step((ours, theirs), patterns, gone)
    pairs = ((a, b) for a, b in plain.items() if isinstance(a, str) and isinstance(b, str))
    _require_same_blocks(starred, {ours.path_of(a): theirs.path_of(b) for a, b in pairs})
    taken = [{p for side in sides for p in paths_of(side)} for sides in (plain, plain.values())]
    return {
        source: target
        for source, target in starred.items()
        if taken[0].isdisjoint(paths_of(source)) and taken[1].isdisjoint(paths_of(target))
    } | plain
