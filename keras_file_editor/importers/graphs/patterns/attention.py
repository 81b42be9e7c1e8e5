"""A MultiHeadAttention. The pattern is read backwards, from the last Dense.

query, key, value   dense(x), laid out as    (batch, heads, steps, width)
scores              query @ key.T * scale    (batch, heads, queries, keys)
shares              dropout(softmax(scores + mask))
result              dense(shares @ value, with its heads side by side)
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ....base import text
from ....model.provenance import parse_version
from ....model.trace import TracedWeight
from ....runtime import built_ins
from ....tensors import recipes
from .. import ir
from ..ir import IrValue
from ..ir.dims import Dim
from ..rules import MissError, has_one_use, require, rule, scalar
from . import attention_masks as masks
from .attention_heads import (
    Path,
    Projection,
    has_steps_first,
    numbered,
    path_to,
    projection_of,
    size_chooser,
)


class _Product(NamedTuple):
    """`first @ second`, whose axes are then put in the order `axes`."""

    first: IrValue
    second: IrValue
    axes: tuple[int, ...]


def _as_product(y: IrValue, first_operand: int = 0) -> _Product:
    """A matmul or an einsum as one product of matrices. `first_operand` says which comes first.

    In "bqhd,bkhd->bhqk", `bh` is shared, `d` is summed, `q` gives the rows and `k` the columns.
    """
    if y.op == "matmul":
        return _Product(y.inputs[0], y.inputs[1], tuple(range(y.rank)))
    require(y.op == "einsum" and len(y.inputs) == 2, "it is no product of two tensors")
    left, result = y["equation"].split("->")
    operands = list(zip(y.inputs, left.split(",")))
    (first, ours), (second, theirs) = operands[::-1] if first_operand else operands
    shared = [letter for letter in result if letter in ours and letter in theirs]
    summed = [letter for letter in ours if letter not in result]
    rows, columns = (
        [c for c in each if c in result and c not in shared] for each in (ours, theirs)
    )
    require(len(summed) == len(rows) == len(columns) == 1, "it is no product of matrices")
    require(summed[0] in theirs and len(theirs) == len(ours) == len(result), "it sums by itself")
    return _Product(
        ir.transpose(first, [*map(ours.index, shared + rows + summed)]),
        ir.transpose(second, [*map(theirs.index, shared + summed + columns)]),
        tuple(map((shared + rows + columns).index, result)),
    )


class _Shares(NamedTuple):
    """`zeroes_hidden_rows` says that a query which may look at nothing gets zeros, and no NaN."""

    softmax: IrValue
    dropout: float
    zeroes_hidden_rows: bool


def _regroups_heads(y: IrValue) -> bool:
    return y.op == "reshape" and y.inputs[0].shape[-2:] == y.shape[-2:]


def _shares(y: IrValue) -> _Shares:
    """Walks back from the weights of the values to their softmax, past dropout and a NaN guard."""
    dropout, zeroes = 0.0, False
    while y.op != "softmax":
        if y.op == "dropout" and not y["layer"].keywords and y["layer"].class_name == "Dropout":
            y, dropout = y.inputs[0], y["layer"].settings["rate"]
        elif y.op == "where" and y.inputs[0].op == "isnan" and y.inputs[1].number == 0:
            y, zeroes = y.inputs[2], True
        else:
            require(_regroups_heads(y), "its shares do not come from a softmax")
            y = y.inputs[0]
    require(y["axis"] == y.rank - 1, "its softmax is not over the keys")
    return _Shares(y, dropout, zeroes)


class _Scores(NamedTuple):
    """`conditions` has each mask, with the scores that it was applied to."""

    product: _Product
    scale: float
    conditions: list[tuple[IrValue, IrValue]]
    hides_by_infinity: bool


def _leads_to_a_product(y: IrValue, depth: int = 8) -> bool:
    if y.op in ("matmul", "einsum"):
        return True
    is_on_the_way = y.op in ("add", "subtract", "multiply", "true_divide", "where", "reshape")
    return depth > 0 and is_on_the_way and any(_leads_to_a_product(x, depth - 1) for x in y.inputs)


def _scores(y: IrValue) -> _Scores:
    """Walks back from a softmax's input to `query @ key.T`, and collects its scale and masks."""
    scale, conditions, is_infinite = 1.0, [], False
    while y.op not in ("matmul", "einsum"):
        require(_leads_to_a_product(y), "its scores are no product")
        place = next(n for n, x in enumerate(y.inputs) if _leads_to_a_product(x))
        x, others = y.inputs[place], [each for n, each in enumerate(y.inputs) if n != place]
        if y.op == "add" or (y.op == "subtract" and place == 0):
            added = others[0] if y.op == "add" else ir.apply("negative", others[0])
            kept = masks.kept_by_adding(added if scale == 1 else ir.multiply(added, scale))
            conditions += [(condition, y) for condition in kept]
            is_infinite |= len(kept) == 1 and -math.inf in masks.choice_of(added)[1:]
        elif y.op == "where":
            condition, hidden = others
            require(place and (hidden.number or 0) * scale <= masks.HIDDEN, "it hides nothing")
            conditions.append((masks.choice_of(condition).where_it_is(place == 1), y))
            is_infinite |= hidden.number == -math.inf
        elif y.op == "multiply" or (y.op == "true_divide" and place == 0):
            number = require(scalar(others[0]), "its scores are scaled by a tensor")
            scale *= number if y.op == "multiply" else 1 / number
        else:
            require(_regroups_heads(y), "it does more to its scores")
        y = x
    products = (_as_product(y, first) for first in (0, 1))
    in_order = [each for each in products if each.axes == tuple(range(y.rank))]
    return _Scores(
        require(in_order, "its scores are transposed")[0], scale, conditions, is_infinite
    )


