"""The trace of a graph that has no signature: a frozen one, a `.meta`, or one for TensorFlow.js."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...base import names, text
from ...base.errors import KerasFileError
from ...model.selection import NeedsSelectionError, Selection
from ...model.trace import Port, Shape, Trace, TracedOp, TracedWeight, one_or_named, upstream
from .. import exported
from . import graph_ends, tf_trace
from .graphdef_run import needed_nodes, tensor_name
from .saved_model_trace import TABLE_FILLERS, fill_table, trace_of

_NEVER_OUTPUTS = ("NoOp", "Const", "Placeholder", "PlaceholderWithDefault", "Assert")
_OF_LOOPS_AND_BRANCHES = (
    "Switch",
    "_SwitchN",
    "Enter",
    "Exit",
    "NextIteration",
    "TensorArraySizeV3",
)
# Beside their result, these give what only a gradient needs.
_WITH_HELPERS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "Merge")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def _inferred_shape(graph: Any, name: str) -> Shape | None:
    """TensorFlow works shapes out as it reads a graph. It runs nothing for that."""
    import tensorflow as tf

    part = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library)
    part.node.extend(needed_nodes({node.name: node for node in graph.node}, [name], ()).values())
    try:
        with tf.Graph().as_default():
            (tensor,) = tf.import_graph_def(part, return_elements=[tensor_name(name)])
    except (tf.errors.OpError, ValueError):
        return None
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def _unread_ops(graph: Any, ops: Mapping[str, TracedOp]) -> list[TracedOp]:
    """Those that nothing else reads, and that an input leads to."""
    read = {each.lstrip("^").partition(":")[0] for node in graph.node for each in node.input}
    unread = [op for name, op in ops.items() if name not in read and op.type not in _NEVER_OUTPUTS]
    fed: set[TracedOp] = set()
    for op in upstream(map(Port, unread)):
        if op.type == "Placeholder" or any(port.op in fed for port in op.inputs):
            fed.add(op)

    def is_left_over(op: TracedOp) -> bool:
        """Whether it is an unused part of a loop or a branch, and so no output of the model.

        `tf.cond` puts an Identity on both outputs of its Switch, even if only one is read.
        """
        source = op.inputs[0].op if op.type == "Identity" else op
        return source.type in _OF_LOOPS_AND_BRANCHES and (op.type, source.type) != (
            "Identity",
            "Exit",
        )

    return [op for op in unread if op in fed and not is_left_over(op)]


def _no_clear_output(ops: list[TracedOp], selection: Selection) -> KerasFileError:
    likely = graph_ends.likely_outputs(ops)
    reason = "it is a graph for training, which does not say what the model's output is."
    if not likely:
        return KerasFileError(f"{reason} `ls` lists its nodes. Name the output with `extract`.")
    steering = graph_ends.steering_inputs([Port(likely[0])])
    bound = {name: value for name, value in steering.items() if name not in selection.bound}
    return NeedsSelectionError(
        f"{reason} The likely nodes are {text.quoted(op.name for op in likely)}.",
        Selection((likely[0].name,), bound=bound),
    )


def _without_updates(ends: list[TracedOp]) -> list[TracedOp]:
    """The ends other than a branch around an update, such as that of a moving average."""
    updating: set[TracedOp] = set()
    for op in upstream(map(Port, ends)):
        if "Assign" in op.type or any(port.op in updating for port in op.inputs):
            updating.add(op)
    return [op for op in ends if op not in updating or op.type != "Merge"]


def _ends_in_a_loss(ends: list[TracedOp]) -> bool:
    """Whether there is a cross-entropy, or a graph that is not frozen reduces all to one number."""
    types = {op.type for op in upstream(map(Port, ends))}
    if any("CrossEntropy" in each for each in types):
        return True
    scalars = [Port(op) for op in ends if op.dtypes and Port(op).shape == ()]
    before_a_scalar = {op.type for op in upstream(scalars)}
    return not types.isdisjoint(_VARIABLES) and not before_a_scalar.isdisjoint(("Mean", "Sum"))


def _own_outputs(graph: Any, ops: Mapping[str, TracedOp], selection: Selection) -> Any:
    if any(op.inputs and "Apply" in op.type for op in ops.values()):
        raise _no_clear_output(list(ops.values()), selection)
    ends = [op for op in _unread_ops(graph, ops) if not graph_ends.is_for_training(op)]
    ends = _without_updates(ends)
    if _ends_in_a_loss(ends):
        raise _no_clear_output(list(ops.values()), selection)
    # `dynamic_rnn` works out some sizes, such as its shortest length, that it then does not use.
    of_loops = {op.scope[:-1] for op in ops.values() if op.type == "Enter" and op.scope[1:]}
    ends = [op for op in ends if op.scope not in of_loops or "int" not in "".join(op.dtypes)]
    outputs = {
        names.numbered(op.name.replace("/", "_"), number): Port(op, number)
        for op in ends
        for number in range(1 if op.type in _WITH_HELPERS else len(op.dtypes) or 1)
    }
    if not outputs:
        raise KerasFileError("its graph has no input, or no output.")
    return one_or_named(outputs)


def read(
    graph: Any,
    weights: Mapping[str, TracedWeight],
    selection: Selection,
    outputs: Mapping[str, str] = {},
) -> Trace:
    """
    Args:
        weights: By the name of each one's node, which is a constant or a variable.
        outputs: The tensor of each of the model's outputs, if the file lists those.
    """
    with exported.parsing("a GraphDef"):
        flattener = tf_trace.Flattener(graph.library)
        found = flattener.add_nodes(graph.node, {})
        for name, op in found.ops.items():
            op.weight = weights.get(name) if op.type in ("Const", *_VARIABLES) else None
            if op.weight and op.type == "Const":
                op.constant = functools.partial(np.asarray, op.weight.tensor)
        for op in (op for op in found.ops.values() if op.type in TABLE_FILLERS):
            fill_table(op.inputs[0].op, op)
        listed = {key: found.port(reference) for key, reference in outputs.items()}
        if selection.outputs or listed:
            ends = listed and one_or_named(listed)
        else:
            ends = _own_outputs(graph, found.ops, selection)
        inputs = {name: op for name, op in found.ops.items() if op.type == "Placeholder"}
        shape_of = functools.partial(_inferred_shape, graph)
        trace = trace_of(
            flattener, (inputs, ends), graph, selection, shape_of, keeps_unused_inputs=False
        )
    if unsaved := [op.name for op in trace.ops if op.type in _VARIABLES and not op.weight]:
        raise KerasFileError(
            f"it is not frozen: {unsaved[0]!r} is a variable, whose values are not in it."
        )
    return trace
