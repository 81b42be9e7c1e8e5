"""Lambda layers and TensorFlow op layers. Keras operations take their place.

The two are one pass because each needs the shapes that the other gives. For the same reason, it
mends the shapes of EinsumDense layers on its way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
from ...ops import roots, tf_graph_ops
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
    """The reason for one of the `UNTRANSLATABLE` errors, as a clause for a refusal's message."""
    if isinstance(error, KerasFileError):
        return error.reason.removesuffix(".")
    return f"its arguments have no exact counterpart ({' '.join(str(error).split())[:150]})"


def _has_constant_input(layer: Component) -> bool:
    """Whether it is a merge layer that is called on a constant, as in `Add()([x, 1.0])`."""
    is_merge = layer.class_name in (*_MERGES, "Concatenate") and not layer.is_operation
    return is_merge and any(any(find_all(Constant, call.args)) for call in layer.calls)


class _Translated(NamedTuple):
    """The outcome of a translation that worked. Its `result` may be anything, even None."""

    result: Any


# {(layer, call number): what the operations that took the call's place give}
_Results = dict[tuple[Component, int], Any]


def _replacement(results: _Results, item: Any) -> Any:
    """What takes the place of a call's argument or a model's output, after the calls in `results`.

    A `Constant` becomes its plain value.
    """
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


def _translation_note(function: Any) -> Note:
    """What a plan says of a Lambda's function, or an op layer's, that has been translated."""
    if not isinstance(function, LambdaFunction):
        return Note("TensorFlow op layers are gone; Keras operations take their place.")
    assumptions = "".join(
        f", taking {name} for {module}"
        for name, module in function.assumed.items()
        if name != module  # Taking `K` for `keras.backend` is worth a word, `math` for `math` not.
    )
    return Note(
        f"The Lambda {function} is stored as bytecode. Keras operations replace it{assumptions}."
    )


