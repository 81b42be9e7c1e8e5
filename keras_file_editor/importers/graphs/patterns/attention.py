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
    path_to,
    projection_of,
    size_chooser,
    source_indices,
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
    if first_operand == 1:
        operands.reverse()
    (first, first_letters), (second, second_letters) = operands
    shared = [letter for letter in result if letter in first_letters and letter in second_letters]
    summed = [letter for letter in first_letters if letter not in result]
    rows = [letter for letter in first_letters if letter in result and letter not in shared]
    columns = [letter for letter in second_letters if letter in result and letter not in shared]
    require(len(summed) == len(rows) == len(columns) == 1, "it is no product of matrices")
    have_one_rank = len(first_letters) == len(second_letters) == len(result)
    require(summed[0] in second_letters and have_one_rank, "it sums by itself")
    return _Product(
        ir.transpose(first, [*map(first_letters.index, shared + rows + summed)]),
        ir.transpose(second, [*map(second_letters.index, shared + summed + columns)]),
        tuple(map((shared + rows + columns).index, result)),
    )


class _Shares(NamedTuple):
    """The attention weights: how much of each value each query takes.

    `zeroes_hidden_rows` says that a query which may look at nothing gets zeros, and no NaN.
    """

    softmax: IrValue
    dropout: float
    zeroes_hidden_rows: bool


def _regroups_heads(y: IrValue) -> bool:
    """Whether `y` is a reshape that keeps the last two axes, as one that joins batch and heads."""
    return y.op == "reshape" and y.inputs[0].shape[-2:] == y.shape[-2:]


def _shares_behind(y: IrValue) -> _Shares:
    """Walks back from the weights of the values to their softmax, past dropout and a NaN guard."""
    dropout, zeroes_hidden_rows = 0.0, False
    while y.op != "softmax":
        # Only a plain Dropout fits Keras's `dropout`, and not one called with `training=True`.
        if y.op == "dropout" and not y["layer"].keywords and y["layer"].class_name == "Dropout":
            require(not dropout, "it has two dropouts, where Keras's layer has one")
            dropout = y["layer"].settings["rate"]
            y = y.inputs[0]
        elif y.op == "where" and y.inputs[0].op == "isnan" and y.inputs[1].number == 0:
            zeroes_hidden_rows = True
            _, _, y = y.inputs  # The guard is `where(isnan(shares), 0, shares)`.
        else:
            require(_regroups_heads(y), "its shares do not come from a softmax")
            y = y.inputs[0]
    require(y["axis"] == y.rank - 1, "its softmax is not over the keys")
    return _Shares(y, dropout, zeroes_hidden_rows)


class _Scores(NamedTuple):
    """`query @ key.T`, and what is done to it before the softmax.

    Attributes:
        conditions: Each mask, with the scores that it was applied to.
        hides_by_infinity: Whether a hidden score is minus infinity, and not just very low.
    """

    product: _Product
    scale: float
    conditions: list[tuple[IrValue, IrValue]]
    hides_by_infinity: bool


def _leads_to_a_product(y: IrValue, depth: int = 8) -> bool:
    """Whether `y` is a matmul or an einsum, or comes from one by a few scalings or maskings."""
    if y.op in ("matmul", "einsum"):
        return True
    is_on_the_way = y.op in ("add", "subtract", "multiply", "true_divide", "where", "reshape")
    return depth > 0 and is_on_the_way and any(_leads_to_a_product(x, depth - 1) for x in y.inputs)


def _untransposed_product(y: IrValue) -> _Product:
    """The reading of a matmul or an einsum whose result needs no transpose."""
    products = [_as_product(y, first_operand) for first_operand in (0, 1)]
    in_order = [product for product in products if product.axes == tuple(range(y.rank))]
    require(in_order, "its scores are transposed")
    return in_order[0]


