"""From what a loop was recognised as to the layer that a person would have written.

recurrence(x).sequence[:, -1]              the layer without `return_sequences`
recurrence(flip(x))                        `go_backwards`
concatenate([forward, flip(backward)])     Bidirectional
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....base import names, text
from ....model.graph import built_in
from ....tensors import recipes
from .. import ir
from ..ir import IrGraph, IrNode, IrValue, LayerSpec
from ..rules import has_one_use, require, rule

_STEP_AXIS = 1  # A sequence is (batch, steps, features).
_MERGE_MODES = {"concatenate": "concat", "add": "sum", "multiply": "mul"}
_OF_A_MASK = ("reshape", "transpose", "any", "not_equal", "logical_not", "cast")


@rule("getitem")
def last_step(y: IrValue) -> IrValue:
    """`sequence[:, -1]` becomes the recurrence's last output, also behind a transpose."""
    # `slice(None, None, 1)` is how the graph writes `:`, for an axis that is taken whole.
    cut_axes = [axis for axis, item in enumerate(y["index"]) if item != slice(None, None, 1)]
    require(len(cut_axes) == 1 and y.shape[cut_axes[0]] == 1, "it takes more than one entry")
    x, axis = y.inputs[0], cut_axes[0]
    require(y["index"][axis].start in (-1, x.shape[axis] - 1), "it is not the last")
    # A transpose may only put the steps ahead of the batch, so that (batch, units) keep that order.
    is_in_order = x.op != "transpose" or x["axes"] == (1, 0, 2)
    # Look behind that transpose, or behind a reshape that only moves axes of size 1.
    if (axis_before := ir.source_axis(x, axis)) is not None:
        x, axis = x.inputs[0], axis_before
    # Of a recurrence's outputs, only the sequence has three axes: (batch, steps, units).
    require(
        x.op == "recurrence" and x.rank == 3 and axis == _STEP_AXIS and is_in_order, "it is no step"
    )
    _sequence, last_output, *_states = x.node.outputs
    return ir.reshape(last_output, y.shape)


def _needs_states(recurrence: IrNode, gives_sequence: bool) -> bool:
    """Whether the graph reads a state that the layer can only give with `return_state`."""
    _sequence, _last_output, first_state, *other_states = recurrence.outputs
    if any(state.uses for state in other_states):
        return True
    if not first_state.uses:
        return False
    if gives_sequence:  # The layer then gives no last output that could stand in.
        return True
    # The last output is the first state, unless masked steps give zeros or keep an initial state.
    spec = recurrence.attributes["layer"]
    if "mask" not in spec.tensor_keywords:
        return False
    has_initial_states = len(recurrence.inputs) > 2  # Beside the input and the mask.
    return has_initial_states or bool(spec.settings.get("zero_output_for_mask"))


class _Needs(NamedTuple):
    """What the calls with one set of weights need, all together. So they can share one layer."""

    sequence: bool
    states: bool
    both_directions: bool


def _needs_of(calls: list[IrNode]) -> _Needs:
    sequence = any(call.outputs[0].uses for call in calls)
    # A recurrence runs backwards if its input is flipped.
    directions = {call.inputs[0].op == "flip" for call in calls}
    states = any(_needs_states(call, sequence) for call in calls)
    return _Needs(sequence, states, both_directions=len(directions) > 1)


def _as_a_layer(node: IrNode, needs: _Needs) -> None:
    """Replaces a recurrence by a layer that gives only what the graph reads.

    A flip of its input becomes `go_backwards`. But if the same weights run in both directions, the
    flip stays, so that both calls share one layer.
    """
    graph, spec = node.graph, node.attributes["layer"]
    graph.site = node.site
    x, *states_and_mask = node.inputs
    if x.op == "flip" and x["axis"] == _STEP_AXIS and not needs.both_directions:
        x, spec = x.inputs[0], spec.changed(go_backwards=True)
        if "mask" in spec.tensor_keywords:
            # The mask comes last. `go_backwards` reverses that too, so its flip must be undone.
            states_and_mask[-1] = ir.flip(states_and_mask[-1], _STEP_AXIS)
    sequence, last_output, *states = node.outputs
    spec = spec.changed(return_sequences=needs.sequence, return_state=needs.states)
    old_outputs = [sequence if needs.sequence else last_output]
    if needs.states:
        old_outputs += states
    results = [(output.shape, output.dtype) for output in old_outputs]
    new_outputs = graph.add_node("recurrent", [x, *states_and_mask], results, layer=spec).outputs
    main_output = new_outputs[0]  # The sequence if that is used, and else the last output.
    if needs.sequence and last_output.uses:
        last_entry = ir.entry(main_output, _STEP_AXIS, -1)
        graph.replace(last_output, ir.squeeze(last_entry, [_STEP_AXIS]))
    if not needs.states:  # The first state is then unused, or equal to the last output.
        graph.replace(states[0], main_output)
    for old, new in zip(old_outputs, new_outputs):
        graph.replace(old, new)


def _kernel_of(node: IrNode) -> tuple[str, Any]:
    """A key that is equal for two recurrences with the same recurrent kernel."""
    weight = node.attributes["layer"].weights["cell/recurrent_kernel"]
    return weight.path, repr(weight.recipe)


def turn_into_layers(graph: IrGraph) -> bool:
    """Turns each recurrence into a layer, and returns whether the graph had any."""
    recurrences = [node for node in graph.recount_uses() if node.op == "recurrence"]
    calls_by_kernel: dict[object, list[IrNode]] = {}
    for node in recurrences:
        calls_by_kernel.setdefault(_kernel_of(node), []).append(node)
    needs = {kernel: _needs_of(calls) for kernel, calls in calls_by_kernel.items()}
    for node in recurrences:
        _as_a_layer(node, needs[_kernel_of(node)])
    return bool(recurrences)


