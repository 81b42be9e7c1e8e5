"""From what a loop was recognised as to the layer that a person would have written.

recurrence(x).sequence[:, -1]              the layer without `return_sequences`
recurrence(flip(x))                        `go_backwards`
concatenate([forward, flip(backward)])     Bidirectional
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....base import text
from ....model.graph import built_in
from ....tensors import recipes
from .. import ir
from ..ir import IrGraph, IrNode, IrValue, LayerSpec
from ..rules import has_one_use, require, rule

_MERGE_MODES = {"concatenate": "concat", "add": "sum", "multiply": "mul"}
_OF_A_MASK = ("reshape", "transpose", "any", "not_equal", "logical_not", "cast")


@rule("getitem")
def last_step(y: IrValue) -> IrValue:
    cut = [axis for axis, item in enumerate(y["index"]) if item != slice(None, None, 1)]
    require(len(cut) == 1 and y.shape[cut[0]] == 1, "it takes more than one entry")
    x, axis = y.inputs[0], cut[0]
    require(y["index"][axis].start in (-1, x.shape[axis] - 1), "it is not the last")
    is_in_order = x.op != "transpose" or x["axes"] == (1, 0, 2)
    if (before := ir.source_axis(x, axis)) is not None:
        x, axis = x.inputs[0], before
    require(x.op == "recurrence" and x.rank == 3 and axis == 1 and is_in_order, "it is no step")
    return ir.reshape(x.node.outputs[1], y.shape)


def _as_a_layer(node: IrNode, is_shared: bool) -> None:
    """Replace a recurrence by a layer that gives only what the graph reads."""
    graph, spec = node.graph, node.attributes["layer"]
    graph.site = node.site
    x, *others = node.inputs
    is_masked = "mask" in spec.tensor_keywords
    # If the same weights also run forwards, the flip stays, so that both calls share one layer.
    if x.op == "flip" and x["axis"] == 1 and not is_shared:
        x, spec = x.inputs[0], spec.changed(go_backwards=True)
        others = [*others[:-1], ir.flip(others[-1], 1)] if is_masked else others
    sequence, last_output, *states = node.outputs
    # The last output is the first state, unless masked steps give zeros or keep an initial state.
    are_alike = not is_masked or (
        len(others) == 1 and not spec.settings.get("zero_output_for_mask")
    )
    needs_states = any(each.uses for each in states[1:]) or bool(
        states[0].uses and (sequence.uses or not are_alike)
    )
    spec = spec.changed(return_sequences=bool(sequence.uses), return_state=needs_states)
    given = [sequence if sequence.uses else last_output, *(states if needs_states else ())]
    results = [(each.shape, each.dtype) for each in given]
    made = graph.add_node("recurrent", [x, *others], results, layer=spec).outputs
    if sequence.uses and last_output.uses:
        graph.replace(last_output, ir.squeeze(ir.entry(made[0], 1, -1), [1]))
    if not needs_states:
        graph.replace(states[0], made[0])
    for old, new in zip(given, made):
        graph.replace(old, new)


def _kernel_of(node: IrNode) -> tuple[str, Any]:
    weight = node.attributes["layer"].weights["cell/recurrent_kernel"]
    return weight.path, repr(weight.recipe)


def choose_outputs(graph: IrGraph) -> bool:
    """Returns whether the graph had a recurrence."""
    recurrences = [node for node in graph.recount_uses() if node.op == "recurrence"]
    kernels = [_kernel_of(node) for node in recurrences]
    for node, kernel in zip(recurrences, kernels):
        pairs = zip(recurrences, kernels)
        turned = {each.inputs[0].op == "flip" for each, other in pairs if other == kernel}
        _as_a_layer(node, is_shared=len(turned) > 1)
    return bool(recurrences)


def _are_alike(firsts: list[IrValue], seconds: list[IrValue]) -> bool:
    """Each loop has worked its mask out for itself."""

    def is_alike(a: IrValue, b: IrValue) -> bool:
        is_same_call = (a.op, a.shape, a.node.attributes) == (b.op, b.shape, b.node.attributes)
        return a is b or (is_same_call and a.op in _OF_A_MASK and _are_alike(a.inputs, b.inputs))

    return len(firsts) == len(seconds) and all(map(is_alike, firsts, seconds))


def _settings_of_both(forward: LayerSpec, backward: LayerSpec) -> dict[str, Any]:
    require(backward.settings.get("go_backwards"), "the second does not go backwards")
    same = {**backward.settings, "go_backwards": False}
    is_mirrored = forward.class_name == backward.class_name and same == {
        "go_backwards": False,
        **forward.settings,
    }
    require(is_mirrored and not same["return_state"], "the two differ in more than their direction")
    if forward.tensor_keywords:  # Keras gives zeros at the masked steps of a whole sequence.
        is_zeroed = bool(same.get("zero_output_for_mask"))
        require(forward.tensor_keywords == ("mask",), "they have initial states")
        require(is_zeroed == same["return_sequences"], "they treat masked steps otherwise")
    return same


@rule(*_MERGE_MODES)
def bidirectional(y: IrValue) -> IrValue:
    require(len(y.inputs) == 2, "it does not join two tensors")
    require(y.op != "concatenate" or y["axis"] == y.rank - 1, "it does not join features")
    forward, backward = y.inputs
    if y.rank == 3:
        require(
            backward.op == "flip" and backward["axis"] == 1 and has_one_use(backward),
            "it is not turned",
        )
        backward = backward.inputs[0]
    for side in forward, backward:
        is_plain = side.op == "recurrent" and side["layer"].class_name != "Bidirectional"
        require(is_plain and has_one_use(side), "it is no layer that only this reads")
    require(_are_alike(forward.inputs, backward.inputs), "the two read different inputs")
    first, second = forward["layer"], backward["layer"]
    inner = built_in(
        first.class_name, name=first.class_name.lower(), **_settings_of_both(first, second)
    )
    weights = {f"forward_layer/{role}": each for role, each in first.weights.items()}
    weights |= {f"backward_layer/{role}": each for role, each in second.weights.items()}
    settings = {"layer": inner, "merge_mode": _MERGE_MODES[y.op]}
    spec = replace(first, class_name="Bidirectional", settings=settings, weights=weights, name=None)
    return ir.layer("recurrent", spec, forward.inputs, y.shape)


def notes_on(graph: IrGraph) -> Iterator[str]:
    """Where a layer predicts as its source did, and trains otherwise."""
    rescaled, summed = [], []
    for spec in (node.attributes["layer"] for node in graph.nodes() if node.op == "recurrent"):
        name, trained = spec.name or spec.class_name, [w for w in spec.weights.values() if w.trains]
        steps = [step for weight in trained for step in weight.recipe.walk()]
        sums = [step for step in steps if isinstance(step, recipes.Calculated)]
        if any(step.operator == "*" and step.right not in (1, -1) for step in sums):
            rescaled.append(name)
        if any(step.operator == "+" and not isinstance(step.right, int | float) for step in sums):
            summed.append(name)
        frozen = [role for role, w in spec.weights.items() if not (w.trains or w.is_constant)]
        for role in frozen if trained else ():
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
    if summed:
        yield (
            f"{text.quoted(summed)} had two biases for each gate. Keras has their sum, which the "
            "same learning rate moves half as fast."
        )
