"""The `.meta` file beside a TensorFlow 1 checkpoint. It has the whole graph, training included."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...model.selection import Selection
from ...model.trace import Trace, TracedWeight
from ...tensors import recipes
from .. import exported
from . import graphdef, graphdef_trace
from .saved_model_trace import trained_variables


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
        return graphdef_trace.read(meta.graph_def, weights, selection)

    export = replace(export, facts={**variables.export.facts, **export.facts})
    return replace(variables, export=export.traced_by(read_trace))
