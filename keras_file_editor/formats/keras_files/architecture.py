"""The `.json` or `.yaml` that `to_json` and `to_yaml` write: a model without its weights."""

from __future__ import annotations

import json
import re
from typing import Any

from ...base import limits
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Document, Node
from ...model.entries import is_entry
from ...model.provenance import Provenance
from .. import detect, exported
from ..interface import Format, Probe

_LIST_WRAPPER = "object/apply:tensorflow.python.training.tracking.data_structures.ListWrapper"


def _from_yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Takes the few Python tags that Keras writes for the plain values that they stand for."""

    def wrapped_list(loader: Any, node: Any) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)[0]
        parts = loader.construct_mapping(node, deep=True)
        return parts["args"][0] if "args" in parts else parts.get("listitems", [])

    def refuse(loader: Any, node: Any) -> Any:
        raise KerasFileError(
            f"Its YAML has the tag {node.tag!r}, which only running code could give a value. "
            "Save the model with `to_json` instead."
        )

    constructors: dict[str, Any] = {
        "tuple": Loader.construct_yaml_seq,
        "unicode": Loader.construct_yaml_str,
        "long": Loader.construct_yaml_int,
        _LIST_WRAPPER: wrapped_list,
    }
    for tag, construct in constructors.items():
        Loader.add_constructor(f"tag:yaml.org,2002:python/{tag}", construct)
    Loader.add_constructor(None, refuse)
    with exported.parsing("YAML"):
        pieces = []
        for piece in json.JSONEncoder().iterencode(Loader(data).get_single_data()):
            pieces.append(piece)  # An alias repeats its value, so a short file can be endless.
            limits.check(len(pieces), limits.ENTRIES + len(data), "The number of its values")
    return limits.parse_json("".join(pieces), "It")


def _is_dumped_twice(probe: Probe) -> bool:
    """`json.dump(model.to_json(), file)` writes one JSON string, which holds the JSON."""
    return probe.container is None and detect.text_of(probe.head).startswith('"{')


def _from_json(probe: Probe) -> Any:
    return limits.parse_json(probe.json, "It") if _is_dumped_twice(probe) else probe.json


def _recognises(probe: Probe) -> bool:
    if probe.container == "json" or _is_dumped_twice(probe):
        return is_entry(_from_json(probe))
    start = detect.text_of(probe.head)
    return probe.container is None and bool(re.search(r"^class_name: ", start, re.MULTILINE))


def read(probe: Probe) -> Checkpoint:
    is_json = probe.container == "json" or _is_dumped_twice(probe)
    config = _from_json(probe) if is_json else _from_yaml(probe.window.read(0, probe.window.size))
    if not is_entry(config):
        raise KerasFileError("It describes no model: it lacks `class_name` or `config`.")
    facts = {key: config.pop(key) for key in ("keras_version", "backend") if key in config}
    # Keras 3 states no version here, but it names each class's module.
    version = (3, 0) if "module" in config else (1, 0)
    return Checkpoint(
        Node(),
        provenance=Provenance(version=version),
        config=Document.of(config),
        metadata=Document.of(facts),
    )


FORMAT = Format("architecture", "model architecture", _recognises, read, holds_weights=False)
