"""A branch on a constant is resolved. Any other becomes `where`, which computes both sides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue, dims

# Each of these has inputs for which its gradient is not finite.
_MAY_GIVE_NAN = (
    *("true_divide", "reciprocal", "power", "sqrt", "rsqrt", "log", "log1p", "exp", "expm1"),
    *("arccos", "arccosh", "arcsin", "arctanh", "erfinv", "sinh", "cosh", "mod", "call"),
)
_WITHOUT_ITS_DROPOUT = (
    "The branch for training is left out, with its dropout or noise. `insert_layer` adds a Dropout "
    "or a GaussianNoise."
)
_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Branch(NamedTuple):
    """`if_true(*arguments) if condition else if_false(*arguments)`

    Each side gives None for an output that the graph does not read. `is_random` says that a side
    draws random numbers, as a Dropout does.
    """

    condition: IrValue
    arguments: Sequence[Any]
    if_true: Callable[..., list[Any]]
    if_false: Callable[..., list[Any]]
    is_random: bool = False


def _is_a_dropout(value: IrValue) -> bool:
    return value.op in ("dropout", "augmentation") and value["layer"].class_name == "Dropout"


def _is_the_same_without_dropout(first: IrValue, second: IrValue) -> bool:
    """Whether the two are computed by the same operations, once `first` has lost its Dropouts."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pending.pop()
        while _is_a_dropout(a) and not _is_a_dropout(b):
            a = a.inputs[0]
        if a is b or (a, b) in seen:
            continue
        seen.add((a, b))
        is_same_call = (a.op, a.shape, a.node.attributes) == (b.op, b.shape, b.node.attributes)
        if not is_same_call or not a.inputs or len(a.inputs) != len(b.inputs):
            return False
        pending += zip(a.inputs, b.inputs)
    return True


def _with_dropout_for_training(taken: Any, other: Any, arguments: Sequence[Any]) -> Any:
    """One output of the side that is taken, or the other side's if that only adds Dropouts.

    Those then act in training alone, so that the model trains as it did.
    """
    if not isinstance(taken, IrValue) or not isinstance(other, IrValue):
        return taken
    dropouts = list(filter(_is_a_dropout, _made_inside([other], arguments)))
    if any(map(_is_a_dropout, _made_inside([taken], arguments))):
        return taken
    if not _is_the_same_without_dropout(other, taken):
        taken.graph.notes.append(_WITHOUT_ITS_DROPOUT)
        return taken
    for always in dropouts:
        spec = replace(always["layer"], keywords={})
        in_training = ir.with_spec(always, spec)
        always.graph.replace(always, in_training)
        other = in_training if other is always else other
    return other


def _resolved(branch: Branch) -> list[Any]:
    """The results of the side that a constant condition takes."""
    if branch.condition.number:
        taken_side, other_side = branch.if_true, branch.if_false
    else:
        taken_side, other_side = branch.if_false, branch.if_true
    results = taken_side(*branch.arguments)
    if not branch.is_random:
        return results
    try:
        others = other_side(*branch.arguments)
    except KerasFileError:  # The side that is not taken may be unsupported.
        branch.condition.graph.notes.append(_WITHOUT_ITS_DROPOUT)
        return results
    pairs = zip(results, others)
    return [_with_dropout_for_training(taken, other, branch.arguments) for taken, other in pairs]


def _take_within_bounds(value: IrValue) -> IrValue:
    """The same `take`, with its indices clipped to the axis."""
    x, indices = value.inputs
    size = x.shape[value["axis"]]
    if indices.is_constant and isinstance(size, int):  # No input can put these out of bounds.
        return value
    low, high = x.graph.constant(-size, "int32"), x.graph.constant(size - 1, "int32")
    return ir.take(x, ir.clip(indices, low, high), value["axis"])


def _slice_within_bounds(value: IrValue) -> IrValue:
    """The same slice. If it picks one entry of a free axis, that place is clipped to the axis."""
    x = value.inputs[0]
    for axis, item in enumerate(value["index"]):
        size = x.shape[axis]
        always_exists = item.start in (None, -1)  # The first entry, or the last.
        picks_one_of_a_free_axis = value.shape[axis] == 1 and not isinstance(size, int)
        if always_exists or not picks_one_of_a_free_axis:
            continue
        is_from_the_end = isinstance(item.start, int) and item.start < 0
        place = dims.maximum(size + item.start, 0) if is_from_the_end else item.start
        entry = ir.take(x, x.graph.constant([dims.minimum(place, size - 1)], "int32"), axis)
        other_slices = list(value["index"])
        other_slices[axis] = slice(None)
        return ir.getitem(entry, other_slices)
    return value


