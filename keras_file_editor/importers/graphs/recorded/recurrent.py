"""The recurrent layers that a loop may be, in a graph for which Keras recorded no layers.

These are only candidates. `sublayers.py` takes one if it gives the loop's own values.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....model import layer_facts
from ....model.graph import Component, built_in
from ....model.owned import OwnedWeight
from ....model.trace import Port, TracedWeight
from ....tensors import recipes
from ....tensors.tensor import ArrayTensor
from .regions import Region

_ACTIVATIONS = ("tanh", "relu", "sigmoid", "linear", "softsign", "elu")
_LOOPS = ("While", "StatelessWhile")
_HARD_SIGMOID_FACTOR = 1.2


def has_one_loop(region: Region) -> bool:
    return sum(op.type in _LOOPS for op in region.ops) == 1


def _roles(weights: list[TracedWeight]) -> Iterator[dict[str, TracedWeight]]:
    """Each way to take these for a kernel, a recurrent kernel and perhaps a bias."""
    for ordered in itertools.permutations(weights) if len(weights) in (2, 3) else ():
        kernel, recurrent, *bias = (weight.tensor.shape for weight in ordered)
        if len(kernel) != 2 or len(recurrent) != 2 or not recurrent[0]:
            continue
        width = recurrent[1]
        if kernel[1] == width and bias in ([], [(width,)], [(2, width)]):
            yield dict(zip(("kernel", "recurrent_kernel", "bias"), ordered))


def _with_steeper_gates(weight: OwnedWeight, cell: str) -> OwnedWeight:
    """Keras 2's `hard_sigmoid` of x is Keras 3's of 1.2 x."""
    gates = layer_facts.of(cell).gates
    factors = [_HARD_SIGMOID_FACTOR if gate == "recurrent_activation" else 1 for gate in gates]
    columns = np.repeat(factors, weight.tensor.shape[-1] // len(gates)).astype("float32")
    return weight.rewritten(
        lambda saved: recipes.Calculated("*", saved, recipes.Value(ArrayTensor(columns)))
    )


def _options(
    cell: str, roles: dict[str, TracedWeight], is_masked: bool
) -> Iterator[dict[str, Any]]:
    """The settings that neither the weights nor the shapes show, the usual values first."""
    choices: dict[str, Sequence[Any]] = {}
    if cell != "SimpleRNNCell":
        choices["recurrent_activation"] = ("sigmoid", "hard_sigmoid")
    choices["activation"] = _ACTIVATIONS
    choices["zero_output_for_mask"] = (False, True) if is_masked else (False,)
    if cell == "GRUCell":
        has_bias = "bias" in roles
        choices["reset_after"] = (roles["bias"].tensor.ndim == 2,) if has_bias else (True, False)
    return (dict(zip(choices, values)) for values in itertools.product(*choices.values()))


def candidates(region: Region, exits: list[Port], is_masked: bool) -> Iterator[Component]:
    weights = [port.op.weight for port in region.sources if port.op.weight]
    gives_sequence = any(len(port.shape or ()) == 3 for port in exits)
    # A state comes straight out of the loop, while the output is cut from the list of all steps.
    gives_state = len(exits) > 1 or any(port.op.type in _LOOPS for port in exits)
    for roles in _roles(weights):
        units, width = roles["recurrent_kernel"].tensor.shape
        cell = layer_facts.cell_with(width // units) if width % units == 0 else None
        for options in _options(cell, roles, is_masked) if cell else ():
            layer = built_in(
                str(cell).removesuffix("Cell"),
                name=region.name,
                trainable=roles["kernel"].trains,
                units=units,
                use_bias="bias" in roles,
                return_sequences=gives_sequence,
                return_state=gives_state,
                go_backwards=any(op.type == "ReverseV2" for op in region.ops),
            )
            layer.settings |= options
            owned = [OwnedWeight(w.recipe, w.tensor, role) for role, w in roles.items()]
            if options.get("recurrent_activation") == "hard_sigmoid":
                owned = [_with_steeper_gates(weight, str(cell)) for weight in owned]
            layer.set_weights(owned, "cell")
            yield layer
