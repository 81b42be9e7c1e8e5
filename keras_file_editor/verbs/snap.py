"""`snap`: the one call that runs a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..analysis.loading import Loading
from ..base.errors import KerasFileError
from ..formats import arrays
from ..model import addressing, operators
from ..model.checkpoint import Checkpoint
from ..model.operators import find_operator
from ..runtime import run
from ..tensors.tensor import ArrayTensor
from . import planning
from .load_into import runnable


def _loaded(feed: Any) -> Any:
    """The feed, with each path to a `.npy` file replaced by its array."""
    if isinstance(feed, Mapping):
        return {name: _loaded(value) for name, value in feed.items()}
    return arrays.read_npy(feed) if isinstance(feed, str | os.PathLike) else feed


def _of_keras(
    saved: Checkpoint, node: str, feed: Any, custom_objects: Mapping[str, Any]
) -> dict[str, Any]:
    """Run the file's Keras model on the feed, and return the values of the layer `node`."""
    saved = planning.upgraded(saved, custom_objects)
    path = addressing.find_layer(saved, node)
    if saved.config is None:
        raise KerasFileError(
            "it has no config, so there is no model to run. Save it as .keras first.",
            file=saved.label,
        )
    model = runnable(saved, custom_objects)
    saved_paths = Loading(saved, model.checkpoint).sources
    model_paths = {saved_path: model_path for model_path, saved_path in saved_paths.items()}
    if path not in model_paths:
        raise KerasFileError(f"{node!r} is not a layer of the model.", file=saved.label)
    return run.layer_values(model.model, model.objects[model_paths[path]], feed)


def snap(
    saved: Checkpoint,
    node: str,
    feed: Any,
    folder: Path,
    kind: str,
    custom_objects: Mapping[str, Any],
) -> dict[str, Path]:
    """Run the model on the feed, write the values at `node` to `folder`, and return the files."""
    if saved.export.run:
        operator_name, _, _output = node.partition(":")  # As in `conv/Relu:0`.
        find_operator(operators.graph_of(saved), operator_name, saved.label)  # Raises if unknown.
        values = saved.export.run(node, _loaded(feed))
    elif saved.provenance.is_read_only:
        raise KerasFileError(
            "`snap` runs frozen GraphDefs and Keras models only.", file=saved.label
        )
    else:
        values = _of_keras(saved, node, _loaded(feed), custom_objects)
    return arrays.write_each(
        {name: ArrayTensor(value) for name, value in values.items()}, folder, kind
    )
