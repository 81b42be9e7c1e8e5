"""Calling one layer of a graph by itself, with the weights that it owns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import KerasFileError
from ..model import owners
from ..model.checkpoint import Checkpoint
from ..model.config import write_config
from ..model.graph import Component
from . import load, run, symbolic
from .build import deserialize, leaving_no_trace
from .keras_errors import innermost
from .keras_internals import import_keras
from .reference import Reference
from .screening import require_safe


class Described(NamedTuple):
    """A tensor of which only the shape and the dtype are known."""

    shape: tuple[int | None, ...] | None
    dtype: str


def _mapped(change: Any, nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _mapped(change, item) for key, item in nested.items()}
    return (
        [_mapped(change, item) for item in nested] if isinstance(nested, list) else change(nested)
    )


def _symbolic(item: Any) -> Any:
    if isinstance(item, Described):
        return symbolic.placeholder(item.shape, item.dtype)
    if isinstance(item, np.ndarray):
        return symbolic.placeholder(
            item.shape, "string" if item.dtype.hasobject else item.dtype.name
        )
    return item


def unbuilt(layer: Component, custom_objects: Mapping[str, Any]) -> Any:
    """The Keras layer for a component. Its first call builds it."""
    entry = write_config(layer)
    require_safe(entry, custom_objects)
    return deserialize(entry, dict(custom_objects))


def outputs_of(
    layer: Component, args: list[Any], kwargs: dict[str, Any], custom_objects: Mapping[str, Any]
) -> list[Any]:
    """Arrays for arrays, and symbolic tensors for `Described` ones."""
    keras = import_keras()
    has_values = any(isinstance(item, np.ndarray) for item in keras.tree.flatten(args))
    try:
        with leaving_no_trace() if has_values else symbolic.tracing():
            built = unbuilt(layer, custom_objects)
            outputs = built(*_mapped(_symbolic, args), **_mapped(_symbolic, kwargs))
            if not has_values:
                return list(keras.tree.flatten(outputs))
            tree = owners.tree_of(owners.place(layer))
            objects = {path: node for path, node in tree.walk() if node.is_object}
            load.load_into(Reference.of_model(built, custom_objects), Checkpoint(tree), objects)
            given = _mapped(
                lambda item: run.as_backend_tensor(item) if isinstance(item, np.ndarray) else item,
                [args, kwargs],
            )
            return run.arrays_in(built(*given[0], **given[1]))
    except KerasFileError:
        raise
    except Exception as error:  # A config can make Keras raise anything.
        raise KerasFileError(f"Keras cannot call {layer.name!r}: {innermost(error)}") from None
