"""Keras 3 writes a layer's calls in another way. The dialects do the writing; this says why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model import layer_facts
from ...model.graph import TF_OP_LAYERS, Component, Dialect, Value, find_all
from ..interface import Migration, Note, Pass, refusal

_RECURRENT = {*layer_facts.RECURRENT, "RNN", "Bidirectional"}


def _nested_model_index(layer: Component, migration: Migration) -> Iterator[Note]:
    if not layer.graph or layer.graph.dialect is Dialect.KERAS3:
        return
    for member in layer.layers:
        if member.first_call_number:
            member.first_call_number = 0
            yield Note(
                f"References to the nested model {member.name!r} are one too high.",
                "silent" if len(member.calls) > 1 else "loud",
            )


def _list_form_nodes(layer: Component, migration: Migration) -> Iterator[Note]:
    if not layer.graph or layer.graph.dialect is Dialect.KERAS3:
        return
    layer.graph.dialect = Dialect.KERAS3
    for member in layer.layers:
        for call in member.calls if member.class_name not in TF_OP_LAYERS else ():
            first = call.args[0]
            if member.class_name in _RECURRENT and isinstance(first, list):
                call.args, call.kwargs["initial_state"] = first[:1], first[1:]
                yield Note("A recurrent layer's initial state is a keyword argument now.")
            elif any(find_all(Value, call.kwargs)):
                yield Note(
                    "Keras 3 does not read keyword tensors, such as attention's `value`, "
                    "in old nodes."
                )


def _single_output(layer: Component, migration: Migration) -> Iterator[Note]:
    """Keras used to treat a list of one as the tensor itself; now it gives a list."""

    def unwrapped(ends: Any) -> Any:
        is_single = isinstance(ends, list) and len(ends) == 1 and isinstance(ends[0], Value)
        return ends[0] if is_single else ends

    if graph := layer.graph:
        graph.inputs, graph.outputs = unwrapped(graph.inputs), unwrapped(graph.outputs)
    if graph and graph.is_sequential and migration.crosses(layer, 3, 11):
        for member in layer.layers[:-1]:
            if member.graph and unwrapped(member.graph.outputs) is not member.graph.outputs:
                yield Note(
                    f"The nested model {member.name!r} would give a list where it gave a tensor.",
                    "silent",
                )


def _call_arguments(layer: Component, migration: Migration) -> Iterator[Note]:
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


NESTED_MODEL_INDEX = Pass("nested_model_index", _nested_model_index)
LIST_FORM_NODES = Pass("list_form_nodes", _list_form_nodes)
SINGLE_OUTPUT = Pass("single_output", _single_output)
CALL_ARGUMENTS = Pass("call_arguments", _call_arguments)
