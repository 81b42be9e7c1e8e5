"""The traced graph of a SavedModel.

Keras 2 saves a function of the whole model at inference, `_default_save_signature`, in which each
operation is named after its layers. That is read if it is there. Its layers' own functions are not,
because tracing them apart loses the masks that tensors carry. Any other SavedModel has only its
signatures.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from ...base import limits, names, text
from ...base.errors import KerasFileError
from ...base.ordering import inputs_first
from ...model import layer_facts, trace
from ...model.config import read_config
from ...model.entries import is_entry
from ...model.selection import NeedsSelectionError, Selection
from ...model.trace import Port, Shape, Table, Trace, TracedLayer, TracedOp, TracedWeight
from ...tensors import recipes
from .. import exported
from . import graph_ends, tf_frames, tf_selection, tf_trace, tf_trace_run
from .assigned_variables import assigned_by, assigned_in_branches
from .graphdef_run import needed_nodes
from .saved_model_objects import Objects

_OTHER_WAYS_TO_THE_SAME = ("keras_api", "signatures", "optimizer", "metrics", "layer_metrics")
_HOW_TO_CHOOSE = "Choose one with `signature=` (`--signature`)."
TABLE_FILLERS = ("LookupTableImportV2", "InitializeTableV2")


def signatures_of(objects: Objects) -> list[str]:
    return sorted(key for key in objects.graph.signature_def if not key.startswith("__"))


def structure_of(value: Any) -> Any:
    """A `StructuredValue` as lists and dicts of tensor specs. All else in it is left out."""
    kind = value.WhichOneof("kind")
    if kind == "tensor_spec_value":
        return value.tensor_spec_value
    if kind == "dict_value":
        held = {key: structure_of(item) for key, item in value.dict_value.fields.items()}
        return {key: item for key, item in held.items() if item is not None} or None
    if kind == "named_tuple_value":
        items = [pair.value for pair in value.named_tuple_value.values]
    elif kind in ("list_value", "tuple_value"):
        items = getattr(value, kind).values
    elif kind == "type_spec_value":
        raise KerasFileError("it takes or gives a ragged or sparse tensor, which is not rebuilt.")
    else:
        return None
    return [item for item in map(structure_of, items) if item is not None] or None


def flags_in(value: Any) -> Iterator[bool]:
    """The True and False among a function's arguments. `training` may be a keyword or not."""
    kind = value.WhichOneof("kind")
    if kind == "bool_value":
        yield value.bool_value
    elif kind in ("dict_value", "tuple_value"):
        is_dict = kind == "dict_value"
        for item in value.dict_value.fields.values() if is_dict else value.tuple_value.values:
            yield from flags_in(item)


def _unwrapped(nested: Any) -> Any:
    """A list or a dict with one item is that item."""
    while isinstance(nested, list | dict) and len(nested) == 1:
        (nested,) = nested.values() if isinstance(nested, dict) else nested
    return nested


