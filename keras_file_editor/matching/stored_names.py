"""Pairing the layers inside a custom layer by the names that an old file stores with its weights.

A legacy file lists such a layer's weights flat, but under names such as
`tcn/residual_block_0/conv1D_0/kernel:0`. The model's layers have the same chain of names if it
runs the same code.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..base import names
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Node, class_of

Chain = tuple[str, ...]  # The names from a top-level layer down to one that has weights.


def _chains_in_model(root: Node) -> dict[Chain, list[str]]:
    """{chain: the paths of the layers that the names in it belong to}"""
    found = {}
    for path, node in root.walk():
        named = [above for above in names.ancestors(path) if root[above].name]
        if node.weights and len(named) > 1:
            found[tuple(str(root[above].name) for above in named)] = named
    return found


def _differs_only_by_a_counter(
    chain: Chain, paths: list[str], root: Node, chains: list[Chain]
) -> bool:
    """Whether only an automatic number, as in `dense_7`, tells this layer from a sibling.

    Such numbers depend on what else the script had built, so they are no evidence.
    """
    for level, (name, path) in enumerate(zip(chain, paths)):
        stem = names.split_counter(name)[0]
        siblings = {
            other[level] for other in chains if other[level:] and other[:level] == chain[:level]
        }
        alike = [other for other in siblings if names.split_counter(other)[0] == stem]
        # Keras writes its names in lower case, and gives its first layer no number.
        is_chosen = name != name.lower() or any(re.search(r"_0+$", other) for other in alike)
        if len(alike) > 1 and not is_chosen and is_automatic(name, class_of(path, root[path])):
            return True
    return False


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return sorted(weight.tensor.shape for weight in node.weights.values())


def pair_by_stored_names(scopes: Mapping[str, str], saved: Node, model: Node) -> dict[str, str]:
    """{saved path: model path}, for the top-level layers whose sublayers all agree in both.

    `scopes` gives, for each saved layer, its weights' stored name without the last part.
    """
    by_top: dict[str, dict[Chain, list[str]]] = {}
    for path, scope in scopes.items():
        chain = tuple(scope.split("/"))
        by_top.setdefault(chain[0], {}).setdefault(chain, []).append(path)
    in_model = _chains_in_model(model)
    model_by_top: dict[str, list[Chain]] = {}
    for chain in in_model:
        model_by_top.setdefault(chain[0], []).append(chain)

    pairs = {}
    for top, stored in by_top.items():
        chains = model_by_top.get(top, [])
        if stored.keys() != {*chains} or any(len(paths) > 1 for paths in stored.values()):
            continue
        if any(_shapes(saved[stored[c][0]]) != _shapes(model[in_model[c][-1]]) for c in chains):
            continue
        for chain in chains:
            if not _differs_only_by_a_counter(chain, in_model[chain], model, chains):
                pairs[stored[chain][0]] = in_model[chain][-1]
    return pairs
