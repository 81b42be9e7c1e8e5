"""The order in which the rules run."""

from __future__ import annotations

from . import rules
from .ir import IrGraph
from .passes import indices, layout, reshapes, shortening, simplifying
from .patterns import (
    activations,
    attention,
    attention_masks,
    dense,
    embedding,
    normalization,
    recurrent,
    windows,
)

# For one operation, an earlier rule is tried first.
_PLAIN = (
    *simplifying.RULES,
    *indices.RULES,
    *layout.RULES,
    *reshapes.RULES,
    *dense.RULES,
    *embedding.RULES,
    *windows.RULES,
    *normalization.RULES,
    *activations.RULES,
)
# These would hide from the rules above what they look for.
_LAST = (
    normalization.folded_statistics,
    layout.at_the_input,
    windows.padding_as_a_setting,
    windows.pixels_moved_by_reshapes,
    simplifying.merge_rearrangements,
    attention_masks.hidden_rows_without_nan,
    *activations.LAST_RULES,
    *shortening.RULES,
)


def optimize(graph: IrGraph, *, finds_attention: bool, joins_separable: bool) -> None:
    """Simplifies the graph in place, and turns the patterns in it into layers."""
    rules.run(graph, [recurrent.last_step, *_PLAIN])
    has_recurrent_layers = recurrent.turn_into_layers(graph)
    if has_recurrent_layers:
        rules.run(graph, [recurrent.bidirectional, *_PLAIN])
    if finds_attention:  # By now each of its four Dense layers has its bias.
        rules.run(graph, [*attention.RULES, *_PLAIN])
    embedding.tie_output_layers(graph)
    rules.run(graph, [windows.zeros_before_a_maximum])
    rules.run(graph, _LAST)
    final_rules = [windows.global_pooling]
    if joins_separable:
        final_rules.append(windows.separable)
    rules.run(graph, final_rules)
    normalization.give_shared_layers_one_rank(graph)
