"""Whether a file's weights fit its own config, as far as that shows without Keras."""

from __future__ import annotations

from collections.abc import Iterator

from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node
from ..model.owners import stored_layers
from ..model.provenance import Layout


def misfits(checkpoint: Checkpoint) -> Iterator[str]:
    """A sentence for each built-in layer that has too few weights, too many, or the wrong size."""
    model = checkpoint.architecture
    if model is None or checkpoint.provenance.layout is not Layout.KERAS3:
        return
    for path, layer, _ in stored_layers(model):
        facts = layer_facts.of(layer.class_name)
        if not facts.weights or layer_facts.quantization_mode(layer.settings):
            continue
        name = (layer.implied_by or layer).name
        roles = layer_facts.configured_roles(layer.class_name, layer.settings)
        weights = list((checkpoint.root.get(path) or Node()).weights.values())
        if len(weights) != len(roles):
            yield f"the layer {name!r} needs {len(roles)} weights, and the file has {len(weights)}."
            continue
        sizes = {each.role: each.sizes for each in facts.weights}
        for weight, role in zip(weights, roles):
            for setting, axis in sizes.get(role, {}).items():
                size, shape = layer.settings.get(setting), weight.tensor.shape
                blocks = len(facts.gates) or 1
                if isinstance(size, int) and len(shape) > 1 and shape[axis] != size * blocks:
                    yield f"the layer {name!r} has {setting}={size}, and its {role} is {shape}."
