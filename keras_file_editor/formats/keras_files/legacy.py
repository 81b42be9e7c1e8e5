"""Legacy HDF5, from Keras 1 on: a list of layers, each with a flat list of named weights."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from ...base import limits, names
from ...base.errors import KerasFileError
from ...model.checkpoint import Attributes, Checkpoint, Document, Layer, Node, Weight
from ...model.placement import sublayers
from ...model.provenance import Layout, Provenance, parse_version
from ..hdf5.hdf5_read import Listing, Typed, plain, text
from ..hdf5.hdf5_write import write_hdf5
from ..interface import Format

_WEIGHTS, _OPTIMIZER, _OWN = "model_weights", "optimizer_weights", "top_level_model_weights"
_NAMES_PER_ATTRIBUTE = 3000  # An attribute holds 64 KiB, and each name takes 16 bytes of it.
_KERAS_ATTRIBUTE = re.compile(
    r"keras_version|backend|model_config|training_config|layer_names\d*|keras_file_editor_\w+"
)


def _has_layers(attributes: Attributes) -> bool:
    return "layer_names" in attributes or "layer_names0" in attributes


def is_legacy(listing: Listing) -> bool:
    return any(_has_layers(listing.groups.get(path, {})) for path in ("", _WEIGHTS))


def _name_attributes(attributes: Attributes, name: str) -> list[str]:
    numbered = (f"{name}{index}" for index in itertools.count())
    return (
        [name] if name in attributes else [*itertools.takewhile(attributes.__contains__, numbered)]
    )


def _names(attributes: Attributes, name: str) -> list[str]:
    values = (plain(attributes[key]) for key in _name_attributes(attributes, name))
    found = [
        text(v) for value in values if not isinstance(value, h5py.Empty) for v in np.ravel(value)
    ]
    if not all(found) or len({*found}) < len(found):
        raise KerasFileError(f"Its `{name}` are not distinct names, so it is damaged: {found[:5]}")
    return list(filter(None, found))


def _with_names(attributes: Attributes, name: str, values: list[str]) -> Attributes:
    keys = _name_attributes(attributes, name)
    if keys and _names(attributes, name) == values:
        return attributes
    parts = [
        values[i : i + _NAMES_PER_ATTRIBUTE]
        for i in range(0, len(values) or 1, _NAMES_PER_ATTRIBUTE)
    ]
    dtype = h5py.string_dtype()
    added = {
        f"{name}{i if parts[1:] else ''}": Typed(np.array(p, dtype), dtype)
        for i, p in enumerate(parts)
    }
    return {key: value for key, value in attributes.items() if key not in keys} | added


def role_of(stored_name: str) -> str:
    """`kernel`, from `dense/kernel:0`, or from TensorFlow 1's `dense/kernel_1:0`."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", stored_name.rpartition("/")[2])


def key_for(layer_name: str) -> str:
    key = names.printable(layer_name).replace("/", "|").replace("\\", "|")
    return f"({key})" if key in (".", "..", "vars") else key


def _place(group: str, stored_name: str) -> str:
    """To HDF5, a name such as Theano's `/iterations` starts at the file's root."""
    whole = stored_name if stored_name.startswith("/") else f"{group}/{stored_name}"
    return "/".join(filter(None, whole.split("/")))


def _json(attribute: Any, name: str) -> Document | None:
    if attribute is None:
        return None
    data = (text(attribute) or "").encode(errors="surrogateescape")
    value = limits.parse_json(data, f"Its `{name}`")
    if not isinstance(value, dict):
        raise KerasFileError(f"Its `{name}` is not a JSON object, so it is damaged.")
    return Document(value, data)


def _inferred(stated_version: str | None, layers: Iterable[Node]) -> Provenance:
    """Keras has written its version and backend into these files since 2.0."""
    if (parse_version(stated_version or "") or (1, 0)) >= (2, 0):
        return Provenance()
    stored = (weight.stored_name or "" for node in layers for weight in node.weights.values())
    is_tensorflow = any(name.endswith(":0") for name in stored)
    return Provenance(version=(1, 0), backend="tensorflow" if is_tensorflow else "theano")


def _users_own(rest: Listing, layer_names: Iterable[str]) -> Node:
    """What the user has put beside Keras's data, such as an attribute with the classes' names."""
    of_keras = {
        _WEIGHTS,
        _OPTIMIZER,
        _OWN,
        *(name.strip("/").split("/")[0] for name in layer_names),
    }

    def is_the_users(path: str) -> bool:
        return bool(path) and path.split("/")[0] not in of_keras

    groups = {path: attributes for path, attributes in rest.groups.items() if is_the_users(path)}
    top = rest.groups[""]
    if attributes := {key: top[key] for key in top if not _KERAS_ATTRIBUTE.fullmatch(key)}:
        groups[""] = attributes
    extras = {path: dataset for path, dataset in rest.datasets.items() if is_the_users(path)}
    return Node(groups=groups, extras=extras)


