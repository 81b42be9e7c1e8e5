"""The trace of a TFLite model. Quantized weights become floats, and nothing is rounded."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...base import limits
from ...model.addressing import suggest
from ...model.selection import BadSelectionError, Selection, constant_for
from ...model.trace import (
    Levels,
    NotRunnableError,
    Port,
    Shape,
    Subgraph,
    Trace,
    TracedOp,
    TracedWeight,
    leaves,
    one_or_named,
    upstream,
)
from ...tensors import recipes
from ...tensors.surgery import Operator
from ...tensors.tensor import ArrayTensor, Tensor, is_float
from .. import exported
from .tflite_model import TfliteModel, listed, text_of
from .tflite_operators import LOWERINGS
from .tflite_run import InterpreterRunner, as_a_whole, in_steps

# Where such an operator's output cannot go below zero, that limit has taken the place of a ReLU.
_MAY_HIDE_A_RELU = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "ADD")
_NEED_A_STEPWISE_RUN = re.compile(r"^Flex|^WHILE|^UNIDIRECTIONAL")
_WITH_LISTS = "the file's graph (LiteRT ran its built-in operators, and NumPy its TensorFlow lists)"


def _steps(tensor: Any) -> list[float]:
    return listed(tensor.quantization.scale) if tensor.quantization else []


def _shape(tensor: Any) -> Shape:
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    return tuple(size if size >= 0 else None for size in sizes)


def _as_floats(weight: TracedWeight, tensor: Any) -> TracedWeight:
    """`(stored - zero) * step`, where each channel may have a step and a zero of its own."""
    weight = weight.as_dtype("float32")
    if not (steps := _steps(tensor)):
        return weight
    shape = [1] * weight.tensor.ndim
    if steps[1:]:
        shape[tensor.quantization.quantizedDimension if shape[1:] else 0] = len(steps)
    stages: dict[Operator, list[float]] = {"-": listed(tensor.quantization.zeroPoint), "*": steps}
    for operator, values in stages.items():
        if any(values):
            operand = recipes.Value(ArrayTensor(np.array(values, "float32").reshape(shape)))
            weight = weight.rewritten(
                functools.partial(recipes.Calculated, operator, right=operand)
            )
    return weight


class _Reader:
    """It is also the `Operator` that each lowering gets."""

    def __init__(
        self,
        model: TfliteModel,
        constants: Mapping[str, tuple[str, Tensor]],
        number: int,
        depth: int = 0,
    ) -> None:
        limits.check(depth, limits.CALL_DEPTH, "The nesting of its subgraphs")
        self.model, self.constants, self.number, self.depth = model, constants, number, depth
        self.ports: dict[int, Port] = {}
        self.levels: dict[Port, Levels] = {}
        self.without_height: dict[
            Port, int
        ] = {}  # A Conv1D's result, and its tensor with a height.
        self.has_quantized_weights = False
        self.count = 0
        self.options: Any = None
        self.indices: list[int] = []
        self.dtypes: list[str] = []
        self.scope = ""

    def tensor(self, index: int) -> Any:
        return self.model.tensors[self.number, index]

    def dtype(self, index: int) -> str:
        kind = self.model.kind(self.tensor(index))
        return "float32" if kind == "float16" or _steps(self.tensor(index)) else kind

    def new(self, name: str, op_type: str, **more: Any) -> Port:
        self.count += 1
        limits.check(self.count, limits.TRACED_OPERATIONS, "The number of its operations")
        return Port(TracedOp(name, op_type, position=self.count, **more))

    def weight_port(self, weight: TracedWeight) -> Port:
        port = self.new("weight", "Const", dtypes=["float32"], shapes=[weight.tensor.shape])
        port.op.weight = weight
        if weight.tensor.size <= 1:
            port.op.constant = functools.partial(np.asarray, weight.tensor)
        return port

    def constant_port(self, value: Any) -> Port:
        array = np.asarray(value)
        array = array.astype({"float64": "float32"}.get(array.dtype.name, array.dtype))
        described = {"dtypes": [array.dtype.name], "shapes": [array.shape]}
        return self.new("constant", "Const", constant=lambda: array, **described)

    def port(self, index: int) -> Port:
        if index not in self.ports and self.tensor(index).isVariable:  # A state starts at zero.
            self.ports[index] = self.constant_port(np.zeros(self.tensor(index).shape, "float32"))
        if index not in self.ports:
            holder = self.model.holder_of((self.number, index))
            path, stored = self.constants[self.model.names[holder]]
            tensor = self.tensor(index)
            if tensor.sparsity is not None:
                raise NotRunnableError(
                    f"its tensor {path!r} is stored sparsely, which is not read."
                )
            if is_float(stored.dtype) or _steps(tensor):
                self.has_quantized_weights |= not is_float(stored.dtype)
                weight = TracedWeight(path, recipes.Saved(path), stored, is_constant=True)
                self.ports[index] = self.weight_port(_as_floats(weight, tensor))
            else:
                self.ports[index] = self.constant_port(stored)
        return self.ports[index]

    @property
    def inputs(self) -> list[Port]:
        return [self.port(index) for index in self.indices if index >= 0]

    def optional(self, number: int) -> Port | None:
        is_given = number < len(self.indices) and self.indices[number] >= 0
        return self.port(self.indices[number]) if is_given else None

    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> Port:
        ports = [each if isinstance(each, Port) else self.constant_port(each) for each in inputs]
        if op_type == "Identity":
            return ports[0]
        name = f"{self.scope}/{op_type}".lstrip("/")
        return self.new(name, op_type, inputs=ports, attributes=attributes, dtypes=self.dtypes)

    def kernel(self, number: int, axes: tuple[int, ...], shape: Any = None) -> Port:
        port = self.port(self.indices[number])
        if port.op.weight is None:
            port = self.emit("Transpose", port, list(axes))
            return port if shape is None else self.emit("Reshape", port, shape)
        # The converter names a kernel after its layer, as in `model/conv2d_1/Conv2D`.
        scopes = self.model.names[self.number, self.indices[number]].partition(";")[0].split("/")
        self.scope = scopes[-2] if scopes[1:] and scopes[-1].isalnum() else ""
        weight = port.op.weight.rewritten(functools.partial(recipes.Transposed, axes=axes))
        if shape is not None and tuple(shape) != weight.tensor.shape:
            weight = weight.rewritten(functools.partial(recipes.Reshaped, shape=tuple(shape)))
        return self.weight_port(weight)

    def subgraph(self, number: int) -> Subgraph:
        inner, graph = (
            _Reader(self.model, self.constants, number, self.depth + 1),
            self.model.subgraphs[number],
        )
        inner.count = self.count
        arguments = [inner.add_input(f"argument {index}", index) for index in listed(graph.inputs)]
        for operator in listed(graph.operators):
            inner.add(operator)
        self.count = inner.count
        self.has_quantized_weights |= inner.has_quantized_weights
        return Subgraph(arguments, [*map(inner.port, listed(graph.outputs))])

    def add_input(self, name: str, index: int) -> Port:
        port = self.new(
            name, "Placeholder", dtypes=[self.dtype(index)], shapes=[_shape(self.tensor(index))]
        )
        self.note(index, port)
        return port

    def levels_of(self, index: int) -> Levels | None:
        tensor = self.tensor(index)
        if len(steps := _steps(tensor)) != 1 or is_float(self.model.dtype(tensor)):
            return None
        (zero,), whole = listed(tensor.quantization.zeroPoint), np.iinfo(self.model.dtype(tensor))
        return Levels(steps[0], (whole.min - zero) * steps[0], (whole.max - zero) * steps[0])

    def note(self, index: int, port: Port) -> None:
        self.ports[index] = port
        if levels := self.levels_of(index):
            self.levels.setdefault(port, levels)

    def add(self, operator: Any) -> None:
        code, outputs = self.model.codes[operator.opcodeIndex], listed(operator.outputs)
        self.options = operator.builtinOptions or operator.builtinOptions2
        self.indices, self.scope = listed(operator.inputs), ""
        self.dtypes, first_new = [*map(self.dtype, outputs)], self.count
        if code not in LOWERINGS:  # It is refused by its name, once it is known where it lies.
            known = [index for index in self.indices if index in self.ports]
            result = self.emit(code, *map(self.port, known))
        else:
            result = LOWERINGS[code](self)
        levels = self.levels_of(outputs[0])
        is_bare = not getattr(self.options, "fusedActivationFunction", 0)
        if code in _MAY_HIDE_A_RELU and is_bare and levels and levels.lowest == 0:
            result = self.emit(
                "Relu6" if math.isclose(levels.highest, 6, rel_tol=1e-3) else "Relu", result
            )
        if result.op.position > first_new and result.op.inputs:
            result.op.shapes = [_shape(self.tensor(index)) for index in outputs]
            result.op.output_names = [self.model.names[self.number, index] for index in outputs]
        if "CONV" in code and result.op.type == "ExpandDims" and levels:
            self.without_height[result.op.inputs[0]] = outputs[0]
            self.levels[result.op.inputs[0]] = levels
        for number, index in enumerate(outputs):
            self.note(index, Port(result.op, result.number + number))

    def ends(self, side: str) -> dict[str, int]:
        """{name: tensor} of the inputs or the outputs, under a signature's names if there
        is one.
        """
        graph, signatures = (
            self.model.subgraphs[self.number],
            listed(self.model.model.signatureDefs),
        )
        named = [getattr(each, side) for each in signatures if each.subgraphIndex == self.number]
        names = {end.tensorIndex: text_of(end.name) for end in listed(named[0])} if named else {}
        return {
            names.get(index)
            or self.model.names[self.number, index].replace("/", "_").replace(":", "_"): index
            for index in listed(getattr(graph, side))
        }


def signatures_of(model: TfliteModel) -> dict[str, int]:
    """The subgraph of each."""
    return {text_of(s.signatureKey): s.subgraphIndex for s in listed(model.model.signatureDefs)}


def _selected_ends(
    reader: _Reader, selection: Selection
) -> tuple[dict[str, int], dict[str, int], dict[int, np.ndarray]]:
    """(the inputs, the outputs, the values of those that are bound)"""
    sources, ends = reader.ends("inputs"), reader.ends("outputs")
    known = {
        name: index
        for (number, index), name in reader.model.names.items()
        if number == reader.number
    }
    known |= sources | ends

    def index_of(name: str, among: Mapping[str, int] = known) -> int:
        if name not in among:
            raise BadSelectionError(
                f"its graph has no such tensor as {name!r}. {suggest(name, among, 'ls()')}"
            )
        return among[name]

    def keyed(chosen: Sequence[str]) -> dict[str, int]:
        return {re.sub(r"\W", "_", name): index_of(name) for name in chosen}

    bound = {}
    for name, value in selection.bound.items():
        index = index_of(name, {key: n for key, n in known.items() if n in sources.values()})
        bound[index] = constant_for(name, value, _shape(reader.tensor(index)), reader.dtype(index))
    cut = keyed(selection.inputs)
    kept = {name: index for name, index in sources.items() if index not in (*bound, *cut.values())}
    return kept | cut, keyed(selection.outputs) or ends, bound


def _operators_between(graph: Any, sources: Collection[int], ends: Iterable[int]) -> list[Any]:
    needed, kept = set(ends) - set(sources), []
    for operator in reversed(listed(graph.operators)):
        if needed.intersection(listed(operator.outputs)):
            kept.append(operator)
            needed.update(set(listed(operator.inputs)).difference(sources))
    return kept[::-1]


def _notes_on(ops: list[TracedOp]) -> Iterator[str]:
    fused = [op for op in ops if op.type.startswith("Sequence")]
    if fused:
        yield (
            "LiteRT carries a fused recurrent layer's state from one call to the next, unless it "
            "is reset. The model starts each call from zeros."
        )
    # A cell's state grows by at most 1 in a step.
    clips = [
        (
            op.attributes["cell_clip"],
            (op.inputs[0].shape or [None] * 2)[not op.attributes["time_major"]],
        )
        for op in fused
    ]
    if reachable := [clip for clip, steps in clips if clip and (steps is None or steps > clip)]:
        yield (
            f"The converter made the LSTM clip its cell state at {reachable[0]:g}. Keras's LSTM "
            "never does, so the model was compared with the graph without that clip."
        )


def read(
    model: TfliteModel,
    constants: Mapping[str, tuple[str, Tensor]],
    signature: str | None,
    selection: Selection,
) -> Trace:
    """`constants` has the path and the stored tensor of each constant, by its name."""
    signatures, notes = signatures_of(model), []
    chosen = signature or ("serving_default" if "serving_default" in signatures else None)
    number = signatures[chosen] if chosen else 0
    others = [name for name, index in signatures.items() if index != number]
    if others and not signature:
        notes.append(
            f"The signatures {others} are left out. Choose one with `signature=` (`--signature`)."
        )
    with exported.parsing("TFLite"):
        reader, graph = _Reader(model, constants, number), model.subgraphs[number]
        sources, ends, bound = _selected_ends(reader, selection)
        if model.luts:
            raise NotRunnableError("its weights are compressed, and LiteRT cannot run those.")
        operators = _operators_between(graph, [*sources.values(), *bound], ends.values())
        if any(selection):
            read = {index for operator in operators for index in listed(operator.inputs)}
            sources = {name: index for name, index in sources.items() if index in read}
        if not sources:
            raise BadSelectionError("no input is left that its outputs depend on.")
        inputs = one_or_named(
            {name: reader.add_input(name, index).op for name, index in sources.items()}
        )
        reader.ports |= {index: reader.constant_port(value) for index, value in bound.items()}
        for operator in operators:
            reader.add(operator)
        outputs = one_or_named({name: reader.port(index) for name, index in ends.items()})
    # Of the tensors that one port stands for, such as those around a QUANTIZE, the last counts.
    indices = {port: index for index, port in reader.ports.items()}
    is_stepwise = any(selection) or any(_NEED_A_STEPWISE_RUN.search(code) for code in model.codes)

    def runner(has_fixed_draws: bool = False) -> InterpreterRunner:  # It reads no random operator.
        run = in_steps(model, number, operators) if is_stepwise else as_a_whole(model, number)
        order = leaves(one_or_named(sources))
        return InterpreterRunner(
            model, run, listed(graph.tensors), order, bound, indices, reader.without_height
        )

    has_lists = any(code.startswith("Flex") for code in model.codes)
    return Trace(
        inputs,
        outputs,
        runner,
        notes=[*notes, *_notes_on(upstream(leaves(outputs)))],
        levels=reader.levels,
        has_quantized_weights=reader.has_quantized_weights,
        source=_WITH_LISTS if has_lists else "the file's graph",
    )
