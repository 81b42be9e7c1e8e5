"""KerasHub's ViT preprocessor had `norm_mean` and `norm_std` up to 0.21.

It computed `(x * scale + offset - mean) / std`, which a later one does with `scale` and `offset`.
"""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator

import numpy as np

from ...model.graph import Component
from ...model.provenance import parse_version
from ..interface import Migration, Note, Pass


def _hub_takes_old_settings() -> bool:
    """Whether the installed KerasHub is 0.21 or older, and so still takes `norm_mean`."""
    try:
        version = parse_version(importlib.metadata.version("keras-hub"))
    except importlib.metadata.PackageNotFoundError:
        return False
    return version is not None and version[:2] <= (0, 21)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    settings = layer.settings
    if not layer.class_name.endswith("ViTImageConverter") or "norm_mean" not in settings:
        return
    if _hub_takes_old_settings():
        return
    mean, deviation = settings.pop("norm_mean") or 0, settings.pop("norm_std", None) or 1
    scale = 1 if settings.get("scale") is None else settings["scale"]
    settings["scale"] = np.divide(scale, deviation).tolist()
    centred_offset = np.subtract(settings.get("offset") or 0, mean)
    settings["offset"] = np.divide(centred_offset, deviation).tolist()
    yield Note(
        "KerasHub's ViT preprocessor has its mean and deviation in `scale` and `offset` now."
    )


PASS = Pass("vit_preprocessor", _rewrite)
