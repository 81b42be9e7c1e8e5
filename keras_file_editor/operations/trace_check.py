"""Whether a rebuilt model gives what its trace gives."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np

from ..migration.rebuilding.closeness import is_close, relative_error
from ..migration.rebuilding.rebuild import Rebuilt
from ..migration.rebuilding.samples import Sample, Samples
from ..model import owners
from ..model.trace import Levels, Port, Trace
from ..runtime import run
from ..runtime.reference import Reference

# A quantized layer's outputs may be so many steps off on average. Rounding alone gives a quarter.
_MOST_STEPS = 2


def _steps_apart(got: np.ndarray, wanted: np.ndarray, levels: Levels) -> float:
    if got.shape != wanted.shape:
        return math.inf
    return float(np.abs(np.clip(got, levels.lowest, levels.highest) - wanted).mean() / levels.step)


class _Run:
    """One sample through the model.

    A layer that draws noise is made to give the trace's own draw. A layer that is quantized in the
    trace is compared with that, and then gives the trace's values, so that no rounding adds up.
    """

    def __init__(self, trace: Trace, rebuilt: Rebuilt, sample: Sample) -> None:
        self.trace, self.rebuilt, self.sample = trace, rebuilt, sample
        self.problems: list[str] = []
        is_half = any("float16" in dtype for op in trace.ops for dtype in op.dtypes)
        self.is_coarse = is_half or trace.has_quantized_weights

    def compare(self, got: np.ndarray, port: Port, what: str) -> None:
        wanted = self.sample.result.values[port]
        if levels := self.trace.levels.get(port):
            if not (steps := _steps_apart(got, wanted, levels)) <= _MOST_STEPS:
                self.problems.append(f"{what} differs by {steps:.2g} quantization steps on average")
        elif not is_close(got, wanted, self.is_coarse):
            error = relative_error(got, wanted)
            by = f"by {error:.2g} of its size" if math.isfinite(error) else "in shape, or by NaN"
            self.problems.append(f"{what} differs {by}")

    def traced_result(self, ports: Iterator[Port], name: str | None, got: np.ndarray) -> np.ndarray:
        """`name` is None for a layer whose own result cannot be compared."""
        port = next(ports)
        if name is not None:
            self.compare(got, port, f"the layer {name!r}")
        return self.sample.result.values[port]

    def through(self, model: Reference) -> list[str]:
        given = dict(zip(self.trace.input_ops, self.sample.inputs))
        run.reset_states(model.model)
        with contextlib.ExitStack() as stack:
            for path, layer, _ in owners.stored_layers(self.rebuilt.model):
                ports, name = self.rebuilt.noise.get(layer), None
                results = self.rebuilt.results.get(layer, [])
                if results and self.trace.levels.keys() >= {*results}:
                    ports, name = results, layer.name
                if ports:
                    instead = functools.partial(self.traced_result, iter(ports), name)
                    stack.enter_context(run.giving(model.objects[path], instead))
            outputs = run.predict(model.model, [given[op] for op in self.rebuilt.inputs])
        for got, port in zip(run.arrays_in(outputs), self.trace.output_ports, strict=True):
            self.compare(got, port, "an output")
        return self.problems


def first_difference(
    model: Reference, rebuilt: Rebuilt, trace: Trace, samples: Samples
) -> str | None:
    for sample in samples.drawn:
        if problems := _Run(trace, rebuilt, sample).through(model):
            return problems[0]
    return None
