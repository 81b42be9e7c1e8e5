"""What a module knows and its ONNX graph does not: what trains, and what is only for training."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...base import text
from ...model.trace import Trace, TracedOp, one_or_list, upstream
from . import gradients
from .calling import FlatModule, ModuleRunner, Shape
from .training_mode import Modes

_PREFIX = re.compile(r"^module[._/]")  # That of the `FlatModule` around the user's.
_WITH_KERNELS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RECURRENT = ("LSTM", "GRU", "RNN")
_KEEP_A_WEIGHT = (
    *("Constant", "Identity", "Transpose", "Slice", "Split", "Reshape", "Unsqueeze", "Squeeze"),
    *("SplitToSequence", "SequenceAt"),
)
_ON_PADDING = "In {}, the row for `padding_idx` now trains like any other."
_ONLY_FOR_TRAINING = re.compile(r"Dropout[123]d|AlphaDropout|DropPath|StochasticDepth|DropBlock")


def _sources_of_recurrent_weights(ops: list[TracedOp]) -> set[TracedOp]:
    """The operations that the kernels and biases of recurrent layers are put together from."""
    # In ONNX, such an operation takes (x, kernel, recurrent kernel, bias, lengths, states...).
    return {source for op in ops if op.type in _RECURRENT for source in upstream(op.inputs[1:4])}


def _changes_a_weight(ops: list[TracedOp]) -> bool:
    """Whether any of these computes with a weight's values, and not just with its sizes."""
    with_values: set[TracedOp] = set()
    for op in ops:
        takes_values = any(port.op in with_values for port in op.inputs) and op.type != "Shape"
        if takes_values and op.type not in _KEEP_A_WEIGHT:
            return True
        if takes_values or (op.weight and "float" in op.dtypes[0]):
            with_values.add(op)
    return False


def _sources_of_computed_kernels(ops: list[TracedOp]) -> list[list[TracedOp]]:
    """For each kernel that the module computes in its call, the operations that it comes from.

    Weight normalization computes one, for example. Only rearranging a weight does not count.
    """
    from_inputs: set[TracedOp] = set()
    kernels = []
    for op in ops:
        if op.type == "Placeholder" or any(port.op in from_inputs for port in op.inputs):
            from_inputs.add(op)
        if op.type not in _WITH_KERNELS:
            continue
        x, kernel = op.inputs[:2]
        if x.op in from_inputs and kernel.op not in from_inputs:
            sources = upstream([kernel])
            if _changes_a_weight(sources):
                kernels.append(sources)
    return kernels


def _rate_of(module: Any) -> float:
    """The module's rate of dropout, under any of its usual names, or 0."""
    rates = (getattr(module, name, None) for name in ("p", "drop_prob", "dropout"))
    return next((rate for rate in rates if isinstance(rate, int | float)), 0)


def _how_it_trains_otherwise(module: Any, flow: gradients.Gradients) -> str | None:
    """A sentence on how the module trains differently in Keras, with `{}` for its name."""
    kind = type(module).__name__
    is_stacked = kind in _RECURRENT and getattr(module, "num_layers", 1) > 1
    # A stacked recurrent module has dropout between its layers. An RReLU draws its slopes.
    if kind == "RReLU" or ((_ONLY_FOR_TRAINING.search(kind) or is_stacked) and _rate_of(module)):
        return "What {} draws at random in training is left out."
    if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
        return _ON_PADDING
    if getattr(module, "scale_grad_by_freq", False):
        return "In {}, a row's gradient is no longer divided by how often its id occurs."
    if kind in _RECURRENT and len({weight.requires_grad for weight in module.parameters()}) > 1:
        return (
            "Only some weights of {} were frozen, which a Keras file cannot hold. After loading, "
            "freeze them again, as in `layer.cell.kernel.trainable = False`."
        )
    if not getattr(module, "track_running_stats", False):
        return None
    # What is left is a normalization with statistics. Without momentum, it keeps a plain average.
    if "InstanceNorm" in kind or module.momentum is None:
        return "In training, {} is a BatchNormalization with a moving average, unlike the module."
    if module.affine and not _trains(module.weight, flow):
        return "A frozen BatchNormalization keeps its statistics in Keras, so {} does."
    return None