def _scores_behind(y: IrValue) -> _Scores:
    """Walks back from a softmax's input to `query @ key.T`, and collects its scale and masks."""
    scale, conditions, hides_by_infinity = 1.0, [], False
    while y.op not in ("matmul", "einsum"):
        require(_leads_to_a_product(y), "its scores are no product")
        # One operand has the scores so far. The others are a mask or a number.
        place = next(n for n, x in enumerate(y.inputs) if _leads_to_a_product(x))
        others = y.inputs[:place] + y.inputs[place + 1 :]
        if y.op == "add" or (y.op == "subtract" and place == 0):  # `scores + mask`, `scores - mask`
            added = others[0] if y.op == "add" else ir.apply("negative", others[0])
            # `scale` has the factors met so far, which come later and so scale the mask too.
            kept = masks.kept_by_adding(added if scale == 1 else ir.multiply(added, scale))
            conditions += [(condition, y) for condition in kept]
            hides_by_infinity |= len(kept) == 1 and -math.inf in masks.choice_of(added).numbers
        elif y.op == "where":
            # `where(condition, scores, -1e9)` has the scores at place 1, and its opposite at 2.
            condition, hidden_score = others
            hides = place > 0 and (hidden_score.number or 0) * scale <= masks.HIDDEN
            require(hides, "it hides nothing")
            is_kept_if_true = place == 1
            conditions.append((masks.choice_of(condition).where_it_is(is_kept_if_true), y))
            hides_by_infinity |= hidden_score.number == -math.inf
        elif y.op == "multiply" or (y.op == "true_divide" and place == 0):
            number = require(scalar(others[0]), "its scores are scaled by a tensor")
            scale *= number if y.op == "multiply" else 1 / number
        else:
            require(_regroups_heads(y), "it does more to its scores")
        y = y.inputs[place]
    return _Scores(_untransposed_product(y), scale, conditions, hides_by_infinity)


def _for_each_head(condition: IrValue, scores: IrValue, batch: Dim, heads: int) -> IrValue:
    """The condition with the axes (batch, heads, queries, keys), of which any may be 1."""
    condition = ir.with_rank(condition, scores.rank)
    leading, queries_and_keys = condition.shape[:-2], condition.shape[-2:]
    if scores.shape[:-2] == (batch, heads):
        return condition
    # The scores have other leading axes, such as one of batch * heads.
    if set(leading) <= {1}:  # One mask serves all samples and heads.
        return ir.reshape(condition, (1, 1, *queries_and_keys))
    require(leading == scores.shape[:-2], "its mask is for only some of the leading axes")
    return ir.reshape(condition, (batch, heads, *queries_and_keys))


class _Match(NamedTuple):
    """All that was found of one attention. `rows` has the last kernel's rows, head by head."""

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
    """Works out how the heads of `shares @ value` are laid side by side for the last Dense.

    Returns the feature that each column of each head becomes, and whether that Dense takes
    (steps, batch) and not (batch, steps).
    """
    heads, width = value.heads, value.width
    numbers = source_indices(path, size)
    require(numbers.shape[-1] == heads * width, "its heads do not lie side by side")
    # For each element of `shares @ value`, the place where the Dense finds it.
    places = np.argsort(numbers.ravel()).reshape([*map(size, path.start.shape)])
    places = places.transpose(ir.inverse(product.axes))
    # Both of these are (batch, heads, queries, width).
    rows, features = np.divmod(places.reshape(-1, heads, *places.shape[-2:]), heads * width)
    # Merging heads may reorder a step's features, but must do so alike in every sample and step.
    # It must also keep each step in one row. Then the first sample and step show the whole order.
    require(np.all(features == features[:1, :, :1]), "a head's place changes from step to step")
    require(np.all(rows == rows[:, :1, :, :1]), "a step is spread over several rows")
    return features[0, :, 0].ravel().tolist(), has_steps_first(rows[:, 0, :, 0])


def _weighted_values(y: IrValue) -> tuple[_Product, _Shares]:
    """Reads `y` as `shares @ value`. In an einsum, either operand may be the shares."""
    try:
        product = _as_product(y)
        return product, _shares_behind(product.first)
    except MissError:
        if y.op != "einsum":
            raise
    product = _as_product(y, first_operand=1)
    return product, _shares_behind(product.first)


