"""Running a TFLite model in LiteRT's interpreter, with floats for its quantized tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...model.trace import NotRunnableError, Port
from .tflite_model import TfliteModel, listed
from .tflite_stepwise import Stepwise

Run = Callable[[dict[int, np.ndarray]], Callable[[int], Any]]  # From a feed to any tensor's value.


def as_a_whole(model: TfliteModel, subgraph: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:  # A delegate would compute the tensors in between without keeping them.
        interpreter = Interpreter(
            model_content=model.window.read(0, model.window.size),
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
    except (ValueError, RuntimeError) as error:
        raise NotRunnableError(f"LiteRT rejects it: {str(error)[:300]}") from None

    def run(feed: dict[int, np.ndarray]) -> Callable[[int], Any]:
        wrapper = interpreter._interpreter  # Only this takes the number of a subgraph.
        for index, array in feed.items():
            wrapper.ResizeInputTensor(index, np.array(array.shape, "int32"), True, subgraph)
        wrapper.AllocateTensors(subgraph)
        for index, array in feed.items():
            wrapper.SetTensor(index, array, subgraph)
        wrapper.Invoke(subgraph)
        return lambda index: interpreter.get_tensor(index, subgraph)

    return run


def in_steps(model: TfliteModel, subgraph: int, operators: list[Any]) -> Run:
    stepwise = Stepwise(model)
    return lambda feed: stepwise.run(subgraph, operators, feed).__getitem__


class InterpreterRunner(NamedTuple):
    """A `Runner`.

    Attributes:
        tensors: Those of the subgraph that is run.
        inputs: The index of each input's tensor. `bound` has the value of those that are no inputs.
        indices: The tensor for each port that has one.
        without_height: The same for each port that lacks its tensor's axis 1.
    """

    model: TfliteModel
    run: Run
    tensors: list[Any]
    inputs: list[int]
    bound: Mapping[int, np.ndarray]
    indices: Mapping[Port, int]
    without_height: Mapping[Port, int]

    def _quantization(self, index: int) -> tuple[float, int] | None:
        """(step, zero)"""
        stored = self.tensors[index].quantization
        steps = listed(stored.scale) if stored else []
        is_whole = self.model.dtype(self.tensors[index]).kind in "iu"
        return (steps[0], listed(stored.zeroPoint)[0]) if len(steps) == 1 and is_whole else None

    def _as_stored(self, index: int, array: np.ndarray) -> np.ndarray:
        dtype = self.model.dtype(self.tensors[index])
        if found := self._quantization(index):
            whole = np.iinfo(dtype)
            array = np.clip(np.round(array / found[0]) + found[1], whole.min, whole.max)
        return np.asarray(array, dtype)

    def _as_floats(self, index: int, array: np.ndarray) -> np.ndarray:
        found = self._quantization(index)
        return (array.astype("float32") - found[1]) * np.float32(found[0]) if found else array

    def _once(self, inputs: Sequence[np.ndarray], ports: list[Port]) -> list[np.ndarray]:
        feed = {**dict(zip(self.inputs, inputs, strict=True)), **self.bound}
        indices = [self.without_height.get(port, self.indices.get(port, 0)) for port in ports]
        try:
            value_of = self.run({index: self._as_stored(index, x) for index, x in feed.items()})
            arrays = [self._as_floats(index, np.asarray(value_of(index))) for index in indices]
        except (ValueError, RuntimeError, IndexError) as error:
            raise NotRunnableError(f"LiteRT cannot run it: {str(error)[:300]}") from None
        return [x[:, 0] if port in self.without_height else x for port, x in zip(ports, arrays)]

    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        ports = [port for port in ports if port in self.indices or port in self.without_height]
        tensors = (self.tensors[index] for index in self.inputs)
        batches = {tuple(listed(each.shapeSignature) or listed(each.shape))[:1] for each in tensors}
        if batches == {(1,)} and len(inputs[0]) > 1:  # It was converted for one sample at a time.
            runs = [
                self._once([x[n : n + 1] for x in inputs], ports) for n in range(len(inputs[0]))
            ]
            arrays = [np.concatenate(parts) if parts[0].ndim else parts[0] for parts in zip(*runs)]
        else:
            arrays = self._once(inputs, ports)
        return dict(zip(ports, arrays))
