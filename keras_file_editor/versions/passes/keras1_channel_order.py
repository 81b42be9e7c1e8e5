"""Some Keras 1 layers did not save where the channels are, so the model's others must say."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass, refusal

_ORDERED = re.compile(r"(ZeroPadding|UpSampling|Cropping)[23]D")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give padding, cropping and upsampling layers the `dim_ordering` that the model's other layers
    agree on.
    """
    inside = list(layer.walk()) if layer.graph else []
    said = {each.settings.get("dim_ordering") for each in inside} - {None}
    for each in inside:
        if (
            not _ORDERED.fullmatch(each.class_name)
            or each.settings.keys() & {"dim_ordering", "data_format"}
            or each.is_replaced
        ):
            continue
        if len(said) != 1:
            yield refusal(f"Its layer {each.name!r} does not say where the channels are.")
            continue
        (each.settings["dim_ordering"],) = said
        if said == {"th"}:
            yield Note("Padding, cropping and upsampling had the channels first.", "silent")


PASS = Pass("keras1_ordering", _rewrite, changed_in=(2,))
