"""Pairing the weights of one saved layer with those of one model layer."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

import numpy as np

from ..model import layer_facts
from ..model.checkpoint import Weight
from ..tensors.tensor import is_float
from . import alignment
from .parts import Part

KEPT = 1 << 20  # One weight kept unchanged outranks any number resized, which gain 1 each.
KeyPairs = list[tuple[str, str]]


def form(unit: Part) -> Hashable:
    """All that decides which weights pair, short of their sizes."""
    weights = [
        (k, w.role, w.tensor.ndim, is_float(w.tensor.dtype)) for k, w in unit.node.weights.items()
    ]
    return unit.class_key, unit.kind, unit.gates, unit.is_backward, unit.holds_assets, *weights


def gain(saved: Weight, wanted: Weight) -> int:
    """The score for filling the model's weight from the saved one: kept, resized (1), or neither
    (0).
    """
    if saved.tensor.shape == wanted.tensor.shape:
        return KEPT
    return int(saved.tensor.ndim == wanted.tensor.ndim)


def _ranks(unit: Part) -> list[int]:
    return [weight.tensor.ndim for weight in unit.node.weights.values()]


def may_pair(saved: Part, wanted: Part) -> bool:
    """Whether two layers are of a kind that lets one's weights fill the other's, whatever their
    sizes.
    """
    if saved.is_backward != wanted.is_backward or saved.holds_assets != wanted.holds_assets:
        return False
    if saved.kind and wanted.kind:
        return saved.kind == wanted.kind
    # A class that is not known shows through its first weight.
    return saved.gates == wanted.gates and (
        _ranks(saved)[:1] == _ranks(wanted)[:1] or not wanted.kind
    )


def may_resize(saved: Part, wanted: Part) -> bool:
    """Whether the search may take two layers of different sizes for one layer that was resized.

    With no name to go by, they must have the same class, or weights of the same ranks.
    """
    if saved.kind or wanted.kind:
        return saved.kind == wanted.kind or (
            saved.class_key is None and _ranks(saved) == _ranks(wanted)
        )
    return saved.class_key in (None, wanted.class_key) or _ranks(saved) == _ranks(wanted)


def possible_roles(saved: Part, wanted: Part) -> list[tuple[str | None, ...]]:
    """The ways to name the saved layer's weights, such as `("kernel", "bias")`.

    A file does not store these names. They come from its config, or else from each combination of
    settings that gives the class so many weights. Empty where only the shapes can tell.
    """
    weights, others = list(saved.node.weights.values()), list(wanted.node.weights.values())
    known, needed = tuple(w.role for w in weights), tuple(w.role for w in others)
    if None in needed or len({*needed}) < len(needed):
        return []
    if None not in known and len({*known}) == len(known) and {*known} & {*needed}:
        return [known]
    kind = saved.kind or wanted.kind
    if kind not in layer_facts.WITH_WEIGHTS or (saved.kind and not wanted.kind):
        return []
    if [is_float(w.tensor.dtype) for w in weights] == [is_float(w.tensor.dtype) for w in others]:
        return [needed]
    if not saved.kind and weights[0].tensor.ndim < 2:
        return []  # It could be any kind of normalization.
    mode = None
    if weights[0].tensor.dtype == np.int8:
        mode = "int8"
    elif len(weights) > 6 and kind != "BatchNormalization":  # float8 adds six weights to a layer.
        mode = "float8"
    switches = layer_facts.SWITCHES
    options = (
        {"dtype": mode and f"{mode}_from_", **dict(zip(switches, values))}
        for values in itertools.product((True, None), repeat=len(switches))
    )
    fitting = (layer_facts.configured_roles(kind or "", each) for each in options)
    return list(dict.fromkeys(roles for roles in fitting if len(roles) == len(weights)))


def by_role(saved: Part, wanted: Part, roles: tuple[str | None, ...]) -> KeyPairs:
    keys = {weight.role: key for key, weight in wanted.node.weights.items()}
    return [(key, keys[role]) for key, role in zip(saved.node.weights, roles) if role in keys]


def _by_shape(saved: Part, wanted: Part) -> list[KeyPairs]:
    """Pair two layers' weights by their shapes and order. Returns a second answer if one ties."""
    left, right = saved.node.weights, wanted.node.weights
    gains = np.array([[gain(a, b) for b in right.values()] for a in left.values()])
    for row, key in enumerate(left):
        if not key.isdecimal() or not all(other.isdecimal() for other in right):
            gains[row] *= [other == key for other in right]  # A named key is evidence.
    orders = alignment.in_line(len(left)), alignment.in_line(len(right))
    found = alignment.align(gains, *orders)
    # Freezing a weight moves it to the end, so order gives way to shapes that fit.
    shuffled = alignment.align(gains, *(np.zeros_like(order) for order in orders))
    found = shuffled if shuffled.score // KEPT > found.score // KEPT else found
    answers = (sorted(pairs) for pairs in (found.pairs, found.rival) if pairs is not None)
    return [[([*left][i], [*right][j]) for i, j in pairs] for pairs in answers]


def pair_weights(saved: Part, wanted: Part, hinted: dict[str, str]) -> list[KeyPairs]:
    """The best answer, then any that tie with it. `hinted` holds keys that the user paired."""
    if not saved.node.weights or not wanted.node.weights:
        return [[]]
    options = possible_roles(saved, wanted)
    answers = [by_role(saved, wanted, roles) for roles in options] or _by_shape(saved, wanted)
    agreeing = [pairs for pairs in answers if hinted.items() <= {*pairs}] or answers[:1]
    free = (
        [p for p in pairs if p[0] not in hinted and p[1] not in hinted.values()]
        for pairs in agreeing
    )
    return [[*pairs, *hinted.items()] for pairs in free]


def score(saved: Part, wanted: Part, pairs: KeyPairs) -> int:
    """The matcher's score for a pair of layers. A vocabulary counts like one kept weight."""
    gains = (gain(saved.node.weights[a], wanted.node.weights[b]) for a, b in pairs)
    return sum(gains) + KEPT * saved.holds_assets


def gains_by_shape(
    saved: list[list[Weight]], wanted: list[list[Weight]], *, resize: bool
) -> np.ndarray:
    """`gain`, summed over aligned lists of weights, for every saved list with every wanted one."""
    shapes: dict[tuple[int, ...], int] = {}
    left, right = (
        np.array(
            [[shapes.setdefault(w.tensor.shape, len(shapes)) for w in row] for row in side], int
        )
        for side in (saved, wanted)
    )
    total = np.zeros((len(saved), len(wanted)), np.int64)
    for column, (first, second) in enumerate(zip(saved[0], wanted[0])):
        same_rank = int(first.tensor.ndim == second.tensor.ndim)
        total += np.where(left[:, column, None] == right[None, :, column], KEPT, same_rank)
    return total if resize else total * (total == KEPT * len(saved[0]))
