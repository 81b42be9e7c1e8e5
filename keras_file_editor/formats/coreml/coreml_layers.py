"""Core ML's neural networks: layers whose weights are in whichever field is filled."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...model.checkpoint import Weight
from ...model.export import Operator
from ...tensors.tensor import ComputedTensor
from .. import exported


class Contents(NamedTuple):
    weights: dict[str, Weight]
    operators: list[Operator]
    tensors: dict[str, Any]


def _weight_fields(message: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field, value in message.ListFields():
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        is_one = hasattr(value, "ListFields")
        for name, item in (
            [(field.name, value)]
            if is_one
            else ((f"{field.name}.{i}", v) for i, v in enumerate(value))
        ):
            if field.message_type.name == "WeightParams":
                yield prefix + name, item
            else:
                yield from _weight_fields(item, f"{prefix}{name}.")


def _stated_shape(kind: str, options: Any, name: str) -> tuple[int, ...] | None:
    if kind == "convolution" and name == "weights":
        channels = options.outputChannels, options.kernelChannels
        if options.isDeconvolution:
            channels = options.kernelChannels, options.outputChannels // (options.nGroups or 1)
        return *channels, *(options.kernelSize or (3, 3))
    if kind in ("convolution", "innerProduct", "embedding") and name == "bias":
        return (options.outputChannels,)
    if kind in ("innerProduct", "embedding"):
        return (
            options.outputChannels,
            options.inputChannels if kind == "innerProduct" else options.inputDim,
        )
    return tuple(options.shape) if kind.startswith("loadConstant") else None


def _precision(stored: Any) -> tuple[str, int]:
    """(in words, the number of values)"""
    if stored.floatValue or stored.float16Value:
        return (
            ("float32", len(stored.floatValue))
            if stored.floatValue
            else ("float16", len(stored.float16Value) // 2)
        )
    bits = stored.quantization.numberOfBits or 8
    method = "palettized" if stored.quantization.HasField("lookupTableQuantization") else "linear"
    return f"{bits}-bit {method}", 8 * len(stored.rawValue or stored.int8RawValue) // bits


def _indices(stored: Any, shape: tuple[int, ...]) -> np.ndarray:
    if stored.int8RawValue:
        return np.frombuffer(stored.int8RawValue, "int8").reshape(shape)
    return exported.unpack_bits(
        stored.rawValue, stored.quantization.numberOfBits or 8, math.prod(shape)
    ).reshape(shape)


def _values(stored: Any, shape: tuple[int, ...], axis: int) -> np.ndarray:
    with exported.parsing("a Core ML weight"):
        if stored.floatValue or stored.float16Value:
            return (
                np.array(stored.floatValue)
                if stored.floatValue
                else np.frombuffer(stored.float16Value, "<f2")
            )
        indices, linear = _indices(stored, shape), stored.quantization.linearQuantization
        if table := stored.quantization.lookupTableQuantization.floatValue:
            return np.array(table)[indices]
        scale, bias = np.array(linear.scale or [1]), np.array(linear.bias or [0])
        by_channel = indices.reshape(math.prod(shape[:axis]), max(len(scale), len(bias)), -1)
        return by_channel * scale[:, None] + bias[:, None]


def _without_weights(value: Any) -> Any:
    if isinstance(value, dict):
        is_weight = value.keys() & {"floatValue", "float16Value", "rawValue", "int8RawValue"}
        return (
            "(weight)"
            if is_weight
            else {key: _without_weights(item) for key, item in value.items()}
        )
    return [_without_weights(item) for item in value] if isinstance(value, list) else value


def contents(network: Any, prefix: str, describes: bool) -> Contents:
    """`describes` adds attributes and indices, which take long to convert."""
    found = Contents({}, [], {})
    for layer in network.layers:
        kind = layer.WhichOneof("layer") or "unknown"
        options, held, precisions = getattr(layer, kind, layer), [], set()
        for name, stored in _weight_fields(options):
            precision, count = _precision(stored)
            if not count:
                continue
            path, shape = f"{prefix}{layer.name}/{name}", _stated_shape(kind, options, name)
            shape = shape if shape and 0 <= count - math.prod(shape) < 8 else (count,)
            axis = int(len(shape) == 4 and getattr(options, "isDeconvolution", False))
            dtype = np.dtype("float16" if precision == "float16" else "float32")
            tensor = ComputedTensor(shape, dtype, functools.partial(_values, stored, shape, axis))
            found.weights[path] = Weight(tensor, f"{kind}, {precision}")
            found.tensors[path] = {"shape": shape, "dtype": precision}
            if describes and stored.HasField("quantization"):
                found.tensors[path] |= {
                    **exported.message_as_dict(stored.quantization),
                    "indices": _indices(stored, shape),
                }
            held.append(path)
            precisions.add(precision)
        attributes = _without_weights(exported.message_as_dict(options)) if describes else {}
        attributes |= {"_precision": ", ".join(sorted(precisions))} if precisions else {}
        found.operators.append(
            Operator(prefix + layer.name, kind, [*layer.input, *held], [*layer.output], attributes)
        )
    return found