class GraphReader:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.graph_def = objects, objects.graph.graph_def
        self.functions = objects.graph.object_graph_def.concrete_functions
        self.nodes = {node.name: node for node in self.graph_def.node}
        self.weights = objects.variables.root.all_weights()
        self.flattener = tf_trace.Flattener(self.graph_def.library)
        self.captured: dict[int, Port] = {}
        self.notes: list[str] = []

    def weight(self, path: str, trains: bool) -> TracedWeight:
        if path not in self.weights:
            raise KerasFileError(f"its graph reads the variable {path!r}, which was not saved.")
        return TracedWeight(path, recipes.Saved(path), self.weights[path].tensor, trains)

    def function_of(self, number: int | None) -> str | None:
        """The name of the function that an object is."""
        if number is None:
            return None
        node = self.objects.nodes[number]
        found = [
            *node.function.concrete_functions,
            node.bare_concrete_function.concrete_function_name,
        ]
        return next(filter(None, found), None)

    def call(self, function: str, arguments: list[Port]) -> list[Port]:
        """The results of a function, which also gets the variables and constants that it
        captured.
        """
        captured = [*map(self.capture, self.functions[function].bound_inputs)]
        results = self.flattener.call(function, [*arguments, *captured])
        return [Port(results, number) for number in range(len(results.inputs))]

    def capture(self, number: int) -> Port:
        if number not in self.captured:
            self.captured[number] = self._captured(number)
        return self.captured[number]

    def _captured(self, number: int) -> Port:
        from tensorflow.core.framework.node_def_pb2 import NodeDef

        item = self.objects.nodes[number]
        kind = item.WhichOneof("kind")
        if kind == "constant":
            return Port(self.flattener.op_for(self.nodes[item.constant.operation]))
        if kind == "variable":
            node = NodeDef(name=item.variable.name.replace("/", "_"), op="VarHandleOp")
            node.attr["dtype"].type = item.variable.dtype
            node.attr["shape"].shape.CopyFrom(item.variable.shape)
            op = self.flattener.op_for(node)
            for path in self.objects.variables.export.objects[number].values:
                op.weight = self.weight(path, item.variable.trainable)
            return Port(op)
        if creator := self.function_of(self.objects.child(number, "_create_resource")):
            return self._table(number, creator)
        return Port(self.flattener.op_for(NodeDef(name=f"{kind}", op="CapturedObject")))

    def _table(self, number: int, creator: str) -> Port:
        """The functions that make and fill a table are read for their constants, and never run."""
        (table,), _ = self.flattener.finish(self.call(creator, []))
        while table.op.type == "Identity":
            table = table.op.inputs[0]
        self.captured[number] = table
        if filler := self.function_of(self.objects.child(number, "_initialize")):
            _, steps = self.flattener.finish(self.call(filler, []))
            for step in steps:
                if step.type in TABLE_FILLERS:
                    fill_table(table.op, step)
        return table

    def keras_function(self) -> tuple[Any, Any] | None:
        """(inputs, outputs) of the function that Keras 2 saved for the whole model."""
        function = self.function_of(self.objects.child(0, "_default_save_signature"))
        if function is None:
            return None
        specs = structure_of(self.functions[function].canonicalized_input_signature)
        specs = _unwrapped(specs[0][0] if len(specs[0]) == 1 and len(specs) == 1 else specs)
        inputs = self.placeholders(specs)
        results = self.call(function, [*map(Port, trace.leaves(inputs))])
        keys = structure_of(self.functions[function].output_signature)
        if not isinstance(keys, dict):  # Keras 3 gives its outputs as they are, and not by name.
            return inputs, _unwrapped(trace.with_leaves(keys, results))
        keys = sorted(keys)
        return inputs, self.as_the_model_gave_them(dict(zip(keys, results, strict=True)))

    def placeholders(self, specs: Any) -> Any:
        made = [
            self.flattener.placeholder(
                spec.name or "input", tf_trace.shape_of(spec.shape), tf_trace.dtype_name(spec.dtype)
            )
            for spec in trace.leaves(specs)
        ]
        return trace.with_leaves(specs, made)

    def as_the_model_gave_them(self, outputs: dict[str, Port]) -> Any:
        """Keras flattened the outputs, and keyed each by its layer's name or by its number."""
        config = self.objects.config()
        graph = read_config(config).graph if config else None
        if graph and len(graph.output_values) == len(outputs):
            keys: list[str] = []
            for value in graph.output_values:  # A layer's second output is `name_1`.
                numbered = (names.numbered(str(value.layer.name), n) for n in range(len(outputs)))
                keys.append(next(key for key in numbered if key not in keys))
            if outputs.keys() == set(keys):
                listed = trace.with_leaves(graph.outputs, [outputs[key] for key in keys])
                return listed if isinstance(listed, dict) else _unwrapped(listed)
        if self.objects.metadata.get(0, {}).get("class_name") == "Sequential":
            return _unwrapped(outputs)
        if all(key.startswith("output_") for key in outputs):
            return _unwrapped([outputs[key] for key in sorted(outputs, key=names.natural)])
        return outputs

    def default_signature(self) -> str | None:
        keys = signatures_of(self.objects)
        if "predict" in keys and not self.objects.nodes:
            return "predict"  # An Estimator's default signature gives only a part of the outputs.
        usual = [key for key in ("serving_default", "serve", "predict") if key in keys]
        if usual or len(keys) == 1:
            return (usual or keys)[0]
        if keys and self.root_child("__call__") is None:
            raise KerasFileError(f"it has the signatures {keys}, and no default. {_HOW_TO_CHOOSE}")
        return None

    def note_other_signatures(self, taken: Collection[str | None]) -> None:
        if others := [key for key in signatures_of(self.objects) if key not in taken]:
            self.notes.append(f"The signatures {others} are left out. {_HOW_TO_CHOOSE}")

    def ends(self, key: str | None) -> tuple[Any, Any]:
        """(inputs, outputs) of the chosen signature, or of what stands for the model."""
        if key is None and self.objects.nodes and (found := self.keras_function()):
            default = self.objects.graph.signature_def.get("serving_default")
            dtypes = [] if default is None else [each.dtype for each in default.inputs.values()]
            own = sorted(op.dtypes[0] for op in trace.leaves(found[0]))
            is_the_model = sorted(map(tf_trace.dtype_name, dtypes)) == own
            self.note_other_signatures(["serving_default"] if is_the_model else [])
            return found
        chosen = key or self.default_signature()
        if key is None:
            self.note_other_signatures([chosen, "serving_default", "serve"])
        return self.signature(chosen) if chosen else self.plain_function()

    def signature(self, key: str) -> tuple[Any, Any]:
        """(inputs, outputs), each a dict if there are several."""
        signatures = self.objects.graph.signature_def
        signature = signatures[key]
        inputs = {
            name: self.flattener.placeholder(
                name, tf_trace.shape_of(info.tensor_shape), tf_trace.dtype_name(info.dtype)
            )
            for name, info in sorted(signature.inputs.items())
        }
        function = self.function_of(self.objects.child(self.root_child("signatures"), key))
        if function is None:
            return _unwrapped(inputs), _unwrapped(self.top_level_graph(signature, inputs))
        # The call of that function in the graph shows the order of its arguments and results.
        by_node = {signature.inputs[name].name.partition(":")[0]: op for name, op in inputs.items()}
        ends = {name: info.name.partition(":") for name, info in signature.outputs.items()}
        call = self.nodes[next(iter(ends.values()))[0]]
        results = self.call(function, [Port(by_node[n]) for n in call.input if n in by_node])
        outputs = {name: results[int(number)] for name, (_, _, number) in ends.items()}
        return _unwrapped(inputs), _unwrapped(outputs)

    def root_child(self, name: str) -> int | None:
        return self.objects.child(0, name) if self.objects.nodes else None

    def plain_function(self) -> tuple[Any, Any]:
        """For a module whose `__call__` is a `tf.function`, as those of TensorFlow Hub are.

        It is often traced for both values of `training`, and may have a trace for each input size.
        """
        number = self.root_child("__call__")
        traced = [] if number is None else self.objects.nodes[number].function.concrete_functions
        arguments = {name: self.functions[name].canonicalized_input_signature for name in traced}
        usable = [name for name in traced if not any(flags_in(arguments[name]))] or traced
        if not usable:
            raise KerasFileError(
                "it has no signature, as after `save_traces=False`, so nothing says what it "
                "computes."
            )

        def free_sizes(name: str) -> int:
            shapes = (
                tf_trace.shape_of(each.shape)
                for each in trace.leaves(structure_of(arguments[name]))
            )
            return sum(shape.count(None) for shape in shapes if shape)

        name = max(usable, key=free_sizes)
        if usable[1:]:
            self.notes.append(
                "Its `__call__` was traced for several kinds of input. The freest is taken."
            )
        inputs = self.placeholders(_unwrapped(structure_of(arguments[name])))
        results = self.call(name, [*map(Port, trace.leaves(inputs))])
        return inputs, trace.with_leaves(
            structure_of(self.functions[name].output_signature), results
        )

    def top_level_graph(self, signature: Any, inputs: dict[str, TracedOp]) -> dict[str, Port]:
        """As TensorFlow 1 and Estimators saved it, with variables that go by their names."""
        fed = {signature.inputs[name].name: op for name, op in inputs.items()}
        wanted = {name: info.name for name, info in signature.outputs.items()}
        fillers = [node.name for node in self.graph_def.node if node.op in TABLE_FILLERS]
        needed = needed_nodes(self.nodes, [*wanted.values(), *fillers], fed)
        arguments = {name.partition(":")[0]: Port(op) for name, op in fed.items()}
        found = self.flattener.add_nodes(
            (node for node in self.graph_def.node if node.name in needed), arguments
        )
        trained = trained_variables(self.objects.graph)
        for name, op in found.ops.items():
            if op.type in ("VarHandleOp", "VariableV2") and name in self.weights:
                op.weight = self.weight(name, name in trained)
            elif op.type in TABLE_FILLERS:
                fill_table(op.inputs[0].op, op)
        return {name: found.port(reference) for name, reference in wanted.items()}

    def layers(self) -> Iterator[TracedLayer]:
        """Every object that Keras recorded as a layer, from the whole model inwards."""
        stored, metadata = self.objects.variables.export.objects, self.objects.metadata
        pending: list[tuple[int, tuple[str, ...], str]] = [(0, (), "")]
        seen = {0}
        for number, holders, attribute in pending if 0 in metadata and stored else ():
            if name := metadata.get(number, {}).get("name"):
                entry = {key: metadata[number].get(key) or {} for key in ("class_name", "config")}
                if is_entry(entry) and entry["class_name"] in layer_facts.LOOKUPS:
                    self.objects.complete(number, entry := copy.deepcopy(entry))
                trains = bool(metadata[number].get("trainable", True))
                weights = self.weights_below(number)
                yield TracedLayer(name, entry, number, holders, weights, trains, attribute)
                holders = (*holders, name)
            for key, child in stored[number].children.items():
                if child not in seen and key not in _OTHER_WAYS_TO_THE_SAME:
                    seen.add(child)
                    pending.append((child, holders, key if name and key.isidentifier() else ""))

    def weights_below(self, number: int) -> frozenset[str]:
        stored = self.objects.variables.export.objects

        def own_children(each: int) -> list[int]:
            children = stored[each].children.items()
            return [child for key, child in children if key not in _OTHER_WAYS_TO_THE_SAME]

        below = inputs_first([number], own_children, int)
        return frozenset(path for each in below for path in stored[each].values)