def _for_each_head(condition: IrValue, scores: IrValue, batch: Dim, heads: int) -> IrValue:
    """The condition with the axes (batch, heads, queries, keys), of which any may be 1."""
    condition = ir.with_rank(condition, scores.rank)
    leading = condition.shape[:-2]
    if scores.shape[:-2] == (batch, heads):
        return condition
    if set(leading) <= {1}:
        return ir.reshape(condition, (1, 1, *condition.shape[-2:]))
    require(leading == scores.shape[:-2], "its mask is for only some of the leading axes")
    return ir.reshape(condition, (batch, heads, *condition.shape[-2:]))


class _Match(NamedTuple):
    """`rows` says for each head which of the last kernel's rows it has."""

    query: Projection
    key: Projection
    value: Projection
    rows: list[int]
    has_steps_first: bool
    scale: float
    shares: _Shares
    mask: masks.Mask
    zeroes_hidden_rows: bool


def _joined_heads(
    path: Path, product: _Product, value: Projection, size: Callable[[Dim], int]
) -> tuple[list[int], bool]:
    """(for each head's each column, its place among the features; whether the steps come first)"""
    heads, width = value.columns.shape
    numbers = numbered(path, size)
    require(numbers.shape[-1] == heads * width, "its heads do not lie side by side")
    # For each element of `shares @ value`, the place where the Dense finds it.
    places = np.argsort(numbers.ravel()).reshape([*map(size, path.start.shape)])
    places = places.transpose(ir.inverse(product.axes))
    rows, features = np.divmod(places.reshape(-1, heads, *places.shape[-2:]), heads * width)
    require(np.all(features == features[:1, :, :1]), "a head's place changes from step to step")
    require(np.all(rows == rows[:, :1, :, :1]), "a step is spread over several rows")
    return features[0, :, 0].ravel().tolist(), has_steps_first(rows[:, 0, :, 0])


def _weighted_values(y: IrValue) -> tuple[_Product, _Shares]:
    """`shares @ value`. In an einsum, either operand may be the shares."""
    reason = MissError("it is no product")
    for first in (0, 1) if y.op == "einsum" else (0,):
        try:
            product = _as_product(y, first)
            return product, _shares(product.first)
        except MissError as miss:
            reason = miss
    raise reason


def _check(y: IrValue) -> _Match:
    """Everything that must hold for the Dense `y` to be the end of an attention."""
    path = path_to(y.inputs[0])
    require(
        path.factor == 1 and all(map(has_one_use, [path.start, *path.steps])), "its heads are used"
    )
    require(not any(step.op == "getitem" for step in path.steps), "only some heads are used")
    # Taking a product apart adds uses, so the graph's own are counted first.
    own_uses = {id(x): len(x.uses) for x in path.start.inputs}
    product, shares = _weighted_values(path.start)
    require(product.first.rank > 2 and own_uses.get(id(product.first)) == 1, "its shares are used")
    scores, size = _scores(shares.softmax.inputs[0]), size_chooser()
    query = projection_of(scores.product.first, size)
    key = projection_of(ir.swap_last_axes(scores.product.second), size)
    value = projection_of(product.second, size)
    heads, batch = len(query.columns), query.given.shape[0]
    require(len(key.columns) == len(value.columns) == heads, "it shares keys between heads")
    require(key.given.shape[0] == value.given.shape[0] == batch, "it shares keys between samples")
    mask = masks.mask_of([_for_each_head(*each, batch, heads) for each in scores.conditions])
    zeroes = shares.zeroes_hidden_rows and scores.hides_by_infinity and mask.tensor is not None
    can_zero = (parse_version(built_ins.version()) or (3,)) >= (3, 10)
    is_needed = zeroes and mask.may_hide_every_key
    require(can_zero or not is_needed, "the installed Keras gives no zeros for a hidden query")
    zeroes = zeroes and can_zero
    rows, steps_first = _joined_heads(path, product, value, size)
    return _Match(query, key, value, rows, steps_first, scores.scale, shares, mask, zeroes)


