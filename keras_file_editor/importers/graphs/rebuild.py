"""From a trace to a model whose layers own their weights.

1. `recorded/` finds the built-in layers that Keras 2 recorded beside a SavedModel's graph.
2. `lowering/` turns those, and every other operation, into a graph of our own operations.
   `control/` deals with its loops and branches.
3. `passes/` simplify that graph, and `patterns/` recognise layers in it.
4. `emitting/` calls Keras's layers and operations for what is left.
5. `nesting.py` puts the calls of each custom layer into a model of that name.
6. `recorded/` restores what only acts in training.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...base.errors import KerasFileError
from ...base.names import for_a_layer
from ...model import layer_facts
from ...model import trace as traces
from ...model.checkpoint import Checkpoint
from ...model.graph import (
    TF_OP_LAYERS,
    Call,
    Component,
    Graph,
    Value,
    built_in,
    functional,
)
from ...model.selection import NeedsSelectionError, cut_without
from ...model.trace import Port, Trace, TracedLayer, TracedOp, listed_by_place, without_identities
from ...runtime import symbolic
from ...runtime.keras_internals import without_tensorflow
from ...versions.passes import spreading_training
from . import nesting
from .emitting.emitter import Emitter, Line
from .emitting.layers import contested_weights, notes_on_copies
from .ir import IrGraph
from .lowering import onnx, tensorflow
from .lowering.lowerer import Dialect, Options, lower
from .optimizing import optimize
from .origins import origins_of
from .passes import indices
from .patterns import attention, normalization, recurrent
from .recorded import idle_layers, penalties, training_layers
from .recorded.regions import Region, layer_name_of, regions_of
from .recorded.replacement import Replacement, Step, choose_steps
from .recorded.sublayers import Recogniser, upgraded_layer
from .samples import Samples

DIALECTS = {"tensorflow": tensorflow.DIALECT, "onnx": onnx.DIALECT}
_IN_A_NUMBERED_BLOCK = re.compile(r"[a-z]_\d+_[A-Za-z]")  # As in `encoder_5_norm`.


class Wishes(NamedTuple):
    """What differs if the result only serves to fill the user's own model.

    Attributes:
        clips: Whether a quantized tensor is clipped to its range.
        keeps_frozen: Whether frozen weights stay so. If not, a frozen kernel still gets its bias.
        joins_separable: Whether a depthwise and a pointwise convolution become one layer.
    """

    clips: bool = True
    keeps_frozen: bool = True
    joins_separable: bool = False


AS_IT_IS = Wishes()


class Rebuilt(NamedTuple):
    """The rebuilt model, with what is needed to check it and to report on it.

    Attributes:
        inputs: The trace's inputs that the model takes, in its order.
        results: For each layer that stands for several operations, the port of each of its calls.
        from_operations: The recorded layers that became nested models, as {name: class}.
        lost_layers: The names of the layers that only act in training, and are gone.
        lost_gradients: The names of the layers whose code gave an operation its own gradient.
        notes_on_weights: Those of the `notes` that hold for any model which gets these weights.
        origins: What the file's metadata is to say of the classes that the layers came from.
    """

    model: Component
    inputs: list[TracedOp]
    results: dict[Component, list[Port | None]]
    from_operations: dict[str, str]
    lost_layers: list[str]
    lost_gradients: list[str]
    notes: list[str]
    notes_on_weights: list[str]
    origins: dict[str, dict[str, str]]


def _holders_by_op(
    regions: list[Region], kept: set[tuple[str, ...]], has_layers: bool
) -> dict[TracedOp, tuple[Region, ...]]:
    """For each operation, the regions around it that are to become nested models, outermost first.

    Args:
        kept: The scopes of the layers that stay what they were.
        has_layers: Whether Keras recorded its layers. If so, each call of one is nested. If not,
            only the outermost regions are.
    """
    holders: dict[TracedOp, tuple[Region, ...]] = {}
    for region in regions:
        if region.scope in kept:
            continue
        if not has_layers:
            holders |= dict.fromkeys(region.ops, (region,))
            continue
        inner = _holders_by_op(region.inner, kept, has_layers)
        # A TFOpLambda or the like only wraps one function, and gets no model of its own.
        is_layer = region.layer and region.layer.entry["class_name"] not in TF_OP_LAYERS
        outer = (region,) if is_layer else ()
        for op in region.ops:
            holders[op] = outer + inner.get(op, ())
    return holders


def _require_known_and_stateless(steps: Sequence[Step], trace: Trace) -> None:
    """Raises if an operation has no handler, or uses a variable that each call changes.

    Only a built-in layer can change a variable in each call, as a stateful LSTM does.
    """
    ops, dialect = [step for step in steps if isinstance(step, TracedOp)], DIALECTS[trace.dialect]
    computing = (op for op in ops if not (op.weight or op.constant or op.type == "Placeholder"))
    if unknown := [op for op in computing if op.type not in dialect.handlers]:
        reason = f"Keras has no counterpart for {listed_by_place(unknown)}."
        raise NeedsSelectionError(reason, cut_without(unknown, trace.output_ports))
    if changed := sorted({op.weight.path for op in ops if op.weight} & trace.assigned):
        raise KerasFileError(f"each call of the model changes its variable {changed[0]!r}.")


def require_rebuildable(trace: Trace) -> None:
    """Raises if a trace without recorded layers has anything that Keras cannot compute.

    It runs nothing, so no endless loop can hold it up.
    """
    ops = trace.ops
    _require_known_and_stateless(ops, trace)
    if any(op.subgraphs for op in ops):
        # Only lowering shows whether a loop or a branch can be rebuilt. It raises if not.
        steps = choose_steps(trace.output_ports, offered=())
        lower(trace, steps, DIALECTS[trace.dialect], Options(custom={}))


def _name_outputs(lines: list[Line], outputs: list[Value], trace: Trace) -> list[Component]:
    """Gives each output's name to the layer that makes it, and returns the renamed layers.

    Keras calls an output after that layer. A layer with several calls keeps its name, and a name
    that is only a number is not used.

    A layer of a numbered block, such as `encoder_5_norm`, keeps its name too, so that the blocks
    stay alike. Unless a dict's key names its output, an Identity is added to `lines` and `outputs`.
    """
    named = []
    calls = Counter(line.layer for line in lines)
    made_by = {line.call: line.layer for line in lines}
    for place, (value, name) in enumerate(zip(list(outputs), trace.output_names)):
        layer = made_by[value.layer]
        if calls[layer] > 1 or name.isdecimal():
            continue
        if not layer.is_operation and _IN_A_NUMBERED_BLOCK.search(layer.name or ""):
            if isinstance(trace.outputs, dict):
                continue
            layer = built_in("Identity", name=name)
            layer.calls = [Call([value])]
            lines.append(Line(call=layer, layer=layer, regions=()))
            outputs[place] = Value(layer, described=value.described)
        layer.fields["name"] = for_a_layer(name)
        if "name" in layer.settings:  # In an older Keras, an operation takes no name.
            layer.settings["name"] = layer.fields["name"]
        named.append(layer)
    return named


def _used_inputs(nested: Any, values: Mapping[TracedOp, Value], used: set[Component]) -> Any:
    """The trace's nested inputs as `Value`s, without the unused ones. None if none is left.

    Keras refuses an input that no output depends on.
    """
    if isinstance(nested, TracedOp):
        return values[nested] if values[nested].layer in used else None
    if isinstance(nested, dict):
        by_key = {key: _used_inputs(item, values, used) for key, item in nested.items()}
        return {key: item for key, item in by_key.items() if item} or None
    items = [_used_inputs(item, values, used) for item in nested]
    return [item for item in items if item] or None


def _only_takes(layer: Component, source: Component) -> bool:
    """Whether the layer has one call, which takes the output of `source` and sets no keyword."""
    if len(layer.calls) != 1:
        return False
    (call,) = layer.calls
    return call.args == [Value(source)] and not any(call.kwargs.values())


def _as_sequential(model: Component, switched_off: set[Component]) -> Component:
    """A Sequential that takes over the model's layers, if they form a plain chain. Else the model.

    The layers that are `switched_off` need `training=False`, which a Sequential cannot hold.
    """
    graph = model.graph
    assert graph
    chain = [value.layer for value in graph.input_values]
    chain += [layer for layer, *_ in graph.calls_in_order()]
    has_one_input = isinstance(graph.inputs, Value)
    if not has_one_input or graph.outputs != Value(chain[-1]):  # Only the last gives an output.
        return model
    for before, layer in itertools.pairwise(chain):
        if layer.is_operation or not _only_takes(layer, before) or layer in switched_off:
            return model
    for layer in chain:
        del layer.fields["name"]  # Only a Functional lists a layer's name beside its config.
    sequence = built_in("Sequential", "keras", name=model.name)
    sequence.graph = Graph.sequential(chain)
    input_layer = chain[0]
    sequence.fields["build_config"] = {"input_shape": input_layer.settings["batch_shape"]}
    return sequence


def _switched_off_layers(model: Component, trace: Trace) -> set[Component]:
    """The model's layers that would act in training, but that the source kept from doing so."""
    numbers = training_layers.switched_off(trace)
    names = {layer.name for layer in trace.layers if layer.number in numbers}
    return {
        layer
        for layer in model.layers
        if layer.name in names and layer_facts.acts_in_training(layer)
    }