def _how_its_mode_matters(module: Any, modes: Modes) -> str | None:
    """As `_how_it_trains_otherwise`, for what only a call in training mode has shown."""
    if module in modes.changing_weights:
        return (
            "{} changed a weight in each call, and no longer does. If that kept the weight in "
            "bounds or masked, give the layer a `kernel_constraint` that does the same."
        )
    if module in modes.shared_normalizations:
        return (
            "{} is called several times, and Keras may update its moving statistics in another "
            "order of those calls."
        )
    if module in modes.with_a_padding_row:
        return _ON_PADDING
    if module in modes.depending_on_the_batch:
        return "{} runs only for some batch sizes. The model always does as for the example."
    if module in modes.skipping_padding:
        return (
            "Under `eval()` and `no_grad()`, {} gives zeros for padded steps. The model gives what "
            "it does otherwise, so mask those steps before you pool them."
        )
    if module in modes.with_other_code:
        return "{} runs other code in training than in a prediction. That code is left out."
    if module in modes.held_in_eval and all(weight.requires_grad for weight in module.parameters()):
        return (
            "{} kept to `eval` mode even in training, and in Keras it acts in training. To "
            "keep it still, freeze a normalization, or set a dropout's rate to 0."
        )
    return None


def _notes(flat: FlatModule, flow: gradients.Gradients, modes: Modes) -> Iterator[str]:
    """Yields notes for the user on where the model will train differently from the module."""
    modules = dict(flat.module.named_modules())
    holder_counts = Counter(
        id(weight) for module in modules.values() for weight in module.parameters(recurse=False)
    )
    names_by_sentence: dict[str, list[str]] = {}
    for name, module in modules.items():
        sentences = [_how_it_trains_otherwise(module, flow) or _how_its_mode_matters(module, modes)]
        is_recurrent = isinstance(module, torch.nn.RNNBase)
        if is_recurrent and any(holder_counts[id(weight)] > 1 for weight in module.parameters()):
            sentences.append("A weight that {} shared is now a copy in each, and they train apart.")
        for sentence in filter(None, sentences):
            names_by_sentence.setdefault(sentence, []).append(repr(name or type(module).__name__))
    for sentence, names in names_by_sentence.items():
        yield sentence.format(text.some_of(names))
    if flow.has_hooks:
        yield (
            "The module has a hook on a gradient, which is lost. If that changed the gradient, put "
            "in a layer that uses `keras.ops.custom_gradient` to train as before."
        )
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
    """A name for each free size of an input, such as "2 along axis 0". None for a fixed size.

    Two inputs with one size along one axis in the example get one name, and so are always equal.
    """
    return [
        None if fixed else f"{size} along axis {axis}"
        for axis, (fixed, size) in enumerate(zip(shape, example.shape))
    ]


def _all_inputs(trace: Trace, flat: FlatModule) -> list[TracedOp]:
    """A Placeholder for each of the module's inputs. It sets their shapes to the user's.

    An exporter leaves out an input that no output depends on, but the module still takes it.
    """
    exported = {op.name: op for op in trace.input_ops}
    inputs = []
    for number, (name, shape, example) in enumerate(zip(flat.names, flat.shapes, flat.example)):
        op = exported.get(name)
        if op is None:
            # A position below 0 is one that no exported operation has.
            op = TracedOp(name, "Placeholder", dtypes=[example.dtype.name], position=-1 - number)
        op.shapes, op.size_names = [shape], _size_names(shape, example)
        inputs.append(op)
    return inputs


