"""Running an ONNX graph in onnxruntime, if it has nothing but standard operators."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from ...base import limits
from ...base.errors import KerasFileError, missing_extra
from ...model.trace import FIXED_DRAWS, NotRunnableError, Port
from .onnx_model import OnnxModel, attributes_of, declared_type, is_standard, type_of
from .onnx_subgraphs import all_nodes, names_read_by

_FLOAT = onnx.TensorProto.FLOAT


def _only_computes(node: Any) -> bool:
    """A tensor in an attribute could name any file."""
    held = (
        each.graphs or each.t.external_data or each.g.sparse_initializer for each in node.attribute
    )
    return is_standard(node) and onnx.defs.has(node.op_type) and not any(held)


def _number(name: str, value: float) -> Any:
    return make_node(
        "Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(value, "float32"))
    )


def _without_noise(node: Any) -> Iterator[Any]:
    """The node with its random draws fixed, and without rounding that depends on the batch."""
    result, attributes = node.output[0], attributes_of(node)
    if node.op_type == "RandomNormalLike":
        drawn = FIXED_DRAWS["RandomStandardNormal"] * attributes.get("scale", 1)
        value = onnx.numpy_helper.from_array(
            np.full(1, drawn + attributes.get("mean", 0), "float32")
        )
        yield make_node("Shape", node.input, [f"{result} shape"])
        yield make_node("ConstantOfShape", [f"{result} shape"], [result], value=value)
    elif node.op_type == "DynamicQuantizeLinear":
        yield make_node("Identity", node.input, [result])
        yield from (_number(node.output[1], 1), _number(node.output[2], 0))
    elif node.op_type in ("MatMulInteger", "ConvInteger"):
        operands = []
        for place, (name, zero) in enumerate(zip(node.input[:2], [*node.input[2:], "", ""])):
            operands.append(f"{result} operand {place}")
            yield make_node("Cast", [name], [operands[-1]], to=_FLOAT)
            if zero:
                yield make_node("Cast", [zero], [f"{result} zero {place}"], to=_FLOAT)
                yield make_node(
                    "Sub", [operands[-1], f"{result} zero {place}"], [f"{result} {place}"]
                )
                operands[-1] = f"{result} {place}"
        yield make_node(node.op_type.removesuffix("Integer"), operands, [result], **attributes)
    else:
        yield node


class Session:
    """Gives some tensors of a model for a feed of others."""

    def __init__(
        self, model: OnnxModel, wanted: Sequence[str], fed: Sequence[Any], is_noisy: bool = True
    ) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise missing_extra("Running an ONNX model", "onnx") from None
        nodes = model.nodes_for(wanted, [each.name for each in fed])
        if others := sorted(
            {type_of(node) for node in all_nodes(nodes) if not _only_computes(node)}
        ):
            raise NotRunnableError(
                f"its graph has {', '.join(others)}. Only standard operators are run."
            )
        if not is_noisy:
            nodes = [part for node in nodes for part in _without_noise(node)]
        proto, self._weights = model.runnable(nodes, fed, wanted)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._wanted, self._run_options = list(wanted), onnxruntime.RunOptions
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its errors have no base class of their own.
            raise NotRunnableError(f"onnxruntime rejects it: {str(error)[:300]}") from None

    def run(self, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        weights = {name: np.asarray(tensor) for name, tensor in self._weights.items()}
        options = self._run_options()
        timer = threading.Timer(limits.TRACE_SECONDS, setattr, (options, "terminate", True))
        timer.start()  # A loop may never end.
        try:
            return self._session.run(self._wanted, {**feed, **weights}, options)
        except Exception as error:
            raise NotRunnableError(f"onnxruntime cannot run it: {str(error)[:300]}") from None
        finally:
            timer.cancel()


class OnnxRunner:
    """Runs a trace in onnxruntime. `names` says what the file calls each of its tensors."""

    def __init__(
        self, model: OnnxModel, names: Mapping[Port, str], has_fixed_draws: bool = False
    ) -> None:
        self._model, self._names, self._is_noisy = model, names, not has_fixed_draws
        self._sessions: dict[tuple[str, ...], Session] = {}

    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        wanted, fed = tuple(sorted({self._names[port] for port in ports})), self._model.inputs
        if wanted not in self._sessions:
            self._sessions[wanted] = Session(self._model, wanted, fed, self._is_noisy)
        arrays = self._sessions[wanted].run({each.name: x for each, x in zip(fed, inputs)})
        if not all(isinstance(each, np.ndarray) for each in arrays):
            raise NotRunnableError("it gives a sequence or a map, where Keras gives tensors.")
        values = dict(zip(wanted, arrays))
        return {port: values[self._names[port]] for port in ports}


def snap(model: OnnxModel, name: str, feed: Any) -> dict[str, np.ndarray]:
    """A node's inputs and outputs by name; or, for the name of a tensor, that one."""
    wanted = model.tensors_named(name)
    if wanted != [name]:
        node = model.proto.graph.node[model.producers[wanted[0]]]
        wanted = [*dict.fromkeys(filter(None, [*node.input, *wanted]))]
    read = {*wanted, *(each for node in model.nodes_for(wanted) for each in names_read_by(node))}
    needed = [each for each in model.inputs if each.name in read]
    if not isinstance(feed, Mapping):
        feed = {needed[0].name: feed} if len(needed) == 1 else {}
    if missing := [each.name for each in needed if each.name not in feed]:
        raise KerasFileError(f"{name!r} needs a feed for {', '.join(map(repr, missing))}.")
    arrays = {each.name: np.asarray(feed[each.name], declared_type(each)[1]) for each in needed}
    return dict(zip(wanted, Session(model, wanted, needed).run(arrays)))