def _must_zero_hidden_rows(shares: _Shares, scores: _Scores, mask: masks.Mask) -> bool:
    """Whether Keras is to give zeros for a query whose keys are all hidden, as the source does.

    Before 3.10, Keras cannot. The rule then misses, unless that only concerns samples of padding.
    """
    if not (shares.zeroes_hidden_rows and scores.hides_by_infinity and mask.tensor is not None):
        return False
    can_zero = (parse_version(built_ins.version()) or (3,)) >= (3, 10)
    require(
        can_zero or not mask.may_hide_every_key,
        "the installed Keras gives no zeros for a hidden query",
    )
    return can_zero


def _match_attention(y: IrValue) -> _Match:
    """Matches the attention that ends in the Dense `y`, or misses."""
    path = path_to(y.inputs[0])  # From `shares @ value`, through the joining of the heads.
    # The layer gives none of the values on the way, so nothing else may use them.
    require(
        path.factor == 1 and all(map(has_one_use, [path.start, *path.steps])), "its heads are used"
    )
    require(not any(step.op == "getitem" for step in path.steps), "only some heads are used")
    # Taking a product apart adds uses, so the graph's own are counted first.
    use_counts = {id(x): len(x.uses) for x in path.start.inputs}
    product, shares = _weighted_values(path.start)
    only_weigh_the_values = use_counts.get(id(product.first)) == 1
    # The shares need an axis for the samples, beside (queries, keys).
    require(product.first.rank > 2 and only_weigh_the_values, "its shares are used")
    scores, size = _scores_behind(shares.softmax.inputs[0]), size_chooser()
    query = projection_of(scores.product.first, size)
    key = projection_of(ir.swap_last_axes(scores.product.second), size)
    value = projection_of(product.second, size)
    heads, batch = query.heads, query.batch
    require(key.heads == value.heads == heads, "it shares keys between heads")
    require(key.batch == value.batch == batch, "it shares keys between samples")
    mask = masks.mask_of(
        [_for_each_head(condition, masked, batch, heads) for condition, masked in scores.conditions]
    )
    zeroes = _must_zero_hidden_rows(shares, scores, mask)
    rows, steps_first = _joined_heads(path, product, value, size)
    return _Match(query, key, value, rows, steps_first, scores.scale, shares, mask, zeroes)


def _output_weights(y: IrValue, match: _Match) -> dict[str, TracedWeight]:
    """The last Dense's weights, with its kernel as (heads, width, outputs)."""
    weights = dict(y["layer"].weights)
    kernel = weights["kernel"]
    if match.rows != sorted(match.rows):  # The source does not join its heads one after another.
        kernel = kernel.rewritten(
            functools.partial(recipes.Reordered, axis=0, order=tuple(match.rows))
        )
    shape = (match.value.heads, match.value.width, kernel.tensor.shape[-1])
    return weights | {"kernel": ir.reshaped_weight(kernel, *shape)}


def _weights(y: IrValue, match: _Match) -> dict[str, TracedWeight]:
    """The weights of the MultiHeadAttention, by paths such as `query_dense/kernel`.

    Keras divides the scores by the root of the width. The query's weights take up any other scale.
    """
    scale = match.scale * match.query.factor * match.key.factor
    parts = {
        "query": match.query.weights(scale * math.sqrt(match.query.width)),
        "key": match.key.weights(),
        "value": match.value.weights(match.value.factor),
        "output": _output_weights(y, match),
    }
    require(
        len({part["kernel"].trains for part in parts.values()}) == 1, "only a part of it trains"
    )
    if any("bias" in part for part in parts.values()):  # Keras has all four biases, or none.
        for name, part in parts.items():
            input_axes = 2 if name == "output" else 1  # The output takes (heads, width).
            shape = part["kernel"].tensor.shape[input_axes:]
            part.setdefault("bias", ir.filled_weight(part["kernel"], shape, 0))
    return {
        f"{name}_dense/{role}": weight
        for name, part in parts.items()
        for role, weight in part.items()
    }


def _name(y: IrValue, match: _Match) -> str | None:
    """A name for the layer: how the names of the query's Dense and the last Dense both start.

    `block_attn_query` and `block_attn_out` give `block_attn`. If they have nothing in common, or
    only Keras's automatic `dense`, the name is "attention".
    """
    query_words = (match.query.dense["layer"].name or "").split("_")
    output_words = (y["layer"].name or "").split("_")
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(query_words, output_words))
    common = "_".join(word for word, _ in alike)
    return common if common and not common.startswith("dense") else "attention"


