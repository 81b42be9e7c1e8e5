"""From a module to a checkpoint, by whichever exporter gets it right.

Neither is to be trusted: each fixes a length of some modules without a word. So an export is run
against the module on some edge cases before it is taken.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ... import formats
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...model.trace import NotRunnableError, Trace
from ...storage.files import Files
from ..graphs.closeness import is_close
from ..graphs.rebuild import require_rebuildable
from . import edge_cases, exporting, tracing
from .calling import FlatModule
from .edge_cases import Case

_EXPORTERS = {"TorchScript": exporting.with_torchscript, "dynamo": exporting.with_dynamo}


def _example_case(module: FlatModule) -> Case:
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
    """Some modules were traced in training mode only to show their rate of dropout."""
    for op in (op for op in trace.ops if op.type == "Dropout"):
        del op.inputs[2:]
        del op.definition.input[2:]


def _exported(
    module: FlatModule, export: Callable[..., None], files: Files, output_count: int
) -> Checkpoint:
    path = files.scratch_folder().path / "module.onnx"
    try:
        export(module, path, output_count)
    except Exception as error:  # The exporters raise what the module's code leads them to.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KerasFileError(f"{type(error).__name__}: {reason[:300]}") from error
    return formats.read(path, files)


def _rare_differences(trace: Trace, module: FlatModule, cases: list[Case]) -> list[str]:
    """Raises if the graph differs from the module in any case but a rare one."""
    _as_in_a_prediction(trace)
    require_rebuildable(trace)
    run, found = trace.runner(), []
    for case in cases:
        given = dict(zip(module.names, case.inputs))  # The graph lacks an input that is not used.
        with contextlib.suppress(NotRunnableError):
            got = run([given[op.name] for op in trace.input_ops], trace.output_ports)
            pairs = zip(trace.output_ports, case.outputs)
            if all(is_close(got[port], wanted, trace.is_rounded) for port, wanted in pairs):
                continue
        if not case.is_rare:
            advice = ""
            if case.inputs[0].shape != module.example[0].shape:
                advice = " If its code branches on a size, give that size a number in `shapes`."
            raise KerasFileError(f"its graph differs from the module {case.description}.{advice}")
        found.append(f"PyTorch's export gives other outputs than the module {case.description}.")
    return found


def checkpoint_of(module: Any, inputs: Any, shapes: Any, files: Files) -> Checkpoint:
    """The first export that gives what the module does, or else one that differs only rarely."""
    if not isinstance(module, torch.nn.Module):
        raise KerasFileError(
            f"Expected a `torch.nn.Module`. Received: {type(module).__name__}. For a state dict, "
            "make the module and call its `load_state_dict` first."
        )
    flat = FlatModule(module, inputs, shapes)
    if any(getattr(each, "max_norm", None) for each in module.modules()):
        raise KerasFileError(
            "An Embedding with `max_norm` changes its own weights in each call, so it is not run. "
            "Renormalize its rows once, and set `max_norm = None`."
        )
    cases, has_branches = [_example_case(flat)], edge_cases.branches_on_values(flat)
    cases += edge_cases.cases_for(flat, has_branches)
    usable: list[tuple[Checkpoint, Trace, list[str]]] = []
    problems = ""
    for name, export in _EXPORTERS.items():
        try:
            saved = _exported(flat, export, files, len(cases[0].outputs))
            assert saved.export.trace
            trace = saved.export.trace()
            usable.append((saved, trace, _rare_differences(trace, flat, cases)))
        except KerasFileError as error:
            problems += f"\n  With its {name} exporter: {error.reason}"
        if usable and not usable[-1][2]:
            break
    if not usable:
        raise KerasFileError(
            f"PyTorch cannot export {type(module).__name__} as a graph that Keras can compute."
            f"{problems}\nImport its parts one by one. Or write the model in Keras, and repair its "
            "state dict into that."
        )
    saved, trace, notes = min(usable, key=lambda each: len(each[2]))
    if has_branches:
        notes.append(
            "The module's Python code reads values that come from its inputs. The model always "
            "takes the path that the example took."
        )
    classes = {
        path: None if type(each).__module__.startswith("torch.") else type(each).__name__
        for path, each in module.named_modules()
        if path
    }
    own = tracing.for_the_module(replace(trace, notes=notes, module_classes=classes), flat)
    facts = replace(saved.export, trace=lambda: own, read_trace=None)
    return replace(saved, export=facts, path=Path(type(module).__name__))
