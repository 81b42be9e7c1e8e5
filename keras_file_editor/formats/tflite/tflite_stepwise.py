"""Running a TFLite model piece by piece, where LiteRT cannot run it whole.

Each run of built-in operators becomes a small model, which LiteRT runs. Loops, branches and
TensorFlow's lists are done here, between those. That also serves for a graph that has been cut.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...base import limits
from ...model.trace import NotRunnableError
from .tflite_model import TfliteModel, listed

Values = dict[int, Any]  # By the index of a tensor in its subgraph.


def _stacked(items: list[Any], element_shape: Any) -> np.ndarray:
    some = next(item for item in items if item is not None)
    return np.stack([np.zeros_like(some) if item is None else item for item in items])


def _with_item(items: list[Any], place: Any, item: np.ndarray) -> list[Any]:
    return [*items[: int(place)], item, *items[int(place) + 1 :]]


LIST_OPERATORS: dict[str, Any] = {
    "FlexTensorListFromTensor": lambda tensor, element_shape: list(tensor),
    "FlexTensorListReserve": lambda element_shape, length: [None] * int(length),
    "FlexTensorListGetItem": lambda items, place, element_shape: items[int(place)],
    "FlexTensorListSetItem": _with_item,
    "FlexTensorListStack": _stacked,
    "FlexTensorListLength": lambda items: np.int32(len(items)),
}


class _Piece:
    """Some built-in operators of one subgraph, as a model of their own."""

    def __init__(
        self, model: TfliteModel, subgraph: int, operators: list[Any], given: Values
    ) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        read = dict.fromkeys(
            index for each in operators for index in listed(each.inputs) if index >= 0
        )
        self.outputs = [index for each in operators for index in listed(each.outputs)]
        self.inputs = [index for index in read if index in given and index not in self.outputs]
        self._interpreter = Interpreter(
            model_content=self._packed(model, subgraph, operators, [*read]),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )

    def _packed(
        self, model: TfliteModel, subgraph: int, operators: list[Any], read: list[int]
    ) -> bytes:
        import flatbuffers

        whole, graph = copy.copy(model.model), copy.copy(model.subgraphs[subgraph])
        graph.inputs, graph.outputs = self.inputs, self.outputs
        graph.operators, graph.tensors = copy.deepcopy(operators), [*map(copy.copy, graph.tensors)]
        whole.operatorCodes = [model.model.operatorCodes[each.opcodeIndex] for each in operators]
        for number, operator in enumerate(graph.operators):
            operator.opcodeIndex = number
            if hasattr(operator.builtinOptions, "cellClip"):  # The plan says that this is left out.
                operator.builtinOptions.cellClip = 0
        empty = type(whole.buffers[0])
        whole.buffers = [empty()]
        for index, tensor in enumerate(graph.tensors):
            data = model.data(tensor.buffer) if index in read and index not in self.inputs else b""
            tensor.buffer = len(whole.buffers) if data else 0
            if data:
                whole.buffers.append(empty())
                whole.buffers[-1].data = np.frombuffer(data, np.uint8)
        whole.subgraphs, whole.signatureDefs, whole.metadata, whole.metadataBuffer = (
            [graph],
            None,
            None,
            None,
        )
        builder = flatbuffers.Builder(0)
        builder.Finish(whole.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def run(self, values: Values) -> Values:
        interpreter = self._interpreter
        for index in self.inputs:
            interpreter.resize_tensor_input(index, np.shape(values[index]))
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for index in self.inputs:
            interpreter.set_tensor(index, np.asarray(values[index]))
        interpreter.invoke()
        return {index: self._value(index) for index in self.outputs}

    def _value(self, index: int) -> np.ndarray:
        """The tensor's values. LiteRT's `get_tensor` fails on an empty one, so we make that."""
        shape = self._interpreter._interpreter.TensorSize(index, 0)
        return np.zeros(shape, "float32") if 0 in shape else self._interpreter.get_tensor(index)


class Stepwise:
    def __init__(self, model: TfliteModel) -> None:
        self._model = model
        self._pieces: dict[tuple[int, ...], _Piece] = {}
        self._deadline = 0.0

    def run(self, subgraph: int, operators: Sequence[Any], given: Mapping[int, Any]) -> Values:
        """The values of all tensors, after these operators of the subgraph."""
        self._deadline = time.monotonic() + limits.TRACE_SECONDS
        return self._run(subgraph, operators, dict(given))

    def _run(self, subgraph: int, operators: Sequence[Any], values: Values) -> Values:
        def is_ours(operator: Any) -> bool:
            return self._model.codes[operator.opcodeIndex] in ("WHILE", "IF", *LIST_OPERATORS)

        for are_ours, group in itertools.groupby(operators, is_ours):
            run = list(group)
            if are_ours:
                for operator in run:
                    inputs = [
                        self._value(subgraph, index, values) for index in listed(operator.inputs)
                    ]
                    values |= zip(listed(operator.outputs), self._results(operator, inputs))
                continue
            key = tuple(map(id, run))
            if key not in self._pieces:
                self._pieces[key] = _Piece(self._model, subgraph, run, values)
            values |= self._pieces[key].run(values)
        return values

    def _value(self, subgraph: int, index: int, values: Values) -> Any:
        return (
            values[index]
            if index in values
            else np.asarray(self._model.constant((subgraph, index)))
        )

    def _call(self, subgraph: int, arguments: list[Any]) -> list[Any]:
        graph = self._model.subgraphs[subgraph]
        values = self._run(
            subgraph, listed(graph.operators), dict(zip(listed(graph.inputs), arguments))
        )
        return [self._value(subgraph, index, values) for index in listed(graph.outputs)]

    def _results(self, operator: Any, inputs: list[Any]) -> list[Any]:
        code, options = self._model.codes[operator.opcodeIndex], operator.builtinOptions
        if code == "IF":
            return self._call(
                options.thenSubgraphIndex if inputs[0] else options.elseSubgraphIndex, inputs[1:]
            )
        if code != "WHILE":
            return [LIST_OPERATORS[code](*inputs)]
        while self._call(options.condSubgraphIndex, inputs)[0]:
            if time.monotonic() > self._deadline:
                raise NotRunnableError(f"its loop takes more than {limits.TRACE_SECONDS} seconds.")
            inputs = self._call(options.bodySubgraphIndex, inputs)
        return inputs
