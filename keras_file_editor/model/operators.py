"""A model's graph, in one form for every format that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import KerasFileError
from . import config_tree
from .addressing import suggest
from .checkpoint import Checkpoint


@dataclass(frozen=True)
class Operator:
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OperatorGraph:
    operators: list[Operator]
    tensors: Mapping[str, Mapping[str, Any]]  # What is known of each: shape, dtype, and more.
    whole: Callable[[], Any]  # The whole model as dicts, lists and arrays.


def _of_model(entry: config_tree.Entry, prefix: str) -> Iterator[Operator]:
    previous: list[str] = []
    for layer in config_tree.layers_of(entry):
        name = prefix + str(layer.get("name") or config_tree.name_of(layer))
        fed = [prefix + source for source in config_tree.feeders(layer.get("inbound_nodes"))]
        options = {
            k: v for k, v in config_tree.options_of(layer).items() if k not in ("name", "layers")
        }
        yield Operator(
            name,
            layer["class_name"],
            fed if "inbound_nodes" in layer else previous,
            [name],
            options,
        )
        yield from _of_model(layer, f"{name}/")
        previous = [name]


def graph_of(checkpoint: Checkpoint) -> OperatorGraph:
    if "operators" in checkpoint.details:
        return checkpoint.details["operators"]()
    config = checkpoint.config.value if checkpoint.config else {}
    if not config_tree.is_entry(config) or not config_tree.is_model(config):
        raise KerasFileError(
            "it has no graph of operators or layers. `summary` lists what it "
            "holds, and `to_dot` draws its objects.",
            file=checkpoint.label,
        )
    return OperatorGraph(list(_of_model(config, "")), {}, lambda: config)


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