def _output_weights(y: IrValue, match: _Match) -> dict[str, TracedWeight]:
    """The last Dense's weights, with its kernel as (heads, width, outputs)."""
    weights = dict(y["layer"].weights)
    kernel = weights["kernel"]
    if match.rows != sorted(match.rows):
        kernel = kernel.rewritten(
            functools.partial(recipes.Reordered, axis=0, order=tuple(match.rows))
        )
    shape = (*match.value.columns.shape, kernel.tensor.shape[-1])
    return weights | {"kernel": ir.reshaped_weight(kernel, *shape)}


def _weights(y: IrValue, match: _Match) -> dict[str, TracedWeight]:
    """Keras divides the scores by the root of the width. The query makes up for another scale."""
    scale = match.scale * match.query.factor * match.key.factor
    parts = {
        "query": match.query.weights(scale * math.sqrt(match.query.columns.shape[1])),
        "key": match.key.weights(),
        "value": match.value.weights(match.value.factor),
        "output": _output_weights(y, match),
    }
    require(
        len({part["kernel"].trains for part in parts.values()}) == 1, "only a part of it trains"
    )
    if any("bias" in part for part in parts.values()):  # Keras has all four biases, or none.
        for name, part in parts.items():
            shape = part["kernel"].tensor.shape[2 if name == "output" else 1 :]
            part.setdefault("bias", ir.filled_weight(part["kernel"], shape, 0))
    return {f"{name}_dense/{role}": w for name, part in parts.items() for role, w in part.items()}


def _name(y: IrValue, match: _Match) -> str | None:
    """What the names of its first and its last Dense have in common."""
    first, last = ((each["layer"].name or "").split("_") for each in (match.query.dense, y))
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last))
    common = "_".join(word for word, _ in alike)
    return common if common and not common.startswith("dense") else "attention"


@rule("dense")
def attention(y: IrValue) -> IrValue:
    match = _check(y)
    query, key, value = (each.given for each in (match.query, match.key, match.value))
    weights = _weights(y, match)
    settings: dict[str, Any] = {
        "num_heads": len(match.query.columns),
        "key_dim": match.query.columns.shape[1],
        "value_dim": match.value.columns.shape[1],
        "dropout": match.shares.dropout,
        "use_bias": "query_dense/bias" in weights,
    }
    if y.shape[-1] != query.shape[-1]:
        settings["output_shape"] = [y.shape[-1]]
    keywords = {"use_causal_mask": True} if match.mask.is_causal else {}
    if match.zeroes_hidden_rows:  # Only then does Keras give zeros on every backend.
        keywords["return_attention_scores"] = True
    inputs = [query, value] if key is value else [query, value, key]
    masked = [match.mask.tensor] if match.mask.tensor else []
    tensor_keywords = ("attention_mask",) * len(masked)
    spec = ir.LayerSpec(
        "MultiHeadAttention", settings, weights, _name(y, match), tensor_keywords, keywords
    )
    result = ir.layer("attention", spec, [*inputs, *masked], (*query.shape[:2], y.shape[-1]))
    return ir.reshape(ir.transpose(result, (1, 0, 2)) if match.has_steps_first else result, y.shape)


def _has_gained_a_bias(spec: ir.LayerSpec) -> bool:
    """A bias of the keys adds the same to each score of a query, so it never changes."""
    added = (
        key for key, w in spec.weights.items() if w.trains and type(w.recipe) is recipes.Filled
    )
    return any(not key.startswith("key") for key in added)


def notes_on(graph: ir.IrGraph) -> Iterator[str]:
    specs = [node.attributes["layer"] for node in graph.nodes() if node.op == "attention"]
    if any(s.tensor_keywords and "return_attention_scores" not in s.keywords for s in specs):
        # With every key hidden, a source gives whatever its softmax makes of very low scores.
        yield (
            "For a query whose every key is masked, as in a sample that is all padding, Keras's "
            "attention may give other numbers than the source did."
        )
    if names := [repr(spec.name or "attention") for spec in specs if _has_gained_a_bias(spec)]:
        yield (
            f"Keras's attention has all four biases or none, so {text.some_of(names)} got zeros "
            "for those that the source lacks. Unlike in the source, they train."
        )


RULES = (attention,)
