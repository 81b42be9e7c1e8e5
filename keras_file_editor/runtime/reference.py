"""A model together with what has been worked out about it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..model import preset
from ..model.checkpoint import Checkpoint, Document
from ..model.graph import Component
from ..model.live import LiveModel, live
from . import keras_hub
from .build import custom_classes_of
from .record import describe, saveables, serialize


class Reference:
    """A Keras model, described at one moment.

    Attributes:
        as_preset: Whether it is a KerasHub task that is described as a preset stores it.
        source: The file that it was built from, if it was.
        architecture_file: What that file holds, if it has no weights.
        notes: What had to be left out of that architecture.
    """

    def __init__(
        self,
        model: Any,
        checkpoint: LiveModel,
        custom_objects: Mapping[str, Any],
        *,
        as_preset: bool = False,
    ) -> None:
        self.model, self.checkpoint, self.custom_objects = model, checkpoint, custom_objects
        self.as_preset = as_preset
        self.source: str | None = None
        self.architecture_file: Checkpoint | None = None
        self.notes: list[str] = []

    @classmethod
    def of_model(
        cls, model: Any, custom_objects: Mapping[str, Any], saved: Checkpoint | None = None
    ) -> Reference:
        """The model as it would load `saved`."""
        as_preset = saved is not None and saved.task_config is not None and keras_hub.is_task(model)
        described = describe(model, as_preset=as_preset)
        if saved is not None and preset.is_adapter(saved) and keras_hub.takes_adapters(model):
            described = keras_hub.describe_adapter(model, saved)
        return cls(
            model, described, {**custom_classes_of(model), **custom_objects}, as_preset=as_preset
        )

    @functools.cached_property
    def documents(self) -> tuple[Document, Document] | None:
        """(config, metadata), or None if the model cannot give a config."""
        if preset.is_adapter(self.checkpoint):
            return None
        return serialize(self.model.backbone if self.as_preset else self.model)

    @property
    def architecture(self) -> Component | None:
        return self.documents[0].model if self.documents else None

    @property
    def has_masks(self) -> bool:
        layers = (live(node) for _, node in self.checkpoint.root.walk())
        return any(layer.base == "Masking" or layer.options.get("mask_zero") for layer in layers)

    @functools.cached_property
    def task_config(self) -> Document | None:
        found = serialize(self.model) if self.as_preset else None
        # KerasHub leaves these two out of a preset.
        kept = found and {
            k: v for k, v in found[0].value.items() if k not in ("compile_config", "build_config")
        }
        return Document.of(kept) if kept else None

    @functools.cached_property
    def objects(self) -> dict[str, Any]:
        """The model's own layers and optimizers, by path."""
        return saveables(self.model, as_preset=self.as_preset)
