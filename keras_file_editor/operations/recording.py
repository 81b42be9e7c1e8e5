"""One run of a model, with its outputs and every layer's kept on disk for `verify` to compare."""

from __future__ import annotations

import functools
import itertools
import operator
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..base import names
from ..model import layer_facts
from ..model.live import live
from ..runtime import run
from ..runtime.keras_internals import import_keras
from ..runtime.record import describe
from ..runtime.reference import Reference
from ..runtime.sample_inputs import graph_of

_BATCH = 32


def _batches(feed: Any, model: Any) -> Iterator[Any]:
    tree, graph = import_keras().tree, graph_of(model)
    counts = {len(array) if array.ndim else 0 for array in tree.flatten(feed)}
    has_fixed_size = graph is not None and any(x.shape[:1] != (None,) for x in graph.inputs)
    if has_fixed_size or len(counts) != 1 or max(counts) <= _BATCH:
        yield feed
        return
    for start in range(0, max(counts), _BATCH):
        yield tree.map_structure(operator.itemgetter(slice(start, start + _BATCH)), feed)


class Recording:
    """It holds nothing of the model but its description, so that the model can be freed.

    Attributes:
        described: The model, with its config and without values.
        outputs: Each output for the whole feed. `output_names` has their keys, if they have any.
    """

    def __init__(self, model: Reference, feed: Any, folder: Path) -> None:
        described = describe(model.model, allocated=False, as_preset=model.as_preset)
        self.described = replace(described, config=model.documents[0] if model.documents else None)
        self._folder, self._count = Path(tempfile.mkdtemp(dir=folder)), itertools.count()
        self._files: dict[str, list[Path]] = {}
        listeners = [
            (layer, functools.partial(self._keep, path))
            for path, layer in model.objects.items()
            if layer is not model.model
            and hasattr(layer, "call")
            and not self._runs_in_a_loop(path)
        ]
        run.reset_states(model.model)
        results = []
        for batch in _batches(feed, model.model):
            result = run.predict(model.model, batch, listeners)
            results.append(run.arrays_in(result))
        self.output_names = sorted(result) if isinstance(result, Mapping) else None
        self.outputs = [np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*results)]

    def _runs_in_a_loop(self, path: str) -> bool:
        """A backend traces what a recurrent layer or a wrapper calls, so that has no values."""
        holders = (live(self.described.root[p]).base for p in names.ancestors(path)[:-1])
        return any(
            base in layer_facts.RECURRENT or base in layer_facts.WRAPPERS for base in holders
        )

    def _keep(self, path: str, given: Any, result: Any) -> None:
        try:
            arrays = run.arrays_in(result)
        except Exception:  # A custom layer may trace its sublayers too.
            return
        for array in arrays:
            file = self._folder / f"{next(self._count)}.npy"
            np.save(file, array.astype(str) if array.dtype.hasobject else array)
            self._files.setdefault(path, []).append(file)

    @property
    def layers(self) -> list[str]:
        """The paths of those that ran, in the order in which they finished."""
        return list(self._files)

    def outputs_of(self, path: str) -> Iterator[np.ndarray]:
        return (np.load(file) for file in self._files[path])
