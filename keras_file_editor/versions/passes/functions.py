"""Lambda layers and TensorFlow op layers. Keras operations take their place.

The two are one pass because each needs the shapes that the other gives. For the same reason, it
mends the shapes of EinsumDense layers on its way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ...base.errors import KerasFileError
from ...model.graph import (
    TF_OP_LAYERS,
    Call,
    Component,
    Constant,
    Graph,
    Value,
    find_all,
    map_nested,
    name_in_graph,
)
from ...ops import tf_graph_ops
from ...ops.known import KnownFunctions
from ...ops.lambda_functions import LambdaFunction, needs_translation
from ...ops.sizes import UnsupportedError
from ...runtime.screening import UnbuildableError
from .. import einsum_axes
from ..interface import Migration, Note, Pass, refusal, unbuildable

_MERGES = {
    "Add": "add",
    "Subtract": "subtract",
    "Multiply": "multiply",
    "Maximum": "maximum",
    "Minimum": "minimum",
}
# What a known function may raise for arguments that it has no counterpart for.
UNTRANSLATABLE = (
    KerasFileError,
    KeyError,
    TypeError,
    ValueError,
    IndexError,
    AttributeError,
    ArithmeticError,
    NotImplementedError,
)


def why_untranslatable(error: Exception) -> str:
    if isinstance(error, KerasFileError):
        return error.reason.removesuffix(".")
    return f"its arguments have no exact counterpart ({' '.join(str(error).split())[:150]})"


def _has_constant_input(layer: Component) -> bool:
    is_merge = layer.class_name in (*_MERGES, "Concatenate") and not layer.is_operation
    return is_merge and any(any(find_all(Constant, call.args)) for call in layer.calls)


class _Translation:
    def __init__(self, migration: Migration) -> None:
        self.migration, self.rewriter = migration, migration.rewriter
        self.known = KnownFunctions(migration.source)
        self.notes: list[Note] = []
        self.done: set[Component] = set()

    def is_pending(self, layer: Component) -> bool:
        return _is_function(layer, self.migration)

    def op_layer(self, layer: Component, first: Any, keywords: dict[str, Any]) -> Any:
        """Compute a TensorFlow op layer, or a merge layer with a constant input, on symbolic
        tensors.
        """
        if layer.class_name == "Concatenate":
            return self.known.find("tensorflow.concat")(first, layer.settings.get("axis", -1))
        if layer.class_name in _MERGES:
            return functools.reduce(
                self.known.find(f"tensorflow.{_MERGES[layer.class_name]}"), first
            )
        if layer.class_name == "TensorFlowOpLayer":
            name, first, keywords = tf_graph_ops.as_call(layer.settings, first)
        else:
            name = layer.settings["function"]
        if name in ("__operators__.eq", "__operators__.ne") and not keywords:
            raise UnsupportedError(
                "Keras 2 did not save the right-hand side of its `==` or `!=`, so nothing says "
                "what it compares with"
            )
        if name.endswith("squeeze") and self._only_gives_an_output(layer):
            # No later layer can mistake an axis, so the values are the same for every size.
            fixed_ones = [axis for axis, size in enumerate(first.shape) if size == 1]
            has_axes = any(keywords.get(key) not in (None, []) for key in ("axis", "squeeze_dims"))
            keywords = keywords if has_axes else {"axis": fixed_ones}
        return self.known.find(f"tensorflow.{name}")(first, **keywords)

    def _only_gives_an_output(self, layer: Component) -> bool:
        graph = self.migration.model.graph
        return graph is not None and layer in graph.layers and not graph.consumers(layer)

    def attempt(self, layer: Component, action: Callable[[Any], Any]) -> Any:
        """Call `action` with the layer's function, and note the outcome.

        Returns a list that holds the action's result, or None if the function could not be
        translated.
        """
        if layer in self.migration.functions:
            # An earlier step of the upgrade has already written what this layer computes, as it
            # does for a LocallyConnected2D, and has told the user so.
            return [action(self.migration.functions[layer])]
        function: Any = functools.partial(self.op_layer, layer)
        shown: Any = f"TensorFlow's {layer.settings.get('function') or layer.class_name}"
        if layer.class_name == "Lambda":
            shown = function = LambdaFunction(layer, self.known, self.migration.custom)
        try:
            result = action(function)
        except UNTRANSLATABLE as error:
            if isinstance(error, UnbuildableError) and error.cause == "class":
                raise
            self.notes.append(
                refusal(
                    f"Its layer {layer.name!r} calls {shown}, and {why_untranslatable(error)}.",
                    layer.name,
                )
            )
            return None
        if isinstance(shown, LambdaFunction):
            taken = "".join(
                f", taking {name} for {module}"
                for name, module in shown.assumed.items()
                if name != module
            )
            self.notes.append(Note(f"Keras operations compute the Lambda {shown}{taken}."))
        else:
            self.notes.append(
                Note("TensorFlow op layers are gone; Keras operations take their place.")
            )
        return [result]

    def as_model(self, layer: Component, example: Any) -> bool:
        """Put a nested model of operations in the layer's place. Returns whether that worked."""
        return bool(
            self.attempt(
                layer, lambda function: self.rewriter.become_model(layer, function, example)
            )
        )

    def wrapped(self, wrapper: Component, given: Value) -> bool:
        """Translate what a TimeDistributed holds, on one step of `given`.

        Returns whether that worked.
        """
        inner = wrapper.settings.get("layer")
        if not isinstance(inner, Component) or not any(map(self.is_pending, inner.walk())):
            return True
        step = self.rewriter.one_step(given)
        if inner.class_name == "TimeDistributed":
            return self.wrapped(inner, step)
        self.rewriter.enter(inner, [step])
        return self.model(inner) if inner.graph else self.as_model(inner, step)

    def model(self, model: Component) -> bool:
        """Translate one graph, from its inputs on. False once something is refused."""
        graph = model.graph
        if graph is None or model in self.done or not _has_work(model, self.migration):
            return True
        self.done.add(model)
        results: dict[tuple[Component, int], Any] = {}

        def current(item: Any) -> Any:
            if isinstance(item, Constant):
                return item.value
            if not isinstance(item, Value) or (item.layer, item.call_number) not in results:
                return item
            result = results[item.layer, item.call_number]
            tensors = list(find_all(Value, result))
            if tensors:
                return tensors[item.output_number]
            # It is a shape or a size. Only `unstack` gives a shape's sizes as separate outputs.
            is_unstacked = item.layer.settings.get("function") == "unstack"
            return result[item.output_number] if is_unstacked else result

        order, outputs = graph.calls_in_order(), {value.layer for value in graph.output_values}
        pending = set(filter(self.is_pending, graph.layers))
        for layer, number in order:
            call = layer.calls[number]
            call.args, call.kwargs = map_nested(current, [call.args, call.kwargs])
            self.rewriter.enter(layer, call.inputs)
            # An output keeps its name, which losses go by, and a Sequential stays one.
            stays = graph.is_sequential or (
                layer in outputs and len(layer.calls) == len(call.inputs) == 1
            )
            if _may_misjudge_its_shape(layer, self.migration):
                note = einsum_axes.spell_out(layer, self.rewriter.describe(call.inputs[0])["shape"])
                self.notes += [note] if note else []
                is_done = not note or note.effect != "refused"
            elif layer not in pending:
                is_wrapper = layer.class_name == "TimeDistributed"
                is_done = self.wrapped(layer, call.inputs[0]) if is_wrapper else self.model(layer)
            elif layer in self.migration.functions or (layer.class_name == "Lambda" and stays):
                is_done, call.kwargs = self.as_model(layer, call.args[0]), {}
                pending.remove(layer)
            else:
                name = name_in_graph(layer).replace(".", "_")
                found = self.attempt(layer, functools.partial(self._add_call, graph, name, call))
                is_done, results[layer, number] = bool(found), found and found[0]
            if not is_done:
                return False
        graph.outputs = map_nested(current, graph.outputs)
        graph.drop_unused_layers()
        return True

    def _add_call(self, graph: Graph, name: str, call: Call, function: Callable[..., Any]) -> Any:
        return self.rewriter.call(graph, name, function, call.args[0], call.kwargs)


