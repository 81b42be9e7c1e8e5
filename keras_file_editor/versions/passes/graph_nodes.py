"""Keras 3 writes a layer's calls in another way. The dialects do the writing; this says why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model import layer_facts
from ...model.graph import TF_OP_LAYERS, Call, Component, Dialect, Value, find_all
from ...ops.saved_calls import as_json, python_value
from ...runtime import built_ins
from .. import readers
from ..interface import Migration, Note, Pass, inexpressible, refusal


def _nested_model_index(layer: Component, migration: Migration) -> Iterator[Note]:
    """Count a nested model's calls from 0. Keras 2 counted its own input as the first."""
    if not layer.graph or layer.graph.dialect is Dialect.KERAS3:
        return
    for member in layer.layers:
        if member.first_call_number:
            member.first_call_number = 0
            yield Note(
                f"References to the nested model {member.name!r} are one too high.",
                # With several calls, Keras 3 may find a wrong one. With one, it raises.
                "silent" if len(member.calls) > 1 else "loud",
            )


def _list_form_nodes(layer: Component, migration: Migration) -> Iterator[Note]:
    """Switch a graph to Keras 3's dialect.

    A recurrent layer's `[x, h, c]` becomes `x, initial_state=[h, c]`.
    """
    if not layer.graph or layer.graph.dialect is Dialect.KERAS3:
        return
    layer.graph.dialect = Dialect.KERAS3
    for member in layer.layers:
        if member.class_name in TF_OP_LAYERS:
            continue
        for call in member.calls:
            first = call.args[0]
            # A list as the first argument is the input, followed by the states.
            if layer_facts.of(member.class_name).is_recurrent and isinstance(first, list):
                call.args, call.kwargs["initial_state"] = first[:1], first[1:]
                yield Note("A recurrent layer's initial state is a keyword argument now.")
            elif any(find_all(Value, call.kwargs)):
                yield Note(
                    "Keras 3 does not read keyword tensors, such as attention's `value`, "
                    "in old nodes."
                )


def _is_a_list_of_one(ends: Any) -> bool:
    return isinstance(ends, list) and len(ends) == 1 and isinstance(ends[0], Value)


def _single_output(layer: Component, migration: Migration) -> Iterator[Note]:
    """Write a model's list of one input or output as that tensor alone.

    Before 3.11, Keras treated such a list as the tensor itself. Today's gives a list, which changes
    the predictions where a Sequential passes it to its next layer. That gets a note.
    """
    graph = layer.graph
    if graph is None:
        return
    if _is_a_list_of_one(graph.inputs):
        graph.inputs = graph.inputs[0]
    if _is_a_list_of_one(graph.outputs):
        graph.outputs = graph.outputs[0]
    if graph.is_sequential and migration.crosses(layer, 3, 11):
        # A pass visits a model before its members, so those still have their lists.
        for member in layer.layers[:-1]:
            if member.graph and _is_a_list_of_one(member.graph.outputs):
                yield Note(
                    f"The nested model {member.name!r} would give a list where it gave a tensor.",
                    "silent",
                )


def _call_arguments(layer: Component, migration: Migration) -> Iterator[Note]:
    """Drop the keywords of a call that the layer no longer takes, and that do nothing."""
    accepted = migration.accepted(layer, "call")
    if accepted is None:
        return
    for call in layer.calls:
        for key in [key for key in call.kwargs if key not in accepted]:
            is_no_mask = key == "mask" and not any(find_all(Value, call.kwargs[key]))
            if call.kwargs[key] is None or key == "training" or is_no_mask:
                del call.kwargs[key]
            elif key == "constants":
                yield refusal("Keras 3's recurrent layers take no `constants`.")


def _count_from_one(layer: Component, migration: Migration) -> Iterator[Note]:
    """Number a nested model's calls as the reader does: Keras 2 from 1, and Keras 3 from 0."""
    if layer.graph:
        layer.first_call_number = 1 if migration.reader.is_before(3) else 0
    return iter(())


