"""A TFLite model's tensors and operators, read with LiteRT's schema.

Its interpreter is of no use for that, because it rejects compressed files.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base.errors import KerasFileError
from ...model.checkpoint import Weight
from ...model.export import Operator, OperatorGraph
from ...storage.windows import StoredTensor, Window
from ...tensors.tensor import ArrayTensor, ComputedTensor, Tensor, as_dtype
from .. import exported
from . import tflite_lut

_PACKED = {"int4": 4, "uint4": 4, "int2": 2}
_DTYPES = {
    "int4": "int8",
    "int2": "int8",
    "uint4": "uint8",
    "resource": "uint8",
    "variant": "uint8",
}
Place = tuple[int, int]  # (subgraph, tensor)


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name[0] != "_"}


def listed(values: Any) -> list[Any]:
    return (
        []
        if values is None
        else values.tolist()
        if isinstance(values, np.ndarray)
        else list(values)
    )


def text_of(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _joined_names(items: Any) -> str:
    return ", ".join(text_of(item.name) for item in listed(items))


def _plain(value: Any) -> Any:
    if hasattr(value, "Pack"):
        return {key: _plain(item) for key, item in vars(value).items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return text_of(value) if isinstance(value, bytes) else value


def _unpacked(data: bytes, kind: str, count: int) -> np.ndarray:
    """Several values a byte, the lowest bits first."""
    bits = _PACKED[kind]
    values = (
        np.frombuffer(data, np.uint8)[:, None] << np.arange(8 - bits, -1, -bits, dtype="u1")
    ).ravel()
    return (values.view(_DTYPES[kind]) >> (8 - bits))[:count]


class TfliteModel:
    def __init__(self, window: Window, schema: Any) -> None:
        self.window = window
        # The flatbuffer's arrays are views of the map, so no tensor data is read here.
        self.mapped = np.frombuffer(window.file.whole(), np.uint8)
        self.model = schema.ModelT.InitFromPackedBuf(self.mapped.data, 0)
        self.subgraphs = listed(self.model.subgraphs)
        self.types, built_in = _names(schema.TensorType), _names(schema.BuiltinOperator)
        self.codes = [
            text_of(code.customCode)
            or built_in.get(
                number := max(code.builtinCode, code.deprecatedBuiltinCode), f"BUILTIN_{number}"
            )
            for code in listed(self.model.operatorCodes)
        ]
        self.tensors = {
            (s, t): tensor
            for s, g in enumerate(self.subgraphs)
            for t, tensor in enumerate(listed(g.tensors))
        }
        counts = Counter(tensor.name for tensor in self.tensors.values())
        self.names = {
            place: text_of(tensor.name)
            if tensor.name and counts[tensor.name] == 1
            else f"{text_of(tensor.name) or 'tensor'}_{self.number(*place)}"
            for place, tensor in self.tensors.items()
        }
        self.hidden: set[Place] = set()
        self.luts = dict(self._luts())

    def number(self, subgraph: int, index: int) -> str:
        return f"{subgraph}.{index}" if subgraph else str(index)

    def operators(self) -> Iterator[tuple[int, int, Any]]:
        for subgraph, graph in enumerate(self.subgraphs):
            yield from ((subgraph, i, op) for i, op in enumerate(listed(graph.operators)))

    def extent(self, index: int) -> tuple[int, int]:
        """(offset, size) of a buffer. Models over 2 GB keep theirs after the flatbuffer."""
        buffer = self.model.buffers[index]
        if buffer.data is not None and len(buffer.data):
            return buffer.data.ctypes.data - self.mapped.ctypes.data, len(buffer.data)
        if buffer.offset + buffer.size > self.window.size:
            raise KerasFileError("It is truncated. Copy or download it again.")
        return (buffer.offset, buffer.size) if buffer.offset > 1 else (0, 0)

    def holder_of(self, place: Place) -> Place:
        """The first tensor with these values. Each subgraph lists a shared kernel anew."""
        subgraph, _index = place
        return self._first_kernels.get(self._kernel_key(place), place) if subgraph else place

    def _kernel_key(self, place: Place) -> tuple[Any, ...] | None:
        tensor = self.tensors[place]
        shape, (offset, size) = tuple(listed(tensor.shape)), self.extent(tensor.buffer)
        is_a_kernel = size and len(shape) > 1 and place not in self.luts
        return (offset, shape, tensor.type) if is_a_kernel else None

    @functools.cached_property
    def _first_kernels(self) -> dict[Any, Place]:
        keyed = ((self._kernel_key(place), place) for place in reversed(self.tensors))
        return {key: place for key, place in keyed if key}

    def data(self, index: int) -> bytes:
        return self.window.read(*self.extent(index))

    def kind(self, tensor: Any) -> str:
        return self.types[tensor.type].lower()

    def dtype(self, tensor: Any) -> np.dtype:
        return as_dtype(_DTYPES.get(self.kind(tensor), self.kind(tensor)))

    def _luts(self) -> Iterator[tuple[Place, tflite_lut.Lut]]:
        for entry in (e for e in listed(self.model.metadata) if e.name == tflite_lut.METADATA):
            for subgraph, index, buffer, bits in tflite_lut.listed(self.data(entry.buffer)):
                tensor = self.tensors[subgraph, index]
                values, shape = (
                    np.frombuffer(self.data(buffer), self.dtype(tensor)),
                    tuple(listed(tensor.shape)),
                )
                yield (
                    (subgraph, index),
                    tflite_lut.from_metadata(tensor, shape, self.data(tensor.buffer), values, bits),
                )
        for subgraph, _, op in self.operators():
            inputs = listed(op.inputs) if self.codes[op.opcodeIndex] == tflite_lut.DECODE_OP else []
            for indices in zip(inputs[::2], inputs[1::2], listed(op.outputs)):
                packed, ancillary, output = (self.tensors[subgraph, index] for index in indices)
                buffers = self.data(packed.buffer), self.data(ancillary.buffer)
                if lut := tflite_lut.from_decode_op(
                    output, tuple(listed(output.shape)), self.dtype(output), *buffers
                ):
                    self.hidden.add((subgraph, indices[1]))
                    yield (subgraph, indices[0]), lut

    def constant(self, place: Place) -> Tensor | None:
        tensor = self.tensors[place]
        if lut := self.luts.get(place):
            return ComputedTensor(lut.shape, lut.tables.dtype, lut.decode)
        offset, size = self.extent(tensor.buffer)
        if not size or place in self.hidden:
            return None
        shape, kind, dtype = tuple(listed(tensor.shape)), self.kind(tensor), self.dtype(tensor)
        if kind == "string":
            data = self.data(tensor.buffer)
            ends = np.frombuffer(data, "<i4", int.from_bytes(data[:4], "little") + 1, 4)
            return ArrayTensor(
                np.array([data[a:b] for a, b in itertools.pairwise(ends)], object).reshape(shape)
            )
        if tensor.sparsity is not None:
            shape = (size // dtype.itemsize,)
        if (
            min(shape, default=0) < 0
            or math.prod(shape) * _PACKED.get(kind, 8 * dtype.itemsize) > 8 * size
        ):
            raise KerasFileError(
                f"The tensor {self.names[place]!r} has too few bytes for {shape}, so it is damaged."
            )
        if kind in _PACKED:
            return ComputedTensor(
                shape, dtype, lambda: _unpacked(self.data(tensor.buffer), kind, math.prod(shape))
            )
        return StoredTensor(shape, dtype, self.window, offset)

    def weights(self) -> dict[str, Weight]:
        users: dict[Place, str] = {}
        for subgraph, _, op in self.operators():
            users |= {(subgraph, index): self.codes[op.opcodeIndex] for index in listed(op.inputs)}
        constants = ((place, self.constant(place)) for place in self.tensors)
        return {
            self.names[place]: Weight(
                tensor,
                users.get(place, "")
                + " (LUT)" * (place in self.luts)
                + " (sparse values)" * (self.tensors[place].sparsity is not None)
                or None,
            )
            for place, tensor in constants
            if tensor is not None
        }

    def facts(self) -> dict[str, str]:
        def ends(key: str) -> str:
            held = (
                (0, index) for graph in self.subgraphs[:1] for index in listed(getattr(graph, key))
            )
            return "; ".join(
                f"{self.names[p]} {tuple(listed(self.tensors[p].shape))} "
                f"{self.kind(self.tensors[p])}"
                for p in held
            )

        used = Counter(self.codes[op.opcodeIndex] for _, _, op in self.operators())
        signatures = (
            f"{text_of(s.signatureKey)}({_joined_names(s.inputs)}) -> {_joined_names(s.outputs)}"
            for s in listed(self.model.signatureDefs)
        )
        scaled = sum(
            t.quantization is not None and bool(listed(t.quantization.scale))
            for t in self.tensors.values()
        )
        return {
            "Description": text_of(self.model.description),
            "Graph": f"subgraphs {len(self.subgraphs)}, operators {used.total()}, "
            f"tensors {len(self.tensors)} ({scaled} quantized), "
            f"buffers {len(listed(self.model.buffers))}",
            "Inputs": ends("inputs"),
            "Outputs": ends("outputs"),
            "Operators": ", ".join(f"{name} {count}" for name, count in used.items()),
            "Signatures": "; ".join(signatures),
            "Metadata": _joined_names(self.model.metadata),
        }

    @exported.parsing("TFLite")
    def graph(self) -> OperatorGraph:
        self.window.file.read_into(0, bytearray())  # Raises if the mapped file has changed.
        operators = [
            Operator(
                f"{self.codes[op.opcodeIndex]}_{self.number(subgraph, index)}",
                self.codes[op.opcodeIndex],
                [self.names.get((subgraph, i), "(none)") for i in listed(op.inputs)],
                [self.names.get((subgraph, i), "(none)") for i in listed(op.outputs)],
                _plain(op.builtinOptions or op.builtinOptions2) or {},
            )
            for subgraph, index, op in self.operators()
        ]
        tensors = {}
        for place, tensor in self.tensors.items():
            about = {"shape": listed(tensor.shape), "dtype": self.kind(tensor)}
            if tensor.quantization is not None and listed(tensor.quantization.scale):
                about["quantization"] = _plain(tensor.quantization)
            tensors[self.names[place]] = about | (
                {"lut": self.luts[place].described()} if place in self.luts else {}
            )
        return OperatorGraph(operators, tensors, self.whole)

    @exported.parsing("TFLite")
    def whole(self) -> dict[str, Any]:
        whole = _plain(self.model)
        for code, name in zip(whole.get("operatorCodes", ()), self.codes):
            code["_name"] = name
        for index, buffer in enumerate(whole.get("buffers", ())):
            offset, size = self.extent(index)
            buffer.update({"data": self.mapped[offset : offset + size]} if size else {})
        for subgraph, index, op in self.operators():
            whole["subgraphs"][subgraph]["operators"][index]["_opcode_name"] = self.codes[
                op.opcodeIndex
            ]
        for (subgraph, index), tensor in self.tensors.items():
            shown = whole["subgraphs"][subgraph]["tensors"][index]
            shown["_type_name"] = self.types[tensor.type]
            if lut := self.luts.get((subgraph, index)):
                shown["_lut"] = {**lut.described(), "values": lut.decode()}
        return whole
