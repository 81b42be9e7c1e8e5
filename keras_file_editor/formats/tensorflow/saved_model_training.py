"""What a Keras 2 SavedModel has of training: the function that `fit` calls, and regularizers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ...base.errors import KerasFileError
from ...model.selection import Selection
from ...model.trace import Port, Runner, Trace, TracedLayer, TracedOp, Training, leaves
from .. import exported
from . import saved_model_trace, tf_trace_run
from .assigned_variables import assigned_by
from .saved_model_objects import Objects
from .saved_model_trace import GraphReader, flags_in, structure_of


def _function_for(reader: GraphReader, is_training: bool, input_count: int) -> str | None:
    number = reader.root_child("call_and_return_all_conditional_losses")
    for name in [] if number is None else reader.objects.nodes[number].function.concrete_functions:
        arguments = reader.functions[name].canonicalized_input_signature
        takes_the_inputs = len(leaves(structure_of(arguments))) == input_count
        # A model in which nothing takes `training` has one function for both modes.
        if takes_the_inputs and list(flags_in(arguments)) in ([is_training], []):
            return str(name)
    return None


def _regularizers(reader: GraphReader, layers: Sequence[TracedLayer]) -> Iterator[Port]:
    """A model lists only those of its own layers, so every layer's list is read."""
    objects = reader.objects
    lists = (objects.child(layer.number, "regularization_losses") for layer in layers)
    members = (each.node_id for n in lists if n is not None for each in objects.nodes[n].children)
    for function in filter(None, map(reader.function_of, dict.fromkeys(members))):
        yield from reader.call(function, [])


def _read(objects: Objects, inference: Trace, is_training: bool) -> Training | None:
    reader = GraphReader(objects)
    function = _function_for(reader, is_training, len(inference.input_ops))
    if function is None:
        return None
    inputs = [
        reader.flattener.placeholder(op.name, Port(op).shape, op.dtypes[0])
        for op in inference.input_ops
    ]
    results = reader.call(function, [*map(Port, inputs)])
    ports, everything = reader.flattener.finish(
        [*results, *_regularizers(reader, inference.layers)]
    )
    library = reader.graph_def.library

    def runner(**options: Any) -> Runner:
        tf_trace_run.require_harmless(ports, everything, library)
        return tf_trace_run.SessionRunner(
            inputs, tf_trace_run.copy_of(ports), reader.graph_def, **options
        )

    def draws(op: TracedOp) -> bool:
        return any("Random" in each for each in tf_trace_run.types_run_by(op, library))

    count = len(inference.output_ports)
    return Training(
        Trace(inputs, ports, runner, inference.layers, assigned_by(everything)),
        ports[:count],
        ports[count : len(results)],
        ports[len(results) :],
        frozenset(filter(draws, everything)),
    )


def _read_if_possible(objects: Objects, inference: Trace, is_training: bool) -> Training | None:
    """Predictions do not depend on these functions, so a fault in them stops no repair."""
    try:
        with exported.parsing("a SavedModel's graph"):
            return _read(objects, inference, is_training)
    except KerasFileError:
        return None


def read_with_training(objects: Objects, signature: str | None, selection: Selection) -> Trace:
    """The SavedModel's trace. Its training functions are read when they are first asked for."""
    inference = saved_model_trace.read(objects, signature, selection)
    if signature or any(selection) or not inference.layers:
        return inference
    return replace(inference, training=cache(partial(_read_if_possible, objects, inference)))
