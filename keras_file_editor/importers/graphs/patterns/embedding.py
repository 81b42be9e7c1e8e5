"""An Embedding, which is `take(table, ids)`, and a Dense that uses the same table backwards."""

from __future__ import annotations

from dataclasses import replace

from ....runtime import built_ins
from ....tensors import recipes
from .. import ir
from ..ir import IrGraph, IrValue
from ..rules import require, rule


@rule("take")
def embedding(y: IrValue) -> IrValue:
    table, ids = y.inputs
    require(table.rank == 2 and y["axis"] == 0, "it does not take rows of a matrix")
    weight = require(y.graph.as_weight(table), "the table is computed")
    rows, width = table.shape
    spec = ir.LayerSpec(
        "Embedding", {"input_dim": rows, "output_dim": width}, {"embeddings": weight}
    )
    return ir.layer("embedding", spec, [ids], y.shape, y.dtype)


def tie_output_layers(graph: IrGraph) -> None:
    """A language model scores each word by its row of the embedding. One layer does both."""
    if not built_ins.module_of("ReversibleEmbedding"):
        return
    nodes = graph.recount_uses()
    tables: dict[str, list[IrValue]] = {}
    for y in (node.outputs[0] for node in nodes if node.op == "embedding"):
        tables.setdefault(y["layer"].weights["embeddings"].path, []).append(y)
    for y in (node.outputs[0] for node in nodes if node.op == "dense"):
        weights = y["layer"].weights
        lookups = tables.get(weights["kernel"].path)
        if not lookups:
            continue
        table = lookups[0]["layer"].weights["embeddings"]
        if weights["kernel"].recipe != recipes.Transposed(table.recipe, (1, 0)):
            continue
        spec = replace(lookups[0]["layer"], class_name="ReversibleEmbedding")
        for lookup in lookups:
            lookup.node.attributes["layer"] = spec
        graph.site = y.node.site
        scores = ir.layer("reversed", replace(spec, keywords={"reverse": True}), y.inputs, y.shape)
        graph.replace(
            y, ir.add(scores, graph.weight(weights["bias"])) if "bias" in weights else scores
        )


RULES = (embedding,)