def trained_variables(meta_graph: Any) -> set[str]:
    from tensorflow.core.framework.variable_pb2 import VariableDef

    listed = meta_graph.collection_def["trainable_variables"].bytes_list.value
    return {VariableDef.FromString(each).variable_name.partition(":")[0] for each in listed}


def _constant(port: Port) -> np.ndarray | None:
    while port.op.type in ("Identity", "Cast"):
        port = port.op.inputs[0]
    if port.op.type == "Range":  # Keras numbers a vocabulary with this.
        start, limit, step = (_constant(each) for each in port.op.inputs)
        if start is not None and limit is not None and step is not None:
            limits.check(abs(int(limit) - int(start)), limits.CONSTANT_ELEMENTS, "A table's size")
            return np.arange(int(start), int(limit), int(step))
    if port.op.type == "Size" and (held := _constant(port.op.inputs[0])) is not None:
        return np.array(held.size)
    return port.op.constant() if port.op.constant else None


def fill_table(table: TracedOp, filler: TracedOp) -> None:
    keys, values = map(_constant, filler.inputs[1:])
    if keys is not None and values is not None:
        table.attributes = {**table.attributes, "table": Table(keys, values)}


def _require_no_steering(outputs: list[Port]) -> None:
    if steering := graph_ends.steering_inputs(outputs):
        raise NeedsSelectionError(
            f"its input {text.quoted(steering)} only steers training, and needs a value.",
            Selection(bound=steering),
        )


