"""Some Keras 1 layers did not save where the channels are, so the model's others must say."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass, refusal

_ORDERED = re.compile(r"(ZeroPadding|UpSampling|Cropping)[23]D")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give padding, cropping and upsampling layers the `dim_ordering` of the model's other layers.

    If those do not agree on one, such a layer is refused.
    """
    inside = list(layer.walk()) if layer.graph else []
    orderings = {member.settings.get("dim_ordering") for member in inside} - {None}
    for member in inside:
        if (
            not _ORDERED.fullmatch(member.class_name)
            or member.settings.keys() & {"dim_ordering", "data_format"}
            or member.is_replaced
        ):
            continue
        if len(orderings) != 1:
            yield refusal(f"Its layer {member.name!r} does not say where the channels are.")
            continue
        (member.settings["dim_ordering"],) = orderings
        if orderings == {"th"}:  # Theano's ordering. The other, "tf", is today's default.
            yield Note("Padding, cropping and upsampling had the channels first.", "silent")


PASS = Pass("keras1_ordering", _rewrite, changed_in=(2,))
