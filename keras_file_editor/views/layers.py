"""What the config says about each layer: its settings, its output, and its neighbours."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..base import names
from ..base.errors import KerasFileError
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node
from ..model.config import read_config
from ..model.graph import Component, Graph, Value, map_nested, name_in_graph
from ..model.old_keys import OLD_LAYER_LIST
from ..model.placement import placed_layers
from ..model.trace import REBUILT

_LONGEST_SETTING = 200
_SHOWN_ELSEWHERE = ("name", "layers", "input_layers", "output_layers")
_KEEP_THE_SHAPE = ("Softmax", "BatchNormalization", "LayerNormalization", "Dropout")
Shape = list[int | None]
Names = tuple[str, ...]  # Of the nested models around a layer, and then its own.


@dataclass(eq=False)
class LayerView:
    """
    Attributes:
        path: Where the file stores it. For one that is not stored, such as an operation, a path
            that no object has.
        holder: The path of the model that it is a layer of.
        full_name: Such as `backbone/stem`, as the edits of the model take it.
        output_shapes: One for each output of each call. Empty if they are not known.
    """

    layer: Component
    path: str
    holder: str
    full_name: str
    output_shapes: list[Shape] = field(default_factory=list)
    inputs: list[LayerView] = field(default_factory=list)
    consumers: list[LayerView] = field(default_factory=list)
    is_output: bool = False
    is_rebuilt: bool = False

    @property
    def name(self) -> str:
        return name_in_graph(self.layer)

    @property
    def is_forced_to_train(self) -> bool:
        return any(call.kwargs.get("training") is True for call in self.layer.calls)

    @property
    def marks(self) -> list[str]:
        marks = {"training=True": self.is_forced_to_train, "rebuilt": self.is_rebuilt}
        return [mark for mark, applies in marks.items() if applies]

    @property
    def output_shape(self) -> str:
        return ", ".join(dict.fromkeys(str(tuple(shape)) for shape in self.output_shapes))

    @property
    def settings(self) -> list[tuple[str, str]]:
        listed = self.layer.settings.items()
        return [(key, _as_text(value)) for key, value in listed if key not in _SHOWN_ELSEWHERE]


def _as_text(value: Any) -> str:
    """An initializer or a dtype policy is shown by its name."""

    def simplified(item: Any) -> Any:
        if isinstance(item, Component):
            return item.name if "Policy" in item.class_name else item.class_name
        is_array = isinstance(item, dict) and item.get("class_name") == "__numpy__"
        return "an array" if is_array else item

    plain = map_nested(simplified, value)
    shown = json.dumps(plain, default=str) if isinstance(plain, dict) else str(plain)
    return shown if len(shown) <= _LONGEST_SETTING else f"{shown[:_LONGEST_SETTING]}..."


def with_saved_model_names(checkpoint: Checkpoint) -> Checkpoint:
    """A SavedModel stores its layers' names apart from its variables."""
    objects = checkpoint.export.objects

    def named(node: Node, number: int) -> Node:
        numbers = objects[number].children
        children = {
            k: named(c, numbers[k]) if k in numbers else c for k, c in node.children.items()
        }
        return replace(node, children=children, name=node.name or objects[number].name)

    return checkpoint.with_root(named(checkpoint.root, 0)) if objects else checkpoint


def _stored_members(root: Node, holder: str) -> dict[str | None, str]:
    """The paths of a model's stored layers, by their names."""
    found: dict[str | None, str] = {}
    for place in (names.join(holder, key) for key in ("layers", OLD_LAYER_LIST, "")):
        children = node.children if (node := root.get(place)) else {}
        for key, child in children.items():
            found.setdefault(child.name, names.join(place, key))
    return found


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(size, int | None) for size in value)


