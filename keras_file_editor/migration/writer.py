"""Which Keras wrote a file, and on which backend."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..model.checkpoint import Checkpoint


class Writer(NamedTuple):
    is_theano: bool = False
    is_standalone: bool = False  # Not the Keras inside TensorFlow, and not Keras 3.


def version_of(checkpoint: Checkpoint) -> tuple[int, ...] | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", checkpoint.keras_version or "")
    if found is None and checkpoint.is_flat:
        return (1, 0)  # Keras has written its version into these files since 2.0.
    if found is None and checkpoint.format == "tf_checkpoint":
        graph = checkpoint.details.get("object_graph") or ()
        if any("layer_with_weights-0" in item.children for item in graph):
            return (2, 15)  # Only Keras 2 lists its layers so; which release is not stored.
    return tuple(map(int, found.groups())) if found else None


def writer_of(checkpoint: Checkpoint) -> Writer:
    backend = checkpoint.metadata.value.get("backend") if checkpoint.metadata else None
    is_theano = backend == "theano"
    version = version_of(checkpoint) or (3,)
    if checkpoint.is_flat and version < (2,):
        # Keras 1 does not say, but only TensorFlow ends its names in `:0`.
        stored = [weight.stored_name or "" for weight in checkpoint.root.all_weights().values()]
        is_theano = not any(name.endswith(":0") for name in stored)
    # TensorFlow's own copy says `-tf` until it says 2.4.
    is_bundled = (checkpoint.keras_version or "").endswith("-tf") or version >= (2, 4)
    return Writer(is_theano, not is_bundled)