def _are_alike(firsts: list[IrValue], seconds: list[IrValue]) -> bool:
    """Whether two lists have the same values, or masks that are computed in the same way.

    The two loops of a Bidirectional each work their mask out for themselves.
    """

    def is_alike(a: IrValue, b: IrValue) -> bool:
        is_same_call = (a.op, a.shape, a.node.attributes) == (b.op, b.shape, b.node.attributes)
        return a is b or (is_same_call and a.op in _OF_A_MASK and _are_alike(a.inputs, b.inputs))

    return len(firsts) == len(seconds) and all(map(is_alike, firsts, seconds))


def _settings_of_both(forward: LayerSpec, backward: LayerSpec) -> dict[str, Any]:
    """The settings of the layer that a Bidirectional wraps. It misses unless both fit those."""
    require(backward.settings.get("go_backwards"), "the second does not go backwards")
    settings = {**backward.settings, "go_backwards": False}
    forward_settings = {"go_backwards": False, **forward.settings}
    is_mirrored = forward.class_name == backward.class_name and settings == forward_settings
    require(
        is_mirrored and not settings["return_state"], "the two differ in more than their direction"
    )
    if forward.tensor_keywords:  # Keras gives zeros at the masked steps of a whole sequence.
        is_zeroed = bool(settings.get("zero_output_for_mask"))
        require(forward.tensor_keywords == ("mask",), "they have initial states")
        require(is_zeroed == settings["return_sequences"], "they treat masked steps otherwise")
    return settings


@rule(*_MERGE_MODES)
def bidirectional(y: IrValue) -> IrValue:
    """Joins two recurrent layers that read one input in both directions into a Bidirectional."""
    require(len(y.inputs) == 2, "it does not join two tensors")
    require(y.op != "concatenate" or y["axis"] == y.rank - 1, "it does not join features")
    forward, backward = y.inputs
    if y.rank == 3:  # They are whole sequences, so the backward one must be flipped back.
        require(
            backward.op == "flip" and backward["axis"] == _STEP_AXIS and has_one_use(backward),
            "it is not turned",
        )
        backward = backward.inputs[0]
    for side in forward, backward:
        is_plain = side.op == "recurrent" and side["layer"].class_name != "Bidirectional"
        require(is_plain and has_one_use(side), "it is no layer that only this reads")
    require(_are_alike(forward.inputs, backward.inputs), "the two read different inputs")
    forward_spec, backward_spec = forward["layer"], backward["layer"]
    class_name = forward_spec.class_name
    inner = built_in(
        class_name, name=class_name.lower(), **_settings_of_both(forward_spec, backward_spec)
    )
    weights = {f"forward_layer/{role}": w for role, w in forward_spec.weights.items()}
    weights |= {f"backward_layer/{role}": w for role, w in backward_spec.weights.items()}
    settings = {"layer": inner, "merge_mode": _MERGE_MODES[y.op]}
    spec = replace(
        forward_spec, class_name="Bidirectional", settings=settings, weights=weights, name=None
    )
    return ir.layer("recurrent", spec, forward.inputs, y.shape)


def _calculations_in(spec: LayerSpec) -> list[recipes.Calculated]:
    """The arithmetic steps in the recipes of the layer's weights that train."""
    steps = (step for w in spec.weights.values() if w.trains for step in w.recipe.walk())
    return [step for step in steps if isinstance(step, recipes.Calculated)]


def _frozen_among_trained(spec: LayerSpec) -> list[str]:
    """The roles of the layer's frozen weights, if it also has a weight that trains.

    A constant counts as frozen beside a variable, but not in a frozen graph, which has only those.
    """
    trained = [weight for weight in spec.weights.values() if weight.trains]
    if not trained:
        return []
    has_a_variable = not all(weight.is_constant for weight in trained)
    return [
        role
        for role, weight in spec.weights.items()
        if not weight.trains and (has_a_variable or not weight.is_constant)
    ]


def notes_on(graph: IrGraph) -> Iterator[str]:
    """Yields notes on recurrent layers that predict as their source did, but train differently."""
    rescaled, summed, with_new_biases = [], [], []
    for spec in (node.attributes["layer"] for node in graph.nodes() if node.op == "recurrent"):
        name, steps = spec.name or names.class_key(spec.class_name), _calculations_in(spec)
        # `right` is a step's second operand: here a factor, and below another bias or a number.
        if any(step.operator == "*" and step.right not in (1, -1) for step in steps):
            rescaled.append(name)
        if any(step.operator == "+" and not isinstance(step.right, int | float) for step in steps):
            summed.append(name)
        recipes_that_train = (weight.recipe for weight in spec.weights.values() if weight.trains)
        if any(
            isinstance(step, recipes.Filled) for each in recipes_that_train for step in each.walk()
        ):
            with_new_biases.append(name)
        for role in _frozen_among_trained(spec):
            yield (
                f"The {role} of {name!r} was frozen, and its other weights were not, which a file "
                f"cannot hold. After loading, set that layer's `{role.replace('/', '.')}.trainable"
                " = False`."
            )
    if rescaled:
        yield (
            f"A constant factor went into the weights of {text.quoted(rescaled)}, so the same "
            "learning rate takes other steps there."
        )
    if with_new_biases:
        yield f"{text.quoted(with_new_biases)} has a bias that trains where its source had none."
    if summed:
        yield (
            f"{text.quoted(summed)} had two biases for each gate. Keras has their sum, which the "
            "same learning rate moves half as fast."
        )
