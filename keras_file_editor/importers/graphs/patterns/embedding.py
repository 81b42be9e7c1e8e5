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
    """`take(table, ids, axis=0)` becomes an Embedding, if the table is a weight."""
    table, ids = y.inputs
    require(table.rank == 2 and y["axis"] == 0, "it does not take rows of a matrix")
    weight = require(y.graph.as_weight(table), "the table is computed")
    rows, width = table.shape
    spec = ir.LayerSpec(
        "Embedding", {"input_dim": rows, "output_dim": width}, {"embeddings": weight}
    )
    return ir.layer("embedding", spec, [ids], y.shape, y.dtype)


def _tie(dense: IrValue, lookups: list[IrValue]) -> None:
    """Turns the lookups and the Dense, in place, into calls of one ReversibleEmbedding.

    The lookups all read one table. The layer has no bias, so the Dense's is added after it.
    """
    graph, weights = dense.graph, dense["layer"].weights
    spec = replace(lookups[0]["layer"], class_name="ReversibleEmbedding")
    for lookup in lookups:
        lookup.node.attributes["layer"] = spec
    graph.site = dense.node.site  # The new nodes lie in the nested model that the Dense did.
    backwards = replace(spec, keywords={"reverse": True})
    scores = ir.layer("reversed", backwards, dense.inputs, dense.shape)
    if "bias" in weights:
        scores = ir.add(scores, graph.weight(weights["bias"]))
    graph.replace(dense, scores)


def tie_output_layers(graph: IrGraph) -> None:
    """Joins each Dense whose kernel is an Embedding's transposed table with that Embedding.

    A language model scores each word by its row of the embedding. One layer then does both, if the
    installed Keras has it.
    """
    if not built_ins.module_of("ReversibleEmbedding"):
        return
    nodes = graph.recount_uses()
    lookups_by_table: dict[str, list[IrValue]] = {}
    for y in (node.outputs[0] for node in nodes if node.op == "embedding"):
        lookups_by_table.setdefault(y["layer"].weights["embeddings"].path, []).append(y)
    for y in (node.outputs[0] for node in nodes if node.op == "dense"):
        kernel = y["layer"].weights["kernel"]
        if lookups := lookups_by_table.get(kernel.path):
            table = lookups[0]["layer"].weights["embeddings"]  # They all read this one.
            if kernel.recipe == recipes.Transposed(table.recipe, (1, 0)):
                _tie(y, lookups)


RULES = (embedding,)
