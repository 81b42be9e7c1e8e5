"""What a model for another runtime has besides its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..base.errors import KerasFileError
from .trace import Trace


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


class GraphObject(NamedTuple):
    """One object of a TensorFlow checkpoint."""

    children: dict[str, int]
    values: dict[str, str]  # {path in `weights`: the variable's own name}
    slots: list[tuple[int, str, int]]  # (variable, slot name, slot variable)
    name: str | None = None  # A layer's, where a SavedModel gives it.


@dataclass(frozen=True)
class Export:
    """
    Attributes:
        facts: Lines for the head of a summary.
        operators: Reads the graph of operators, if there is one.
        objects: A TensorFlow checkpoint's object graph, if it has one.
        kernels_start_with_outputs: Whether a kernel is (out, ..., in), where Keras's ends in out.
        run: Gives a node's tensors for a feed, if the graph can be run.
        trace: Reads what the model computes, if the file has that. It takes a signature's name, if
            the file has `signatures`.
        signature: The one that the user has chosen.
        read_signature: What `trace` was before that choice.
        cut: Gives the part of the graph that has these outputs, and these inputs.
        config_problem: Why the file's config cannot be read, if it has one that cannot.
        keeps_order: Whether a state dict's tensors are in the order in which they were defined.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    operators: Callable[[], OperatorGraph] | None = None
    objects: Sequence[GraphObject] = ()
    run: Callable[[str, Any], dict[str, Any]] | None = None
    kernels_start_with_outputs: bool = False
    trace: Callable[..., Trace] | None = None
    signatures: Sequence[str] = ()
    signature: str | None = None
    read_signature: Callable[[str], Trace] | None = None
    cut: Callable[[Sequence[str], Sequence[str]], Export] | None = None
    keeps_order: bool = False
    config_problem: str = ""

    def for_signature(self, name: str) -> Export:
        if name not in self.signatures or self.trace is None:
            has = f"It has {list(self.signatures)}." if self.signatures else "It has none."
            raise KerasFileError(f"it has no signature {name!r}. {has}")
        read = self.read_signature or self.trace
        chosen = functools.partial(read, name)
        return replace(self, trace=chosen, read_signature=read, signature=name)