def trace_of(
    flattener: tf_trace.Flattener,
    ends: tuple[Any, Any],
    graph_def: Any,
    selection: Selection,
    shape_of: Callable[[str], Shape | None] = lambda name: None,
    keeps_unused_inputs: bool = True,
    **more: Any,
) -> Trace:
    """The trace of a graph that has been flattened. Frozen graphs come through here too."""
    inputs, outputs = tf_selection.apply(selection, flattener, *ends, shape_of)
    ports, everything = flattener.finish(trace.leaves(outputs))
    if any(selection) or not keeps_unused_inputs:
        inputs = tf_selection.needed_inputs(inputs, tf_frames.needed_to_run(ports))
    everything = tf_frames.those_that_may_run(everything)
    tf_trace_run.require_harmless(ports, everything, graph_def.library)
    _require_no_steering(ports)
    in_branches = assigned_in_branches(everything, graph_def.library)
    ops = tf_trace_run.copy_of(ports)
    runner = functools.partial(tf_trace_run.SessionRunner, trace.leaves(inputs), ops, graph_def)
    tf_frames.restructure(ports)
    assigned = assigned_by(everything) | in_branches
    if not more.get("layers"):  # Keras's record of a layer has its momentum.
        more["momentums"] = functools.partial(graph_ends.momentums_in, graph_def)
    return Trace(inputs, trace.with_leaves(outputs, ports), runner, assigned=assigned, **more)


def read(objects: Objects, signature: str | None, selection: Selection) -> Trace:
    """Raises `NotRunnableError` if the graph does anything but compute."""
    with exported.parsing("a SavedModel's graph"):
        reader = GraphReader(objects)
        ends = reader.ends(signature)
        more: dict[str, Any] = {"layers": list(reader.layers()), "notes": reader.notes}
        more["makes_masks"] = any(op.type == "NotEqual" for op in reader.flattener.made)
        return trace_of(reader.flattener, ends, reader.graph_def, selection, **more)