def _recorded_but_rebuilt(
    regions: list[Region], kept: set[tuple[str, ...]]
) -> Iterator[TracedLayer]:
    """Yields the outermost recorded layers, other than models, that became operations."""
    for region in regions:
        if region.scope in kept:
            continue
        if region.layer is None or region.layer.entry["class_name"] in layer_facts.MODELS:
            yield from _recorded_but_rebuilt(region.inner, kept)
        elif region.layer.entry["class_name"] not in TF_OP_LAYERS:
            yield region.layer


def _is_silu(op: TracedOp) -> bool:
    """Whether the operation looks like `x * sigmoid(x)`."""
    return op.type == "Mul" and any(port.op.type == "Sigmoid" for port in op.inputs)


def _with_own_gradients(steps: list[Step], trace: Trace) -> list[str]:
    """The names of the layers whose code used `tf.custom_gradient`.

    That leaves an IdentityN which names the gradient's function. SiLU does not count: TensorFlow
    gives it one only to save memory, and the gradient is the usual one.
    """
    names = []
    for step in (step for step in steps if isinstance(step, TracedOp)):
        for op in (op for op in traces.with_inner_ops([step]) if op.type == "IdentityN"):
            is_marked = "_gradient_op_type" in getattr(op.definition, "attr", ())
            if is_marked and not _is_silu(without_identities(op.inputs[0]).op):
                names.append(layer_name_of(step, trace.layers))
    return list(dict.fromkeys(names))