def _unable_to_fail(value: IrValue) -> IrValue:
    """The value, rewritten so that an index stays within its axis, and no integer divisor is 0.

    Wherever the value could be computed before, it stays the same. A branch is often there to
    guard against such a failure: `x[:, 8] if length > 8 else x[:, 0]`.
    """
    if value.op in ("floor_divide", "mod") and not value.is_float:
        x, divisor = value.inputs
        is_zero = ir.apply("equal", divisor, 0)
        return ir.apply(value.op, x, ir.where(is_zero, 1, divisor))
    if value.op == "take":
        return _take_within_bounds(value)
    if value.op == "getitem":
        return _slice_within_bounds(value)
    return value


def _made_inside(results: list[Any], arguments: Sequence[Any]) -> list[IrValue]:
    """The values that a side computes on the way from its arguments to its results."""
    given = {argument for argument in arguments if isinstance(argument, IrValue)}
    tensors = [result for result in results if isinstance(result, IrValue)]
    inside = inputs_first(tensors, lambda value: [] if value in given else value.inputs)
    return [value for value in inside if value not in given]


def _ones_unless(is_taken: IrValue, argument: Any) -> Any:
    """`where(is_taken, argument, 1)` for floats that depend on the inputs. Others stay the same."""
    if isinstance(argument, IrValue) and argument.is_float and argument.depends_on_inputs:
        return ir.where(is_taken, argument, argument.graph.constant(1, argument.dtype))
    return argument


def _may_give_nan(value: IrValue) -> bool:
    if value.op == "mean":  # A free axis may be empty, as that of `x[:, 1:]` is for one step.
        return not all(isinstance(value.inputs[0].shape[axis], int) for axis in value["axes"])
    return value.op in _MAY_GIVE_NAN


def _may_spoil_a_gradient(value: IrValue) -> bool:
    """Whether it may give NaN, or uses a weight, whose gradient is NaN if its input is."""
    operands = [x.weight for x in value.inputs]
    has_a_weight = any(weight and weight.trains for weight in operands)
    return _may_give_nan(value) or has_a_weight or "layer" in value.node.attributes


def _guarded(value: IrValue, is_taken: IrValue, arguments: Sequence[Any]) -> IrValue:
    """The value, such that no NaN gets from it to a weight's gradient when it is not taken.

    Ones for the `arguments` are not enough in `sqrt(x @ W)`, so the operand gets a `where` too.
    """
    if value.op == "mean":
        operand = _ones_unless(is_taken, value.inputs[0])
        return _ones_unless(is_taken, ir.reduce("mean", operand, value["axes"]))
    if value.op == "call":
        return value
    operands = [
        x if any(x is argument for argument in arguments) else _ones_unless(is_taken, x)
        for x in value.inputs
    ]
    return value.graph.add(value.op, operands, value.shape, value.dtype, **value.node.attributes)


def _computed_from(sources: set[IrValue], values: list[IrValue]) -> set[IrValue]:
    """The sources, and those of the values that are computed from them.

    `values` must be in the order in which they are computed.
    """
    found = set(sources)
    for value in values:
        if found.intersection(value.inputs):
            found.add(value)
    return found


def _compares_sizes(condition: IrValue) -> bool:
    if condition.op == "logical_not":
        return _compares_sizes(condition.inputs[0])
    return condition.op in _COMPARISONS and all(x.known is not None for x in condition.inputs)


def _may_outgrow_its_input(value: IrValue) -> bool:
    """Whether it is a convolution or a pooling that leaves no step of a short input."""
    spec = value.node.attributes.get("layer")
    has_a_window = spec is not None and not spec.settings.keys().isdisjoint(
        ["pool_size", "kernel_size"]
    )
    return has_a_window and any(dims.lowest(size) < 1 for size in value.shape)


