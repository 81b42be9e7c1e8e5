"""The masks of attention layers, and what a query gets if it may attend to nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...model.graph import Call, Component, Value, find_all, map_nested
from ...model.mask_rules import Mask, Masks, given_as
from ...ops.saved_calls import python_value
from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras
from .state import MaskState

_ROLES = ("query", "value", "key")


def follow_plain(state: MaskState, layer: Component, call: Call, inputs: list[Masks]) -> None:
    """Give a call of `Attention` or `AdditiveAttention` the writer's masks, if it needs that.

    They are passed as the argument `mask=[query's mask, value's mask]`. `inputs` has the masks of
    the query, the value and perhaps the key, whose mask these layers do not read.
    """
    given = call.kwargs.get("mask")
    if given is None:
        wanted = [masks.writer for masks in inputs[:2]]
        is_wrong = wanted != [masks.reader for masks in inputs[:2]]
    else:
        wanted = [given_as(argument) for argument in given[:2]]
        is_wrong = False
    value_mask = wanted[1]
    # A causal mask brings an axis for the queries with it.
    needs_axis = value_mask and not call.kwargs.get("use_causal_mask")
    if needs_axis and state.writer.attention_broadcasts and not state.reader.attention_broadcasts:
        # The reader does not give the value's mask an axis for the queries by itself.
        state.begin_change(layer, *wanted)
        wanted[1] = given_as(state.tensors.add(import_keras().ops.expand_dims, value_mask, -2))
        is_wrong = True
    if any(wanted) and not all(wanted) and not state.reader.takes_mixed_lists:
        # The reader takes no None in the list, so a missing mask becomes one that is all True.
        tensors = find_all(Value, call.args)
        wanted = [mask or Mask("everywhere", (x,)) for mask, x in zip(wanted, tensors)]
        is_wrong = True
    if is_wrong:
        state.pass_as_argument(layer, call, "mask", wanted)


def _tensors_of(call: Call) -> dict[str, Any]:
    """The call's query, value and key by role, whether given by position or by keyword."""
    given = dict(zip(_ROLES, call.args)) | call.kwargs
    return {role: given[role] for role in _ROLES if given.get(role)}


def _masks_of(state: MaskState, call: Call, side: str) -> dict[str, Mask | None]:
    """By role, the masks that the "writer" or the "reader" attends with."""
    rules, tensors, masks = getattr(state, side), _tensors_of(call), {}
    for role in _ROLES:
        attached = getattr(state.at(tensors[role]), side) if role in tensors else None
        # The releases that take masks off their tensors also ignore a `query_mask` argument.
        is_ignored = role == "query" and rules.attention_consumes
        given = None if is_ignored else given_as(call.kwargs.get(f"{role}_mask"))
        masks[role] = (given or attached) if rules.attention_reads else None
    return masks


def _attention_mask(call: Call) -> Value | np.ndarray | None:
    """The call's `attention_mask`. A constant one gets an axis for the batch, if it has none."""
    given = python_value(call.kwargs.get("attention_mask"))
    if given is None or isinstance(given, Value):
        return given
    return np.array(given, bool, ndmin=3)


def _shape_of(state: MaskState, mask: Value | np.ndarray) -> list[int | None]:
    if isinstance(mask, Value):
        return list(state.migration.rewriter.describe(mask)["shape"])
    return list(mask.shape)


def _may_mask_a_whole_row(call: Call, wanted: Mapping[str, Mask | None]) -> bool:
    """Whether some query may be left with no key that it is allowed to attend to."""
    mask = _attention_mask(call)
    if isinstance(mask, np.ndarray) and not any(wanted.values()):
        # With a causal mask too, the first query sees only the first key.
        visible = np.tril(mask) if call.kwargs.get("use_causal_mask") else mask
        return not visible.any(-1).all()
    return mask is not None or any(wanted.values())


def _is_fused(state: MaskState, layer: Component, call: Call) -> bool:
    """Whether Keras computes this call with its fused attention operation.

    If so, no Keras gives zeros for a query whose keys are all masked. Such a query attends to all
    keys. Keras fuses a call without dropout or scores, on a query of (batch, steps, features).
    """
    if layer.settings.get("dropout") or call.kwargs.get("return_attention_scores"):
        return False
    return state.tensors.rank(_tensors_of(call)["query"]) == 3


