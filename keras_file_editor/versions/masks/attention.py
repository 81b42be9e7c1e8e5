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
    """For `Attention` and `AdditiveAttention`: pass the writer's masks as an argument, if the
    reader's differ.
    """
    given = call.kwargs.get("mask")
    wanted = (
        [masks.writer for masks in inputs[:2]] if given is None else [*map(given_as, given[:2])]
    )
    is_wrong = given is None and wanted != [masks.reader for masks in inputs[:2]]
    needs_axis = wanted[1] and not call.kwargs.get("use_causal_mask")
    if needs_axis and state.writer.attention_broadcasts and not state.reader.attention_broadcasts:
        state.begin_change(layer, *wanted)
        wanted[1] = given_as(state.tensors.add(import_keras().ops.expand_dims, wanted[1], -2))
        is_wrong = True
    if any(wanted) and not all(wanted) and not state.reader.takes_mixed_lists:
        tensors = find_all(Value, call.args)
        wanted = [mask or Mask("everywhere", (x,)) for mask, x in zip(wanted, tensors)]
        is_wrong = True
    if is_wrong:
        state.pass_as_argument(layer, call, "mask", wanted)


def _tensors_of(call: Call) -> dict[str, Any]:
    given = dict(zip(_ROLES, call.args)) | call.kwargs
    return {role: given[role] for role in _ROLES if given.get(role)}


def _masks_of(state: MaskState, call: Call, side: str) -> dict[str, Mask | None]:
    """By role, the masks that the "writer" or the "reader" attends with."""
    version, tensors, found = getattr(state, side), _tensors_of(call), {}
    for role in _ROLES:
        attached = getattr(state.at(tensors[role]), side) if role in tensors else None
        is_ignored = role == "query" and version.attention_consumes
        given = None if is_ignored else given_as(call.kwargs.get(f"{role}_mask"))
        found[role] = (given or attached) if version.attention_reads else None
    return found


def _own_mask(call: Call) -> Value | np.ndarray | None:
    """Its `attention_mask`. A constant one gets an axis for the batch, if it has none."""
    given = python_value(call.kwargs.get("attention_mask"))
    if given is None or isinstance(given, Value):
        return given
    return np.array(given, bool, ndmin=3)


def _shape_of(state: MaskState, mask: Value | np.ndarray) -> list[int | None]:
    if isinstance(mask, Value):
        return list(state.migration.rewriter.describe(mask)["shape"])
    return list(mask.shape)


def _may_mask_a_whole_row(call: Call, wanted: Mapping[str, Mask | None]) -> bool:
    own = _own_mask(call)
    if isinstance(own, np.ndarray) and not any(wanted.values()):
        return not (np.tril(own) if call.kwargs.get("use_causal_mask") else own).any(-1).all()
    return own is not None or any(wanted.values())


def _is_fused(state: MaskState, layer: Component, call: Call) -> bool:
    """If so, no Keras gives zeros for a query whose keys are all masked. It attends to all."""
    if layer.settings.get("dropout") or call.kwargs.get("return_attention_scores"):
        return False
    return state.tensors.rank(_tensors_of(call)["query"]) == 3


def follow_headed(state: MaskState, layer: Component, number: int) -> Masks:
    """Mend one call of multi-head attention if the reader would mask it otherwise. Returns its
    output's masks.

    Two things can differ: which masks the layer reads, and what it gives for a query that may
    attend to nothing.
    """
    call, writer, reader = layer.calls[number], state.writer, state.reader
    sources = list(_tensors_of(call).values())
    wanted, read = _masks_of(state, call, "writer"), _masks_of(state, call, "reader")
    passed, had_zeros = Masks(wanted["query"], read["query"]), writer.softmax_zeroes
    rows_differ = (
        had_zeros != reader.softmax_zeroes
        and _may_mask_a_whole_row(call, wanted)
        and not _is_fused(state, layer, call)
    )
    has_keywords = any(f"{role}_mask" in call.kwargs for role in _ROLES)
    # Added operations may change the order in which the reader takes masks off.
    is_unsafe = state.mends and reader.attention_consumes and any(read.values())
    if wanted != read or rows_differ or (has_keywords and reader.is_keras2) or is_unsafe:
        passed = Masks(wanted["query"])
        state.begin_change(layer, *wanted.values())
        has_own_mask = _own_mask(call) is not None
        _join_masks(state, layer, call, wanted)
        if rows_differ:
            is_self_attention = {*filter(None, wanted.values())} == {wanted["query"]}
            if is_self_attention and not has_own_mask:
                rows: Any = state.tensors.add(import_keras().ops.expand_dims, wanted["query"], -1)
            else:
                rows = _rows_with_a_key(state, layer, call)
            state.masks[_mend_other_rows(state, layer, number, rows, had_zeros)] = passed
    elif reader.attention_consumes:
        state.consume(sources, "reader")
    if writer.attention_consumes:
        state.consume(sources, "writer")
    return passed


