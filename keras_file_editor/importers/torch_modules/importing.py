"""From a module to a checkpoint, by whichever exporter gets it right.

Neither is to be trusted: each fixes a length of some modules without a word. So an export is run
against the module on some edge cases before it is taken.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import formats
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...model.trace import NotRunnableError, Runner, Trace
from ...storage.files import Files
from ..graphs.closeness import is_close
from ..graphs.rebuild import require_rebuildable
from . import edge_cases, exporting, tracing, training_mode
from .calling import FlatModule
from .edge_cases import Case

_EXPORTERS = {"TorchScript": exporting.with_torchscript, "dynamo": exporting.with_dynamo}


def _example_case(module: FlatModule) -> Case:
    """The case for the user's example. Raises if two runs of the module differ on it."""
    outputs = module.predict(module.example)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)  # The second run starts from another random state.
        if not all(map(is_close, module.predict(module.example), outputs)):
            raise KerasFileError(
                "The module gives other outputs each time, even in `eval` mode, so nothing could "
                "prove an import. Import the part before its random draw, such as an encoder."
            )
    return Case("for the example", module.example, outputs)


def _as_in_a_prediction(trace: Trace) -> None:
    """Takes the `training_mode` input off each Dropout, in place, so that it drops nothing.

    Some modules were traced in training mode only to show their rate of dropout.
    """
    for op in (op for op in trace.ops if op.type == "Dropout"):
        del op.inputs[2:]  # A Dropout takes (data, ratio, training_mode).
        del op.definition.input[2:]  # The same in the ONNX node, which is what a run uses.


def _exported(
    module: FlatModule, export: Callable[..., None], files: Files, output_count: int
) -> Checkpoint:
    """Exports the module to a scratch ONNX file, and reads that."""
    path = files.scratch_folder().path / "module.onnx"
    try:
        export(module, path, output_count)
    except Exception as error:  # The exporters raise what the module's code leads them to.
        lines = str(error.__cause__ or error).strip().splitlines()
        # A first line that ends in a colon only leads up to the cause.
        start = " ".join(lines[:2] if lines and lines[0].rstrip().endswith(":") else lines[:1])
        raise KerasFileError(f"{type(error).__name__}: {start[:400]}") from error
    return formats.read(path, files)


def _agrees(trace: Trace, run: Runner, module: FlatModule, case: Case) -> bool:
    """Whether the graph runs on the case's inputs, and gives the module's outputs."""
    given = dict(zip(module.names, case.inputs))  # The graph lacks an input that is not used.
    try:
        got = run([given[op.name] for op in trace.input_ops], trace.output_ports)
    except NotRunnableError:
        return False
    pairs = zip(trace.output_ports, case.outputs)
    return all(is_close(got[port], wanted, trace.is_rounded) for port, wanted in pairs)


def _rare_differences(trace: Trace, module: FlatModule, cases: list[Case]) -> list[str]:
    """A note for each rare case in which the graph differs from the module. Any other raises."""
    run, notes = trace.runner(), []
    for case in cases:
        if _agrees(trace, run, module, case):
            continue
        if not case.is_rare:
            advice = ""
            has_other_sizes = case.inputs[0].shape != module.example[0].shape
            if any(x.dtype == "float64" for x in module.example):
                advice = " An export has some constants in 32 bits only. Try `net.float()`."
            elif has_other_sizes:
                advice = " If its code branches on a size, give that size a number in `shapes`."
            raise KerasFileError(f"its graph differs from the module {case.description}.{advice}")
        notes.append(f"PyTorch's export gives other outputs than the module {case.description}.")
    return notes


class _Export(NamedTuple):
    """A usable export. `notes` has its `_rare_differences`, and `untried` what was not run."""

    saved: Checkpoint
    trace: Trace
    notes: list[str]
    untried: list[str]


