"""The other side of `verify`, where that is the file in its own Keras, or the file's graph.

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
    """What the original or the graph gave for our inputs.

    `layers` has what each of the model's own layers gave for the first batch, by its name.
    """

    description: str
    outputs: list[np.ndarray]
    layers: dict[str, list[np.ndarray]]
    quantization_step: float = 0  # The largest of any output. 0 if none is quantized.
    # A converter folds and fuses layers, so one of the same name there may do more than ours.
    is_converted: bool = False


def _side(description: str, runs: list[Predictions], ours: Recording) -> RealSide:
    """Join `runs`, one for each of our batches, into one set of outputs for each of our feeds."""
    remaining, outputs = iter(runs), []
    for batches in ours.batches:
        outputs += joined([run.outputs for run in itertools.islice(remaining, len(batches))])
    return RealSide(description, outputs, runs[0].layers)  # Layers count on the first batch only.


def in_original(original: Original, saved: Checkpoint, ours: Recording) -> RealSide:
    batches = [batch for feed in ours.batches for batch in feed]
    runs = originals.predictions(original, local_path(saved), batches)
    return _side(f"{saved.label}, run by Keras 2 in {originals.label_of(original)}", runs, ours)


def _for_trace(trace: Trace, batch: list[np.ndarray], names: list[str]) -> list[np.ndarray]:
    """Our inputs, which have these `names`, in the trace's order and dtypes.

    If the trace has all our names, they go by name, and its other inputs get zeros. Otherwise they
    go by position.
    """
    ops = trace.input_ops
    by_name = dict(zip(names, batch))
    their_names = [op.name.replace("/", "_") for op in ops]  # A Keras name cannot have a slash.
    each_has_its_own_name = len(by_name) == len(batch)
    if each_has_its_own_name and by_name.keys() <= set(their_names):
        zeros = {}
        for name, op in zip(their_names, ops):
            shape = Port(op).shape or ()
            zeros[name] = np.zeros([size or 1 for size in shape])  # A free size is None.
        batch = [by_name.get(name, zeros[name]) for name in their_names]
    if len(batch) != len(ops):
        raise KerasFileError(f"Its graph takes {len(ops)} inputs, and this model {len(batch)}.")
    dtypes = [op.dtypes[0] for op in ops]  # An input op has one output.
    return [x if dtype == "string" else x.astype(dtype) for x, dtype in zip(batch, dtypes)]


def in_its_graph(saved: Checkpoint, trace: Trace, ours: Recording, names: list[str]) -> RealSide:
    """Run the file's trace on our batches. `names` are those of our model's inputs."""
    run, exits = trace.runner(), layer_exits(trace)
    runs: list[Predictions] = []
    for batch in itertools.chain.from_iterable(ours.batches):
        watched = {} if runs else exits  # Layers are compared on the first batch only.
        wanted = {*trace.output_ports, *itertools.chain.from_iterable(watched.values())}
        values = run(_for_trace(trace, batch, names), wanted)
        layers = {}
        for name, ports in watched.items():
            layers[name] = [values[port] for port in ports if port in values]
        runs.append(Predictions([values[port] for port in trace.output_ports], layers))
    steps = [trace.levels[port].step for port in trace.output_ports if port in trace.levels]
    side = _side(f"the graph of {saved.label}", runs, ours)
    is_converted = saved.provenance.layout is Layout.EXPORT
    return side._replace(quantization_step=max(steps, default=0), is_converted=is_converted)


def layer_gaps(
    ours: Recording, theirs: RealSide, rtol: float, atol: float
) -> Iterator[LayerDifference]:
    """How far each of our top-level layers is from the other side's layer of the same name.

    That layer may have several tensors. Of those with our output's shape, the nearest counts.
    """
    for path in ours.layers:
        name = ours.described.root[path].name
        is_top_level = path.count("/") == 1  # Such as `layers/dense`.
        if is_top_level and name in theirs.layers:
            output = next(ours.outputs_of(path))
            candidates = [array for array in theirs.layers[name] if array.shape == output.shape]
            if candidates:
                gaps = [gap([output], [array], rtol, atol) for array in candidates]
                # One within the tolerance comes before any that is not.
                nearest = min(gaps, key=lambda apart: (not apart.ok, apart.largest))
                yield LayerDifference(name, path, *nearest)
