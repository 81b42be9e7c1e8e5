"""TensorFlow checkpoints and SavedModels, read with TensorFlow."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

from ..base import names
from ..base.errors import KerasFileError
from ..model.checkpoint import Checkpoint, Weight
from ..model.export import Export, GraphObject
from ..model.provenance import Layout, Provenance
from ..tensors.tensor import ComputedTensor, as_dtype
from . import exported, saved_model
from .exported import import_tensorflow
from .interface import Format

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # The last bytes of an index.


def _is_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < len(_TABLE_MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TABLE_MAGIC), os.SEEK_END)
        return file.read() == _TABLE_MAGIC


def find_prefix(path: Path) -> str | None:
    """The checkpoint that a prefix, one of its files, its folder or a SavedModel stands for."""
    if path.name == "saved_model.pb":
        path = path.parent
    if not path.is_dir():
        prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
        return prefix if _is_table(Path(f"{prefix}.index")) or _is_table(Path(prefix)) else None
    found = [
        *path.glob("*.index"),
        *path.glob("variables/variables.index"),
        *path.glob("*-0*-of-0*"),
    ]
    prefixes = sorted({str(file).removesuffix(".index") for file in found if _is_table(file)})
    if len(prefixes) > 1 and (path / "checkpoint").is_file():
        state = (path / "checkpoint").read_text(errors="replace")
        latest = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', state, re.MULTILINE)
        prefixes = [p for p in prefixes if latest and Path(p).name == latest[1]] or prefixes
    if len(prefixes) > 1:
        raise KerasFileError(
            f"it holds several checkpoints. Open one, such as {prefixes[-1]!r}.", file=path
        )
    return prefixes[0] if prefixes else None


def _path_of(key: str) -> str:
    return "/".join(filter(None, key.removesuffix(_VALUE).replace("/.ATTRIBUTES/", "/").split("/")))


def _graph(data: bytes) -> list[GraphObject]:
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    try:
        nodes = TrackableObjectGraph.FromString(data).nodes
    except DecodeError:
        raise KerasFileError("Its object graph is damaged. Get a new copy.") from None
    return [
        GraphObject(
            {
                child.local_name: child.node_id
                for child in node.children
                if 0 <= child.node_id < len(nodes)
            },
            {_path_of(value.checkpoint_key): value.full_name for value in node.attributes},
            [
                (s.original_variable_node_id, s.slot_name, s.slot_variable_node_id)
                for s in node.slot_variables
            ],
        )
        for node in nodes
    ]


def read(prefix: str) -> Checkpoint:
    tf = import_tensorflow("Reading a TensorFlow checkpoint")
    exported.require_utf8_path(prefix, "TensorFlow")

    def guarded(function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
            raise KerasFileError(
                f"TensorFlow cannot read it ({error}). One of its files is missing, "
                "truncated or damaged.",
                file=prefix,
            ) from None

    reader = guarded(tf.train.load_checkpoint, prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    graph = _graph(guarded(reader.get_tensor, _GRAPH)) if _GRAPH in shapes else None
    own_names = {path: name for item in graph or () for path, name in item.values.items()}
    weights = {}
    for key in sorted(shapes.keys() - {_GRAPH}, key=names.natural):
        path, dtype = _path_of(key), dtypes[key]
        compute = functools.partial(guarded, reader.get_tensor, key)
        stored = as_dtype(dtype.name if dtype.name == "string" else dtype.as_numpy_dtype)
        tensor = ComputedTensor(tuple(shapes[key]), stored, compute)
        weights[path] = Weight(tensor, stored_name=own_names.get(path) or path)
    facts = {"Object graph": f"{len(graph)} objects" if graph else "none (name-based)"}
    # Only Keras 2 lists its layers so. Which release it was is not stored.
    is_keras2 = any("layer_with_weights-0" in item.children for item in graph or ())
    variables = Checkpoint(
        exported.tree_of(weights),
        provenance=Provenance(Layout.TENSORFLOW, version=(2, 15) if is_keras2 else None),
        export=Export(facts, objects=graph or ()),
    )
    if Path(prefix).parts[-2:] == ("variables", "variables"):
        return saved_model.with_keras_model(variables, Path(prefix).parent.parent)
    return variables


FORMAT = Format(
    "tf_checkpoint",
    "TensorFlow checkpoint",
    recognises=lambda probe: find_prefix(probe.path) is not None,
    read=lambda probe: read(find_prefix(probe.path) or ""),
    is_local=True,
    layout=Layout.TENSORFLOW,
)