def _as_list_form(layer: Component, migration: Migration) -> Iterator[Note]:
    """Switch a graph to Keras 2's dialect.

    A recurrent layer's `x, initial_state=[h, c]` becomes `[x, h, c]`.
    """
    if not layer.graph or not migration.reader.is_before(3):
        return
    layer.graph.dialect = Dialect.KERAS2
    for member in layer.layers:
        for call in member.calls:
            state = list(find_all(Value, call.kwargs.pop("initial_state", None)))
            if state:
                call.args = [[call.args[0], *state]]
            call.kwargs = {key: as_json(python_value(item)) for key, item in call.kwargs.items()}
            if migration.reader.is_javascript and any(find_all(Value, call.kwargs)):
                yield inexpressible(f"Its layer {member.name!r} is given a tensor by keyword.")
            # Keras 2 marks no tuples here.
            call.args = python_value(call.args)


def _is_flat(ends: Any) -> bool:
    """Whether a model's inputs, or its outputs, are one tensor or a plain list of tensors."""
    return isinstance(ends, Value) or ends == list(find_all(Value, ends))


def _as_lists_of_one(layer: Component, migration: Migration) -> Iterator[Note]:
    """For a reader before Keras 3.11, write a model's single input or output as a list of one.

    For TensorFlow.js, nested inputs and outputs also become flat lists.
    """
    graph, reader = layer.graph, migration.reader
    if not graph or graph.is_sequential or not reader.is_before(3, 11):
        return
    graph.inputs, graph.outputs = python_value([graph.inputs, graph.outputs])
    is_flat = _is_flat(graph.inputs) and _is_flat(graph.outputs)
    if not is_flat and reader.is_javascript:
        if layer is not migration.model:
            yield inexpressible("TensorFlow.js has no dicts of inputs or outputs.")
        yield Note("the keys of its inputs and outputs, which are lists sorted by key", "left out")
        graph.inputs, graph.outputs = graph.input_values, graph.output_values
    if isinstance(graph.inputs, Value):
        graph.inputs = [graph.inputs]
    if isinstance(graph.outputs, Value):
        graph.outputs = [graph.outputs]


def _call_parameters(layer: Component) -> list[str]:
    """The names of the parameters of the layer's `call`, in order. Empty if they are unknown."""
    if layer.graph:
        return ["inputs", "training", "mask"]
    return list(built_ins.signature(layer.class_name, layer.fields.get("module")).call_parameters)


def _pass_others_by_keyword(call: Call, parameters: list[str]) -> None:
    """Leave the call only its first argument by position, which is all that Keras 2 takes."""
    if not parameters:
        call.args = [call.args[0]]
        return
    by_name = dict(zip(parameters, call.args)) | call.kwargs
    call.args = [by_name.pop(parameters[0])]
    call.kwargs = by_name


def _accepted_call_arguments(layer: Component, migration: Migration) -> Iterator[Note]:
    """Bring a layer's calls into the form that the reader takes.

    A keyword that the reader lacks is dropped if it does nothing, and is refused otherwise.
    """
    reader, parameters = migration.reader, _call_parameters(layer)
    accepted = readers.arguments_of(reader, layer) or ()
    if layer.class_name in TF_OP_LAYERS:
        return
    for call in layer.calls:
        if reader.is_before(3):
            _pass_others_by_keyword(call, parameters)
        for key, value in list(call.kwargs.items()):
            is_no_mask = key.endswith("mask") and not any(find_all(Value, value))
            is_taken = f"call.{key}" in accepted or (layer.graph and key in ("mask", "training"))
            # `use_causal_mask=True` is no tensor either, but has an effect.
            if value is None or (is_no_mask and value is not True):
                del call.kwargs[key]
            elif key == "initial_state" or is_taken:
                continue
            elif value is False or key in ("training", "mask"):
                # The layer does not take this argument. The migration of masks has already dealt
                # with what leaving out `mask` changes.
                del call.kwargs[key]
            else:
                yield inexpressible(f"It is called with `{key}`, which {reader} lacks.")


NESTED_MODEL_INDEX = Pass("nested_model_index", _nested_model_index, reverse=_count_from_one)
LIST_FORM_NODES = Pass("list_form_nodes", _list_form_nodes, reverse=_as_list_form)
SINGLE_OUTPUT = Pass("single_output", _single_output, reverse=_as_lists_of_one)
CALL_ARGUMENTS = Pass("call_arguments", _call_arguments, reverse=_accepted_call_arguments)
