"""Writing a module as ONNX with one of PyTorch's two exporters, and keeping what training needs.

By default both fold each BatchNorm into its convolution and leave Dropout out.
"""

from __future__ import annotations

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

from .calling import FlatModule, evaluating, without_fast_path
from .indexing import IndicesFromTheStart
from .packing import as_padded_batches
from .stable_functions import StableFunctions

_OPSET = 18
_WITH_DROPOUT = "Attention|^Dropout$"  # The names of such classes.
_FEWEST_IN_AN_EXAMPLE = 2  # PyTorch's present exporter takes a size of 1 for a fixed one.


def _dropout_with_its_rate(graph: Any, x: Any, rate: Any, is_training: Any) -> Any:
    """Writes `aten::dropout` as an ONNX Dropout with its rate, even outside training."""
    ratio = graph.op("Cast", rate, to_i=onnx.TensorProto.FLOAT)
    output, _mask = graph.op("Dropout", x, ratio, outputs=2)
    return output


class _Dropouts(torch.overrides.TorchFunctionMode):
    """A context in which each dropout that acts in training is traced as acting.

    One that is off gives its input itself. A trace would then take every later use of that input
    for a use of the dropout, and two calls on one input for one.

    Args:
        trusts_the_flag: Whether every part that calls `dropout` is traced in training mode, so that
            `training=False` means that it never acts.
    """

    def __init__(self, trusts_the_flag: bool) -> None:
        super().__init__()
        self._trusts_the_flag = trusts_the_flag

    def _dropout(
        self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if not p or (self._trusts_the_flag and not training):
            return input
        # In place, every later use of the input is a use of the dropout too.
        return torch.dropout_(input, p, True) if inplace else torch.dropout(input, p, True)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        called = self._dropout if function is torch.nn.functional.dropout else function
        return called(*args, **(kwargs or {}))


@contextlib.contextmanager
def _exporting(module: FlatModule) -> Iterator[None]:
    """Prepares the module for an export, and keeps the exporter quiet.

    Submodules with a dropout are traced as in training, which shows it.
    """
    disabled_before = logging.root.manager.disable
    logging.disable(max(disabled_before, logging.WARNING))
    try:
        with evaluating(module), without_fast_path(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for part in module.modules():
                is_of_that_kind = bool(re.search(_WITH_DROPOUT, type(part).__name__))
                part.training = is_of_that_kind or part in module.parts_that_show_dropout
            # A failing exporter prints its whole graph, and from C++.
            quiet = mock.patch.object(torch._C, "_jit_onnx_log", create=True)
            dropouts = _Dropouts(trusts_the_flag=module.shows_every_dropout)
            stable = StableFunctions(any(None in shape[1:] for shape in module.shapes))
            with quiet, contextlib.redirect_stdout(io.StringIO()), stable, dropouts:
                yield
    finally:
        logging.disable(disabled_before)


def _output_names(count: int) -> list[str]:
    return [f"output {number}" for number in range(count)]


def with_torchscript(module: FlatModule, path: Path, output_count: int) -> None:
    free_axes = {
        name: {axis: f"{name} {axis}" for axis, size in enumerate(shape) if size is None}
        for name, shape in zip(module.names, module.shapes)
    }
    torch.onnx.register_custom_op_symbolic("aten::dropout", _dropout_with_its_rate, _OPSET)
    try:
        with (
            _exporting(module),
            as_padded_batches(module),
            module.size_tests,
            IndicesFromTheStart(),
        ):
            # No trace may call a ScriptModule, so that is exported without the wrapper.
            is_scripted = isinstance(module.module, torch.jit.ScriptModule)
            torch.onnx.export(
                module.module if is_scripted else module,
                module.tensors_for(module.example),
                str(path),
                dynamo=False,
                opset_version=_OPSET,
                input_names=module.names,
                output_names=_output_names(output_count),
                dynamic_axes=free_axes,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                keep_initializers_as_inputs=True,  # Or weights with equal values become one.
            )
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::dropout", _OPSET)


def with_dynamo(module: FlatModule, path: Path, output_count: int) -> None:
    example, free_axes = [], []
    for array, shape in zip(module.example, module.shapes):
        axes = [axis for axis, size in enumerate(shape) if size is None]
        for axis in axes:
            if array.shape[axis] < _FEWEST_IN_AN_EXAMPLE:
                array = np.repeat(array, _FEWEST_IN_AN_EXAMPLE, axis)
        example.append(array)
        free_axes.append(dict.fromkeys(axes, torch.export.Dim.DYNAMIC))
    with _exporting(module):
        program: Any = torch.onnx.export(
            module,
            module.tensors_for(example),
            dynamo=True,
            dynamic_shapes=(tuple(free_axes),),  # One entry, for the `*tensors` of `forward`.
            input_names=module.names,
            output_names=_output_names(output_count),
            optimize=False,
            verbose=False,
        )
        program.save(path, external_data=True)
