"""The `.meta` file beside a TensorFlow 1 checkpoint. It has the whole graph, training included."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base import text
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...model.selection import Selection
from ...model.trace import Trace, TracedWeight
from ...tensors import recipes
from .. import exported
from . import graphdef, graphdef_trace
from .saved_model_trace import trained_variables


def _notes_on_loops(meta: Any, trace: Trace) -> Iterator[str]:
    """A note on the loops with `back_prop=False`, which the file records beside its graph."""
    from tensorflow.core.protobuf.control_flow_pb2 import WhileContextDef

    with exported.parsing("a .meta graph"):
        records = meta.collection_def["while_context"].bytes_list.value
        loops = [WhileContextDef.FromString(record) for record in records]
    used = {op.name for op in trace.ops if op.type == "While"}  # Each is named after its pivot.
    names = [
        loop.context_name.removesuffix("/while_context")
        for loop in loops
        if not loop.back_prop and loop.pivot_name.removesuffix(":0") in used
    ]
    if names:
        yield (
            f"No gradient passed through the loop {text.quoted(names)}, and now one does. To train "
            "as before, freeze the layers that only lead into it, and those inside it."
        )


def with_its_graph(variables: Checkpoint, path: Path) -> Checkpoint:
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

    try:
        exported.require_no_lfs_pointer(path, path.name)
        with exported.parsing("a .meta graph"):
            meta = MetaGraphDef.FromString(path.read_bytes())
            trained = trained_variables(meta)
        export = graphdef.export_of(meta.graph_def, lambda: meta.graph_def)
    except KerasFileError as error:  # The variables are still worth having.
        facts = {**variables.export.facts, "Graph": error.reason}
        return replace(variables, export=replace(variables.export, facts=facts))
    weights = {
        name: TracedWeight(name, recipes.Saved(name), weight.tensor, name in trained)
        for name, weight in variables.root.all_weights().items()
    }

    def read_trace(signature: str | None, selection: Selection) -> Trace:
        trace = graphdef_trace.read(meta.graph_def, weights, selection)
        return replace(trace, notes=[*trace.notes, *_notes_on_loops(meta, trace)])

    export = replace(export, facts={**variables.export.facts, **export.facts})
    return replace(variables, export=export.traced_by(read_trace))
