"""Whether a Keras model gives what a trace gives."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import collector
from ..base.errors import KerasFileError
from ..importers.graphs.closeness import is_close, relative_error
from ..importers.graphs.rebuild import Rebuilt
from ..importers.graphs.recorded.regions import layer_exits
from ..importers.graphs.samples import Sample, Samples
from ..model import owners
from ..model.trace import (
    Levels,
    Port,
    Trace,
    TracedOp,
    constant_at,
    with_leaves,
    without_identities,
)
from ..runtime import run
from ..runtime.keras_internals import graph_of
from ..runtime.reference import Reference

# A quantized layer's outputs may be so many steps off on average. Rounding alone gives a quarter.
_MOST_STEPS = 2
# A difference counts once it is this many times what the trace's own rounding amounts to.
_MARGIN_OVER_ROUNDING = 20


class Difference(NamedTuple):
    """`description` is a clause such as "an output differs by 0.2 of its size"."""

    description: str
    sample: Sample
    has_run: bool = True


def may_squeeze_a_free_axis(op: TracedOp) -> bool:
    """Whether the op is a Squeeze that is given no axes, on a tensor with an axis of unknown size.

    `tf.squeeze(x)` turns (5, 1) into (5,), but (1, 1) into (). A Keras model has one rank.
    """
    if op.type != "Squeeze":
        return False
    # The axes are a second input or an attribute, depending on the format.
    has_axes_input = len(op.inputs) > 1
    if has_axes_input or op.attributes.get("squeeze_dims") or op.attributes.get("axes"):
        return False
    shape = op.inputs[0].shape
    return shape is None or None in shape


def _steps_apart(got: np.ndarray, wanted: np.ndarray, levels: Levels) -> float:
    """The mean distance in quantization steps, once `got` is clipped to the quantized range."""
    if got.shape != wanted.shape:
        return math.inf
    return float(np.abs(np.clip(got, levels.lowest, levels.highest) - wanted).mean() / levels.step)


class Check:
    """One model against one trace. Random draws are fixed on both sides.

    Args:
        rebuilt: What the model was made from, if it was rebuilt from this trace.

    Attributes:
        rejects_the_smallest_input: Whether it has failed on free sizes of 1, which the graph takes.
    """

    def __init__(
        self, model: Reference, trace: Trace, samples: Samples, rebuilt: Rebuilt | None = None
    ) -> None:
        self.model, self.trace, self.samples, self.rebuilt = model, trace, samples, rebuilt
        self.rejects_the_smallest_input = False
        self._may_lose_axes = any(map(may_squeeze_a_free_axis, trace.ops))

    def feed_for(self, sample: Sample) -> Any:
        """The sample's inputs in the order and the structure that the model takes."""
        if self.rebuilt:
            array_by_op = dict(zip(self.trace.input_ops, sample.inputs))
            return [array_by_op[op] for op in self.rebuilt.inputs]
        if graph_of(self.model.model) is None:  # A subclass needs the trace's lists and dicts.
            return with_leaves(self.trace.inputs, sample.inputs)
        return sample.inputs

    def outputs_for(
        self, sample: Sample, listeners: Collection[Any] = (), *, training: bool = False
    ) -> list[np.ndarray]:
        """Run the model on the sample, from fresh states and with fixed random draws."""
        collector.return_free_memory()
        run.reset_states(self.model.model)
        with run.with_fixed_draws(), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Keras warns of our own unusual sizes.
            feed = self.feed_for(sample)
            # A quantized trace has `levels`, and its layers are then checked one by one.
            must_run_eagerly = listeners or training or self.trace.levels
            may_compile = self.rebuilt is not None and not must_run_eagerly
            outputs = run.predict(
                self.model.model, feed, listeners, training=training, may_compile=may_compile
            )
            return run.arrays_in(outputs)

    def _problem(self, got: np.ndarray, port: Port, sample: Sample) -> str | None:
        """How `got` differs from the trace's value at the port, if it does."""
        wanted = sample.values[port]
        if levels := self.trace.levels.get(port):  # The trace quantizes this value.
            steps = _steps_apart(got, wanted, levels)
            return None if steps <= _MOST_STEPS else f"by {steps:.2g} quantization steps on average"
        if self._may_lose_axes and got.squeeze().shape == wanted.squeeze().shape:
            got = got.reshape(wanted.shape)
        if is_close(got, wanted, self.trace.is_rounded):
            return None
        if self.trace.is_rounded and port.op.type in ("ArgMax", "ArgMin"):
            return self._problem_with_choice(got, port, sample)
        error = relative_error(got, wanted)
        if not math.isfinite(error):
            return "in shape, or by NaN"
        # Some networks amplify rounding, so the error is held against the trace's own noise.
        is_precise = wanted.dtype.kind == "f" and not self.trace.is_rounded
        if is_precise and error <= _MARGIN_OVER_ROUNDING * self.samples.rounding_in(sample, port):
            return None
        return f"by {error:.2g} of its size"

    def _problem_with_choice(self, got: np.ndarray, port: Port, sample: Sample) -> str | None:
        """As `_problem`, for the indices that an ArgMax or an ArgMin gives.

        Rounding decides between close scores, so the scores of the two choices are compared.
        """
        op, wanted = port.op, sample.values[port]
        scores_port, *axis_ports = op.inputs
        scores = self.samples.fetch([scores_port], sample).get(scores_port)
        if scores is None or got.shape != wanted.shape:
            return "in its choices"
        # TensorFlow has the axis as a second input, and ONNX as an attribute.
        saved_axis = constant_at(axis_ports[0]) if axis_ports else op.attributes.get("axis", 0)
        axis = np.ravel(saved_axis)[0]  # It is saved as `1` or as `[1]`.
        shape = scores.max(axis, keepdims=True).shape
        ours = np.take_along_axis(scores, got.reshape(shape), axis)
        theirs = np.take_along_axis(scores, wanted.reshape(shape), axis)
        return None if is_close(ours, theirs, has_16_bit_floats=True) else "in its choices"

    @contextlib.contextmanager
    def _quantized_layers_in_step(self, sample: Sample, problems: list[str]) -> Iterator[None]:
        """Within the block, each layer that is quantized in the trace gives the trace's values.

        That keeps rounding from adding up. The layer's own output is first compared with the
        trace's, and any difference is appended to `problems`.
        """

        def traced_result(ports: Iterator[Port], name: str | None, got: np.ndarray) -> np.ndarray:
            port = next(ports)
            if problem := self._problem(got, port, sample):
                problems.append(f"the layer {name!r} differs {problem}")
            return sample.values[port]

        with contextlib.ExitStack() as stack:
            if self.rebuilt and self.trace.levels:
                for path, layer, _ in owners.stored_layers(self.rebuilt.model):
                    ports: list[Any] = self.rebuilt.results.get(layer, [])
                    # There is one port for each call of the layer, and all must be quantized.
                    if ports and self.trace.levels.keys() >= {*ports}:
                        instead = functools.partial(traced_result, iter(ports), layer.name)
                        stack.enter_context(run.giving(self.model.objects[path], instead))
            yield

    def _difference_on(self, sample: Sample) -> Difference | None:
        """How the model differs from the trace on this sample, or None if it does not."""
        problems: list[str] = []
        try:
            with self._quantized_layers_in_step(sample, problems):
                outputs = self.outputs_for(sample)
        except KerasFileError as error:
            if sample.has_extreme_sizes:  # A model need not run on those.
                self.rejects_the_smallest_input = True
                return None
            return Difference(f"it fails ({error.reason})", sample, has_run=False)
        if len(outputs) != len(self.trace.output_ports):
            return Difference("the number of outputs differs", sample)
        for got, port in zip(outputs, self.trace.output_ports):
            if problem := self._problem(got, port, sample):
                problems.append(f"an output differs {problem}")
        if not problems:
            return None
        fetch = functools.partial(self.samples.fetch, sample=sample)
        # For a quantized trace, `problems` already names any layer that differs.
        name = None if self.trace.levels else self.first_differing_layer(self.trace, sample, fetch)
        return Difference(problems[0] + (f", from the layer {name!r} on" if name else ""), sample)

    def differs_on_an_empty_sequence(self) -> bool:
        sample = self.samples.empty_sequence()
        return sample is not None and self._difference_on(sample) is not None

    def first_difference(self) -> Difference | None:
        return next(filter(None, map(self._difference_on, self.samples.all)), None)

    @property
    def sample_count(self) -> int:
        return len(self.samples.all)

    def _layer_outputs(
        self, names: Collection[str], sample: Sample, training: bool
    ) -> dict[str, np.ndarray]:
        """Run the model, and return the first output of each of its layers among `names`."""
        outputs: dict[str, np.ndarray] = {}

        def keep(name: str, given: Any, result: Any) -> None:
            with contextlib.suppress(Exception):  # A layer inside a loop is traced, and has none.
                outputs.setdefault(name, run.arrays_in(result)[0])

        layers = [layer for layer in self.model.model.layers if layer.name in names]
        listeners = [(layer, functools.partial(keep, layer.name)) for layer in layers]
        self.outputs_for(sample, listeners, training=training)
        return outputs

    def first_differing_layer(
        self,
        trace: Trace,
        sample: Sample,
        fetch: Callable[[Collection[Port]], Mapping[Port, np.ndarray]],
        *,
        training: bool = False,
    ) -> str | None:
        """The name of the first layer that gives other values than its namesake in `trace`.

        `fetch` gives the trace's values. In training, the layer may also be one that the model
        lacks, because it does nothing in a prediction.
        """
        exits = layer_exits(trace)  # {a layer's name: the tensors that leave it}
        outputs = self._layer_outputs(exits, sample, training)
        values = fetch({port for name in outputs for port in exits[name]})
        simplified_away = []  # Such as a layer that multiplies by 1 in a prediction.
        for name, ports in exits.items():
            if name in outputs:
                got = outputs[name]
                fetched = [values[port] for port in ports if port in values]
                candidates = [value for value in fetched if value.shape == got.shape]
                if candidates and not any(is_close(got, c, trace.is_rounded) for c in candidates):
                    return name
                continue
            # The model lacks this layer. That matters only if it does more than pass its input on.
            computes = any(name in without_identities(port).op.scope for port in ports)
            if training and computes:
                is_in_prediction = name in layer_exits(self.trace)
                if not is_in_prediction:
                    return name
                simplified_away.append(name)
        # Of several such layers, nothing says which one is to blame.
        return simplified_away[0] if len(simplified_away) == 1 else None
