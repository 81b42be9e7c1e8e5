"""What the hints settle: paired layers, and weights that go from any layers to any others."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base import names
from ..base.errors import KerasFileError, RepairError
from ..model import addressing
from ..model.checkpoint import Checkpoint
from . import layer_weights
from .hints import Hints, paths_of
from .parts import Part


class Route(NamedTuple):
    """Saved weights and the model's that are made from them. One side has exactly one."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass
class Hinted:
    """
    Attributes:
        objects: The model's object for a saved one. None where it has no counterpart.
        keys: By saved object, the weights that were paired within it.
        routes: Splits, fusions, and weights that leave their layer.
        reserved: The model's objects that only routes fill.
    """

    objects: dict[str, str | None] = field(default_factory=dict)
    keys: dict[str, dict[str, str]] = field(default_factory=dict)
    routes: list[Route] = field(default_factory=list)
    reserved: set[str] = field(default_factory=set)

    @property
    def routed(self) -> set[str]:
        """The saved objects whose weights the routes take."""
        return {names.split(path)[0] for route in self.routes for path in route.sources}

    def pair(self, source: str, target: str | None) -> None:
        if self.objects.setdefault(source, target) != target:
            raise KerasFileError(
                f"The hints send {source!r} to two places. To split it, give both in one tuple."
            )


def _object(side: Checkpoint, word: str) -> str:
    return word if side.root.get(word) else addressing.find_object(side, word)


def _as_path(side: Checkpoint, word: str) -> str:
    """`layer/kernel` as a path. Anything else stays as it is."""
    if "/" in word and not side.root.get(word):
        with contextlib.suppress(KerasFileError):
            return addressing.find_tensor(side, word)[0]
    return word


def _part(side: Checkpoint, parts: Mapping[str, Part], path: str) -> Part:
    if path not in parts:
        raise KerasFileError(f"the hint's {path!r} holds no weights.", file=side.label)
    return parts[path]


def _of_layers(sources: list[Part], targets: list[Part]) -> list[Route]:
    """The routes for a hint that splits one layer into several, or fuses several into one.

    There is one route for each weight of the single layer, such as its kernel and its bias.
    """
    is_split = len(sources) == 1
    (fused,), pieces = (sources, targets) if is_split else (targets, sources)
    for part in fused, *pieces:
        if part.members or part.gates > 1:
            raise RepairError(
                f"{part.path!r} has sublayers or gates, so it has no one output axis to split or "
                "fuse along. Name its sublayers, or use `derive`."
            )
    found: dict[str, list[str]] = {}
    for piece in pieces:
        saved, wanted = (fused, piece) if is_split else (piece, fused)
        pairs, *rivals = layer_weights.pair_weights(saved, wanted, {})
        if rivals:
            raise RepairError(f"Nothing says what the weights of {saved.path!r} are. Hint at each.")
        for own, other in pairs if is_split else (pair[::-1] for pair in pairs):
            whole = names.join(fused.paths[-1], own)
            found.setdefault(whole, []).append(names.join(piece.paths[-1], other))
    if partial := [path for path, parts in found.items() if len(parts) < len(pieces)]:
        raise RepairError(
            f"Only some of the parts have a counterpart of {partial[0]!r}. Use `derive`."
        )
    return [
        Route((whole,), tuple(parts)) if is_split else Route(tuple(parts), (whole,))
        for whole, parts in found.items()
    ]


def resolve(
    hints: Hints, saved: Checkpoint, model: Checkpoint, parts: list[dict[str, Part]]
) -> Hinted:
    """Sort the hints into paired layers, paired weights, and routes.

    `parts` holds each side's, by path.
    """
    found, of_weights = Hinted(), []
    if not hints:
        return found
    ours, theirs = (
        {names.join(path, key): path for path, node in side.root.walk() for key in node.weights}
        for side in (saved, model)
    )
    for source, target in hints.items():
        saved_paths = tuple(_as_path(saved, word) for word in paths_of(source))
        if target is not None and all(path in ours for path in saved_paths):
            weights = (addressing.find_tensor(model, path)[0] for path in paths_of(target))
            of_weights.append(Route(saved_paths, tuple(weights)))
            continue
        sources = [_object(saved, word) for word in paths_of(source)]
        targets = [_object(model, word) for word in paths_of(target)]
        # The first parts stand for the rest, so that the layers around them pair too.
        found.pair(sources[0], targets[0] if targets else None)
        if len(sources) + len(targets) > 2:
            for other in sources[1:]:
                found.pair(other, None)
            found.reserved.update(targets[1:])
            found.routes += _of_layers(
                [_part(saved, parts[0], path) for path in sources],
                [_part(model, parts[1], path) for path in targets],
            )
    links = {(ours[s], theirs[t]) for r in of_weights for s in r.sources for t in r.targets}
    ends = Counter(end for link in links for end in enumerate(link))
    for route in of_weights:
        (source, *_), (target, *_) = route
        owner, model_owner = ours[source], theirs[target]
        # A hint from one weight to one weight also pairs their layers, unless another hint links
        # either layer to a third one.
        counts = {len(route.sources), len(route.targets), ends[0, owner], ends[1, model_owner]}
        if counts == {1} and not saved.provenance.is_read_only:
            found.pair(owner, model_owner)
            keys = source[len(owner) :].lstrip("/"), names.split(target)[1]
            found.keys.setdefault(owner, {}).update([keys])
        else:
            found.routes.append(route)
            found.objects |= {ours[path]: None for path in route.sources if ours[path] in parts[0]}
            found.reserved |= {theirs[path] for path in route.targets}
    filled = [*filter(None, found.objects.values()), *(t for r in found.routes for t in r.targets)]
    if twice := [path for path, count in Counter(filled).items() if count > 1]:
        raise KerasFileError(
            f"The hints send two saved layers to {twice[0]!r}. To fuse them, use one tuple."
        )
    return found