def read(listing: Listing) -> Checkpoint:
    """What no `layer_names` or `weight_names` lists stays in `format_data`, and is saved back."""
    home = "" if _has_layers(listing.groups[""]) else _WEIGHTS
    rest = Listing(dict(listing.groups), dict(listing.datasets))

    def take(path: str, name: str | None) -> Node:
        if path not in listing.groups:
            raise KerasFileError(
                f"It lists the layer {name!r} but does not hold it, so it is damaged."
            )
        weights = {}
        for index, stored in enumerate(_names(listing.groups[path], "weight_names")):
            place = _place(path, stored)
            if place not in rest.datasets:
                place = _place(path, stored.lstrip("/"))
            if (weight := rest.datasets.pop(place, None)) is None:
                raise KerasFileError(
                    f"It lists the weight {place!r} but does not hold it, so it is damaged."
                )
            weights[str(index)] = replace(weight, role=role_of(stored), stored_name=stored)
            for group in names.ancestors(names.split(place)[0])[path.count("/") :]:
                if group == path or not rest.groups.get(group):
                    rest.groups.pop(group, None)
        rest.groups.pop(path, None)
        return Node(weights, groups={"": listing.groups[path], "vars": {}}, name=name)

    top = listing.groups[""]
    config, training = (_json(top.get(name), name) for name in ("model_config", "training_config"))
    model = config.model if config else None
    described = {
        layer.name: Layer(layer.class_name, layer.settings, None, path)
        for path, layer in (sublayers(model) if model else ())
    }
    layers = {}
    layer_names = _names(listing.groups[home], "layer_names")
    for name in layer_names:
        layer = described.get(name, Layer(""))
        layers[key_for(name)] = replace(take(names.join(home, name.strip("/")), name), layer=layer)
    own = names.join(home, _OWN)
    root = take(own, None) if own in listing.groups else Node(groups={"vars": {}})
    children = {"layers": Node(children=layers)}
    children |= (
        {"optimizer": take(_OPTIMIZER, None)} if _OPTIMIZER in listing.groups and home else {}
    )
    facts = {
        key: text(listing.groups[home].get(key, top.get(key)))
        for key in ("keras_version", "backend")
    }
    model_name = model.name if model else None
    # In a file of weights alone, the layers lie at the top, beside anything of the user's.
    users_own = _users_own(rest, [] if home else layer_names)
    return Checkpoint(
        replace(root, children=children, name=model_name),
        provenance=_inferred(facts["keras_version"], layers.values()),
        config=config,
        metadata=Document.of({key: value for key, value in facts.items() if value}),
        training_config=training.value if training else None,
        format_data={"rest": rest, "home": home, "users_own": users_own},
    )


def _put(listing: Listing, path: str, node: Node) -> None:
    stored: dict[str, Weight] = {}
    for key, weight in node.weights.items():
        name = weight.stored_name or f"weight_{key}"
        stored[name if name not in stored else f"{name}_{key}"] = weight
    listing.groups[path] = _with_names(node.groups.get("", {}), "weight_names", [*stored])
    listing.datasets |= {_place(path, name): weight for name, weight in stored.items()}


def listing_of(layers: dict[str, dict[str, Weight]], attributes: Attributes) -> Listing:
    """The legacy file that would hold these layers, each with its weights by their stored names."""
    # Without a version beside the weights, Keras 2 takes them for those of Keras 1.
    facts = {key: attributes[key] for key in ("keras_version", "backend")}
    listing = Listing({"": attributes, _WEIGHTS: _with_names(facts, "layer_names", [*layers])})
    for layer, weights in layers.items():
        named = {name: replace(weight, stored_name=name) for name, weight in weights.items()}
        _put(listing, names.join(_WEIGHTS, layer.strip("/")), Node(named))
    return listing


def to_listing(checkpoint: Checkpoint) -> Listing:
    root, home, rest = (
        checkpoint.root,
        checkpoint.format_data["home"],
        checkpoint.format_data["rest"],
    )
    layers = (root.get("layers") or Node()).children
    places = {"", "layers", "optimizer", *(f"layers/{key}" for key in layers)}
    if stray := [path for path, node in root.walk() if path not in places or node.assets]:
        raise KerasFileError(
            f"A legacy file holds only flat layers under `layers/`, so it has no place for "
            f"{stray[0]!r}. Move or delete that."
        )
    listing = Listing(dict(rest.groups), dict(rest.datasets))
    stored = [
        node.name if node.name and key_for(node.name) == key else key
        for key, node in layers.items()
    ]
    for name, node in zip(stored, layers.values()):
        _put(listing, names.join(home, name.strip("/")), node)
    listing.groups[home] = _with_names(listing.groups[home], "layer_names", stored)
    if root.weights or "" in root.groups:
        _put(listing, names.join(home, _OWN), root)
    if optimizer := root.get("optimizer"):
        _put(listing, _OPTIMIZER, optimizer)
    top = dict(listing.groups[""])
    written = checkpoint.config.data.decode(errors="surrogateescape") if checkpoint.config else None
    if written != text(top.get("model_config")):
        top = {k: v for k, v in {**top, "model_config": written}.items() if v is not None}
    metadata = checkpoint.metadata.value if checkpoint.metadata else {}
    held = {**listing.groups[home], **top}
    top |= {key: str(value) for key, value in metadata.items() if text(held.get(key)) != value}
    listing.groups[""] = top
    return listing


FORMAT = Format(
    "legacy",
    "legacy HDF5",
    recognises=lambda probe: probe.container == "hdf5" and is_legacy(probe.hdf5),
    read=lambda probe: read(probe.hdf5),
    layout=Layout.FLAT,
    write=lambda saved, target: write_hdf5(to_listing(saved), target.path, mark_dtypes=False),
    suffixes=(".h5", ".hdf5"),
)