def _settings(y: IrValue, match: _Match, *, use_bias: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "num_heads": match.query.heads,
        "key_dim": match.query.width,
        "value_dim": match.value.width,
        "dropout": match.shares.dropout,
        "use_bias": use_bias,
    }
    output_features, query_features = y.shape[-1], match.query.given.shape[-1]
    if output_features != query_features:  # By default, Keras gives as many as the query has.
        settings["output_shape"] = [output_features]
    return settings


@rule("dense")
def attention(y: IrValue) -> IrValue:
    """The whole attention that ends in the Dense `y` becomes one MultiHeadAttention."""
    match = _match_attention(y)
    weights = _weights(y, match)
    settings = _settings(y, match, use_bias="query_dense/bias" in weights)
    query, key, value = match.query.given, match.key.given, match.value.given
    inputs = [query, value] if key is value else [query, value, key]
    tensor_keywords: tuple[str, ...] = ()
    if match.mask.tensor:
        inputs.append(match.mask.tensor)
        tensor_keywords = ("attention_mask",)
    keywords = {"use_causal_mask": True} if match.mask.is_causal else {}
    # For a query whose keys are all hidden, Keras gives zeros on every backend only if the layer
    # has dropout or returns its scores.
    if match.zeroes_hidden_rows and not settings["dropout"]:
        keywords["return_attention_scores"] = True
    spec = ir.LayerSpec(
        "MultiHeadAttention", settings, weights, _name(y, match), tensor_keywords, keywords
    )
    batch, steps, _ = query.shape
    result = ir.layer("attention", spec, inputs, (batch, steps, y.shape[-1]))
    result.node.attributes["zeroes_hidden_rows"] = match.zeroes_hidden_rows
    if match.has_steps_first:
        result = ir.transpose(result, (1, 0, 2))
    return ir.reshape(result, y.shape)


def _has_gained_a_bias(spec: ir.LayerSpec) -> bool:
    """Whether the layer has a bias of zeros that the source lacks, and that training will change.

    The keys' bias does not count: it adds the same to each score of a query, so it never changes.
    """
    return any(
        weight.trains and type(weight.recipe) is recipes.Filled and not path.startswith("key")
        for path, weight in spec.weights.items()
    )


def _has_taken_a_factor(spec: ir.LayerSpec) -> bool:
    """Whether a kernel that trains was multiplied by a number, and not only by its rounding."""
    steps = (step for each in spec.weights.values() if each.trains for step in each.recipe.walk())
    products = (s for s in steps if isinstance(s, recipes.Calculated) and s.operator == "*")
    factors = (step.right for step in products if isinstance(step.right, int | float))
    return any(not math.isclose(abs(factor), 1, rel_tol=1e-2) for factor in factors)


def notes_on(graph: ir.IrGraph) -> Iterator[str]:
    """Yields notes for the user on where an attention layer may differ from its source."""
    calls = [node.attributes for node in graph.nodes() if node.op == "attention"]
    specs = [call["layer"] for call in calls]
    masked_calls = [call for call in calls if "attention_mask" in call["layer"].tensor_keywords]
    if not all(call["zeroes_hidden_rows"] for call in masked_calls):
        # With every key hidden, a source gives whatever its softmax makes of very low scores.
        yield (
            "For a query whose every key is masked, as in a sample that is all padding, Keras's "
            "attention may give other numbers and gradients than the source did. So it may for "
            "scores that are as large as the number by which the source hides a key, such as 1e4."
        )
    if names := [repr(spec.name or "attention") for spec in specs if _has_taken_a_factor(spec)]:
        yield (
            f"Keras's attention has a fixed scale, so the rest went into the weights of "
            f"{text.some_of(names)}. The same learning rate takes other steps there."
        )
    if names := [repr(spec.name or "attention") for spec in specs if _has_gained_a_bias(spec)]:
        yield (
            f"Keras's attention has all four biases or none, so {text.some_of(names)} got zeros "
            "for those that the source lacks. Unlike in the source, they train."
        )


RULES = (attention,)