def _recorded_shapes(graph: Graph) -> dict[Value, Shape]:
    """A config records a tensor's shape only where a layer uses it."""
    found: dict[Value, Any] = {}
    for layer in graph.layers:
        if layer.class_name == "InputLayer":
            settings = layer.settings
            found[Value(layer)] = settings.get("batch_shape") or settings.get("batch_input_shape")
        built = layer.fields.get("build_config")
        built_for = built.get("input_shape") if isinstance(built, dict) else None
        for value in (value for call in layer.calls for value in call.inputs):
            shape = (value.described or {}).get("shape") or (graph.is_sequential and built_for)
            if shape:
                found[value] = shape
    found = {value: shape for value, shape in found.items() if _is_shape(shape)}
    for layer, number in graph.calls_in_order():  # The plainest layers need no Keras.
        value, inputs = Value(layer, number), layer.calls[number].inputs
        if value not in found and len(inputs) == 1 and (given := found.get(inputs[0])):
            if layer.class_name == "Dense" and isinstance(layer.settings.get("units"), int):
                found[value] = [*given[:-1], layer.settings["units"]]
            elif (
                layer.class_name in _KEEP_THE_SHAPE
                or layer_facts.of(layer.class_name).is_elementwise
            ):
                found[value] = given
    return found


def _graphs(model: Component, around: Names = ()) -> Iterator[tuple[Names, Graph]]:
    if model.graph:
        yield around, model.graph
        for layer in model.layers:
            yield from _graphs(layer, (*around, name_in_graph(layer)))


def _shapes_from_keras(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any]
) -> dict[Names, list[Shape]]:
    """Empty if there is no backend, or Keras cannot build the model. No weights are made
    for this.
    """
    from ..runtime.keras_internals import import_keras
    from ..runtime.shapes import Shapes, recorded_inputs
    from ..versions.migrate import migrate

    found: dict[Names, list[Shape]] = {}
    with contextlib.suppress(KerasFileError):
        import_keras()
        assert checkpoint.config
        if checkpoint.provenance.is_old:
            model = migrate(checkpoint, custom_objects).model
        else:
            model = read_config(checkpoint.config.value)
        specs = Shapes(custom_objects, recorded_inputs(model)).refresh(model).specs
        places = {layer: around for around, graph in _graphs(model) for layer in graph.layers}
        for value, spec in specs.items():
            if value.layer in places and _is_shape(spec.shape):
                key = (*places[value.layer], name_in_graph(value.layer))
                found.setdefault(key, []).append(list(spec.shape or ()))
    return found


def layers_of(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any] | None = None
) -> list[LayerView]:
    """Every layer of the model and of its nested models, in the config's order.

    Args:
        custom_objects: If they are given, Keras is imported to work out any shapes that the
            config does not record.
    """
    if not (model := checkpoint.architecture):
        return []
    listed = checkpoint.metadata.value.get(REBUILT) if checkpoint.metadata else None
    rebuilt = listed if isinstance(listed, list) else []
    by_config_path = {
        node.layer.config_path: path for path, node in checkpoint.root.walk() if node.layer
    }
    by_names: dict[Names, LayerView] = {}
    config_paths = {each.layer: path for path, each in placed_layers(model).items()}
    for around, graph in _graphs(model):
        holder = by_names[around].path if around else ""
        stored, views = _stored_members(checkpoint.root, holder), {}
        for layer in graph.layers:
            name = name_in_graph(layer)
            path = stored.get(name) or by_config_path.get(config_paths.get(layer, "?"))
            view = LayerView(
                layer, path or names.join(holder, f"({name})"), holder, "/".join((*around, name))
            )
            view.is_rebuilt = name in rebuilt
            views[layer] = by_names[(*around, name)] = view
        for layer, view in views.items():
            view.inputs = [
                views[each] for each in dict.fromkeys(graph.producers(layer)) if each in views
            ]
            for source in view.inputs:
                source.consumers.append(view)
        for value in graph.output_values:
            if value.layer in views:
                views[value.layer].is_output = True
        for value, shape in _recorded_shapes(graph).items():
            if value.layer in views:
                views[value.layer].output_shapes.append(shape)
    is_lacking = any(not view.output_shapes for view in by_names.values())
    if is_lacking and custom_objects is not None and model.graph:
        for key, shapes in _shapes_from_keras(checkpoint, custom_objects).items():
            if key in by_names and not by_names[key].output_shapes:
                by_names[key].output_shapes = shapes
    return list(by_names.values())


def in_nested_order(layers: list[LayerView], holder: str = "") -> Iterator[LayerView]:
    """Each nested model is followed by its own layers."""
    for layer in layers:
        if layer.holder == holder:
            yield layer
            if layer.layer.graph:
                yield from in_nested_order(layers, layer.path)
