"""Keras 1's weights: an array for each gate, and kernels with other axes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...base.errors import RepairError
from ...model.owned import OwnedWeight
from ...tensors import recipes

_KERAS1_ROLES = {
    **{"W": "kernel", "U": "recurrent_kernel", "b": "bias", "alphas": "alpha"},
    **{"running_mean": "moving_mean", "running_std": "moving_variance"},
}
_GATE_ORDER = "ifcozrh"  # An LSTM's four gates, and then a GRU's three.


def with_gates_joined(weights: list[OwnedWeight]) -> list[OwnedWeight]:
    """The weights under today's roles, with the arrays of a recurrent layer's gates joined.

    Keras 1 has an array for each gate, in another order than they are used in. An LSTM's `W_i`,
    `W_c`, `W_f` and `W_o` become one `kernel`, in the order i, f, c, o.
    """
    groups: dict[tuple[str, str], list[OwnedWeight]] = {}
    for weight in weights:
        role = str(weight.role)
        stem = role[0] if re.fullmatch(r"[WUb]_.", role) else role  # `W` for `W_i`.
        groups.setdefault((weight.scope, _KERAS1_ROLES.get(stem, stem)), []).append(weight)
    joined = []
    for (_, role), parts in groups.items():
        # The last letter of a role names its gate.
        first, *others = sorted(parts, key=lambda part: _GATE_ORDER.find(str(part.role)[-1]))
        if others:
            first = first.rewritten(lambda *gates: recipes.Concatenated(list(gates), -1), *others)
        joined.append(replace(first, role=role))
    return joined


def with_keras3_axes(
    kernel: OwnedWeight, bias: OwnedWeight | None, kind: str, options: Mapping[str, Any]
) -> OwnedWeight:
    """A Keras 1 convolution's kernel in Keras 3's shape: (*window, inputs, filters).

    Keras 1 gives a Conv1D's kernel a spare axis, and puts the filters first under Theano's
    ordering. Raises if the result does not fit the bias.
    """
    rank, shape = len(kernel.shape), kernel.shape
    axes = tuple(range(rank))
    has_spare_axis = kind == "Conv1D" and rank == 4
    if has_spare_axis and shape[-1] == 1 and bias and bias.shape != (1,):
        # Keras 1.0 has (filters, inputs, window, 1). The bias shows that the 1 is not the filters.
        axes, shape = (2, 1, 0, 3), shape[2::-1]
    elif has_spare_axis and shape[1] == 1:  # Later ones have (window, 1, inputs, filters).
        shape = (shape[0], *shape[2:])
    elif options.get("data_format") == "channels_first":  # It has (filters, inputs, *window).
        axes = (*axes[2:], 1, 0)
        shape = tuple(shape[axis] for axis in axes)
    if bias and bias.shape != shape[-1:]:
        raise RepairError(
            f"The Keras 1 kernel {kernel.scope!r} has the shape {kernel.shape}, which is Theano's "
            "ordering. Pass a model whose convolutions have data_format='channels_first'."
        )
    if shape == kernel.shape and axes == tuple(range(rank)):
        return kernel
    return kernel.rewritten(lambda of: recipes.rearranged(of, axes, shape))
