"""A model's inputs, and the layers that read each one before any weights have changed it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..base.errors import KerasFileError
from .keras_internals import graph_of, import_keras


class ModelInput(NamedTuple):
    """`readers` are the layers and operations that say which values the input may have."""

    shape: tuple[int | None, ...]
    dtype: str
    readers: list[Any]

    def readers_of_class(self, *class_names: str) -> list[Any]:
        layers = import_keras().layers
        classes = tuple(getattr(layers, name) for name in class_names)
        return [reader for reader in self.readers if isinstance(reader, classes)]


def _encodes_its_input(layer: Any) -> bool:
    layers = import_keras().layers
    encoders = (layers.Discretization, layers.Hashing, layers.HashedCrossing)
    return isinstance(layer, encoders) or hasattr(layer, "get_vocabulary")


def _readers(tensor: Any) -> list[Any]:
    found: dict[int, Any] = {}
    seen, pending = set(), [tensor._keras_history.operation]
    while pending:
        source = pending.pop()
        if id(source) in seen:
            continue
        seen.add(id(source))
        for node in source._outbound_nodes:
            layer = node.operation
            if type(layer).__name__ in ("ZerosLike", "OnesLike"):
                continue  # What comes after these gets only the input's shape.
            if inner := graph_of(layer):
                for given, own in zip(node.input_tensors, inner.inputs):
                    if given._keras_history.operation is source:
                        pending.append(own._keras_history.operation)
                if not layer.weights:  # It only prepares the input for the layers after it.
                    pending.append(layer)
            elif getattr(layer, "weights", None) or _encodes_its_input(layer):
                found |= {id(each): each for each in layer._flatten_layers()}
            else:
                found[id(layer)] = layer
                pending.append(layer)
    return list(found.values())


def _inputs_of_subclassed_model(model: Any) -> Any:
    """It records its input's shape but no dtype, so its first layer has to tell."""
    keras = import_keras()
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) != 1:
        raise KerasFileError(
            f"The model {model.name!r} does not say what its inputs are. Pass `inputs` "
            "(`--inputs` on the command line)."
        )
    layers = [layer for layer in model._flatten_layers() if not layer._layers]
    readers, dtype = layers[:1], "float32"
    if layers and isinstance(layers[0], keras.layers.Embedding):
        readers = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        dtype = "int32"
    found = []

    def add(shape: Any) -> int:
        found.append(ModelInput((None, *shape[1:]), dtype, readers))
        return 0

    return keras.tree.map_shape_structure(add, shapes[0]), found


def inputs_of(model: Any) -> tuple[Any, list[ModelInput]]:
    """(the structure that the model takes, its inputs in the order of that structure)"""
    if (graph := graph_of(model)) is None:
        return _inputs_of_subclassed_model(model)
    tensors = import_keras().tree.flatten(graph.input)
    return graph.input, [ModelInput(tuple(x.shape), x.dtype, _readers(x)) for x in tensors]