def _lower_side_safely(
    function: Callable[..., list[Any]], arguments: Sequence[Any], is_taken: IrValue
) -> list[Any]:
    """Lowers one side of a branch, so that it does no harm when it runs without being taken.

    `where` keeps a NaN of the other side out of the result, but not out of the gradient. So a side
    that may give one, or that has weights, gets ones for its inputs whenever it is not taken.
    """
    safe_arguments, results = list(arguments), function(*arguments)
    if any(map(_may_spoil_a_gradient, _made_inside(results, arguments))):
        safe_arguments = [_ones_unless(is_taken, each) for each in arguments]
        results = function(*safe_arguments)
    inside = _made_inside(results, safe_arguments)
    if _compares_sizes(is_taken) and any(map(_may_outgrow_its_input, inside)):
        raise UnsupportedError(
            "one of its sides has a window that needs a least length, and Keras runs both sides. "
            "Export it with a fixed length"
        )
    # Only values that are computed from the new arguments may get a guard. The graph reuses equal
    # nodes, so any other value may also be read outside this side, where it must not change.
    new_arguments = {new for old, new in zip(arguments, safe_arguments) if new is not old}
    only_in_this_side = _computed_from(new_arguments, inside)
    for value in inside:
        if value in only_in_this_side and value.is_float and _may_give_nan(value):
            safe = _guarded(value, is_taken, safe_arguments)
        else:
            safe = _unable_to_fail(value) if value.depends_on_inputs else value
        if safe is not value:
            value.graph.replace(value, safe)
            results = [safe if result is value else result for result in results]
    return results


def _with_fixed_sizes_of(
    other: IrValue, x: IrValue, condition: IrValue, *, is_taken_if: bool
) -> IrValue:
    """Pads one side's result `x` to a fixed size of the other's, if it has that whenever taken.

    In `x[:, :50] if length > 50 else pad(x)`, the first side has `min(length, 50)` steps, which is
    50 whenever it is taken. It is padded for the shorter inputs too, so both sides have one shape.
    """
    if condition.op not in _COMPARISONS:
        return x
    compared = [operand.number for operand in condition.inputs]  # Such as [length, 50].
    if None in compared:  # The condition is about the data, and not about sizes.
        return x
    names = {name for size in compared for name in dims.names_in(size)}
    if len(names) != 1:
        return x
    free_size = dims.named(names.pop())

    def is_taken(length: int) -> bool:
        left, right = (dims.evaluated(size, lambda _: length) for size in compared)
        return bool(_COMPARISONS[condition.op](left, right)) == is_taken_if

    for axis, wanted in enumerate(other.shape):
        if not isinstance(wanted, int) or x.shape[axis] != dims.minimum(free_size, wanted):
            continue  # This axis is not `min(length, 50)` on our side and 50 on the other.
        if not any(is_taken(shorter) for shorter in range(1, wanted)):
            widths: list[tuple[dims.Dim, dims.Dim]] = [(0, 0)] * x.rank
            widths[axis] = (0, wanted - x.shape[axis])
            x = ir.pad(x, widths)
    return x


def _merged_output(condition: IrValue, if_true: Any, if_false: Any) -> Any:
    """`where(condition, if_true, if_false)`, for one output of the two sides."""
    if if_true is if_false:  # Both pass on the same argument, or both give None.
        return if_true
    if not isinstance(if_true, IrValue) or not isinstance(if_false, IrValue):
        raise UnsupportedError("its two sides give different lists")
    if if_true.rank == if_false.rank:
        if_true = _with_fixed_sizes_of(if_false, if_true, condition, is_taken_if=True)
        if_false = _with_fixed_sizes_of(if_true, if_false, condition, is_taken_if=False)
    if if_true.shape != if_false.shape:
        raise UnsupportedError(
            "its two sides give different shapes, and the inputs choose the side"
        )
    return ir.where(condition, if_true, if_false)


def lower(branch: Branch) -> list[Any]:
    """Returns the branch's outputs: those of one side, or a `where` between the two for each."""
    if branch.condition.is_constant:
        return _resolved(branch)
    condition = ir.cast(ir.reshape(branch.condition, ()), "bool")
    true_results = _lower_side_safely(branch.if_true, branch.arguments, condition)
    opposite = ir.apply("logical_not", condition)
    false_results = _lower_side_safely(branch.if_false, branch.arguments, opposite)
    pairs = zip(true_results, false_results, strict=True)
    return [_merged_output(condition, if_true, if_false) for if_true, if_false in pairs]