class _Translation:
    """Replaces the function layers of one migration's model, and collects `notes` on them."""

    def __init__(self, migration: Migration) -> None:
        self.migration, self.rewriter = migration, migration.rewriter
        self.known = KnownFunctions(migration.source)
        self.notes: list[Note] = []
        self.done: set[Component] = set()

    def is_pending(self, layer: Component) -> bool:
        """Whether Keras operations have yet to take the layer's place."""
        return _is_function(layer, self.migration)

    def op_layer(self, layer: Component, first: Any, keywords: dict[str, Any]) -> Any:
        """Compute a TensorFlow op layer, or a merge with a constant input, on symbolic tensors.

        `first` is the call's first argument: a tensor, or for a merge the list of its inputs.
        """
        if layer.class_name == "Concatenate":
            return self.known.find("tensorflow.concat")(first, layer.settings.get("axis", -1))
        if layer.class_name in _MERGES:
            merge = self.known.find(f"tensorflow.{_MERGES[layer.class_name]}")
            return functools.reduce(merge, first)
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
            # A squeeze without axes is refused if a size is free, since that may turn out to be 1.
            # But here no later layer can mistake an axis, so the values are the same for any size.
            fixed_ones = [axis for axis, size in enumerate(first.shape) if size == 1]
            has_axes = any(keywords.get(key) not in (None, []) for key in ("axis", "squeeze_dims"))
            keywords = keywords if has_axes else {"axis": fixed_ones}
        return self.known.find(f"tensorflow.{name}")(first, **keywords)

    def _only_gives_an_output(self, layer: Component) -> bool:
        """Whether the layer is in the outermost model, and no other layer is called on it."""
        graph = self.migration.model.graph
        return graph is not None and layer in graph.layers and not graph.consumers(layer)

    def attempt(self, layer: Component, action: Callable[[Any], Any]) -> _Translated | None:
        """Call `action` with the layer's function, and note the outcome.

        Returns the action's result, or None if the function could not be translated.
        """
        if layer in self.migration.functions:
            # An earlier step of the upgrade has already written what this layer computes, as it
            # does for a LocallyConnected2D, and has told the user so.
            return _Translated(action(self.migration.functions[layer]))
        function: Any
        shown: Any
        if layer.class_name == "Lambda":
            function = LambdaFunction(layer, self.known, self.migration.custom)
            shown = function  # Its `str` says more once it has been called.
        else:
            function = functools.partial(self.op_layer, layer)
            shown = f"TensorFlow's {layer.settings.get('function') or layer.class_name}"
        try:
            result = action(function)
        except UNTRANSLATABLE as error:
            if isinstance(error, UnbuildableError) and error.cause == "class":
                raise  # A custom class is missing, which is not this function's fault.
            why = f"Its layer {layer.name!r} calls {shown}, and {why_untranslatable(error)}."
            self.notes.append(refusal(why, layer.name))
            return None
        self.notes.append(_translation_note(function)._replace(inner_layer=layer.name))
        return _Translated(result)

    def as_model(self, layer: Component, example: Any) -> bool:
        """Put a nested model of operations in the layer's place. Returns whether that worked."""

        def become_model(function: Callable[[Any], Any]) -> None:
            self.rewriter.become_model(layer, function, example)
            assert layer.graph
            roots.guard(layer.graph, self.rewriter)

        return self.attempt(layer, become_model) is not None

    def as_operations(self, graph: Graph, layer: Component, call: Call) -> _Translated | None:
        """Add the operations for one call of the layer to the graph. None if that is refused."""
        name = name_in_graph(layer).replace(".", "_")

        def add_operations(function: Callable[..., Any]) -> Any:
            return self.rewriter.call(graph, name, function, call.args[0], call.kwargs)

        return self.attempt(layer, add_operations)

    def spell_out_einsum(self, layer: Component, call: Call) -> bool:
        """Give letters to the `...` of an EinsumDense that needs them. False if that is refused."""
        note = einsum_axes.spell_out(layer, self.rewriter.describe(call.inputs[0])["shape"])
        if note is None:
            return True
        self.notes.append(note)
        return note.effect != "refused"

    def translate_wrapped(self, wrapper: Component, given: Value) -> bool:
        """Translate what a TimeDistributed holds, on one step of `given`.

        Returns whether that worked.
        """
        inner = wrapper.settings.get("layer")
        if not isinstance(inner, Component) or not any(map(self.is_pending, inner.walk())):
            return True
        step = self.rewriter.one_step(given)
        if inner.class_name == "TimeDistributed":
            return self.translate_wrapped(inner, step)
        self.rewriter.enter(inner, [step])
        return self.translate_model(inner) if inner.graph else self.as_model(inner, step)

    def translate_model(self, model: Component) -> bool:
        """Translate one graph, from its inputs on. False once something is refused."""
        graph = model.graph
        if graph is None or model in self.done or not _has_work(model, self.migration):
            return True
        self.done.add(model)
        results: _Results = {}
        replacement = functools.partial(_replacement, results)
        output_layers = {value.layer for value in graph.output_values}
        pending = set(filter(self.is_pending, graph.layers))
        for layer, number in graph.calls_in_order():
            call = layer.calls[number]
            call.args, call.kwargs = map_nested(replacement, [call.args, call.kwargs])
            self.rewriter.enter(layer, call.inputs)
            # An output keeps its name, which losses go by, and a Sequential stays one.
            is_simple_output = layer in output_layers and len(layer.calls) == len(call.inputs) == 1
            stays_a_layer = layer.class_name == "Lambda" and (
                graph.is_sequential or is_simple_output
            )
            if _may_misjudge_its_shape(layer, self.migration):
                has_worked = self.spell_out_einsum(layer, call)
            elif layer not in pending and layer.class_name == "TimeDistributed":
                has_worked = self.translate_wrapped(layer, call.inputs[0])
            elif layer not in pending:
                has_worked = self.translate_model(layer)  # Only a nested model has any work.
            elif layer in self.migration.functions or stays_a_layer:
                has_worked = self.as_model(layer, call.args[0])
                call.kwargs = {}  # The nested model takes only its inputs.
                pending.remove(layer)  # Its other calls use that model too.
            else:
                translated = self.as_operations(graph, layer, call)
                has_worked = translated is not None
                if translated is not None:
                    results[layer, number] = translated.result
            if not has_worked:
                return False
        graph.outputs = map_nested(replacement, graph.outputs)
        graph.drop_unused_layers()
        roots.guard(graph, self.rewriter)
        return True


def _is_function(layer: Component, migration: Migration) -> bool:
    """Whether Keras operations have to take the layer's place."""
    return (
        layer.class_name in TF_OP_LAYERS
        or (layer in migration.functions and not layer.graph)  # With a graph, it is done.
        or needs_translation(layer, migration.custom)
        or _has_constant_input(layer)
    )


def _may_misjudge_its_shape(layer: Component, migration: Migration) -> bool:
    return einsum_axes.starts_with_dots(layer) and migration.crosses(layer, 3)


def _has_work(model: Component, migration: Migration) -> bool:
    return any(
        _is_function(layer, migration) or _may_misjudge_its_shape(layer, migration)
        for layer in model.walk()
    )


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Translate the model's Lambda and op layers, and refuse any that could not be reached."""
    if layer.class_name == "Lambda" and migration.crosses(layer, 3):
        # Keras 3's Lambda does not take these.
        for key in "function_type", "module", "output_shape_type", "output_shape_module":
            layer.settings.pop(key, None)
    if layer is not migration.model or not _has_work(layer, migration):
        return
    translation = _Translation(migration)
    try:
        # A custom layer may hold a model of its own.
        is_done = all(translation.translate_model(part) for part in list(layer.walk()))
    except UnbuildableError as error:
        translation.notes.append(unbuildable(error))
        is_done = False
    yield from translation.notes
    if not is_done:
        return
    for left in filter(translation.is_pending, layer.walk()):
        yield refusal(
            f"Its layer {left.name!r} is a function in a place whose input shape is not known."
        )


PASS = Pass("functions", _rewrite)
