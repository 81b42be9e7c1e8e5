"""A model's graph, in one form for every format that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import config_tree
from .checkpoint import Checkpoint
from .errors import KerasFileError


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
            f"{checkpoint.label} has no graph of operators or layers. `summary` lists what it "
            "holds, and `to_dot` draws its objects."
        )
    return OperatorGraph(list(_of_model(config, "")), {}, lambda: config)
