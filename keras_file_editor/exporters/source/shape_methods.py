"""`build` and `compute_output_shape`, for a class that looks its positions up in a table.

Without them Keras finds shapes by calling the layer on a made-up length, such as 83. On a backend
that computes that for real, the lookup fails if the table has fewer rows.
"""

from __future__ import annotations

from ...model.graph import Component, Value
from ...runtime.shapes import Spec
from . import tree
from .from_graph import Attribute
from .tree import Function


def _width_of(value: Value, specs: dict[Value, Spec]) -> int | None:
    """The last size of a tensor of the shape (batch, steps, width). None for any other."""
    shape = specs.get(value, Spec(None)).shape or ()
    return shape[-1] if len(shape) == 3 and shape[1] is None else None


def _as_code(width: int, function: Function, attributes: list[Attribute]) -> str:
    """The code for a width: `self.hidden_size` if an Embedding takes it from such an argument.

    Otherwise it is the number.
    """
    for attribute in attributes:
        if attribute.layers[0].settings.get("output_dim") != width:
            continue
        for argument in function.setup[attribute.place].value.parts:
            if argument.label == "output_dim" and argument.parts[0].kind == "variable":
                return f"self.{argument.parts[0].label.name}"
    return str(width)


def methods_for(
    instance: Component, function: Function, attributes: list[Attribute], specs: dict[Value, Spec]
) -> list[str]:
    """The lines of `build` and `compute_output_shape` for the class `function`.

    Empty if the class needs neither, or is not a plain embedding.
    """
    has_a_table = any(each.layers[0].class_name == "Embedding" for each in attributes)
    counts_positions = tree.code("ops.arange") in tree.nodes_in(function.body)
    if not has_a_table or not counts_positions or len(function.inputs) != 1:
        return []
    width = _width_of(Value(instance), specs)
    input_shape = specs.get(instance.calls[0].inputs[0], Spec(None)).shape or ()
    has_a_free_length = len(input_shape) >= 2 and input_shape[1] is None
    if width is None or not has_a_free_length:
        return []
    width_code = _as_code(width, function, attributes)
    lines = ["    def build(self, input_shape):"]
    for attribute in attributes:
        layer, name = attribute.layers[0], function.setup[attribute.place].targets[0].name
        if attribute.shape is not None or not layer.owns_data:
            continue
        if layer.class_name == "Embedding":
            lines.append(f"        {name}.build(input_shape)")
        elif layer.class_name == "LayerNormalization":
            lines.append(f"        {name}.build(self.compute_output_shape(input_shape))")
        else:
            return []
    return [
        *lines,
        "",
        "    def compute_output_shape(self, input_shape):",
        f"        return (*input_shape[:2], {width_code})",
        "",
    ]