def _optimized(
    trace: Trace, steps: list[Step], dialect: Dialect, options: Options, **choices: bool
) -> IrGraph:
    """Lowers the steps into a graph, and runs the rules on it.

    If patterns give one weight to several layers, that weight is added to `options.loose`, so that
    no layer may own it, and the work starts again.
    """
    while True:
        graph = lower(trace, steps, dialect, options)
        optimize(graph, **choices)
        contested = contested_weights(graph) - set(options.loose)
        if not contested:
            return graph
        options.loose = {*options.loose, *contested}


class _Emitted(NamedTuple):
    """A model, with the lines of its outermost graph. `Rebuilt` explains the other fields."""

    model: Component
    lines: list[Line]
    inputs: list[TracedOp]
    results: dict[Component, list[Port | None]]


def _emit_model(optimized: IrGraph, trace: Trace, custom: Mapping[str, Any]) -> _Emitted:
    """Makes a Functional model of the graph, with its nested models and its outputs' names."""
    # A graph with text layers is TensorFlow's, so that has been imported by now.
    with symbolic.tracing(), without_tensorflow():
        emitter = Emitter(optimized, custom)
        flat_outputs = emitter.outputs()
    flat_lines = nesting.used_lines(emitter.lines, flat_outputs)
    used = {value.layer for line in flat_lines for value in line.inputs}
    input_values = dict(zip(trace.input_ops, emitter.inputs))
    inputs = _used_inputs(trace.inputs, input_values, used)
    lines, outputs = nesting.nested(flat_lines, flat_outputs)
    named = _name_outputs(lines, outputs, trace)
    input_layers = [value.layer for value in traces.leaves(inputs)]
    graph = nesting.graph_of(
        lines, inputs, traces.with_leaves(trace.outputs, outputs), input_layers, named
    )
    # The first recorded layer is the whole model.
    name = trace.layers[0].name.replace("/", "_") if trace.layers else "model"
    input_ops = [op for op, value in input_values.items() if value.layer in used]
    return _Emitted(functional(name, graph), lines, input_ops, emitter.results)


