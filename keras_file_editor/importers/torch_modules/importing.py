"""From a module to a checkpoint, by whichever exporter gets it right.

Neither is to be trusted: each fixes a length of some modules without a word. So an export is run
against the module at a second size before it is taken.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import formats
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...model.trace import NotRunnableError, Trace
from ...storage.files import Files
from ..graphs.closeness import is_close
from ..graphs.rebuild import require_known_and_stateless
from . import exporting, tracing
from .calling import FlatModule

Arrays = list[np.ndarray]
_OTHER_SIZES: tuple[Callable[[int], int], ...] = (
    lambda size: size + 3,
    lambda size: size * 2,
    lambda size: size - 1,
    lambda size: size // 2,
)


def _resized(array: np.ndarray, shape: tuple[int | None, ...], change: Callable[[int], int]) -> Any:
    for axis, size in enumerate(array.shape):
        if shape[axis] is None:
            array = np.take(array, np.arange(max(1, change(size))) % size, axis)
    return array


def _runs(module: FlatModule) -> Iterator[tuple[Arrays, Arrays]]:
    """(inputs, the module's outputs) for the example, and then at other free sizes."""
    outputs = module.predict(module.example)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)  # The second run starts from another random state.
        if not all(map(is_close, module.predict(module.example), outputs)):
            raise KerasFileError(
                "The module gives other outputs each time, even in `eval` mode, so nothing could "
                "prove an import. Import the part before its random draw, such as an encoder."
            )
    yield module.example, outputs
    for change in _OTHER_SIZES if any(None in shape for shape in module.shapes) else ():
        with contextlib.suppress(NotRunnableError):
            inputs = [_resized(x, shape, change) for x, shape in zip(module.example, module.shapes)]
            yield inputs, module.predict(inputs)
            return


def _as_in_a_prediction(trace: Trace) -> None:
    """Some modules were traced in training mode only to show their rate of dropout."""
    for op in (op for op in trace.ops if op.type == "Dropout"):
        del op.inputs[2:]
        del op.definition.input[2:]


def _exported(
    module: FlatModule, export: Callable[..., None], files: Files, run: tuple[Arrays, Arrays]
) -> Checkpoint:
    inputs, wanted = run
    path = files.scratch_folder().path / "module.onnx"
    try:
        export(module, path, len(wanted))
    except Exception as error:  # The exporters raise what the module's code leads them to.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KerasFileError(f"{type(error).__name__}: {reason[:300]}") from error
    saved = formats.read(path, files)
    assert saved.export.trace
    trace = saved.export.trace()
    _as_in_a_prediction(trace)
    require_known_and_stateless(trace.ops, replace(trace, source="the module"))
    # An input that no output depends on is not in the graph.
    given = dict(zip(module.names, inputs))
    got = trace.runner()([given[op.name] for op in trace.input_ops], trace.output_ports)
    if not all(
        is_close(got[port], y, trace.is_rounded) for port, y in zip(trace.output_ports, wanted)
    ):
        raise KerasFileError("its graph does not give the module's outputs at another size.")
    own = functools.cache(functools.partial(tracing.for_the_module, trace, module))
    export_facts = replace(saved.export, trace=own, cut=None)
    return replace(saved, export=export_facts, path=Path(type(module.module).__name__))


def checkpoint_of(module: Any, inputs: Any, shapes: Any, files: Files) -> Checkpoint:
    if not isinstance(module, torch.nn.Module):
        raise KerasFileError(
            f"Expected a `torch.nn.Module`. Received: {type(module).__name__}. For a state dict, "
            "make the module and call its `load_state_dict` first."
        )
    flat = FlatModule(module, inputs, shapes)
    *_, last_run = _runs(flat)
    problems = []
    for name, export in (
        ("TorchScript", exporting.with_torchscript),
        ("dynamo", exporting.with_dynamo),
    ):
        try:
            return _exported(flat, export, files, last_run)
        except KerasFileError as error:
            problems.append(f"\n  With its {name} exporter: {error.reason}")
    raise KerasFileError(
        f"PyTorch cannot export {type(module).__name__} as a graph that Keras can compute."
        + "".join(problems)
        + "\nIf its code branches on a size, fix that size in `shapes`. Or write the model in "
        "Keras, and repair its state dict into that."
    )