def _is_function(layer: Component, migration: Migration) -> bool:
    """Whether Keras operations have to take the layer's place."""
    return (
        layer.class_name in TF_OP_LAYERS
        or (layer in migration.functions and not layer.graph)
        or needs_translation(layer, migration.custom)
        or _has_constant_input(layer)
    )


def _may_misjudge_its_shape(layer: Component, migration: Migration) -> bool:
    return einsum_axes.starts_with_dots(layer) and migration.crosses(layer, 3)


def _has_work(model: Component, migration: Migration) -> bool:
    return any(
        _is_function(each, migration) or _may_misjudge_its_shape(each, migration)
        for each in model.walk()
    )


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Translate all such layers of the model, and refuse any that could not be reached."""
    if layer.class_name == "Lambda" and migration.crosses(layer, 3):
        for key in "function_type", "module", "output_shape_type", "output_shape_module":
            layer.settings.pop(key, None)
    if layer is not migration.model or not _has_work(layer, migration):
        return
    translation = _Translation(migration)
    try:
        # A custom layer may hold a model of its own.
        is_done = all(translation.model(each) for each in list(layer.walk()))
    except UnbuildableError as error:
        translation.notes.append(unbuildable(error))
        is_done = False
    yield from translation.notes
    for left in filter(translation.is_pending, layer.walk()) if is_done else ():
        yield refusal(
            f"Its layer {left.name!r} is a function in a place whose input shape is not known."
        )


PASS = Pass("functions", _rewrite)