def rebuild(
    saved: Checkpoint,
    trace: Trace,
    samples: Samples | None,
    custom: Mapping[str, Any],
    *,
    is_careful: bool = False,
    wishes: Wishes = AS_IT_IS,
) -> Rebuilt:
    """Makes a Keras model that computes what the trace does. Raises if an operation has no handler.

    Args:
        saved: The file that has the trace.
        samples: Inputs that the trace has been run on. None if it may not be run.
        is_careful: Whether an earlier result has failed its check. Each recorded layer is then
            tried by itself, and attention, whose masks may differ in a corner, stays written out.
    """
    dialect = DIALECTS[trace.dialect]
    regions = regions_of(trace.ops, trace.layers) if dialect.has_layer_scopes else []
    recogniser = Recogniser(saved, trace, samples, custom, is_careful)
    steps = choose_steps(trace.output_ports, recogniser.replacements(regions))
    _require_known_and_stateless(steps, trace)
    # The scopes of the recorded layers that stay layers, and do not become operations.
    kept = {step.own_scope for step in steps if isinstance(step, Replacement)}
    upgrade = functools.partial(upgraded_layer, saved, custom=custom)
    only_lengths = samples.only_lengths if samples else {}
    options = Options(
        custom,
        holders=_holders_by_op(regions, kept, has_layers=bool(trace.layers)),
        insertions=training_layers.insertions(trace, upgrade),
        frozen={path for layer in trace.layers if not layer.trains for path in layer.weights},
        # All inputs have one batch size, unless the graph was seen to run on different ones.
        shares_a_batch=samples is None or samples.with_other_batches is None,
        takes_one_sample=samples is not None and samples.takes_one_sample,
        only_lengths={trace.input_ops[number]: length for number, length in only_lengths.items()},
        keeps_frozen=wishes.keeps_frozen,
        clips=wishes.clips,
    )
    optimized = _optimized(
        trace,
        steps,
        dialect,
        options,
        finds_attention=not is_careful,
        joins_separable=wishes.joins_separable,
    )
    normalization.set_momentums(optimized, trace)
    emitted = _emit_model(optimized, trace, custom)

    model = emitted.model
    lost_layers = list(idle_layers.restore(model, trace, upgrade))
    notes_on_constraints = penalties.restore(model, trace)
    # The first recorded layer is the whole model.
    if trace.layers and trace.layers[0].entry["class_name"] == "Sequential":
        model = _as_sequential(model, _switched_off_layers(model, trace))
    model.keep_wrapped_layers_alive()
    notes_on_training_modes = list(spreading_training.contain(model))  # This changes its calls.
    from_operations = {
        layer.name: layer.entry["class_name"] for layer in _recorded_but_rebuilt(regions, kept)
    }
    notes_on_weights = [*recurrent.notes_on(optimized), *notes_on_copies(optimized)]
    return Rebuilt(
        model=model,
        inputs=emitted.inputs,
        results=emitted.results,
        from_operations=from_operations,
        lost_layers=lost_layers,
        lost_gradients=_with_own_gradients(steps, trace),
        notes=[
            *notes_on_training_modes,
            *dict.fromkeys(optimized.notes),
            *indices.notes_on_large_products(optimized),
            *attention.notes_on(optimized),
            *notes_on_weights,
            *notes_on_constraints,
        ],
        notes_on_weights=notes_on_weights,
        origins=origins_of(trace, emitted.lines, from_operations),
    )
