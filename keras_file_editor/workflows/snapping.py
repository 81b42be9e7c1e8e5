"""`snap`: the one call that runs a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import addressing, operators, reference
from ..analysis.loading import Loading
from ..checkpoint import Checkpoint
from ..errors import KerasFileError
from ..formats import arrays, graphdef_run
from ..reference import record, run
from ..tensor import ArrayTensor
from ..views import listing
from . import judging, references, repairing


def _loaded(feed: Any) -> Any:
    if isinstance(feed, Mapping):
        return {name: _loaded(value) for name, value in feed.items()}
    return arrays.read_npy(feed) if isinstance(feed, str | os.PathLike) else feed


def _of_keras(
    saved: Checkpoint, node: str, feed: Any, custom_objects: Mapping[str, Any]
) -> dict[str, Any]:
    saved = repairing.upgraded(saved, custom_objects)
    path = addressing.find_layer(saved, node)
    if saved.config is None:
        raise KerasFileError(
            f"{saved.label} has no config, so there is no model to run. Save it as .keras first."
        )
    built = reference.build_model(saved.config.value, custom_objects, allocate=True)
    model = references.of_model(built, custom_objects)
    judging.against_model(saved, model).raise_for_errors()
    judging.load_into(saved, model)
    targets = {
        source: target for target, source in Loading(saved, model.checkpoint).sources.items()
    }
    if path not in targets:
        raise KerasFileError(f"{saved.label}: {node!r} is not a layer of the model.")
    return run.layer_values(built, record.saveables(built)[targets[path]], feed)


def snap(
    saved: Checkpoint,
    node: str,
    feed: Any,
    folder: Path,
    kind: str,
    custom_objects: Mapping[str, Any],
) -> dict[str, Path]:
    if saved.format == "graphdef":
        listing.find(operators.graph_of(saved), node.partition(":")[0], saved.label)
        values = graphdef_run.run(saved.details["graph_def"], node, _loaded(feed))
    elif saved.is_read_only:
        raise KerasFileError(f"{saved.label}: `snap` runs frozen GraphDefs and Keras models only.")
    else:
        values = _of_keras(saved, node, _loaded(feed), custom_objects)
    return arrays.write_each(
        {name: ArrayTensor(value) for name, value in values.items()}, folder, kind
    )
