"""Whether a quantized tensor could leave its range, so that it has to be clipped."""

from __future__ import annotations

import math

from ....model.trace import Levels
from ..ir import IrValue

Range = tuple[float, float]
_OF_ACTIVATIONS: dict[str, Range] = {
    "softmax": (0, 1),
    "sigmoid": (0, 1),
    "tanh": (-1, 1),
    "relu6": (0, 6),
}
_WITHIN_THEIR_INPUTS = (
    *("reshape", "transpose", "getitem", "take", "pad", "concatenate"),
    *("pool", "upsample", "max", "mean"),
)
_MOST_STEPS_BACK = 20


def _range_of(value: IrValue, steps_back: int = 0) -> Range:
    """The value's (lowest, highest), as far as a clip or an activation before it tells."""
    if value.op == "clip":
        return value["x_min"], value["x_max"]
    if steps_back < _MOST_STEPS_BACK and value.op in _WITHIN_THEIR_INPUTS:
        # Of the other operations, only the first input has elements. A `take`'s second is indices.
        sources = value.inputs if value.op == "concatenate" else value.inputs[:1]
        lows, highs = zip(*(_range_of(source, steps_back + 1) for source in sources))
        return min(lows), max(highs)
    if value.weight:  # It was quantized itself, as the table of an Embedding is, and needs no clip.
        return 0, 0
    return _OF_ACTIVATIONS.get(value.op, (-math.inf, math.inf))


def could_leave(value: IrValue, levels: Levels) -> bool:
    """Whether the value could lie well outside the range that its quantized levels cover."""
    low, high = _range_of(value)
    # About one level beyond is no reason to clip: a softmax reaches 1, and its levels 255 / 256.
    slack = 1.5 * levels.step
    return low < levels.lowest - slack or high > levels.highest + slack
