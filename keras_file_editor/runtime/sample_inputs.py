"""Seeded inputs that suit a model: ids within the vocabulary, and padding where it has a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from .keras_internals import import_keras

_SAMPLES = 4
_FREE_LENGTH, _FREE_SIDE = 8, 64  # For axes that may have any size, in a sequence and in an image.


def graph_of(model: Any) -> Any:
    """The Functional model that a model is or runs, if there is one."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, import_keras().Function) else None


def _readers(tensor: Any) -> list[Any]:
    """The layers that an input reaches before any layer with weights has changed it."""
    found: dict[int, Any] = {}
    seen, pending = set(), [tensor._keras_history.operation]
    while pending:
        if id(source := pending.pop()) in seen:
            continue
        seen.add(id(source))
        for node in source._outbound_nodes:
            layer = node.operation
            if inner := graph_of(layer):
                pairs = zip(node.input_tensors, inner.inputs)
                pending += [
                    own._keras_history.operation
                    for given, own in pairs
                    if given._keras_history.operation is source
                ]
            elif getattr(layer, "weights", None) or hasattr(layer, "get_vocabulary"):
                found |= {id(each): each for each in layer._flatten_layers()}
            else:
                found[id(layer)] = layer
                pending.append(layer)
    return list(found.values())


def _draw(
    random: np.random.Generator,
    shape: Sequence[int | None],
    dtype: str,
    readers: list[Any],
    length: int,
) -> np.ndarray:
    layers = import_keras().layers
    free = _FREE_SIDE if len(shape) > 3 else length
    size = (shape[0] or _SAMPLES, *(axis or free for axis in shape[1:])) if shape else ()
    lookups = [
        each
        for each in readers
        if hasattr(each, "get_vocabulary") and not getattr(each, "invert", False)
    ]
    tables = [each.input_dim for each in readers if isinstance(each, layers.Embedding)]
    scales = [abs(np.max(each.scale)) for each in readers if isinstance(each, layers.Rescaling)]
    padding = [each.mask_value for each in readers if isinstance(each, layers.Masking)]
    if lookups:
        words = lookups[0].get_vocabulary(include_special_tokens=False)[:1000]
        values = random.choice(words or [""], size)
        if isinstance(lookups[0], layers.TextVectorization):
            values = np.char.add(np.char.add(values, " "), random.choice(words or [""], size))
        return values
    if tables:
        values = random.integers(0, min(tables), size)
        padding += [0 for each in readers if getattr(each, "mask_zero", False)]
    elif dtype == "string":
        return random.choice(list("abcdefgh"), size)
    elif dtype == "uint8" or any(scale < 0.1 for scale in scales):  # Pixels.
        values = random.integers(0, 256, size)
    elif "float" in dtype:
        values = random.normal(size=size)
    else:  # Whole numbers that index no table are most often a mask.
        values, padding = np.ones(size), [0]
    if padding and len(size) > 1 and size[1] > 1:
        values[-1, -max(1, size[1] // 3) :] = padding[0]
    return values.astype("float32" if dtype == "bfloat16" else dtype)


def sample_inputs(model: Any) -> Any:
    """One batch, in the structure that the model takes."""
    keras, random = import_keras(), np.random.default_rng(0)
    # A table of positions limits how long a sequence can be.
    limits = (getattr(layer, "sequence_length", None) for layer in model._flatten_layers())
    length = min([_FREE_LENGTH, *(limit for limit in limits if isinstance(limit, int))])
    if graph := graph_of(model):
        return keras.tree.map_structure(
            lambda x: _draw(random, x.shape, x.dtype, _readers(x), length), graph.input
        )
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) != 1:
        raise KerasFileError(
            f"The model {model.name!r} does not say what its inputs are. Pass `inputs` "
            "(`--inputs` on the command line)."
        )
    # A subclassed model records no dtypes, so its first layer has to tell.
    first = [layer for layer in model._flatten_layers() if not layer._layers][:1]
    dtype = "int32" if first and isinstance(first[0], keras.layers.Embedding) else "float32"
    return keras.tree.map_shape_structure(
        lambda shape: _draw(random, (None, *shape[1:]), dtype, first, length), shapes[0]
    )
