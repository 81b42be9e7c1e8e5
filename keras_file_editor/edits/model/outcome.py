"""What an edit of the model says about the change that it has made."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...model.graph import Component
from ...runtime.shapes import Shapes
from ..steps import Loss
from .new_channels import ChangedAxis

SAME = "the predictions stay the same"
CHANGED = "the predictions change"


@dataclass
class Outcome:
    """
    Attributes:
        effect: What happens to the predictions, in words.
        changed: The layers that are new or have other settings. Their weights are checked closely.
        new: Those whose weights may start from their initializers without the user's consent.
        notes: What else the user must know. Each becomes a warning.
        outputs_kept: For each output, the place of the old one whose loss it takes, if any. None
            means that each output is still in its place.
        frees_axes: Whether a nested model's fixed input sizes follow where an axis is now free.
        casts_weights: Whether the changed layers' weights get the dtype that those now have.
        keeps_shapes: Whether every layer is known to get the input that it got before.
        keeps_activations: Whether each output is still what it was: logits or probabilities.
        loss: What the edit itself has done to the weights.
        fill: What a kernel gets where a resize has added entries. None stands for initial values.
        shapes_before: The model's shapes before its input got another size.
        grown_inputs: For each input that has more channels, their axis.
        greyed_inputs: The same for each that had three channels, and has one.
        only_adds_channels: Whether `grown_inputs` is all that has changed about the inputs' sizes.
    """

    effect: str
    changed: set[Component] = field(default_factory=set)
    new: set[Component] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    outputs_kept: list[int | None] | None = None
    frees_axes: bool = False
    casts_weights: bool = False
    keeps_shapes: bool = False
    keeps_activations: bool = False
    loss: Loss | None = None
    fill: float | None = None
    shapes_before: Shapes | None = None
    grown_inputs: dict[str, ChangedAxis] = field(default_factory=dict)
    greyed_inputs: dict[str, ChangedAxis] = field(default_factory=dict)
    only_adds_channels: bool = True
