"""A SavedModel's graph of objects, with what Keras recorded of each."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.checkpoint import Checkpoint
from ...model.entries import is_entry
from ..exported import require_no_lfs_pointer

GRAPH_FILE, METADATA_FILE = "saved_model.pb", "keras_metadata.pb"


def _message_in(path: Path, message_class: Any) -> Any:
    from google.protobuf.message import DecodeError

    require_no_lfs_pointer(path, path.name)
    try:
        message = message_class.FromString(path.read_bytes())
    except DecodeError:
        message = None
    if message is None or not message.ListFields():
        raise KerasFileError(f"Its {path.name} is truncated or damaged. Get a new copy.")
    return message


class Objects:
    """The object graph. Its numbers are those of the checkpoint's own graph."""

    def __init__(self, folder: Path, variables: Checkpoint) -> None:
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
        from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

        self.variables = variables
        graphs = _message_in(folder / GRAPH_FILE, SavedModel).meta_graphs
        self.graph = next((g for g in graphs if "serve" in g.meta_info_def.tags), graphs[0])
        self.nodes = self.graph.object_graph_def.nodes
        # Up to TensorFlow 2.4 the graph itself holds what Keras knows of each object.
        texts = {number: node.user_object.metadata for number, node in enumerate(self.nodes)}
        if (folder / METADATA_FILE).is_file():
            listed = _message_in(folder / METADATA_FILE, SavedMetadata).nodes
            texts = {node.node_id: node.metadata for node in listed}
        self.metadata: dict[int, Any] = {
            number: limits.parse_json(text, "Its metadata")
            for number, text in texts.items()
            if text
        }

    def child(self, number: int | None, name: str) -> int | None:
        children = () if number is None else self.nodes[number].children
        return next((child.node_id for child in children if child.local_name == name), None)

    def config(self) -> dict[str, Any] | None:
        root = self.metadata.get(0, {})
        # In TensorFlow 2.6, `model_config` can have only a class name, while `config` is whole.
        entries = root.get("model_config"), {key: root.get(key) for key in ("class_name", "config")}
        return next((entry for entry in entries if is_entry(entry) and entry.get("config")), None)

    def vocabulary(self, number: int, is_inverted: bool) -> list[Any] | None:
        """The constants that the layer's table is filled from, in the order of their indices."""
        from tensorflow import make_ndarray

        table = self.child(self.child(number, "_lookup_layer") or number, "lookup_table")
        if (filler := self.child(table, "_initialize")) is None:
            return None
        functions = self.graph.object_graph_def.concrete_functions
        inputs = functions[self.nodes[filler].function.concrete_functions[0]].bound_inputs
        wanted = [name for each in inputs if (name := self.nodes[each].constant.operation)]
        if len(wanted) != 2:
            return None
        found = {node.name: node for node in self.graph.graph_def.node if node.name in wanted}
        tokens, indices = (
            make_ndarray(found[name].attr["value"].tensor).tolist()
            for name in (wanted[::-1] if is_inverted else wanted)
        )
        ordered = (token for _, token in sorted(zip(indices, tokens)))
        return [token.decode() if isinstance(token, bytes) else token for token in ordered]

    def add_idf_weights(self, number: int, settings: dict[str, Any]) -> None:
        """They are a variable, whose first entries are for the tokens outside the vocabulary."""
        variable = self.child(self.child(number, "_lookup_layer") or number, "idf_weights")
        if variable is None:
            settings["vocabulary"] = None
            return
        (path,) = self.variables.export.objects[variable].values
        unknown = [settings.get("oov_token", "[UNK]")] * settings.get("num_oov_indices", 1)
        settings["vocabulary"] = unknown + settings["vocabulary"]
        values = np.asarray(self.variables.root.all_weights()[path].tensor)
        settings["idf_weights"] = values[: len(settings["vocabulary"])].tolist()

    def complete(self, number: int, entry: dict[str, Any]) -> None:
        """Add to a layer's config, and to those inside it, what the file has only elsewhere."""
        settings = entry["config"]
        if self.metadata.get(number, {}).get("trainable") is False:
            settings.setdefault("trainable", False)  # A Sequential's config leaves that out.
        if entry["class_name"] in layer_facts.LOOKUPS and not settings.get("vocabulary"):
            settings["vocabulary"] = self.vocabulary(number, bool(settings.get("invert")))
            if settings["vocabulary"] and settings.get("output_mode") in ("tf_idf", "tf-idf"):
                self.add_idf_weights(number, settings)
        members = {
            self.metadata.get(child.node_id, {}).get("name"): child.node_id
            for child in self.nodes[number].children
            if child.local_name.startswith("layer-")
        }
        for layer in filter(is_entry, settings.get("layers") or ()):
            if (name := layer["config"].get("name")) in members:
                self.complete(members[name], layer)
