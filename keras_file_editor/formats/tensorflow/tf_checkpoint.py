"""TensorFlow checkpoints and SavedModels, read with TensorFlow."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base import names
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export, GraphObject
from ...model.provenance import Layout, Provenance
from ...storage.files import Files
from ...storage.scratch import ScratchFolder
from ...tensors.tensor import ComputedTensor, as_dtype
from .. import exported
from ..exported import import_tensorflow
from ..interface import Format
from . import meta_graph, saved_model
from .saved_model_objects import GRAPH_FILE

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # The last bytes of an index.


def _is_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < len(_TABLE_MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TABLE_MAGIC), os.SEEK_END)
        return file.read() == _TABLE_MAGIC


def _series(prefix: str) -> str:
    """`ckpt-9` and `ckpt-10` are steps of one series."""
    return re.sub(r"[\d.]+", "", Path(prefix).name)


def prefixes_in(folder: Path) -> list[str]:
    return sorted(str(f).removesuffix(".index") for f in folder.glob("*.index") if _is_table(f))


def _latest(folder: Path, prefixes: list[str]) -> str | None:
    """The one that the folder's `checkpoint` file names."""
    if not (folder / "checkpoint").is_file():
        return None
    state = (folder / "checkpoint").read_text(errors="replace")
    latest = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', state, re.MULTILINE)
    return next((p for p in prefixes if latest and Path(p).name == latest[1]), None)


def successors(folder: Path, prefixes: list[str]) -> dict[str, str]:
    """{an earlier checkpoint of the latest one's series: the latest one}

    Another series, such as a `generator` beside a `discriminator`, is a model of its own.
    """
    latest = _latest(folder, prefixes) if prefixes[1:] else None
    if latest is None:
        return {}
    return {p: latest for p in prefixes if p != latest and _series(p) == _series(latest)}


def _require_variables(folder: Path) -> None:
    """For a folder that has a SavedModel's graph."""
    index = folder / "variables" / "variables.index"
    if not index.is_file():
        lacking = "variables/variables.index" if index.parent.is_dir() else "variables/"
        raise KerasFileError(
            f"It is a SavedModel without its {lacking}, so it has no weights. Copy the whole "
            f"folder."
        )
    for file in sorted(index.parent.glob("variables.*")):
        exported.require_no_lfs_pointer(file, f"variables/{file.name}")
    if not _is_table(index):
        raise KerasFileError("Its variables/variables.index is truncated. Get a new copy.")


def find_prefix(path: Path) -> str | None:
    """The checkpoint that a prefix, one of its files, its folder or a SavedModel stands for."""
    if path.name == GRAPH_FILE and path.is_file():
        path = path.parent
    if not path.is_dir():
        prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
        return prefix if _is_table(Path(f"{prefix}.index")) or _is_table(Path(prefix)) else None
    if (path / GRAPH_FILE).is_file():
        _require_variables(path)
    if _is_table(path / "variables" / "variables.index"):
        return str(path / "variables" / "variables")
    # The oldest checkpoints have no index.
    prefixes = prefixes_in(path) or sorted(map(str, filter(_is_table, path.glob("*-0*-of-0*"))))
    if latest := _latest(path, prefixes):
        return latest
    if len(prefixes) > 1:
        raise KerasFileError(
            f"it holds several checkpoints. Open one, such as {prefixes[-1]!r}.", file=path
        )
    return prefixes[0] if prefixes else None


def _under_plain_name(prefix: str, files: Files) -> tuple[str, ScratchFolder | None]:
    """TensorFlow reads a prefix as a glob, so `run[1]/ckpt` is reached through links."""
    source = Path(prefix).absolute()
    if not re.search(r"[*?[\\]", source.as_posix()):
        return prefix, None
    links = files.scratch_folder()
    for file in source.parent.iterdir():
        if file.name == source.name or file.name.startswith(f"{source.name}."):
            (links.path / f"checkpoint{file.name.removeprefix(source.name)}").symlink_to(file)
    return str(links.path / "checkpoint"), links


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


def read(prefix: str, files: Files) -> Checkpoint:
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

    plain_prefix, links = _under_plain_name(prefix, files)
    reader = guarded(tf.train.load_checkpoint, plain_prefix)
    if links:
        links.keep_for([guarded])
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
        folder = Path(prefix).parent.parent
        variables = replace(variables, members=saved_model.extra_assets(folder, files))
        return saved_model.with_keras_model(variables, folder)
    if not graph and (meta := Path(f"{prefix}.meta")).is_file():
        return meta_graph.with_its_graph(variables, meta)
    return variables


FORMAT = Format(
    "tf_checkpoint",
    "TensorFlow checkpoint",
    recognises=lambda probe: find_prefix(probe.path) is not None,
    read=lambda probe: read(find_prefix(probe.path) or "", probe.files),
    is_local=True,
    layout=Layout.TENSORFLOW,
)
