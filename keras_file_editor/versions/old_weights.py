"""What the stored names of an old layer's weights say about them."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..formats.keras_files.legacy import role_of
from ..model import layer_facts
from ..tensors import recipes
from ..tensors.tensor import Shape

_KERAS1 = re.compile(
    r"(?:^|_)([WUb](?:_[ifcozrh])?|gamma|beta|running_mean|running_std|alphas"
    r"|depthwise_kernel|pointwise_kernel)(?::\d+)?$"
)


class OldWeight(NamedTuple):
    """A saved weight, or one made from several."""

    recipe: recipes.Recipe
    role: str
    scope: str  # What comes before the role in its stored name.
    shape: Shape


def of_stored(path: str, stored_name: str, shape: Shape, is_keras1: bool) -> OldWeight:
    """Split a stored name such as `dense/kernel:0`, or Keras 1's `dense_1_W`, into a scope and a
    role.
    """
    if is_keras1 and (found := _KERAS1.search(stored_name)):
        return OldWeight(recipes.Saved(path), found[1], stored_name[: found.start()], shape)
    return OldWeight(
        recipes.Saved(path), role_of(stored_name), stored_name.rpartition("/")[0], shape
    )


def class_from_roles(weights: list[OldWeight]) -> str:
    """The class that the weights' names give away, or ''."""
    shapes = {weight.role: weight.shape for weight in weights}
    if len(recurrent := shapes.get("recurrent_kernel", ())) == 2 and recurrent[0]:
        return layer_facts.cell_with(recurrent[1] // recurrent[0]) or ""
    if len(recurrent) > 2:
        return "ConvLSTMCell"
    if "depthwise_kernel" in shapes:
        family = "SeparableConv" if "pointwise_kernel" in shapes else "DepthwiseConv"
        return f"{family}{len(shapes['depthwise_kernel']) - 2}D"
    return "BatchNormalization" if "moving_mean" in shapes else ""
