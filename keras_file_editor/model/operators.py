"""A model's graph, in one form for every format that has one."""

from __future__ import annotations

from collections.abc import Iterator

from ..base.errors import KerasFileError
from .addressing import suggest
from .checkpoint import Checkpoint
from .config import write_nested
from .export import Operator, OperatorGraph
from .graph import Component, name_in_graph


def _of_model(model: Component, prefix: str) -> Iterator[Operator]:
    for layer in model.layers:
        name = prefix + name_in_graph(layer)
        sources = (name_in_graph(value.layer) for call in layer.calls for value in call.inputs)
        settings = write_nested({k: v for k, v in layer.settings.items() if k != "name"})
        yield Operator(name, layer.class_name, [prefix + s for s in sources if s], [name], settings)
        yield from _of_model(layer, f"{name}/")


def graph_of(checkpoint: Checkpoint) -> OperatorGraph:
    if checkpoint.export.operators:
        return checkpoint.export.operators()
    config, model = checkpoint.config, checkpoint.architecture
    if not config or not model or not model.graph:
        raise KerasFileError(
            "it has no graph of operators or layers. `summary` lists what it holds, and `to_dot` "
            "draws its objects.",
            file=checkpoint.label,
        )
    return OperatorGraph(list(_of_model(model, "")), {}, lambda: config.value)


def find_operator(graph: OperatorGraph, node: str | int, label: str) -> Operator:
    """By its name, the name of an output, or its number in the list."""
    word = str(node)
    for test in (
        lambda i, op: op.name == word,
        lambda i, op: word in op.outputs,
        lambda i, op: word == str(i),
    ):
        if found := [op for index, op in enumerate(graph.operators) if test(index, op)]:
            return found[0]
    advice = suggest(word, (op.name for op in graph.operators), "ls()")
    raise KerasFileError(f"there is no node {word!r}. {advice}", file=label)
