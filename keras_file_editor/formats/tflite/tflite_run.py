"""Running a TFLite model in LiteRT's interpreter, with floats for its quantized tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...model.trace import NotRunnableError, Port


def _as_stored(array: np.ndarray, details: Mapping[str, Any]) -> np.ndarray:
    step, zero = details["quantization"]
    if step and np.issubdtype(details["dtype"], np.integer):
        limits = np.iinfo(details["dtype"])
        array = np.clip(np.round(array / step) + zero, limits.min, limits.max)
    return np.asarray(array, details["dtype"])


class InterpreterRunner:
    """A `Runner`. `indices` gives the model's tensor for each port that has one, and
    `without_height` for each that lacks that tensor's axis 1.
    """

    def __init__(
        self,
        data: bytes,
        inputs: list[int],
        indices: Mapping[Port, int],
        without_height: Mapping[Port, int],
        subgraph: int = 0,
    ) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._inputs, self._indices = inputs, {**indices, **without_height}
        self._without_height, self._subgraph = without_height, subgraph
        try:  # A delegate would compute the tensors in between without keeping them.
            self._interpreter = Interpreter(
                model_content=data,
                experimental_preserve_all_tensors=True,
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            )
            details = self._interpreter.get_tensor_details(subgraph)
            self._details = {each["index"]: each for each in details}
        except (ValueError, RuntimeError) as error:
            raise NotRunnableError(f"LiteRT rejects it: {str(error)[:300]}") from None

    def _value(self, port: Port) -> np.ndarray:
        index = self._indices[port]
        array, (step, zero) = (
            self._interpreter.get_tensor(index, self._subgraph),
            self._details[index]["quantization"],
        )
        array = array[:, 0] if port in self._without_height else array
        is_quantized = step and array.dtype.kind in "iu"
        return ((array.astype("float32") - zero) * np.float32(step)) if is_quantized else array

    def _once(self, inputs: Sequence[np.ndarray], ports: list[Port]) -> list[np.ndarray]:
        try:
            # Only this wrapper takes the number of a subgraph.
            wrapper, subgraph = self._interpreter._interpreter, self._subgraph
            for index, array in zip(self._inputs, inputs, strict=True):
                wrapper.ResizeInputTensor(index, np.array(array.shape, "int32"), True, subgraph)
            wrapper.AllocateTensors(subgraph)
            for index, array in zip(self._inputs, inputs):
                wrapper.SetTensor(index, _as_stored(array, self._details[index]), subgraph)
            wrapper.Invoke(subgraph)
            return [*map(self._value, ports)]
        except (ValueError, RuntimeError) as error:
            raise NotRunnableError(f"LiteRT cannot run it: {str(error)[:300]}") from None

    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        ports = [port for port in ports if port in self._indices]
        batches = {tuple(self._details[index]["shape_signature"][:1]) for index in self._inputs}
        if batches == {(1,)} and len(inputs[0]) > 1:  # It was converted for one sample at a time.
            runs = [
                self._once([x[n : n + 1] for x in inputs], ports) for n in range(len(inputs[0]))
            ]
            arrays = [np.concatenate(parts) if parts[0].ndim else parts[0] for parts in zip(*runs)]
        else:
            arrays = self._once(inputs, ports)
        return dict(zip(ports, arrays))
