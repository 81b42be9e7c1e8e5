"""Keeping the cast that a removed layer made in passing.

Outside training a RandomFlip only turns its `uint8` pixels into floats. Without it, a following
`x - 128` would wrap around. So such a layer gives way to one that only casts.
"""

from __future__ import annotations

from collections.abc import Callable

from ...analysis.inference_settings import compute_dtype
from ...model import layer_facts
from ...model.graph import Component, Graph, Value, built_in, name_in_graph
from ...runtime.shapes import Spec
from .finding import all_layers, free_name


def _dtype_after(layer: Component, given: str) -> str:
    """What the layer casts its input to. Any layer casts floats, and some cast whole numbers."""
    if layer.graph:
        for inner in layer.layers:
            given = _dtype_after(inner, given)
        return given
    if layer.is_operation or layer.class_name == "InputLayer":
        return given
    facts = layer_facts.of(layer.innermost.class_name)
    if facts.preprocesses or ("float" in given and not facts.takes_ids):
        return compute_dtype(layer)
    return given


def _casts_the_same(user: Component, given: str, wanted: str) -> bool:
    """Whether `user` computes the same on `given` as on `wanted`, but for less rounding."""
    if user.graph:
        first = user.graph.consumers(user.graph.input_values[0].layer)
        return all(_casts_the_same(each, given, wanted) for each in first)
    return _dtype_after(user, given) == _dtype_after(user, wanted)


def _become_a_cast(layer: Component, dtype: str, taken: set[str]) -> None:
    """A Sequential cannot hold `ops.cast`, and a Rescaling by 1 does the same."""
    name = free_name(f"to_{dtype}", taken)
    taken.add(name)
    cast = built_in("Rescaling", name=name, trainable=True, dtype=dtype, scale=1.0, offset=0.0)
    layer.replace_with(cast)
    layer.mark_as_written_for_keras_3()
    layer.objects = {}
    layer.rename(name)


def _in_graph(graph: Graph, idle: set[Component], specs: dict[Value, Spec]) -> list[Component]:
    # For each output of an idle layer: (its dtype without the idle layers, its dtype with them).
    dtypes: dict[Value, tuple[str, str]] = {}
    needed: dict[Component, str] = {}
    for layer, number in graph.calls_in_order():
        given = layer.calls[number].inputs
        if layer in idle:
            source = specs.get(given[0], Spec(None)).dtype
            without, before = dtypes.get(given[0], (source, source))
            dtypes[Value(layer, number)] = without, _dtype_after(layer, before)
            continue
        for value in given:
            if value in dtypes and not _casts_the_same(layer, *dtypes[value]):
                needed[value.layer] = dtypes[value][1]
    for value in graph.output_values:
        if value in dtypes and dtypes[value][0] != dtypes[value][1]:
            needed[value.layer] = dtypes[value][1]
    taken = set(map(name_in_graph, graph.layers))
    for layer, dtype in needed.items():
        _become_a_cast(layer, dtype, taken)
    return list(needed)


def keep_needed_casts(
    model: Component, idle: set[Component], find_specs: Callable[[], dict[Value, Spec]]
) -> list[Component]:
    """Turn those of the `idle` layers into casts whose cast is needed, and return them."""
    layers = [found.layer for found in all_layers(model)]
    has_one_dtype = all(compute_dtype(layer) == "float32" for layer in layers)
    only_cast_floats = not any(
        layer_facts.of(part.class_name).preprocesses for layer in idle for part in layer.walk()
    )
    if not idle or (has_one_dtype and only_cast_floats):
        return []
    specs = find_specs()
    graphs = [layer.graph for layer in (model, *layers) if layer.graph and layer not in idle]
    return [cast for graph in graphs for cast in _in_graph(graph, idle, specs)]