def _checked_export(
    module: FlatModule, export: Callable[..., None], files: Files, cases: list[Case]
) -> _Export:
    """Exports the module. Raises if Keras cannot compute the graph, or if it fails a case."""
    saved = _exported(module, export, files, output_count=len(cases[0].outputs))
    assert saved.export.trace
    trace = saved.export.trace()
    _as_in_a_prediction(trace)
    require_rebuildable(trace)
    # The export has shown which sizes the module's code tests.
    has_attention = any(op.type in ("Softmax", "Attention") for op in trace.ops)
    more_cases, untried = edge_cases.beyond_size_tests(module, has_attention)
    return _Export(saved, trace, _rare_differences(trace, module, [*cases, *more_cases]), untried)


def _best_export(module: FlatModule, files: Files, cases: list[Case]) -> _Export:
    """The first export that gives what the module does, or else the one that differs least."""
    usable: list[_Export] = []
    problems = ""
    for name, export in _EXPORTERS.items():
        try:
            result = _checked_export(module, export, files, cases)
        except KerasFileError as error:
            problems += f"\n  With its {name} exporter: {error.reason}"
            continue
        if not result.notes:
            return result
        usable.append(result)
    if not usable:
        raise KerasFileError(
            f"PyTorch cannot export {type(module.module).__name__} as a graph that Keras can "
            f"compute.{problems}\nImport its parts one by one. Or write the model in Keras, and "
            "repair its state dict into that."
        )
    return min(usable, key=lambda result: len(result.notes))


def _classes_of_parts(module: Any) -> dict[str, str | None]:
    """{a submodule's path: the name of its class, or None if that is PyTorch's own}"""
    return {
        path: None if type(part).__module__.startswith("torch.") else type(part).__name__
        for path, part in module.named_modules()
        if path  # The module itself has the path "".
    }


def checkpoint_of(module: Any, inputs: Any, shapes: Any, files: Files) -> Checkpoint:
    """The module as a checkpoint with a trace, which has been checked against the module."""
    if not isinstance(module, torch.nn.Module):
        raise KerasFileError(
            f"Expected a `torch.nn.Module`. Received: {type(module).__name__}. For a state dict, "
            "make the module and call its `load_state_dict` first."
        )
    flat = FlatModule(module, inputs, shapes)
    if any(getattr(part, "max_norm", None) for part in module.modules()):
        raise KerasFileError(
            "An Embedding with `max_norm` changes its own weights in each call, so it is not run. "
            "Renormalize its rows once, and set `max_norm = None`."
        )
    if any(weight.dtype == torch.bfloat16 for weight in module.parameters()):
        raise KerasFileError(
            "onnxruntime cannot run bfloat16 on a CPU, so no export could be checked. Import "
            "`net.float()` with a float32 example, and then call `set_dtype_policy('bfloat16')`."
        )
    example = _example_case(flat)
    modes = training_mode.of(flat)
    flat.parts_that_show_dropout = modes.with_only_dropout
    flat.shows_every_dropout = modes.shows_every_dropout
    has_branches = edge_cases.branches_on_values(flat)
    cases = [example, *edge_cases.cases_for(flat, has_branches)]
    try:
        saved, exported_trace, notes, untried = _best_export(flat, files, cases)
    except KerasFileError:
        if not modes.packs_sequences:
            raise
        raise KerasFileError(
            "PyTorch cannot export this use of `pack_padded_sequence`. Give it the lengths as a "
            "tensor, with `enforce_sorted=False` in the place of any sorting, and pass its result "
            "straight to an LSTM, a GRU or an RNN."
        ) from None
    notes += untried
    if flat.packing.has_lengthened:
        notes.append(
            "`pad_packed_sequence` cut a batch to its longest sample, and the model keeps all the "
            "steps that it is given. For the same outputs, pad a batch only as far as its longest."
        )
    if has_branches:
        notes.append(
            "The module's Python code reads values that come from its inputs. The model always "
            "takes the path that the example took."
        )
    described = replace(exported_trace, notes=notes, module_classes=_classes_of_parts(module))
    trace = tracing.for_the_module(described, flat, modes)
    # Without `read_trace`, nothing can read the ONNX file anew and lose what the module added.
    facts = replace(saved.export, trace=lambda: trace, read_trace=None)
    return replace(saved, export=facts, path=Path(type(module).__name__))
