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
    Component,
    Graph,
    Value,
    built_in,
    functional,
    name_in_graph,
)
from ...model.selection import NeedsSelectionError, cut_without
from ...model.trace import Port, Trace, TracedOp, listed_by_place, without_identities
from ...runtime import built_ins, symbolic
from ...versions.passes import spreading_training
from . import nesting
from .emitting.emitter import Emitter, Line
from .emitting.layers import contested_weights
from .ir import IrGraph
from .lowering import onnx, tensorflow
from .lowering.lowerer import Dialect, Options, lower
from .optimizing import optimize
from .patterns import attention, recurrent
from .recorded import idle_layers, penalties, training_layers
from .recorded.regions import Region, layer_name_of, regions_of
from .recorded.replacement import Replacement, Step, choose
from .recorded.sublayers import Recogniser, upgraded_layer
from .samples import Samples

DIALECTS = {"tensorflow": tensorflow.DIALECT, "onnx": onnx.DIALECT}


class Wishes(NamedTuple):
    """What differs if the result only serves to fill the user's own model.

    Attributes:
        clips: Whether a quantized tensor is clipped to its range.
        joins_separable: Whether a depthwise and a pointwise convolution become one layer.
    """

    clips: bool = True
    joins_separable: bool = False


AS_IT_IS = Wishes()


class Rebuilt(NamedTuple):
    """
    Attributes:
        inputs: The trace's inputs that the model takes, in its order.
        results: For each layer that stands for several operations, the port of each of its calls.
        from_operations: The recorded layers that became nested models, as {name: class}.
        lost_layers: The names of those that only act in training, and are gone.
        lost_gradients: The names of the layers whose code gave an operation its own gradient.
        origins: What the file's metadata is to say of the classes that the layers came from.
    """

    model: Component
    inputs: list[TracedOp]
    results: dict[Component, list[Port | None]]
    from_operations: dict[str, str]
    lost_layers: list[str]
    lost_gradients: list[str]
    notes: list[str]
    origins: dict[str, dict[str, str]]


def _places(
    regions: list[Region], kept: set[tuple[str, ...]], has_layers: bool
) -> dict[TracedOp, tuple[Region, ...]]:
    """For each operation, the regions around it that are to become nested models.

    `kept` has the scopes of the layers that stay what they were.
    """
    places: dict[TracedOp, tuple[Region, ...]] = {}
    for region in (region for region in regions if region.scope not in kept):
        is_layer = region.layer and region.layer.entry["class_name"] not in TF_OP_LAYERS
        inner = _places(region.inner, kept, has_layers) if has_layers else {}
        own = (region,) if is_layer or not has_layers else ()
        places |= {op: (*own, *inner.get(op, ())) for op in region.ops}
    return places


def _require_known_and_stateless(steps: Sequence[Step], trace: Trace) -> None:
    """Only a built-in layer can change a variable in each call, as a stateful LSTM does."""
    ops, dialect = [step for step in steps if isinstance(step, TracedOp)], DIALECTS[trace.dialect]
    computing = (op for op in ops if not (op.weight or op.constant or op.type == "Placeholder"))
    if unknown := [op for op in computing if op.type not in dialect.handlers]:
        reason = f"Keras has no counterpart for {listed_by_place(unknown)}."
        raise NeedsSelectionError(reason, cut_without(unknown, trace.output_ports))
    if changed := sorted({op.weight.path for op in ops if op.weight} & trace.assigned):
        raise KerasFileError(f"each call of the model changes its variable {changed[0]!r}.")


def require_rebuildable(trace: Trace) -> None:
    """For a trace without recorded layers. It runs nothing, so no endless loop can hold it up."""
    ops = trace.ops
    _require_known_and_stateless(ops, trace)
    if any(op.subgraphs for op in ops):
        lower(trace, choose(trace.output_ports, ()), DIALECTS[trace.dialect], Options({}))


