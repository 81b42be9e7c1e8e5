"""Keras 2's `Policy` class is gone."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    policy = layer.settings.get("dtype")
    if isinstance(policy, Component) and policy.class_name in ("Policy", "PolicyV1"):
        layer.settings["dtype"] = policy.name
        yield Note("Keras 2's Policy class is gone; its name says the same.")


PASS = Pass("dtype_policy", _rewrite)
