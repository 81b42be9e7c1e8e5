"""The trace of a frozen graph. Its outputs are the nodes that nothing else reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...base import names
from ...base.errors import KerasFileError
from ...model.trace import Port, Trace, TracedWeight, one_or_named, upstream
from ...tensors import recipes
from ...tensors.tensor import Tensor, is_float
from .. import exported
from . import tf_trace
from .graphdef_run import needed_nodes
from .saved_model_trace import trace_of

_NEVER_OUTPUTS = ("NoOp", "Const", "Placeholder", "PlaceholderWithDefault", "Assert")
# Beside their result, these give what only a gradient needs.
_WITH_HELPERS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")


def read(graph: Any, constants: Mapping[str, tuple[str, Tensor]]) -> Trace:
    """`constants` has the path and the tensor of each `Const` node, by its name."""
    with exported.parsing("a GraphDef"):
        read_nodes = {each.lstrip("^").partition(":")[0] for n in graph.node for each in n.input}
        ends = [
            n.name for n in graph.node if n.name not in read_nodes and n.op not in _NEVER_OUTPUTS
        ]
        needed = needed_nodes({node.name: node for node in graph.node}, ends, ())
        if variables := [name for name, node in needed.items() if node.op.startswith("Var")]:
            raise KerasFileError(
                f"it is not frozen: {variables[0]!r} is a variable, whose values are not in it."
            )
        flattener = tf_trace.Flattener(graph.library)
        found = flattener.add_nodes((node for node in graph.node if node.name in needed), {}).ops
        for name, (path, tensor) in constants.items():
            if name in found and is_float(tensor.dtype) and tensor.ndim:
                found[name].weight = TracedWeight(
                    path, recipes.Saved(path), tensor, is_constant=True
                )
                found[name].constant = functools.partial(np.asarray, tensor)
        inputs = {name: op for name, op in found.items() if op.type == "Placeholder"}
        if not inputs or not ends:
            raise KerasFileError("its graph has no input, or no output.")
        # A graph may end in nodes that only read constants, and those are no outputs.
        outputs = {
            names.numbered(name.replace("/", "_"), number): Port(found[name], number)
            for name in ends
            for number in range(1 if found[name].type in _WITH_HELPERS else len(found[name].dtypes))
            if any(op.type == "Placeholder" for op in upstream([Port(found[name])]))
        }
        return trace_of(flattener, one_or_named(inputs), one_or_named(outputs), graph)
