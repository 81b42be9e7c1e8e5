"""From a trace to a model whose layers own their weights.

1. `regions.py` finds the operations that each call of a layer made.
2. `sublayers.py` offers the built-in layers that Keras recorded, and `patterns.py` those that
   plain patterns stand for. `replacement.py` chooses among them.
3. `translation.py` calls those layers, and a handler for each operation that is left.
4. `nesting.py` puts the calls of each custom layer into a model of that name.
5. `training_layers.py`, `idle_layers.py` and `penalties.py` restore what only acts in training.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...base.errors import KerasFileError
from ...formats.tensorflow.tf_trace_run import listed_by_place
from ...model import layer_facts
from ...model import trace as traces
from ...model.checkpoint import Checkpoint
from ...model.graph import TF_OP_LAYERS, Component, Graph, Value, built_in, functional
from ...model.trace import Port, Trace, TracedOp
from ...runtime import symbolic
from ...versions.passes import spreading_training
from . import idle_layers, nesting, penalties, training_layers
from .patterns import Patterns
from .regions import Region, layer_name_of, regions_of
from .replacement import Replacement, Step, choose
from .samples import Samples
from .sublayers import Recogniser, upgraded_layer
from .translation import Translation, is_translatable


class Rebuilt(NamedTuple):
    """
    Attributes:
        inputs: The trace's inputs that the model takes, in its order.
        results: For each layer that stands for several operations, the port of each of its calls.
        from_operations: The recorded layers that became nested models, as {name: class}.
        lost_layers: The names of those that only act in training, and are gone.
        lost_gradients: The names of the layers whose code gave an operation its own gradient.
    """

    model: Component
    inputs: list[TracedOp]
    results: dict[Component, list[Port]]
    from_operations: dict[str, str]
    lost_layers: list[str]
    lost_gradients: list[str]
    notes: list[str]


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


def _require_no_state(steps: list[Step], trace: Trace) -> None:
    """Only a built-in layer can change a variable in each call, as a stateful LSTM does."""
    for step in steps:
        if isinstance(step, TracedOp):
            read = {step.weight.path} if step.weight else set()
        else:
            read = set(step.weights) if step.own_scope is None else set()
        if changed := sorted(read & trace.assigned):
            raise KerasFileError(f"each call of the model changes its variable {changed[0]!r}.")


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


def _with_own_gradients(steps: list[Step], trace: Trace) -> list[str]:
    """`tf.custom_gradient` leaves an IdentityN that names the gradient's function."""
    ops = (op for op in steps if isinstance(op, TracedOp) and op.type == "IdentityN")
    marked = (op for op in ops if "_gradient_op_type" in getattr(op.definition, "attr", ()))
    return list(dict.fromkeys(layer_name_of(op, trace.layers) for op in marked))


def rebuild(
    saved: Checkpoint,
    trace: Trace,
    samples: Samples | None,
    custom: Mapping[str, Any],
    *,
    is_careful: bool = False,
) -> Rebuilt:
    """Raises if an operation has no counterpart. `Recogniser` explains the last arguments."""
    regions = regions_of(trace.ops, trace.layers)
    frozen = {path for layer in trace.layers if not layer.trains for path in layer.weights}
    offered = Recogniser(saved, trace, samples, custom, is_careful).replacements(regions)
    offered += Patterns(trace, samples, frozen).replacements()
    steps = choose(trace.output_ports, offered)
    if unknown := [op for op in steps if isinstance(op, TracedOp) and not is_translatable(op)]:
        raise KerasFileError(f"Keras has no counterpart for {listed_by_place(unknown)}.")

    _require_no_state(steps, trace)
    kept = {s.own_scope for s in steps if isinstance(s, Replacement) and s.own_scope is not None}
    upgrade = functools.partial(upgraded_layer, saved, custom=custom)
    insertions = training_layers.insertions(trace, upgrade)
    with symbolic.tracing():
        places = _places(regions, kept, bool(trace.layers))
        translation = Translation(trace, samples, places, frozen, custom, insertions)
        for step in steps:
            translation.add(step)
        outputs = translation.outputs()
    lines = nesting.used_lines(translation.lines, outputs)
    used = {value.layer for line in lines for value in line.call.calls[0].inputs}
    inputs = _used_inputs(trace.inputs, translation.inputs, used)
    lines, outputs = nesting.nested(lines, outputs)
    sources = [value.layer for value in traces.leaves(inputs)]
    graph = nesting.graph_of(lines, inputs, traces.with_leaves(trace.outputs, outputs), sources)
    model = functional(trace.layers[0].name.replace("/", "_") if trace.layers else "model", graph)

    lost = list(idle_layers.restore(model, trace, upgrade))
    penalties.restore(model, trace)
    if trace.layers and trace.layers[0].entry["class_name"] == "Sequential":
        off = training_layers.switched_off(trace)
        names = {layer.name for layer in trace.layers if layer.number in off}
        resting = {each for each in model.layers if each.name in names}
        model = _as_sequential(model, set(filter(layer_facts.acts_in_training, resting)))
    layers = [region.layer for region in _recorded_but_rebuilt(regions, kept) if region.layer]
    return Rebuilt(
        model,
        [op for op, value in translation.inputs.items() if value.layer in used],
        translation.results,
        {layer.name: layer.entry["class_name"] for layer in layers},
        lost,
        _with_own_gradients(steps, trace),
        list(spreading_training.contain(model)),
    )
