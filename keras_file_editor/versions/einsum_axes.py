"""For `...a,ab->...b`, Keras 3 declares the axes behind the dots in reverse order.

It computes the right values, but the layers after it are built for the wrong shape.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

from ..model.graph import Component
from .interface import Note, refusal
from .pass_tools import per_axis


def starts_with_dots(layer: Component) -> bool:
    equation = layer.settings.get("equation")
    return layer.class_name == "EinsumDense" and str(equation).startswith("...")


def spell_out(layer: Component, input_shape: Sequence[int | None]) -> Note | None:
    """Replace the `...` in the layer's equation by letters, if Keras 3 would misjudge its shape.

    For an input of the shape (None, 5, 7, 8), `...a,ab->...b` becomes `cdea,ab->cdeb`. Returns None
    if the sizes behind the dots read the same in reverse, because nothing then has to change.
    """
    equation = layer.settings["equation"]
    input_letters = equation.partition(",")[0].removeprefix("...")
    hidden = input_shape[1 : -len(input_letters)]  # The sizes behind the dots, but for the batch.
    if hidden == hidden[::-1]:
        return None
    why = f"Keras 3 misjudges the axes behind the dots of the EinsumDense {layer.name!r}"
    # Letters fix the sizes of one call, and another call may have other sizes.
    if len(layer.calls) > 1:
        return refusal(f"{why}, which is called more than once.")
    unused = [letter for letter in string.ascii_lowercase if letter not in equation]
    new_letters = "".join(unused[: len(hidden) + 1])  # One more, for the batch.
    layer.settings["equation"] = equation.replace("...", new_letters)
    layer.settings["output_shape"] = [*hidden, *per_axis(layer.settings["output_shape"], 1)]
    return Note(f"{why}, so they get letters.")
