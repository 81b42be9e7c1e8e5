"""Which of the author's classes each rebuilt layer came from. `source --classes` reads that."""

from __future__ import annotations

from ...base.names import for_a_layer
from ...model import layer_facts
from ...model import trace as traces
from ...model.graph import (
    TF_OP_LAYERS,
    name_in_graph,
)
from ...model.trace import Trace
from ...runtime import built_ins
from .emitting.emitter import Line


def _modules_by_layer(trace: Trace, lines: list[Line]) -> dict[str, str]:
    """{a layer's name: the path of the PyTorch module that it came from, or ""}"""
    path_by_name = {for_a_layer(path): path for path in trace.module_classes}
    modules = {}
    for line in lines:
        name = name_in_graph(line.layer)
        # A layer that stands for several modules is named after their holder.
        if not line.layer.is_operation and name in path_by_name:
            modules[name] = path_by_name[name]
        else:
            modules[name] = path_by_name.get(line.module or "", "")
    return modules


def _custom_classes(trace: Trace) -> dict[str, str]:
    """{a recorded layer's name: its class}, for the classes that Keras does not have."""
    sublayers = trace.layers[1:]  # The first is the whole model.
    classes = {for_a_layer(layer.name): layer.entry["class_name"] for layer in sublayers}
    stock = {*layer_facts.MODELS, *TF_OP_LAYERS}
    return {
        name: class_name
        for name, class_name in classes.items()
        if class_name not in stock and not built_ins.module_of(class_name)
    }


def origins_of(
    trace: Trace, lines: list[Line], from_operations: dict[str, str]
) -> dict[str, dict[str, str]]:
    """The metadata that says which of the author's classes each layer came from."""
    if trace.module_classes:  # Only a PyTorch module has these.
        # A stock module, such as `nn.Linear`, has None for its class, and is left out.
        classes = {path: name for path, name in trace.module_classes.items() if name}
        return {traces.CLASSES: classes, traces.MODULES: _modules_by_layer(trace, lines)}
    # `from_operations` also has an author's class that has a built-in one's name.
    classes = _custom_classes(trace) | from_operations
    if not classes:
        return {}
    # Such as {"encoder_block/dense_3": "feed_forward"}. The last holder is the innermost.
    attributes = {
        f"{for_a_layer(layer.holders[-1])}/{for_a_layer(layer.name)}": layer.attribute
        for layer in trace.layers
        if layer.attribute
    }
    return {traces.CLASSES: classes, traces.ATTRIBUTES: attributes}
