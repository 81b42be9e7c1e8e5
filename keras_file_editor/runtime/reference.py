"""A model together with what has been worked out about it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..model.checkpoint import Document
from ..model.live import LiveModel
from .build import custom_classes_of
from .record import describe, serialize


class Reference:
    """A Keras model, described at one moment."""

    def __init__(
        self, model: Any, checkpoint: LiveModel, custom_objects: Mapping[str, Any]
    ) -> None:
        self.model, self.checkpoint, self.custom_objects = model, checkpoint, custom_objects

    @classmethod
    def of_model(cls, model: Any, custom_objects: Mapping[str, Any]) -> Reference:
        return cls(model, describe(model), {**custom_classes_of(model), **custom_objects})

    @functools.cached_property
    def documents(self) -> tuple[Document, Document] | None:
        """(config, metadata), or None if the model cannot give a config."""
        return serialize(self.model)