def _join_masks(
    state: MaskState, layer: Component, call: Call, wanted: Mapping[str, Mask | None]
) -> None:
    """Replace the query's, value's and key's masks by one `attention_mask`, which every Keras reads
    alike.
    """
    ops, add = import_keras().ops, state.tensors.add
    state.remove_readers_masks(layer, call)
    for role in _ROLES:
        call.kwargs.pop(f"{role}_mask", None)
    axes = [(wanted["query"], -1), (wanted["value"], -2), (wanted["key"], -2)]
    parts: list[Any] = [
        add(ops.expand_dims, mask, axis) for mask, axis in dict.fromkeys(axes) if mask
    ]
    if not parts:
        return
    if state.tensors.rank(_tensors_of(call)["query"]) != 3 or len(call.args) > len(_ROLES):
        raise UnsupportedError(f"the masks of {layer.name!r} cannot be joined into one")
    if (own := _own_mask(call)) is not None:
        if len(_shape_of(state, own)) == 4:  # It has an axis for the heads.
            parts = [add(ops.expand_dims, part, 1) for part in parts]
        parts.append(add(ops.cast, own, "bool") if isinstance(own, Value) else own)
    call.kwargs["attention_mask"] = add(functools.partial(functools.reduce, ops.logical_and), parts)


def _other_values(layer: Component) -> UnsupportedError:
    return UnsupportedError(f"{layer.name!r} gives other values at its masked steps")


def _rows_with_a_key(state: MaskState, layer: Component, call: Call) -> Any:
    """For each query, whether it may attend to anything. The last axis has the size 1."""
    ops, mask, query = import_keras().ops, _own_mask(call), _tensors_of(call)["query"]
    assert mask is not None
    shape = _shape_of(state, mask)
    if state.tensors.rank(query) != 3 or len(shape) not in (3, 4) or shape[1:-2] not in ([], [1]):
        raise UnsupportedError(
            f"{layer.name!r} gives other values for a query that may attend to nothing, which "
            "cannot be undone for a mask with further axes"
        )
    if isinstance(mask, np.ndarray):
        visible = np.tril(mask) if call.kwargs.get("use_causal_mask") else mask
        return visible.any(-1).reshape(len(mask), -1, 1)

    def rows(mask: Any, queries: Any, keys: Any) -> Any:
        mask = ops.cast(ops.squeeze(mask, 1) if len(shape) == 4 else mask, "bool")
        if call.kwargs.get("use_causal_mask"):
            steps = (ops.cumsum(ops.ones_like(x[..., 0], "int32"), 1) for x in (queries, keys))
            is_earlier = ops.greater_equal(*map(ops.expand_dims, steps, (2, 1)))
            mask = ops.logical_and(mask, is_earlier)
        return ops.any(mask, axis=-1, keepdims=True)

    return state.tensors.add(rows, mask, query, _tensors_of(call)["value"])


def _mend_other_rows(
    state: MaskState, layer: Component, number: int, rows: Any, had_zeros: bool
) -> Value:
    """Give the queries that may attend to nothing what they had. Returns the new first output."""
    call, ops, add = layer.calls[number], import_keras().ops, state.tensors.add
    users = state.users_of(layer)
    output, scores = Value(layer, number), Value(layer, number, 1)
    alone = _output_bias(state, layer) if had_zeros else _attending_alike(state, layer, call)
    mended = {output: add(ops.where, rows, output, alone)}

    def old_scores(rows: Any, scores: Any) -> Any:
        ones = ops.ones_like(scores)
        others = 0.0 if had_zeros else ones / ops.sum(ones, axis=-1, keepdims=True)
        return ops.where(rows[:, None], scores, others)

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
        raise _other_values(layer)
    return np.asarray(weights[1].tensor)


def _attending_alike(state: MaskState, layer: Component, call: Call) -> Value:
    """What attention gives where all its scores are equal.

    That is attending to the mean of the steps.
    """
    query, *others = _tensors_of(call).values()
    mean = functools.partial(import_keras().ops.mean, axis=1, keepdims=True)
    layer.calls.append(Call([query, *(state.tensors.add(mean, each) for each in others)], {}))
    return Value(layer, len(layer.calls) - 1)
