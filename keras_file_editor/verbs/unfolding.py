"""Undoing what a converter has folded into a kernel, and checking the filled model.

For `Conv2D(Rescaling(0.5)(x))`, TFLite has only a convolution with half the kernel. The user's
model still halves its input, so it needs the whole one. Such a factor shows when both models run:
what one layer is given is then a multiple of what its counterpart is given.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base import names
from ..base.errors import KerasFileError
from ..edits.steps import Step
from ..importers.graphs.closeness import is_close, relative_error
from ..model.live import live
from ..model.owned import OwnedWeight
from ..runtime import run
from ..runtime.keras_internals import graph_of
from ..runtime.reference import Reference
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor

_MOST_ROWS = 4096  # Of a layer's input, to fit a line through.
_FEWEST_ROWS = 8  # With fewer, a line for each channel could fit by chance.
_WIDENING = 64  # Takes drawn floats to the size of an image's pixels.


def _rows(array: np.ndarray) -> np.ndarray:
    """The array as (positions, channels) in float64, thinned out to about `_MOST_ROWS` rows."""
    rows = array.reshape(-1, array.shape[-1])
    # `| 1` makes the stride odd, so that it does not keep to the same few columns of an image whose
    # width is even.
    stride = max(1, len(rows) // _MOST_ROWS) | 1
    return rows[::stride].astype("float64")


def _line_through(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """(factor, shift) for each channel, with `ours * factor + shift == theirs`. None if none fit.

    Both are (positions, channels). The fit is by least squares.
    """
    is_padding = ~ours.any(axis=1) & ~theirs.any(axis=1)
    ours, theirs = ours[~is_padding], theirs[~is_padding]
    # One factor for all channels also holds for a channel that these inputs leave at zero.
    common_factor = (ours * theirs).sum() / max((ours * ours).sum(), 1e-30)  # Never divide by 0.
    channel_count = ours.shape[1]
    factor = np.full(channel_count, common_factor)
    if is_close(ours * factor, theirs):
        return factor, np.zeros_like(factor)
    if len(ours) < _FEWEST_ROWS:
        return None
    centred = ours - ours.mean(axis=0)
    spread = (centred * centred).sum(axis=0)
    if not spread.all():  # Any factor would fit a channel that never varies.
        return None
    factor = (centred * theirs).sum(axis=0) / spread
    shift = theirs.mean(axis=0) - factor * ours.mean(axis=0)
    return (factor, shift) if is_close(ours * factor + shift, theirs) else None


def _without_padding(given: np.ndarray, wanted_shape: tuple[int, ...]) -> np.ndarray:
    """`given` without its rows and columns of zeros, along each axis where it is too large.

    The converter merges a ZeroPadding into the convolution, whose input is then smaller.
    """
    if given.ndim != len(wanted_shape):
        return given
    for axis in range(1, given.ndim - 1):  # Those between the batch and the channels.
        if given.shape[axis] > wanted_shape[axis]:
            others = tuple(other for other in range(given.ndim) if other != axis)
            given = given.compress(given.any(axis=others), axis)
    return given


def _fits(array: np.ndarray, shape: tuple[int | None, ...]) -> bool:
    """Whether the array has this shape, apart from the batch axis and the free sizes.

    An array with fewer than three axes always fits, as it has no channels to move.
    """
    return array.ndim < 3 or all(n in (None, size) for n, size in zip(shape[1:], array.shape[1:]))


def _channels_last(array: np.ndarray) -> np.ndarray:
    """(batch, channels, ...) as (batch, ..., channels)"""
    return np.moveaxis(array, 1, -1)


def _takes_channels_first(model_input: Any) -> bool:
    """Whether a Permute, or a layer with its channels first, reads this input of a model."""
    readers = (node.operation for node in model_input._keras_history.operation._outbound_nodes)
    return any(
        type(reader).__name__ in ("Permute", "Transpose")
        or getattr(reader, "data_format", None) == "channels_first"
        for reader in readers
    )


def _laid_out_for(our_input: Any, their_input: Any, array: np.ndarray) -> np.ndarray:
    """The array for an input of the export, with its channels last if our model has them so."""
    if not _fits(array, our_input.shape):
        return _channels_last(array)
    # Where the length equals the channels, either layout fits, and only a Permute tells.
    needs_turning = _takes_channels_first(their_input) and not _takes_channels_first(our_input)
    if needs_turning and array.ndim > 2 and _fits(_channels_last(array), our_input.shape):
        return _channels_last(array)
    return array


def _widened(feed: list[np.ndarray]) -> list[np.ndarray]:
    """Inputs as large as pixels, for a model of images and for one with a fitted factor.

    Behind `Rescaling(1 / 255)`, small inputs are nearly one flat image. A gate that is computed
    from them hardly varies, so a wrong gate looks like a factor.
    """
    return [array * _WIDENING if array.dtype.kind == "f" else array for array in feed]


def _caller_of(path: str, model: Reference) -> Any:
    """The layer whose input shows what the weights at `path` are given. None if there is none.

    On JAX, a cell runs inside a compiled loop, where its inputs have no values.
    """
    holder, key = names.split(path)
    if key == "cell":
        return model.objects[holder]
    return None if "cell" in path.split("/") else model.objects[path]


def _constant(values: np.ndarray) -> recipes.Value:
    return recipes.Value(ArrayTensor(values.astype("float32")))


class Unfolding:
    """Runs the user's model beside the rebuilt one, and takes folded factors out of its weights.

    Args:
        weights: What fills the user's model, by path. This changes it.
        pairs: {the path of a layer of the user's model: that of the rebuilt model's}
        normalization_after: {the path of a layer: that of the BatchNormalization after it}
        has_channels_first: Whether the export may have its images so, and the user's model not.
    """

    def __init__(
        self,
        rebuilt: Reference,
        model: Reference,
        weights: dict[str, OwnedWeight],
        pairs: Mapping[str, str],
        normalization_after: Mapping[str, str],
        has_channels_first: bool,
    ) -> None:
        self.has_channels_first = has_channels_first
        self.rebuilt, self.model, self.weights, self.pairs = rebuilt, model, weights, pairs
        self.normalization_after = normalization_after
        nodes = model.checkpoint.root.walk()
        self.normalizations = [path for path, node in nodes if live(node).base == "Normalization"]
        self.steps: list[Step] = []
        self.given_other_values: list[str] = []  # The layers whose inputs no factor explains.
        # (factor, shift) for the layers whose inputs differ by more than a factor.
        self.shifted: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def _path_of(self, layer: str, role: str) -> str | None:
        weights = self.model.checkpoint.root[layer].weights
        return next((names.join(layer, key) for key, w in weights.items() if w.role == role), None)

    def _load(self, layer: str) -> None:
        """Assign the layer's entries in `weights` to its variables in the user's model."""
        wanted = self.model.checkpoint.root[layer].weights
        values = {
            str(w.role): self.weights[names.join(layer, key)].tensor for key, w in wanted.items()
        }
        run.assign(self.model.objects[layer], values)

    def _shift_bias(self, layer: str, kernel: str, shift: np.ndarray) -> bool:
        """Make up in the layer's bias for a `shift` of its input. Returns whether that was
        possible.

        For `Dense(Rescaling(1, offset=-1)(x))`, TFLite has the offset's share in the bias. A layer
        without a bias has given its own to the BatchNormalization after it.
        """
        bias = self._path_of(layer, "bias")
        if bias is None and layer in self.normalization_after:
            bias = self._path_of(self.normalization_after[layer], "beta")
        base = str(live(self.model.checkpoint.root[layer]).base)
        # The last axis of a depthwise kernel is not that of the bias.
        if bias is None or base.startswith(("Depthwise", "Separable")):
            return False
        # The kernel is (..., inputs, outputs). Each output gains the weighted sum of the shifts.
        values = np.asarray(self.weights[kernel].tensor, "float64")
        share = (values * shift[:, None]).reshape(-1, values.shape[-1]).sum(axis=0)
        if share.shape != self.weights[bias].tensor.shape:
            return False
        shifted = functools.partial(recipes.Calculated, "+", right=_constant(share))
        self.weights[bias] = self.weights[bias].rewritten(shifted)
        self.steps.append(Step("shift", None, bias, "the converter folded an offset into it"))
        bias_owner, _key = names.split(bias)
        self._load(bias_owner)
        return True

    def _scale_kernel(self, layer: str, given: np.ndarray, wanted: np.ndarray) -> None:
        """Scale the layer's kernel, if its input `given` is a multiple of its counterpart's
        `wanted`.

        If the inputs also differ by a shift, that goes into the bias; or into `shifted`, if the
        model has a Normalization that may explain it. This is called just before the layer
        computes, so that the later layers get the right values.
        """
        kernel = self._path_of(layer, "kernel") or self._path_of(layer, "depthwise_kernel")
        given = _without_padding(given, wanted.shape)
        if kernel is None or given.shape != wanted.shape or is_close(given, wanted):
            return
        line = _line_through(_rows(given), _rows(wanted))
        if line is None:
            self.given_other_values.append(layer)
        # A kernel is (..., inputs, outputs), except that a transposed convolution swaps the two.
        if line is None or "Transpose" in str(live(self.model.checkpoint.root[layer]).base):
            return
        factor, shift = line
        input_channels = self.weights[kernel].tensor.shape[-2]
        if input_channels != len(factor):  # As in a convolution with groups.
            return
        is_shifted = not is_close(_rows(given) * factor, _rows(wanted))
        if is_shifted and self.normalizations:
            self.shifted.setdefault(layer, (factor, shift))
            return
        if is_shifted:
            is_made_up_for = self._shift_bias(layer, kernel, shift)
            if not is_made_up_for:
                return
        scaled = functools.partial(recipes.Calculated, "*", right=_constant(factor[:, None]))
        self.weights[kernel] = self.weights[kernel].rewritten(scaled)
        self.steps.append(Step("scale", None, kernel, "the converter folded a factor into it"))
        self._load(layer)

    def _run(self, feed: list[np.ndarray], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Run the user's model, and scale kernels on the way. Returns its outputs.

        `inputs` has what the rebuilt model's layers were given, by path. With none, nothing is
        scaled.
        """
        self.shifted = {}
        with contextlib.ExitStack() as stack:
            for layer, source in self.pairs.items():
                if source in inputs and (caller := _caller_of(layer, self.model)):
                    before = functools.partial(self._scale_kernel, layer, wanted=inputs[source])
                    stack.enter_context(run.before_first_call(caller, before))
            return run.arrays_in(run.predict(self.model.model, feed))

    def _set_normalization(self, feed: list[np.ndarray], inputs: Mapping[str, np.ndarray]) -> bool:
        """Give the model's one Normalization the mean and variance that explain the first shifted
        input. Returns whether that was possible.

        The layer has been neutral so far. The variance follows from the factor. With the mean 1 in
        place of 0, a second run shows how the mean reaches the next layer.
        """
        if len(self.normalizations) != 1 or not self.shifted:
            return False
        (normalization,) = self.normalizations
        layer, (factor, shift) = next(iter(self.shifted.items()))
        mean_path = str(self._path_of(normalization, "mean"))
        variance_path = str(self._path_of(normalization, "variance"))
        if self.weights[mean_path].tensor.shape != factor.shape or factor.min() <= 0:
            return False

        def set_statistics(means: np.ndarray, variances: np.ndarray) -> None:
            self.weights[mean_path] = OwnedWeight.new(_constant(means), "mean")
            self.weights[variance_path] = OwnedWeight.new(_constant(variances), "variance")
            self._load(normalization)

        set_statistics(np.ones_like(factor), np.ones_like(factor))
        counterpart = self.pairs[layer]
        self._run(feed, {counterpart: inputs[counterpart]})  # This fills `shifted` anew.
        if layer not in self.shifted:
            return False
        _, shift_at_mean_1 = self.shifted[layer]
        # The remaining shift is linear in the mean, so the right mean is where that line meets 0.
        # The layer divides by `sqrt(variance)`, which must equal multiplying by the factor.
        set_statistics(means=shift / (shift - shift_at_mean_1), variances=factor**-2)
        reason = "from what the export subtracts and scales by"
        self.steps.append(Step("import", None, normalization, reason))
        return True

    def _in_the_models_order(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """The rebuilt model's input arrays, in the order and layout that the user's model takes."""
        our_inputs = getattr(graph_of(self.model.model), "inputs", ())
        their_inputs = getattr(graph_of(self.rebuilt.model), "inputs", ())
        ours, theirs = [x.name for x in our_inputs], [x.name for x in their_inputs]
        by_name = dict(zip(theirs, feed))
        if len(by_name) != len(feed):  # Not every input has a name of its own.
            return feed
        if set(ours) == set(theirs):
            order = ours
        elif self.has_channels_first:  # Only ONNX has them so, and it keeps the inputs' order.
            order = theirs
        else:  # TensorFlow sorts an export's inputs by name, and automatic names count up.
            order = sorted(theirs, key=names.natural)
        arrays = [by_name[name] for name in order]
        if not self.has_channels_first or len(our_inputs) != len(arrays):
            return arrays
        theirs_by_name = dict(zip(theirs, their_inputs))
        return [
            _laid_out_for(our_input, theirs_by_name[name], array)
            for our_input, name, array in zip(our_inputs, order, arrays)
        ]

    def _run_rebuilt(
        self, feed: list[np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """(the rebuilt model's outputs, {the path of each paired layer: its first input})"""
        inputs: dict[str, np.ndarray] = {}

        def keep(source: str, given: Any, result: Any) -> None:
            inputs.setdefault(source, run.arrays_in(given)[0])

        listeners = [
            (caller, functools.partial(keep, source))
            for source in self.pairs.values()
            if (caller := _caller_of(source, self.rebuilt))
        ]
        return run.arrays_in(run.predict(self.rebuilt.model, feed, listeners)), inputs

    @contextlib.contextmanager
    def _filled_model(self) -> Iterator[None]:
        """Within the block the user's model has `weights`. Afterwards it has its own again."""
        with contextlib.ExitStack() as stack:
            # A Normalization computes with copies of its weights. Once it has its own weights
            # again, an empty assignment renews those copies.
            for path in self.normalizations:
                stack.callback(run.assign, self.model.objects[path], {})
            stack.enter_context(run.leaving_unchanged())
            for layer in dict.fromkeys(owner for owner, _key in map(names.split, self.weights)):
                self._load(layer)
            yield

    def _missing_output(self, ours: list[np.ndarray], theirs: list[np.ndarray]) -> str | None:
        """A clause on the first of the export's outputs that none of ours is close to, if any.

        A converter sorts the outputs by name, so each may be any of ours.
        """
        for output in theirs:
            layouts = [output]
            if self.has_channels_first and output.ndim > 2:
                layouts.append(_channels_last(output))
            if not any(is_close(our, layout) for our in ours for layout in layouts):
                nearest = min(relative_error(our, layout) for our in ours for layout in layouts)
                return f"an output differs from the export's by {nearest:.2g} of its size"
        return None

    def _where_it_starts(self) -> str:
        if not self.given_other_values:
            return ""
        path = self.given_other_values[0].removesuffix("/cell")
        return f", and the difference starts ahead of {self.model.objects[path].name!r}"

    def difference_on(self, feeds: list[list[np.ndarray]]) -> str | None:
        """Change the weights as the first feed shows is needed, and then try all the feeds.

        Returns a clause on how the two models still differ, or None if they agree.
        """
        first_wanted, layer_inputs = self._run_rebuilt(feeds[0])
        first_feed, other_feeds = self._in_the_models_order(feeds[0]), feeds[1:]
        with self._filled_model():
            try:
                outputs = [self._run(first_feed, layer_inputs)]
                if self._set_normalization(first_feed, layer_inputs):  # That outdates the outputs.
                    outputs = [self._run(first_feed, layer_inputs)]
                takes_images = any(array.ndim == 4 for array in first_feed)
                has_changed_weights = bool(self.steps)
                if has_changed_weights or takes_images:
                    other_feeds.append(_widened(feeds[0]))
                outputs += [self._run(self._in_the_models_order(feed), {}) for feed in other_feeds]
            except KerasFileError as error:
                return f"the model does not run on the export's inputs ({error.reason})"
        wanted = [first_wanted]
        wanted += [run.arrays_in(run.predict(self.rebuilt.model, feed)) for feed in other_feeds]
        for ours, theirs in zip(outputs, wanted):
            if difference := self._missing_output(ours, theirs):
                return difference + self._where_it_starts()
        return None