def _name_outputs(lines: list[Line], outputs: list[Value], names: Sequence[str]) -> list[Component]:
    """Keras calls an output after the layer that gives it. Returns the layers that are renamed."""
    named = []
    calls = Counter(line.layer for line in lines)
    made_by = {line.call: line.layer for line in lines}
    for value, name in zip(outputs, names):
        layer = made_by[value.layer]
        if calls[layer] == 1 and not name.isdecimal():
            layer.fields["name"] = for_a_layer(name)
            if "name" in layer.settings:  # In an older Keras, an operation takes no name.
                layer.settings["name"] = layer.fields["name"]
            named.append(layer)
    return named


def _used_inputs(nested: Any, values: Mapping[TracedOp, Value], used: set[Component]) -> Any:
    """Keras refuses an input that no output depends on."""
    if isinstance(nested, TracedOp):
        return values[nested] if values[nested].layer in used else None
    if isinstance(nested, dict):
        kept = {key: _used_inputs(item, values, used) for key, item in nested.items()}
        return {key: item for key, item in kept.items() if item} or None
    return [*filter(None, (_used_inputs(item, values, used) for item in nested))] or None


def _as_sequential(model: Component, switched_off: set[Component]) -> Component:
    """The model as a Sequential, if it is a plain chain. That cannot hold a `training=False`."""
    graph = model.graph
    assert graph
    chain = [
        *(value.layer for value in graph.input_values),
        *(c[0] for c in graph.calls_in_order()),
    ]
    is_chain = isinstance(graph.inputs, Value) and graph.outputs == Value(chain[-1])
    for before, layer in itertools.pairwise(chain):
        calls = [(call.args, any(call.kwargs.values())) for call in layer.calls]
        is_chain = is_chain and not layer.is_operation and calls == [([Value(before)], False)]
        is_chain = is_chain and layer not in switched_off
    if not is_chain:
        return model
    for layer in chain:
        del layer.fields["name"]
    sequence = built_in("Sequential", "keras", name=model.name)
    sequence.graph = Graph.sequential(chain)
    sequence.fields["build_config"] = {"input_shape": chain[0].settings["batch_shape"]}
    return sequence


def _recorded_but_rebuilt(regions: list[Region], kept: set[tuple[str, ...]]) -> Iterator[Region]:
    for region in regions:
        class_name = region.layer.entry["class_name"] if region.layer else None
        if region.scope in kept or class_name in TF_OP_LAYERS:
            continue
        if class_name is None or class_name in layer_facts.MODELS:
            yield from _recorded_but_rebuilt(region.inner, kept)
        else:
            yield region


def _is_silu(op: TracedOp) -> bool:
    """TensorFlow gives it a gradient of its own to save memory, and that is the usual one."""
    return op.type == "Mul" and any(port.op.type == "Sigmoid" for port in op.inputs)


def _with_own_gradients(steps: list[Step], trace: Trace) -> list[str]:
    """`tf.custom_gradient` leaves an IdentityN that names the gradient's function."""
    ops = (op for op in steps if isinstance(op, TracedOp) and op.type == "IdentityN")
    marked = [op for op in ops if "_gradient_op_type" in getattr(op.definition, "attr", ())]
    marked = [op for op in marked if not _is_silu(without_identities(op.inputs[0]).op)]
    return list(dict.fromkeys(layer_name_of(op, trace.layers) for op in marked))


def _origins(
    trace: Trace, lines: list[Line], from_operations: dict[str, str]
) -> dict[str, dict[str, str]]:
    if trace.module_classes:
        paths = {for_a_layer(path): path for path in trace.module_classes}
        modules = {}
        for line in lines:  # A layer that stands for several modules is named after their holder.
            name = name_in_graph(line.layer)
            is_named = not line.layer.is_operation and name in paths
            modules[name] = paths.get(name if is_named else line.module or "", "")
        classes = {path: name for path, name in trace.module_classes.items() if name}
        return {traces.CLASSES: classes, traces.MODULES: modules}
    kinds = {for_a_layer(each.name): each.entry["class_name"] for each in trace.layers[1:]}
    stock = {*layer_facts.MODELS, *TF_OP_LAYERS}
    own = {
        name: kind
        for name, kind in kinds.items()
        if kind not in stock and not built_ins.module_of(kind)
    }
    own |= from_operations  # An author's class may have a built-in one's name.
    return {traces.CLASSES: own} if own else {}


