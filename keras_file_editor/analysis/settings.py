"""What a config says about each layer, without what differs from run to run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..model import layer_facts
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Checkpoint
from ..model.config import read_config, write_config
from ..model.graph import REPLACED, Component, Constant, Graph, Value, map_nested
from ..model.placement import placed_layers, sublayers
from ..model.provenance import Layout

_INCIDENTAL = ("shared_object_id", "build_config", "module", "registered_name", REPLACED)
_SUBLAYERS = ("layer", "backward_layer", "cell", "cells")


def _without_incidentals(value: Any) -> Any:
    """Settings as JSON, without automatic names and without where each class is kept."""

    def simplify(item: Any) -> Any:
        if isinstance(item, Component):
            if "Policy" in item.class_name and item.name:
                return item.name
            unnamed = {"name": None} if is_automatic(item.name or "", item.class_name) else {}
            return _without_incidentals(
                write_config(replace(item, settings=item.settings | unnamed))
            )
        if isinstance(item, dict) and item.keys() & _INCIDENTAL:
            return _without_incidentals(
                {key: inner for key, inner in item.items() if key not in _INCIDENTAL}
            )
        return item

    return map_nested(simplify, value)


def _wiring(graph: Graph) -> list[Any]:
    """Each layer's calls and then the outputs, with layers by number and without shapes."""
    numbers = {layer: f"#{index}" for index, layer in enumerate(graph.layers)}

    def reference(item: Any) -> Any:
        if isinstance(item, Value):
            return [numbers.get(item.layer), item.call_number, item.output_number]
        return item.value if isinstance(item, Constant) else item

    calls = [
        [[c.args, {k: v for k, v in c.kwargs.items() if v is not None}] for c in layer.calls]
        for layer in graph.layers
    ]
    return map_nested(reference, [*calls, graph.output_values])


def _layer_settings(layer: Component) -> dict[str, Any]:
    """A layer's class and its own settings.

    Its sublayers are left out, since they get entries of their own.
    """
    skipped = ("build_input_shape", *_SUBLAYERS) if any(sublayers(layer)) else ()
    own = {
        key: _without_incidentals(value)
        for key, value in layer.settings.items()
        if key not in skipped
    }
    settings = {"class": layer.class_name, **own}
    wrapped = layer.settings.get("layer")
    if layer_facts.of(layer.class_name).directions and isinstance(wrapped, Component):
        settings |= {f"layer {key}": value for key, value in _layer_settings(wrapped).items()}
    if is_automatic(layer.name or "", layer.class_name):
        settings.pop("name", None)
    return settings


def _with_operations_marked(checkpoint: Checkpoint) -> Component | None:
    """Keras 3 saves `x * 2` in an `.h5` without its module, where it looks like a layer."""
    writer = checkpoint.provenance
    if writer.layout is not Layout.FLAT or not writer.is_at_least(3):
        return checkpoint.architecture
    if checkpoint.config is None or checkpoint.architecture is None:
        return None
    model = read_config(checkpoint.config.value)
    for layer in (layer for each in model.walk() for layer in each.layers):
        if "trainable" not in layer.settings and layer.calls and not layer.graph:
            layer.fields["module"] = "keras.src.ops.numpy"
    return model


def by_layer(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Each layer's arguments and inputs. Automatic names are left out: they differ in every run."""
    found: dict[str, dict[str, Any]] = {}
    for path, (layer, _, _) in placed_layers(_with_operations_marked(checkpoint)).items():
        if not path or "name" in layer.settings or layer.graph:
            found[path] = _layer_settings(layer)
        if layer.graph and layer.layers:
            listed = {member for _, member in sublayers(layer)}
            found[path] |= {
                "layer order": [member.class_name for member in layer.layers],
                "graph": [] if layer.graph.is_sequential else _wiring(layer.graph),
                "inputs and operations": [
                    _layer_settings(member) for member in layer.layers if member not in listed
                ],
            }
        compiled = None if path else layer.fields.get("compile_config")
        if isinstance(compiled, dict):
            found[""] |= {
                f"compile {key}": _without_incidentals(value) for key, value in compiled.items()
            }
    return found


def with_only_the_loss(
    model: dict[str, Any], training_config: dict[str, Any] | None
) -> dict[str, Any]:
    """A model's entry of `by_layer`, with the one compile setting that every format words alike."""
    loss = training_config.get("loss") if training_config else model.get("compile loss")
    if isinstance(loss, dict) and "class_name" in loss:
        loss = loss.get("config") if loss["class_name"] == "function" else loss["class_name"]
    others = {key: value for key, value in model.items() if not key.startswith("compile ")}
    return others | {"compile loss": loss}