def follow_headed(state: MaskState, layer: Component, number: int) -> Masks:
    """Mend one call of multi-head attention if the reader would mask it otherwise.

    Two things can differ: which masks the layer reads, and what it gives for a query that may
    attend to nothing. Returns the masks of the call's output.
    """
    call, writer, reader = layer.calls[number], state.writer, state.reader
    sources = list(_tensors_of(call).values())
    wanted, read = _masks_of(state, call, "writer"), _masks_of(state, call, "reader")
    rows_differ = (
        writer.softmax_zeroes != reader.softmax_zeroes
        and _may_mask_a_whole_row(call, wanted)
        and not _is_fused(state, layer, call)
    )
    # Keras 2 does not take `query_mask` and the like as arguments.
    has_keywords = any(f"{role}_mask" in call.kwargs for role in _ROLES)
    # Added operations may change the order in which the reader takes masks off.
    is_unsafe = state.mends and reader.attention_consumes and any(read.values())
    if wanted != read or rows_differ or (has_keywords and reader.is_keras2) or is_unsafe:
        output_masks = _mend_headed(state, layer, number, wanted, rows_differ)
    else:
        output_masks = Masks(wanted["query"], read["query"])
        if reader.attention_consumes:
            state.consume(sources, "reader")
    if writer.attention_consumes:
        state.consume(sources, "writer")
    return output_masks


def _mend_headed(
    state: MaskState,
    layer: Component,
    number: int,
    wanted: Mapping[str, Mask | None],
    rows_differ: bool,
) -> Masks:
    """Make the call attend with the writer's masks, `wanted`. Returns the masks of its output.

    `rows_differ` says that the queries which may attend to nothing need their old values too.
    """
    call, output_masks = layer.calls[number], Masks(wanted["query"])
    state.begin_change(layer, *wanted.values())
    had_attention_mask = _attention_mask(call) is not None
    _join_masks(state, layer, call, wanted)
    if rows_differ:
        is_self_attention = {mask for mask in wanted.values() if mask} == {wanted["query"]}
        if is_self_attention and not had_attention_mask:
            # With the query's mask as the only one, just the masked queries have no key.
            rows: Any = state.tensors.add(import_keras().ops.expand_dims, wanted["query"], -1)
        else:
            rows = _rows_with_a_key(state, layer, call)
        output = _mend_other_rows(state, layer, number, rows, state.writer.softmax_zeroes)
        state.masks[output] = output_masks
    return output_masks


def _join_masks(
    state: MaskState, layer: Component, call: Call, wanted: Mapping[str, Mask | None]
) -> None:
    """Replace the query's, value's and key's masks by one `attention_mask`.

    Every Keras reads that argument alike.
    """
    ops, add = import_keras().ops, state.tensors.add
    state.remove_readers_masks(layer, call)
    for role in _ROLES:
        call.kwargs.pop(f"{role}_mask", None)
    # The result is (batch, queries, keys), so each mask gets the axis that it lacks.
    axes = [(wanted["query"], -1), (wanted["value"], -2), (wanted["key"], -2)]
    parts: list[Any] = [
        add(ops.expand_dims, mask, axis) for mask, axis in dict.fromkeys(axes) if mask
    ]
    if not parts:
        return
    # The query must be (batch, steps, features), and no mask may be given by position.
    if state.tensors.rank(_tensors_of(call)["query"]) != 3 or len(call.args) > len(_ROLES):
        raise UnsupportedError(f"the masks of {layer.name!r} cannot be joined into one")
    if (given := _attention_mask(call)) is not None:
        if len(_shape_of(state, given)) == 4:  # It has an axis for the heads.
            parts = [add(ops.expand_dims, part, 1) for part in parts]
        parts.append(add(ops.cast, given, "bool") if isinstance(given, Value) else given)
    call.kwargs["attention_mask"] = add(functools.partial(functools.reduce, ops.logical_and), parts)


