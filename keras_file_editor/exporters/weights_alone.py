"""Weights for a model that the user's own code builds under another Keras.

No layer can be added or changed, so only what the weights can make up for is mended.
"""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import RepairError
from ..model import layer_facts
from ..model.checkpoint import Node, Weight
from ..model.live import LiveModel, live
from ..model.provenance import Reader
from ..model.training_state import without_state
from ..tensors import recipes
from ..versions import weight_rules
from .reader_layout import FlatLayers


def tree(root: Node, model: LiveModel, reader: Reader) -> Node:
    """The weights with the values that the reader needs, and without training state.

    `root` has them at the model's paths. Raises for a layer whose weights the reader cannot take.
    """
    rewrites = weight_rules.for_reader(model, reader)

    def converted(path: str, node: Node) -> Node:
        layer = model.root.get(path) or Node()  # The model's node for the same path.
        if layer_facts.quantization_mode(live(layer).options) and reader.is_before(3):
            raise RepairError(f"the layer {layer.name!r} is quantized, which {reader} lacks.")
        if live(layer).base == "SpectralNormalization" and reader.is_before(3):
            raise RepairError(
                f"{reader} lists the weights of the layer {layer.name!r} in another way. Write "
                "the whole model."
            )
        weights = {}
        for key, weight in node.weights.items():
            role = layer.weights.get(key, weight).role  # The model's word for it, else the file's.
            tensor = weight.tensor
            if path in rewrites:
                recipe = rewrites[path](recipes.Value(tensor), role)
                tensor = recipe.build({})  # It holds its tensor, so it needs no saved weights.
            weights[key] = replace(weight, role=role, tensor=tensor)
        return replace(node, weights=weights)

    return without_state(root).mapped(converted)


def with_keras_2_keys(root: Node, model: LiveModel) -> Node:
    """Give attention's sublayers the keys that Keras 2 has: `_query_dense` for `query_dense`."""

    def renamed(path: str, node: Node) -> Node:
        if live(model.root.get(path) or Node()).base not in layer_facts.ATTENTION:
            return node
        children = {f"_{key.lstrip('_')}": child for key, child in node.children.items()}
        return replace(node, children=children)

    return root.mapped(renamed)


def flat_lists(root: Node, model: LiveModel) -> FlatLayers:
    """Each layer's weights in the order of the model's own list, which Keras 2's is too."""
    stored = root.all_weights()
    layers: FlatLayers = {}
    for path in live(model.root).sublayers:
        layer = model.root[path]
        listed: dict[str, Weight] = {}
        for place, weight in live(layer).flat_weights.items():
            if place not in stored:
                raise RepairError(f"the file does not store {place}, which a legacy file lists.")
            owner_path, _, _ = place.rpartition("/")
            owner = model.root[owner_path]
            name = f"{owner.name or layer.name}/{weight.role}"
            unique_name = f"{name}_{len(listed)}" if name in listed else name
            listed[unique_name] = stored[place]
        layers[str(layer.name)] = listed
    return layers
