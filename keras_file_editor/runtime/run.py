"""Running a model and keeping what goes into and comes out of one layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..base.errors import KerasFileError
from .keras_internals import import_keras, to_numpy


def _inputs(model: Any, feed: Any) -> Any:
    keras = import_keras()
    graph = getattr(model, "_functional", None) or model
    names = [tensor.name for tensor in getattr(graph, "inputs", None) or ()]
    if not names:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, feed)
    if not isinstance(feed, Mapping):
        feed = (
            dict(zip(names, feed))
            if len(names) > 1 and isinstance(feed, list | tuple)
            else {names[0]: feed}
        )
    if missing := [name for name in names if name not in feed]:
        raise KerasFileError(f"The model needs a feed for {', '.join(map(repr, missing))}.")
    return keras.tree.pack_sequence_as(
        graph.input, [keras.ops.convert_to_tensor(feed[name]) for name in names]
    )


def layer_values(model: Any, layer: Any, feed: Any) -> dict[str, Any]:
    """The model is ours to change. A layer that is called twice gives the tensors of both calls."""
    keras, call = import_keras(), layer.call
    seen: dict[str, list[Any]] = {"input": [], "output": []}

    @functools.wraps(call)
    def recording(*arguments: Any, **keywords: Any) -> Any:
        result = call(*arguments, **keywords)
        for side, values in ("input", (arguments, keywords)), ("output", result):
            seen[side] += [
                to_numpy(v) for v in keras.tree.flatten(values) if keras.ops.is_tensor(v)
            ]
        return result

    inputs = _inputs(model, feed)
    object.__setattr__(layer, "call", recording)
    try:
        model(inputs, training=False)
    except Exception as error:  # Each backend has errors of its own.
        raise KerasFileError(f"The model cannot run on this feed: {str(error)[-400:]}") from None
    if not seen["output"]:
        raise KerasFileError(f"The model never calls {layer.name!r}. Name a layer that computes.")
    return {
        f"{layer.name}/{side}_{i}": v for side, values in seen.items() for i, v in enumerate(values)
    }