def _rows_with_a_key(state: MaskState, layer: Component, call: Call) -> Any:
    """For each query, whether it may attend to anything. The last axis has the size 1."""
    ops, mask, query = import_keras().ops, _attention_mask(call), _tensors_of(call)["query"]
    assert mask is not None
    shape = _shape_of(state, mask)
    # The mask must be (batch, queries, keys), or (batch, 1, queries, keys) for all heads alike.
    if state.tensors.rank(query) != 3 or len(shape) not in (3, 4) or shape[1:-2] not in ([], [1]):
        raise UnsupportedError(
            f"{layer.name!r} gives other values for a query that may attend to nothing, which "
            "cannot be undone for a mask with further axes"
        )
    if isinstance(mask, np.ndarray):
        if call.kwargs.get("use_causal_mask"):
            # One row may stand for all the queries, and each of those sees other keys.
            query_count = _shape_of(state, query)[1] or mask.shape[-1]
            mask = np.tril(np.broadcast_to(mask, (*mask.shape[:-2], query_count, mask.shape[-1])))
        return mask.any(-1).reshape(len(mask), -1, 1)

    def step_numbers(x: Any) -> Any:
        """1, 2, 3 and so on along the steps of `x`, in the shape (batch, steps)."""
        return ops.cumsum(ops.ones_like(x[..., 0], "int32"), 1)

    def rows(mask: Any, queries: Any, keys: Any) -> Any:
        mask = ops.cast(ops.squeeze(mask, 1) if len(shape) == 4 else mask, "bool")
        if call.kwargs.get("use_causal_mask"):
            query_steps = ops.expand_dims(step_numbers(queries), 2)
            key_steps = ops.expand_dims(step_numbers(keys), 1)
            is_earlier = ops.greater_equal(query_steps, key_steps)
            mask = ops.logical_and(mask, is_earlier)
        return ops.any(mask, axis=-1, keepdims=True)

    return state.tensors.add(rows, mask, query, _tensors_of(call)["value"])


def _mend_other_rows(
    state: MaskState, layer: Component, number: int, rows: Any, had_zeros: bool
) -> Value:
    """Give the queries that may attend to nothing the output and scores that the writer gave them.

    `rows` is False for those queries. `had_zeros` says whether the writer gave them scores of zero,
    or else equal scores. Returns the tensor that replaces the call's first output.
    """
    call, ops, add = layer.calls[number], import_keras().ops, state.tensors.add
    users = state.users_of(layer)
    output, scores = Value(layer, number), Value(layer, number, 1)
    old_output = _output_bias(state, layer) if had_zeros else _attending_alike(state, layer, call)
    mended = {output: add(ops.where, rows, output, old_output)}

    def old_scores(rows: Any, scores: Any) -> Any:
        ones = ops.ones_like(scores)
        others = 0.0 if had_zeros else ones / ops.sum(ones, axis=-1, keepdims=True)
        return ops.where(rows[:, None], scores, others)  # The new axis is for the heads.

    used = {*state.graph.output_values, *(value for user in users for value in user.inputs)}
    if scores in used:
        mended[scores] = add(old_scores, rows, scores)

    def current(item: Any) -> Any:
        return mended.get(item, item) if isinstance(item, Value) else item

    for user in users:
        user.args, user.kwargs = map_nested(current, [user.args, user.kwargs])
    state.graph.outputs = map_nested(current, state.graph.outputs)
    return mended[output]


def _output_bias(state: MaskState, layer: Component) -> Any:
    """What attention gives where all its scores are zero: the bias of its output projection."""
    if not layer.settings.get("use_bias", True):
        return 0.0
    if len(weights := layer.weights("output_dense")) != 2:
        raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
    _, bias = weights
    return np.asarray(bias.tensor)


def _attending_alike(state: MaskState, layer: Component, call: Call) -> Value:
    """Add a call of the layer that gives its output where all scores are equal, and return that.

    Equal scores are the same as attending to the mean of the steps.
    """
    query, *others = _tensors_of(call).values()
    mean = functools.partial(import_keras().ops.mean, axis=1, keepdims=True)
    layer.calls.append(Call([query, *(state.tensors.add(mean, tensor) for tensor in others)], {}))
    return Value(layer, len(layer.calls) - 1)
