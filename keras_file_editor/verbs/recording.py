"""One run of a model, with its outputs and every layer's kept on disk for `verify` to compare."""

from __future__ import annotations

import functools
import itertools
import operator
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..base import names
from ..model import layer_facts
from ..model.live import live
from ..runtime import run
from ..runtime.keras_internals import graph_of, import_keras
from ..runtime.record import describe
from ..runtime.reference import Reference

_BATCH = 32


def _batches(feed: Any, model: Any) -> Iterator[Any]:
    """The feed in batches of `_BATCH` samples, or whole if it cannot be cut into batches."""
    tree, graph = import_keras().tree, graph_of(model)
    lengths = {len(array) if array.ndim else 0 for array in tree.flatten(feed)}
    has_fixed_batch_size = graph is not None and any(x.shape[:1] != (None,) for x in graph.inputs)
    are_equally_long = len(lengths) == 1
    if has_fixed_batch_size or not are_equally_long or max(lengths) <= _BATCH:
        yield feed
        return
    for start in range(0, max(lengths), _BATCH):
        yield tree.map_structure(operator.itemgetter(slice(start, start + _BATCH)), feed)


def joined(batches: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Each output for all the batches together, or batch by batch if its parts do not join."""
    outputs: list[np.ndarray] = []
    for parts in zip(*batches):
        # An output such as a table of similarities has two axes of the batch's size.
        sample_shapes = {part.shape[1:] for part in parts}
        has_a_batch_axis = parts[0].ndim > 0
        can_join = len(sample_shapes) == 1 and has_a_batch_axis
        outputs += [np.concatenate(parts)] if can_join else parts
    return outputs


def _values_of(result: Any) -> list[np.ndarray]:
    """The arrays in a layer's result, in a form that `np.save` can write without a pickle."""
    try:
        arrays = run.arrays_in(result)
    except Exception:  # A custom layer may trace its sublayers, and then they have no values.
        return []
    return [array.astype(bytes) if array.dtype.hasobject else array for array in arrays]


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two runs gave the same, with a little tolerance for floats.

    A backend may add in another order in each run, which is no randomness of the model's.
    """
    if first.dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True))


class Recording:
    """A model's run on `feeds`. The layers' outputs are kept as files in `folder`.

    It holds nothing of the model but its description, so that the model can be freed.

    Attributes:
        described: The model, with its config and without values.
        outputs: Each output for the whole of each feed.
        batches: For each feed, the inputs of each of its batches, in the model's order.
        output_names: The keys of the model's outputs, if they have any.
        is_random: Whether a second run on the same inputs gave other outputs.
        random_layers: The paths of the layers that gave other outputs in that run.
    """

    def __init__(self, model: Reference, feeds: list[Any], folder: Path) -> None:
        described = describe(model.model, allocated=False, as_preset=model.as_preset)
        config, _metadata = model.documents or (None, None)
        self.described = replace(described, config=config)
        self._folder, self._count = Path(tempfile.mkdtemp(dir=folder)), itertools.count()
        self._files: dict[str, list[Path]] = {}
        self.outputs: list[np.ndarray] = []
        self.batches: list[list[list[np.ndarray]]] = []
        for feed in feeds:
            run.reset_states(model.model)
            batch_inputs, batch_outputs = [], []
            for batch in _batches(feed, model.model):
                result = run.predict(model.model, batch, self._listeners(model, self._keep))
                batch_outputs.append(run.arrays_in(result))
                batch_inputs.append(run.arrays_in(run.inputs_for(model.model, batch)))
            self.batches.append(batch_inputs)
            self.outputs += joined(batch_outputs)
        self.output_names = sorted(result) if isinstance(result, Mapping) else None
        self.is_random, self.random_layers = self._run_again(model, feeds[0])

    def _listeners(self, model: Reference, listener: Callable[..., None]) -> list[Any]:
        """(layer, a callback) for each layer whose outputs have values. `listener` gets its path
        first.
        """
        return [
            (layer, functools.partial(listener, path))
            for path, layer in model.objects.items()
            if layer is not model.model
            and hasattr(layer, "call")
            and not self._runs_in_a_loop(path)
        ]

    def _run_again(self, model: Reference, feed: Any) -> tuple[bool, set[str]]:
        """Run the first batch once more. Returns whether the outputs changed, and which layers'."""
        first_run = {path: self.outputs_of(path) for path in self._files}
        changed = set()

        def compare(path: str, given: Any, result: Any) -> None:
            for new, old in zip(_values_of(result), first_run.get(path, ())):
                if not _are_alike(new, old):
                    changed.add(path)

        run.reset_states(model.model)
        batch = next(_batches(feed, model.model))
        outputs = run.arrays_in(run.predict(model.model, batch, self._listeners(model, compare)))
        # The old outputs are for the whole feed, so they are cut to the first batch.
        pairs = zip(outputs, self.outputs)
        is_same = all(_are_alike(new, old[: len(new)] if old.ndim else old) for new, old in pairs)
        return not is_same, changed

    def _runs_in_a_loop(self, path: str) -> bool:
        """Whether the layer is inside a recurrent layer or a wrapper.

        A backend traces what those call, so such a layer's outputs have no values.
        """
        holder_paths = names.ancestors(path)[:-1]  # The last one is `path` itself.
        classes = (live(self.described.root[holder]).base for holder in holder_paths)
        return any(
            base in layer_facts.WITH_A_CELL or base in layer_facts.WRAPPERS for base in classes
        )

    def _keep(self, path: str, given: Any, result: Any) -> None:
        """Write the `result` of one call of the layer at `path` to disk."""
        for array in _values_of(result):
            file = self._folder / f"{next(self._count)}.npy"
            np.save(file, array)
            self._files.setdefault(path, []).append(file)

    @property
    def layers(self) -> list[str]:
        """The paths of the layers that ran, in the order in which they finished."""
        return list(self._files)

    def outputs_of(self, path: str) -> Iterator[np.ndarray]:
        return (np.load(file) for file in self._files[path])
