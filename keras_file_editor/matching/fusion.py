"""Cutting a fused weight into its parts and joining parts, and noticing where that is wanted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ..base import names
from ..base.advice import Advice
from ..base.errors import RepairError
from ..model.checkpoint import Node, chosen_name
from ..model.live import live
from ..tensors import recipes
from ..tensors.surgery import only_regroups
from ..tensors.tensor import Shape
from .hints import HintPaths, Hints, as_argument, paths_of


def _layout(whole: Shape, parts: Sequence[Shape]) -> tuple[int, list[Shape]] | None:
    """How the parts make up the whole: (the axis, each part's shape within the whole).

    They may lie side by side, as three (4, 8) kernels in a (4, 24) one. They may be stacked, as in
    (3, 4, 8). Or they may lie side by side once reshaped, as three (4, 2, 4) kernels in (4, 24).
    None if no way fits, or several do.
    """

    def along(axis: int, sizes: Sequence[int]) -> list[Shape]:
        return [(*whole[:axis], size, *whole[axis + 1 :]) for size in sizes]

    for axis, size in enumerate(whole):
        sizes = [part[axis] if len(part) == len(whole) else 0 for part in parts]
        if sum(sizes) == size and along(axis, sizes) == [*parts]:
            return axis, [*parts]
    stacked = [
        axis
        for axis, size in enumerate(whole)
        if size == len(parts) and {*parts} == {(*whole[:axis], *whole[axis + 1 :])}
    ]
    if stacked or not math.prod(whole):
        return (stacked[0], along(stacked[0], [1] * len(parts))) if len(stacked) == 1 else None
    sizes = [math.prod(part) * whole[-1] // math.prod(whole) for part in parts]
    pieces = along(len(whole) - 1, sizes)
    fits = sum(sizes) == whole[-1] and all(map(only_regroups, pieces, parts))
    return (len(whole) - 1, pieces) if fits else None


def _required_layout(path: str, whole: Shape, parts: Sequence[Shape]) -> tuple[int, list[Shape]]:
    """As `_layout`, but a refusal where that has no answer."""
    if not whole or (found := _layout(whole, parts)) is None:
        raise RepairError(
            f"the parts {[*parts]} do not make {path!r}, of shape {whole}, in just one way. "
            "Check the hint, or use `derive`."
        )
    return found


def _in_shape(recipe: recipes.Recipe, old: Shape, new: Shape) -> recipes.Recipe:
    return recipe if old == new else recipes.Reshaped(recipe, new)


def split(source: str, whole: Shape, parts: Sequence[Shape]) -> Iterator[recipes.Recipe]:
    """A recipe for each part, which cuts it out of the saved weight at `source`."""
    (axis, pieces), start = _required_layout(source, whole, parts), 0
    for piece, part in zip(pieces, parts):
        cut = recipes.Sliced(recipes.Saved(source), axis, start, start + piece[axis])
        yield _in_shape(cut, piece, part)
        start += piece[axis]


def fused(target: str, whole: Shape, parts: Mapping[str, Shape]) -> recipes.Recipe:
    """The recipe that joins the saved `parts` into the model's weight at `target`."""
    axis, pieces = _required_layout(target, whole, [*parts.values()])
    shaped = map(_in_shape, map(recipes.Saved, parts), parts.values(), pieces)
    return recipes.Concatenated([*shaped], axis)


def _members(root: Node, path: str) -> dict[str, str]:
    """The layers with weights in an object or a list, by the name that their author gave them."""
    found = {}
    for key, node in root[path].children.items():
        place = names.join(path, key)
        label = key if root[path].is_object else chosen_name(place, node)
        if node.weights and label:
            found[label.lstrip("_")] = place
    return found


def _parts_of(
    label: str, whole: Node, others: Mapping[str, str], root: Node
) -> tuple[str, ...] | None:
    """The layers among `others` whose kernels add up to that of `whole`, in their likeliest order.

    `label` is the name of `whole`. For `attn_qkv`, the candidates are those that start with
    `attn_`, and the letters `qkv` put `attn_query` before `attn_key`.
    """

    def shape(node: Node) -> Shape:
        return next(iter(node.weights.values())).tensor.shape

    def shared(name: str) -> int:
        """The length of the words that both names start with."""
        ends = (i + 1 for i, letter in enumerate(name) if letter == "_")
        return max((end for end in ends if label.startswith(name[:end])), default=0)

    akin = [name for name in others if shape(root[others[name]])[:1] == shape(whole)[:1]]
    start = max(map(shared, akin), default=0)
    akin = [name for name in akin if shared(name) == start]
    # In `qkv` or `gate_up`, the name says which parts there are, and in which order.
    places = {name: label.find(name[start:].partition("_")[0], start) for name in akin}
    if min(places.values(), default=0) < 0:
        initials = {name: label.find(name[start : start + 1], start) for name in akin}
        places = places if sum(place >= 0 for place in places.values()) > 1 else initials
    named = sorted((name for name in akin if places[name] >= 0), key=places.__getitem__)
    for listed in named, akin:
        parts = [shape(root[others[name]]) for name in listed]
        if len(parts) > 1 and shape(whole) and _layout(shape(whole), parts):
            return tuple(others[name] for name in listed)
    return None


def _in_creation_order(members: dict[str, str], holder: Node) -> dict[str, str]:
    places = {path: index for index, path in enumerate(live(holder).sublayers)}
    return dict(sorted(members.items(), key=lambda item: places.get(item[1], 0)))


def with_stars(hints: dict[HintPaths, HintPaths]) -> dict[HintPaths, HintPaths]:
    """Shorten hints that repeat for each block:

    `blocks/a/qkv` and `blocks/b/qkv` become `blocks/*/qkv`.
    """

    def starred(side: HintPaths, place: int) -> HintPaths:
        keys = (path.split("/") for path in paths_of(side))
        paths = tuple("/".join([*each[:place], "*", *each[place + 1 :]]) for each in keys)
        return paths[0] if isinstance(side, str) else paths

    depth = min((path.count("/") for side in hints for path in paths_of(side)), default=0)
    for place in range(depth) if len(hints) > 1 else ():
        short = {(starred(a, place), starred(b, place)) for a, b in hints.items()}
        if len({a for a, _ in short}) == len(short) <= len(hints) // 2:
            return dict(sorted(short, key=repr))
    return hints


def likely_hints(
    saved: Node, model: Node, homes: Mapping[str, str | None]
) -> dict[HintPaths, HintPaths]:
    """Where one layer has gone, and others have come beside it whose shapes add up to it.

    `homes` has the model's block for each saved one that has moved, and None for one that is gone.
    """
    hints: dict[HintPaths, HintPaths] = {}
    for path, _ in saved.walk():
        home = homes.get(path, path)
        if home is None or (holder := model.get(home)) is None:
            continue
        ours, theirs = _members(saved, path), _in_creation_order(_members(model, home), holder)
        gone = {label: place for label, place in ours.items() if label not in theirs}
        new = {label: place for label, place in theirs.items() if label not in ours}
        for label, place in gone.items():
            if parts := _parts_of(label, saved[place], new, model):
                hints[place] = parts
        for label, place in new.items():
            if parts := _parts_of(label, model[place], gone, saved):
                hints[parts] = place
    return hints


def suggestion(hints: Hints) -> str:
    """The advice to split or fuse, without the hints themselves."""
    kinds = (("fused", hints.keys()), ("split", hints.values()))
    verbs = [verb for verb, sides in kinds if any(isinstance(side, tuple) for side in sides)]
    return (
        f"The shapes suggest that layers were {' and '.join(verbs)}. If so, check the order of "
        "the parts"
    )


def advice(hints: Hints) -> Advice:
    return f"{suggestion(hints)}, and pass " + as_argument(hints)
