"""What a Keras 2 SavedModel has beside its variables: the config, vocabularies and the trace."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from ...base import limits
from ...base.blob import Blob
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Document
from ...storage.files import Files
from ...storage.windows import Window
from .. import exported
from .saved_model_objects import GRAPH_FILE, Objects
from .saved_model_trace import signatures_of
from .saved_model_training import read_with_training


def extra_assets(folder: Path, files: Files) -> dict[str, Blob]:
    """The files in `assets.extra`, which is where a SavedModel has its user's, such as labels.

    A link that leads out of the folder is no part of the model.
    """
    found = sorted(folder.glob("assets.extra/**/*"))
    limits.check(len(found), limits.ENTRIES, "The number of files in assets.extra")
    inside = (path for path in found if path.resolve().is_relative_to(folder.resolve()))
    return {
        path.relative_to(folder).as_posix(): Window(files.open(path, one_of_many=True))
        for path in inside
        if path.is_file()
    }


def with_keras_model(variables: Checkpoint, folder: Path) -> Checkpoint:
    """The variables of the SavedModel in `folder`, with all that Keras wrote about them."""

    def without_config(why: str) -> Checkpoint:
        facts = {**variables.export.facts, "Keras config": why}
        return replace(variables, export=replace(variables.export, facts=facts))

    if not (folder / GRAPH_FILE).is_file():
        return variables
    try:
        with exported.parsing("a SavedModel"):
            objects = Objects(folder, variables)
            if config := objects.config():
                objects.complete(0, config)
    except KerasFileError as error:  # The variables are still worth having.
        variables = without_config(error.reason)
        return replace(variables, export=replace(variables.export, config_problem=error.reason))
    named = [
        item._replace(name=objects.metadata.get(number, {}).get("name"))
        for number, item in enumerate(variables.export.objects)
    ]
    export = replace(variables.export, objects=named, signatures=signatures_of(objects))
    variables = replace(
        variables, export=export.traced_by(functools.partial(read_with_training, objects))
    )
    if config is None:
        training_config = objects.metadata.get(0, {}).get("training_config")
        variables = replace(variables, training_config=training_config)
        return without_config(
            "none (`model.export`, `tf.saved_model.save` and most subclassed models write none)"
        )
    root = objects.metadata[0]
    return replace(
        variables,
        config=Document.of(config),
        metadata=Document.of({k: root[k] for k in ("keras_version", "backend") if k in root}),
        provenance=replace(variables.provenance, version=(2, 15)),
        training_config=root.get("training_config"),
    )
