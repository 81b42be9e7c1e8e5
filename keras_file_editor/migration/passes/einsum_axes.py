"""For `...a,ab->...b`, Keras 3 declares the axes behind the dots in reverse order.

It computes the right values, but the layers after it are built for the wrong shape.
"""

from __future__ import annotations

import string
from collections.abc import Iterator

from ...model.graph import Component
from ...runtime.build import UnbuildableError
from ..interface import Migration, Note, Pass, per_axis


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    equation = layer.settings.get("equation", "")
    if layer.class_name != "EinsumDense" or not equation.startswith("...") or len(layer.calls) != 1:
        return
    try:
        shape = migration.rewriter.describe(layer.calls[0].inputs[0])["shape"]
    except UnbuildableError:  # A function comes before it, and is yet to be translated.
        return
    hidden = shape[1 : -len(equation.partition(",")[0].removeprefix("..."))]
    if hidden == hidden[::-1]:
        return
    unused = [letter for letter in string.ascii_lowercase if letter not in equation]
    layer.settings["equation"] = equation.replace("...", "".join(unused[: len(hidden) + 1]))
    layer.settings["output_shape"] = [*hidden, *per_axis(layer.settings["output_shape"], 1)]
    yield Note("Keras 3 misjudges the axes behind an EinsumDense's dots, so they get letters.")


PASS = Pass("einsum_axes", _rewrite, changed_in=(3,))