def _parameters(flat: FlatModule) -> dict[str, Any]:
    """The parameters, by the names that they have in the export."""
    if isinstance(flat.module, torch.jit.ScriptModule):  # It is exported without its wrapper.
        return dict(flat.module.named_parameters())
    return dict(flat.named_parameters(remove_duplicate=False))


def _trains(parameter: Any, flow: gradients.Gradients) -> bool:
    """Whether training would change it. `parameter` is None for a buffer or a constant."""
    if parameter is None or not parameter.requires_grad:
        return False
    # If nothing stops gradients, a parameter that got none was only unused for the example.
    return id(parameter) in flow.reached or not flow.is_stopped


def _unused_parameters(
    parameters: dict[str, Any], ops: list[TracedOp], flow: gradients.Gradients
) -> dict[str, int]:
    """{name: size} of those that no output depends on, such as a second head's."""
    used = flow.reached | {id(parameters[op.name]) for op in ops if op.name in parameters}
    names = {id(parameter): name for name, parameter in parameters.items()}  # One for a tied one.
    return {
        _PREFIX.sub("", name): parameters[name].numel()
        for identity, name in names.items()
        if identity not in used
    }


def _train_as_a_whole(sources: list[TracedOp]) -> None:
    """Marks all the weights behind one computed kernel as training, if any of them is.

    So a frozen kernel with LoRA merged into it is one that trains.
    """
    trains = any(op.weight and op.weight.trains for op in sources)
    for op in sources:
        if op.weight:
            op.weight = replace(op.weight, trains=trains)


def _mark_normalizations(ops: list[TracedOp], flat: FlatModule) -> None:
    """Adds the settings of a BatchNorm that its export has lost."""
    by_mean = {
        f"{name}.running_mean": part
        for name, part in flat.module.named_modules()
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
    }
    for op in ops:
        # The operation takes (x, scale, shift, mean, variance).
        part = by_mean.get(op.inputs[3].op.name) if op.type == "BatchNormalization" else None
        if part is None:
            continue
        # For `affine=False`, the export has constants for gamma and beta. Without this mark, they
        # would count as frozen weights, and a frozen Keras layer never updates its statistics.
        if not part.affine:
            op.attributes = {**op.attributes, "affine": False}
        # After `bn.track_running_stats = False`, training no longer changes the stored statistics.
        # A momentum of 1 does the same in Keras.
        if not part.track_running_stats:
            op.attributes = {**op.attributes, "momentum": 1.0}


def for_the_module(trace: Trace, flat: FlatModule, modes: Modes) -> Trace:
    """Adds what only the module knows to the trace of its export, and makes the module its runner.

    The trace's operations are changed in place: their names, and whether their weights train.
    """
    parameters = _parameters(flat)
    ops = upstream(trace.output_ports)
    kernels = _sources_of_computed_kernels(ops)
    kernel_sources = {op for sources in kernels for op in sources}
    # The parameters among these count as constants, so that what is computed from them is folded
    # into one weight.
    folded = _sources_of_recurrent_weights(ops) | kernel_sources
    flow = gradients.of(flat)
    unused = _unused_parameters(parameters, ops, flow)
    notes = [*trace.notes, *_notes(flat, flow, modes)]
    if names := [op.name for op in ops if op in kernel_sources and op.name in parameters]:
        listed = text.some_of([repr(_PREFIX.sub("", name)) for name in names])
        notes.append(
            f"The module computes kernels from {listed} in each call. The model has the results as "
            "its weights, so each trains as a whole and without that constraint."
        )
    for op in ops:
        if op.weight:
            parameter = parameters.get(op.name)
            is_constant = parameter is None or op in folded
            op.weight = replace(op.weight, trains=_trains(parameter, flow), is_constant=is_constant)
        if op.type == "Resize":
            op.attributes = {**op.attributes, "is_of_a_module": True}
        if op.type != "Placeholder":
            op.name = _PREFIX.sub("", op.name)
    _mark_normalizations(ops, flat)
    for sources in kernels:
        _train_as_a_whole(sources)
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
        unused_parameters=unused,
    )
