"""What a module knows and its ONNX graph does not: what trains, and what is only for training."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...base import text
from ...model.trace import Trace, TracedOp, one_or_list, upstream
from . import gradients
from .calling import FlatModule, ModuleRunner, Shape

_PREFIX = re.compile(r"^module[._/]")  # That of the `FlatModule` around the user's.
_WITH_KERNELS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RECURRENT = ("LSTM", "GRU", "RNN")
_KEEP_A_WEIGHT = ("Constant", "Identity", "Transpose", "Slice", "Split", "Reshape", "Unsqueeze")
_ONLY_FOR_TRAINING = re.compile(r"Dropout[123]d|AlphaDropout|DropPath|StochasticDepth|DropBlock")


def _folded_into_layers(ops: list[TracedOp]) -> tuple[set[TracedOp], list[list[TracedOp]]]:
    """(what recurrent layers' weights are put together from, the sources of each computed kernel)

    The second happens under weight normalization, for one.
    """
    from_inputs: set[TracedOp] = set()
    joined: set[TracedOp] = set()
    computed_from: list[list[TracedOp]] = []
    for op in ops:
        if op.type == "Placeholder" or any(port.op in from_inputs for port in op.inputs):
            from_inputs.add(op)
        if op.type in _RECURRENT:
            joined.update(upstream(op.inputs[1:4]))
        elif op.type in _WITH_KERNELS and op.inputs[1].op not in from_inputs:
            sources = upstream(op.inputs[1:2])
            is_a_layer = op.inputs[0].op in from_inputs
            if any(each.type not in _KEEP_A_WEIGHT for each in sources) and is_a_layer:
                computed_from.append(sources)
    return joined, computed_from


def _rate_of(module: Any) -> float:
    rates = (getattr(module, name, None) for name in ("p", "drop_prob", "dropout"))
    return next((rate for rate in rates if isinstance(rate, int | float)), 0)


def _how_it_trains_otherwise(module: Any) -> str | None:
    """A sentence with a place for the module's name."""
    kind = type(module).__name__
    is_stacked = kind in _RECURRENT and getattr(module, "num_layers", 1) > 1
    if kind == "RReLU" or ((_ONLY_FOR_TRAINING.search(kind) or is_stacked) and _rate_of(module)):
        return "What {} draws at random in training is left out."
    if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
        return "In {}, the row for `padding_idx` now trains like any other."
    if not getattr(module, "track_running_stats", False):
        return None
    if "InstanceNorm" in kind or module.momentum is None:
        return "In training, {} is a BatchNormalization with a moving average, unlike the module."
    if module.affine and not module.weight.requires_grad:
        return "A frozen BatchNormalization keeps its statistics in Keras, so {} does."
    return None


def _notes(flat: FlatModule, flow: gradients.Gradients) -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for name, module in flat.module.named_modules():
        if sentence := _how_it_trains_otherwise(module):
            found.setdefault(sentence, []).append(repr(name or type(module).__name__))
    for sentence, names in found.items():
        yield sentence.format(text.some_of(names))
    if flow.own_functions:
        yield (
            f"{text.some_of(flow.own_functions)} has a gradient of its own, which is lost. Put in "
            "a layer that uses `keras.ops.custom_gradient` to train as before."
        )
    elif flow.is_stopped:
        yield (
            "The module stops a gradient with `detach` or `no_grad`. Parameters that got none are "
            "frozen. The others now get one through that place too."
        )


def _size_names(shape: Shape, example: np.ndarray) -> list[str | None]:
    """Two inputs that have one size along one axis in the example are taken to have it always."""
    sizes = enumerate(zip(shape, example.shape))
    return [None if fixed else f"{size} along axis {axis}" for axis, (fixed, size) in sizes]


def _all_inputs(trace: Trace, flat: FlatModule) -> list[TracedOp]:
    """An exporter leaves out an input that no output depends on, but the module still takes it."""
    used, inputs = {op.name: op for op in trace.input_ops}, []
    for number, (name, shape) in enumerate(zip(flat.names, flat.shapes)):
        dtypes = [flat.example[number].dtype.name]
        op = used.get(name) or TracedOp(name, "Placeholder", dtypes=dtypes, position=-1 - number)
        op.shapes, op.size_names = [shape], _size_names(shape, flat.example[number])
        inputs.append(op)
    return inputs


def for_the_module(trace: Trace, flat: FlatModule) -> Trace:
    """The trace of the module's export, which this changes."""
    parameters = dict(flat.named_parameters(remove_duplicate=False))
    if isinstance(flat.module, torch.jit.ScriptModule):
        parameters = dict(flat.module.named_parameters())
    ops = upstream(trace.output_ports)
    joined, kernels = _folded_into_layers(ops)
    computed_from = {op for sources in kernels for op in sources}
    flow = gradients.of(flat)
    folded, notes = joined | computed_from, [*trace.notes, *_notes(flat, flow)]
    if names := [op.name for op in ops if op in computed_from and op.name in parameters]:
        listed = text.some_of([repr(_PREFIX.sub("", name)) for name in names])
        notes.append(
            f"The module computes kernels from {listed} in each call. The model has the results as "
            "its weights, so each trains as a whole and without that constraint."
        )
    for op in ops:
        if op.weight:
            parameter = parameters.get(op.name)
            trains = parameter is not None and parameter.requires_grad
            trains = trains and (id(parameter) in flow.reached or not flow.is_stopped)
            is_constant = parameter is None or op in folded
            op.weight = replace(op.weight, trains=trains, is_constant=is_constant)
        if op.type != "Placeholder":
            op.name = _PREFIX.sub("", op.name)
    for sources in kernels:  # A frozen kernel with LoRA merged into it is one that trains.
        trains = any(op.weight and op.weight.trains for op in sources)
        for op in sources:
            op.weight = op.weight and replace(op.weight, trains=trains)
    inputs = _all_inputs(trace, flat)
    ports = trace.output_ports
    return replace(
        trace,
        inputs=one_or_list(inputs),
        outputs=dict(zip(flat.output_keys, ports)) if flat.output_keys else trace.outputs,
        runner=functools.partial(ModuleRunner, flat, ports),
        notes=notes,
        output_names=sorted(flat.output_keys),
        example=flat.example,
        source="the module",
    )
