"""What the stored names of an old layer's weights say about them."""

from __future__ import annotations

import re

from ..formats.keras_files.legacy import role_of
from ..model import layer_facts
from ..model.owned import OwnedWeight
from ..tensors import recipes
from ..tensors.tensor import Tensor

_KERAS1 = re.compile(
    r"(?:^|_)([WUb](?:_[ifcozrh])?|gamma|beta|running_mean|running_std|alphas"
    r"|depthwise_kernel|pointwise_kernel)(?::\d+)?$"
)


def of_stored(path: str, stored_name: str, tensor: Tensor, is_keras1: bool) -> OwnedWeight:
    """The weight at `path`, with the scope and the role that its stored name gives.

    `dense/kernel:0` has the scope `dense` and the role `kernel`. Keras 1's `dense_1_W` has the
    scope `dense_1` and the role `W`.
    """
    role, scope = role_of(stored_name), stored_name.rpartition("/")[0]
    if is_keras1 and (match := _KERAS1.search(stored_name)):
        role, scope = match[1], stored_name[: match.start()]
    return OwnedWeight(recipes.Saved(path), tensor, role, scope=scope)


def class_from_roles(weights: list[OwnedWeight]) -> str:
    """The layer class that the weights' roles and shapes show, or '' if they show none."""
    shapes = {weight.role: weight.shape for weight in weights}
    recurrent = shapes.get("recurrent_kernel", ())
    if len(recurrent) == 2 and recurrent[0]:
        gate_count = recurrent[1] // recurrent[0]  # The shape is (units, gates * units).
        return layer_facts.cell_with(gate_count) or ""
    if len(recurrent) > 2:  # It has the axes of a window too.
        return "ConvLSTMCell"
    if "depthwise_kernel" in shapes:
        family = "SeparableConv" if "pointwise_kernel" in shapes else "DepthwiseConv"
        rank = len(shapes["depthwise_kernel"]) - 2  # The shape is (*window, inputs, multiplier).
        return f"{family}{rank}D"
    return "BatchNormalization" if "moving_mean" in shapes else ""
