"""The recurrent layers that a loop may be, in a graph for which Keras recorded no layers.

These are only candidates. `sublayers.py` takes one if it gives the loop's own values.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component, built_in
from ...model.owned import OwnedWeight
from ...model.trace import Port, TracedWeight
from .regions import Region

_ACTIVATIONS = ("tanh", "relu", "sigmoid", "linear")


def has_one_loop(region: Region) -> bool:
    return sum(op.type in ("While", "StatelessWhile") for op in region.ops) == 1


def _roles(weights: list[TracedWeight]) -> Iterator[dict[str, TracedWeight]]:
    """Each way to take these for a kernel, a recurrent kernel and perhaps a bias."""
    for ordered in itertools.permutations(weights) if len(weights) in (2, 3) else ():
        kernel, recurrent, *bias = (weight.tensor.shape for weight in ordered)
        if len(kernel) != 2 or len(recurrent) != 2 or not recurrent[0]:
            continue
        width = recurrent[1]
        if kernel[1] == width and bias in ([], [(width,)], [(2, width)]):
            yield dict(zip(("kernel", "recurrent_kernel", "bias"), ordered))


def candidates(region: Region, exits: list[Port], is_masked: bool) -> Iterator[Component]:
    weights = [port.op.weight for port in region.sources if port.op.weight]
    ranks = [len(port.shape or ()) for port in exits]
    for activation, roles in itertools.product(_ACTIVATIONS, list(_roles(weights))):
        units, width = roles["recurrent_kernel"].tensor.shape
        cell = layer_facts.cell_with(width // units) if width % units == 0 else None
        options = [{"reset_after": True}, {"reset_after": False}] if cell == "GRUCell" else [{}]
        zeros = [False, True] if is_masked and 3 in ranks else [False]
        for option, gives_zeros in itertools.product(options, zeros) if cell else ():
            layer = built_in(
                str(cell).removesuffix("Cell"),
                name=region.name,
                trainable=roles["kernel"].trains,
                units=units,
                activation=activation,
                use_bias="bias" in roles,
                return_sequences=3 in ranks,
                return_state=len(exits) > 1,
                go_backwards=any(op.type == "ReverseV2" for op in region.ops),
                zero_output_for_mask=gives_zeros,
            )
            layer.settings |= option
            owned = [OwnedWeight(w.recipe, w.tensor, role) for role, w in roles.items()]
            layer.set_weights(owned, "cell")
            yield layer
