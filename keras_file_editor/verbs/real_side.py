"""The other side of `verify`, where that is the real thing: the file in its own Keras, or
its graph.

Neither goes through our rules for old files, so agreeing with them is proof of those rules.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..analysis.verification import LayerDifference, gap
from ..base.errors import KerasFileError
from ..importers.graphs.recorded.regions import layer_exits
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..model.trace import Port, Trace
from ..runtime import original as originals
from ..runtime.original import Original, Predictions
from .from_original import local_path
from .recording import Recording, joined


class RealSide(NamedTuple):
    """`layers` has what each of the model's own layers gave for the first batch, by its name."""

    description: str
    outputs: list[np.ndarray]
    layers: dict[str, list[np.ndarray]]
    step: float = 0  # The largest quantization step of an output.
    # A converter folds and fuses layers, so one of the same name there may do more than ours.
    is_converted: bool = False


def _side(description: str, runs: list[Predictions], ours: Recording) -> RealSide:
    remaining, outputs = iter(runs), []
    for batches in ours.batches:
        outputs += joined([run.outputs for run in itertools.islice(remaining, len(batches))])
    return RealSide(description, outputs, runs[0].layers)


def in_original(original: Original, saved: Checkpoint, ours: Recording) -> RealSide:
    batches = [batch for feed in ours.batches for batch in feed]
    runs = originals.predictions(original, local_path(saved), batches)
    return _side(f"{saved.label}, run by Keras 2 in {originals.label_of(original)}", runs, ours)


def _for_trace(trace: Trace, batch: list[np.ndarray], names: list[str]) -> list[np.ndarray]:
    """Our inputs in the trace's order and dtypes. They go by name where all ours are the
    trace's.
    """
    ops = trace.input_ops
    by_name = dict(zip(names, batch))
    theirs = [op.name.replace("/", "_") for op in ops]
    if len(by_name) == len(batch) and by_name.keys() <= {*theirs}:
        unused = {n: np.zeros([s or 1 for s in Port(op).shape or ()]) for n, op in zip(theirs, ops)}
        batch = [(unused | by_name)[name] for name in theirs]
    if len(batch) != len(ops):
        raise KerasFileError(f"Its graph takes {len(ops)} inputs, and this model {len(batch)}.")
    return [x if op.dtypes[0] == "string" else x.astype(op.dtypes[0]) for x, op in zip(batch, ops)]


def in_its_graph(saved: Checkpoint, trace: Trace, ours: Recording, names: list[str]) -> RealSide:
    run, exits = trace.runner(), layer_exits(trace)
    runs: list[Predictions] = []
    for batch in (batch for feed in ours.batches for batch in feed):
        inner = {} if runs else exits
        wanted = {*trace.output_ports, *(port for ports in inner.values() for port in ports)}
        values = run(_for_trace(trace, batch, names), wanted)
        layers = {name: [values[p] for p in ports if p in values] for name, ports in inner.items()}
        runs.append(Predictions([values[port] for port in trace.output_ports], layers))
    steps = [trace.levels[port].step for port in trace.output_ports if port in trace.levels]
    side = _side(f"the graph of {saved.label}", runs, ours)
    is_converted = saved.provenance.layout is Layout.EXPORT
    return side._replace(step=max(steps, default=0), is_converted=is_converted)


def layer_gaps(
    ours: Recording, theirs: RealSide, rtol: float, atol: float
) -> Iterator[LayerDifference]:
    """The layers pair by name. Of a layer's tensors over there, the nearest to ours counts."""
    for path in ours.layers:
        name = ours.described.root[path].name
        if path.count("/") == 1 and name in theirs.layers:
            first = next(ours.outputs_of(path))
            alike = [array for array in theirs.layers[name] if array.shape == first.shape]
            if alike:
                nearest = min(gap([first], [array], rtol, atol) for array in alike)
                yield LayerDifference(name, path, *nearest)
