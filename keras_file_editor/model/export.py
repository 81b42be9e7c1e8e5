"""What a model for another runtime has besides its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..base.errors import KerasFileError
from .selection import WHOLE_GRAPH, BadSelectionError, Selection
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
        trace: Reads what the model computes, if the file has that.
        read_trace: Reads that anew, for a signature's name or None, and a `Selection`.
        signature, selection: What the user has chosen.
        config_problem: Why the file's config cannot be read, if it has one that cannot.
        keeps_order: Whether a state dict's tensors are in the order in which they were defined.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    operators: Callable[[], OperatorGraph] | None = None
    objects: Sequence[GraphObject] = ()
    run: Callable[[str, Any], dict[str, Any]] | None = None
    kernels_start_with_outputs: bool = False
    trace: Callable[[], Trace] | None = None
    read_trace: Callable[[str | None, Selection], Trace] | None = None
    signatures: Sequence[str] = ()
    signature: str | None = None
    selection: Selection = WHOLE_GRAPH
    keeps_order: bool = False
    config_problem: str = ""

    def traced_by(self, read_trace: Callable[[str | None, Selection], Trace]) -> Export:
        """With this reader. Its trace is read when it is first asked for."""
        trace = functools.cache(functools.partial(read_trace, self.signature, self.selection))
        return replace(self, trace=trace, read_trace=read_trace)

    def for_signature(self, name: str) -> Export:
        if name not in self.signatures or self.read_trace is None:
            has = f"It has {list(self.signatures)}." if self.signatures else "It has none."
            raise KerasFileError(f"it has no signature {name!r}. {has}")
        return replace(self, signature=name).traced_by(self.read_trace)

    def selected(self, selection: Selection) -> Export:
        """Raises if a name is wrong. Any other problem of the graph is left to its repair."""
        if self.read_trace is None:
            raise KerasFileError("it has no graph that could be cut.")
        part = replace(self, selection=self.selection.then(selection)).traced_by(self.read_trace)
        try:
            part.trace and part.trace()
        except BadSelectionError:
            raise
        except KerasFileError:
            pass
        return part
