"""Who wrote a file. It is worked out on opening, and no other code reads version strings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

Version = tuple[int, ...]


class Layout(Enum):
    """How the weights are arranged."""

    KERAS3 = "a tree of objects, each with numbered weights"
    OLD_KEYS = "that tree under the keys of Keras 2.13, or of Keras 2 on Windows"
    FLAT = "a legacy file's list of layers, each with a flat list of named weights"
    TENSORFLOW = "the variables of a TensorFlow checkpoint"
    EXPORT = "the constants of a model for another runtime"


def parse_version(text: str) -> Version | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", text)
    return tuple(map(int, found.groups())) if found else None


class Reader(NamedTuple):
    """The Keras that is to load a file. TensorFlow.js has about the layers of Keras 2.2."""

    version: Version
    is_javascript: bool = False

    def is_before(self, *version: int) -> bool:
        return self.version < version

    @property
    def number(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return "TensorFlow.js" if self.is_javascript else f"Keras {self.number}"


JAVASCRIPT = Reader((2, 2), is_javascript=True)


@dataclass(frozen=True)
class Provenance:
    """
    An unknown version is neither before nor at least any other. So no rule for an old version
    touches the file, and nothing that only holds for a new one is taken for granted.

    Attributes:
        version: The Keras version as (major, minor), or None if it is unknown.
        stated_version: The same in the file's own words, if it has any.
        backend: The backend's name, or None if it is unknown.
        stores_names: Whether each layer's name is known. Weights files have them from Keras 3.6.
        hides_bfloat16: Whether it has bfloat16 weights without the mark that Keras 3 needs.
        has_old_config: Whether an edit of the model has put an old file's weights into Keras 3's
            layout, while its config still waits for a repair.
    """

    layout: Layout = Layout.KERAS3
    version: Version | None = None
    stated_version: str | None = None
    backend: str | None = None
    stores_names: bool = True
    hides_bfloat16: bool = False
    has_old_config: bool = False

    def is_before(self, *version: int) -> bool:
        return self.version is not None and self.version < version

    def is_at_least(self, *version: int) -> bool:
        return self.version is not None and self.version >= version

    @property
    def is_old(self) -> bool:
        """Whether the file needs an upgrade, of its layout or of what its config means."""
        has_old_layout = self.layout not in (Layout.KERAS3, Layout.EXPORT)
        return has_old_layout or self.has_old_config or self.is_before(3)

    @property
    def is_read_only(self) -> bool:
        return self.layout in (Layout.TENSORFLOW, Layout.EXPORT)

    @property
    def is_theano(self) -> bool:
        """A repaired file still names its first backend, but no longer follows its conventions."""
        return self.backend == "theano" and self.is_before(3)

    @property
    def is_from_javascript(self) -> bool:
        """Whether TensorFlow.js saved it, as against its converter, which names the Keras."""
        return (self.stated_version or "").startswith("tfjs")

    @property
    def is_standalone(self) -> bool:
        """Whether it is the old `keras` package. Before 2.4, tf.keras versions end in `-tf`."""
        return self.is_before(2, 4) and not (self.stated_version or "").endswith("-tf")

    def with_metadata(self, metadata: Mapping[str, Any]) -> Provenance:
        """What the metadata states outranks what was inferred."""
        stated = metadata.get("keras_version")
        stated = None if stated is None else str(stated)
        return replace(
            self,
            version=parse_version(stated or "") or self.version,
            stated_version=stated,
            backend=metadata.get("backend") or self.backend,
        )