def _optimized(
    trace: Trace, steps: list[Step], dialect: Dialect, options: Options, **choices: bool
) -> IrGraph:
    """If patterns give one weight to several layers, it starts again and keeps that one loose."""
    while True:
        graph = lower(trace, steps, dialect, options)
        optimize(graph, **choices)
        contested = contested_weights(graph) - set(options.loose)
        if not contested:
            return graph
        options.loose = {*options.loose, *contested}


def rebuild(
    saved: Checkpoint,
    trace: Trace,
    samples: Samples | None,
    custom: Mapping[str, Any],
    *,
    is_careful: bool = False,
    wishes: Wishes = AS_IT_IS,
) -> Rebuilt:
    """Raises if an operation has no counterpart.

    Args:
        is_careful: Whether an earlier result has failed its check. Each recorded layer is then
            tried by itself, and attention, whose masks may differ in a corner, stays written out.
    """
    dialect = DIALECTS[trace.dialect]
    regions = regions_of(trace.ops, trace.layers) if dialect.has_layer_scopes else []
    steps = choose(
        trace.output_ports,
        Recogniser(saved, trace, samples, custom, is_careful).replacements(regions),
    )
    _require_known_and_stateless(steps, trace)
    kept = {step.own_scope for step in steps if isinstance(step, Replacement)}
    upgrade = functools.partial(upgraded_layer, saved, custom=custom)
    options = Options(
        custom,
        holders=_places(regions, kept, bool(trace.layers)),
        insertions=training_layers.insertions(trace, upgrade),
        frozen={path for layer in trace.layers if not layer.trains for path in layer.weights},
        shares_a_batch=samples is None or samples.with_other_batches is None,
        takes_one_sample=samples is not None and samples.takes_one_sample,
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
    with symbolic.tracing():
        emitter = Emitter(optimized, custom)
        outputs = emitter.outputs()
    given = dict(zip(trace.input_ops, emitter.inputs))
    lines = nesting.used_lines(emitter.lines, outputs)
    used = {value.layer for line in lines for value in line.call.calls[0].inputs}
    inputs = _used_inputs(trace.inputs, given, used)
    lines, outputs = nesting.nested(lines, outputs)
    named = _name_outputs(lines, outputs, trace.output_names)
    sources = [value.layer for value in traces.leaves(inputs)]
    graph = nesting.graph_of(
        lines, inputs, traces.with_leaves(trace.outputs, outputs), sources, named
    )
    model = functional(trace.layers[0].name.replace("/", "_") if trace.layers else "model", graph)

    lost = list(idle_layers.restore(model, trace, upgrade))
    penalties.restore(model, trace)
    if trace.layers and trace.layers[0].entry["class_name"] == "Sequential":
        off = training_layers.switched_off(trace)
        names = {layer.name for layer in trace.layers if layer.number in off}
        resting = {each for each in model.layers if each.name in names}
        model = _as_sequential(model, set(filter(layer_facts.acts_in_training, resting)))
    layers = [region.layer for region in _recorded_but_rebuilt(regions, kept) if region.layer]
    from_operations = {layer.name: layer.entry["class_name"] for layer in layers}
    return Rebuilt(
        model,
        [op for op, value in given.items() if value.layer in used],
        emitter.results,
        from_operations,
        lost,
        _with_own_gradients(steps, trace),
        [
            *spreading_training.contain(model),
            *attention.notes_on(optimized),
            *recurrent.notes_on(optimized),
        ],
        _origins(trace, lines, from_operations),
    )
