"""Modules that are imported on first use, since a summary or a save needs few of them."""

import importlib
from typing import Any


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)
