"""The methods of a class that deal with shapes: `build`, and at need `compute_output_shape`.

Without `build`, Keras warns whenever it loads the class. Without `compute_output_shape`, it calls
the layer on a made-up length such as 83, which fails if a table of positions has fewer rows.
"""

from __future__ import annotations

from ...model import layer_facts
from ...model.graph import Component, Value
from ...runtime.shapes import Spec
from . import tree
from .from_graph import Attribute
from .layout import Brackets, Code, lines_of, on_one_line
from .tree import Function

Shape = tuple[int | None, ...]
_WIDTHS = ("units", "filters", "output_dim")


class _NotKnownError(Exception):
    """A shape cannot be written down, so the class goes without these methods."""


def _needs_only_the_width(layer: Component) -> bool:
    """Whether the shapes of its weights follow from its input's last size alone."""
    if layer.graph or layer.class_name in ("PReLU", "EinsumDense"):
        return False
    is_channels_first = layer.settings.get("data_format") == "channels_first"
    return layer.settings.get("axis", -1) == -1 and not is_channels_first


class _MethodWriter:
    """Writes the methods from the shapes in one instance of the class.

    Attributes:
        _shape_names: What the code calls the shape of each input, such as `mask_shape`.
        _first_name: The first of those.
        _first_shape: The shape of the first input in this instance.
    """

    def __init__(
        self,
        instance: Component,
        function: Function,
        attributes: list[Attribute],
        specs: dict[Value, Spec],
    ) -> None:
        assert instance.graph
        self._instance, self._function = instance, function
        self._attributes, self._specs = attributes, specs
        self._inputs = instance.graph.input_values
        self._first_shape = self._shape_of(self._inputs[0])
        # With several inputs, `input_shape` is a list, which each method first unpacks.
        self._shape_names = ["input_shape"]
        if len(self._inputs) > 1:
            self._shape_names = [f"{each.name}_shape" for each in function.inputs]
        self._first_name = self._shape_names[0]

    def _method(self, name: str, lines: list[str]) -> list[str]:
        """The lines of a method with that body. Several shapes are unpacked, unused ones to `_`."""
        body = "".join(lines)
        targets = [each if each in body else "_" for each in self._shape_names]
        unpacking = [f"        {', '.join(targets)} = input_shape"] if len(targets) > 1 else []
        return [f"    def {name}(self, input_shape):", *unpacking, *lines, ""]

    def _shape_of(self, value: Value) -> Shape:
        shape = self._specs.get(value, Spec(None)).shape
        if value in self._inputs:  # An InputLayer states its own shape.
            shape = value.layer.settings.get("batch_shape")
        if not shape:
            raise _NotKnownError
        return tuple(shape)

    def _width_as_code(self, width: int | None) -> str:
        """The code for a last size: `self.hidden_size`, `input_shape[-1]`, or else the number.

        It is an argument of the class if one of the layers takes this width from that argument.
        """
        for attribute in self._attributes:
            settings = attribute.layers[0].settings
            constructor = self._function.setup[attribute.place].value
            for argument in constructor.parts:
                is_the_width = argument.label in _WIDTHS and settings.get(argument.label) == width
                if is_the_width and argument.passed.kind == "variable":
                    return f"self.{argument.passed.label.name}"
        return f"{self._first_name}[-1]" if width == self._first_shape[-1] else str(width)

    def _shape_as_code(self, given: Value | list[Value], layer: Component) -> Code:
        """The code for the shape of the layer's input, in terms of `input_shape` if possible."""
        if isinstance(given, list):
            return Brackets("[", [self._shape_as_code(each, layer) for each in given], "]")
        if not isinstance(given, Value):
            raise _NotKnownError
        if given in self._inputs[1:]:  # The first input is known by its shape, below.
            return self._shape_names[self._inputs.index(given)]
        shape = self._shape_of(given)
        *leading, width = shape
        ignores_the_shape = layer.class_name == "Embedding"
        if shape == self._first_shape or ignores_the_shape:
            return self._first_name
        if tuple(leading) == self._first_shape[:-1]:
            return f"(*{self._first_name}[:-1], {self._width_as_code(width)})"
        sizes = [None] * len(leading) if _needs_only_the_width(layer) else leading
        last_size = self._width_as_code(width) if width else "None"
        return Brackets("(", [*map(str, sizes), last_size], ")")

    def _call_of_build(self, name: str, layer: Component) -> Brackets:
        """Such as `self.attention.build(input_shape, input_shape)`."""
        call = layer.calls[0]
        tensors = call.args[:1]  # Only attention's `build` takes more than one shape.
        if layer.class_name in layer_facts.ATTENTION:
            named = dict(zip(("query", "value", "key"), call.args)) | call.kwargs
            tensors = [named[role] for role in ("query", "value", "key") if named.get(role)]
        if not tensors:
            raise _NotKnownError
        return Brackets(f"{name}.build(", [self._shape_as_code(x, layer) for x in tensors], ")")

    def build_method(self) -> list[str]:
        """The lines of `build`, which builds each layer with weights. Empty if there is none."""
        lines = []
        for attribute in self._attributes:
            name = self._function.setup[attribute.place].targets[0].name  # Such as `self.dense`.
            is_a_plain_weight = attribute.shape is not None  # `__init__` makes that.
            if is_a_plain_weight or not attribute.layers[0].owns_data:
                continue
            if len(attribute.layers) == 1:
                lines += lines_of(self._call_of_build(name, attribute.layers[0]), depth=2)
                continue
            calls = [self._call_of_build("block", layer) for layer in attribute.layers]
            if len(set(map(on_one_line, calls))) > 1:  # One loop must suit all the list's layers.
                raise _NotKnownError
            lines += [f"        for block in {name}:", *lines_of(calls[0], depth=3)]
        return self._method("build", lines) if lines else []

    def output_shape_method(self) -> list[str]:
        """The lines of `compute_output_shape`, for a class that gives one sequence.

        Empty unless the class looks positions up in a table, for inputs of a free length.
        """
        has_a_table = any(each.layers[0].class_name == "Embedding" for each in self._attributes)
        counts_positions = tree.code("ops.arange") in tree.nodes_in(self._function.body)
        has_several_outputs = Value(self._instance, output_number=1) in self._specs
        if not has_a_table or not counts_positions or has_several_outputs:
            return []
        *leading, width = self._shape_of(Value(self._instance))
        # A sequence is (batch, length, width).
        gives_a_free_length = len(leading) == 2 and leading[1] is None
        takes_a_free_length = self._first_shape[1:2] == (None,)
        if not gives_a_free_length or not takes_a_free_length:
            return []
        result = f"        return (*{self._first_name}[:2], {self._width_as_code(width)})"
        return self._method("compute_output_shape", [result])


def methods_for(
    function: Function, instances: dict[Component, list[Attribute]], specs: dict[Value, Spec]
) -> list[str]:
    """The lines of the methods. Empty unless the same lines suit all the class's `instances`."""
    try:
        writers = [
            _MethodWriter(each, function, attributes, specs)
            for each, attributes in instances.items()
        ]
        versions = {(*each.build_method(), *each.output_shape_method()) for each in writers}
    except _NotKnownError:
        return []
    return list(versions.pop()) if len(versions) == 1 else []
