"""Keras 3's HDF5 layout: a group for each object, with its weights in a `vars` group."""

from collections import defaultdict
from typing import Any

from ...base import names
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Node, assemble
from ..hdf5.hdf5_read import Listing, text
from ..hdf5.hdf5_write import write_hdf5
from ..interface import Format
from . import legacy


def _owner(path: str) -> tuple[str, str]:
    """(the object's path, the rest from `vars` on)"""
    owner, found, rest = f"/{path}/".partition("/vars/")
    return (owner[1:], f"vars/{rest}".rstrip("/")) if found else (path, "")


def to_tree(listing: Listing) -> Node:
    parts: dict[str, dict[str, dict[str, Any]]] = defaultdict(
        lambda: {"groups": {}, "weights": {}, "extras": {}}
    )
    for path, attributes in listing.groups.items():
        owner, rest = _owner(path)
        parts[owner]["groups"][rest] = attributes
    for path, weight in listing.datasets.items():
        parent, key = names.split(path)
        owner, rest = _owner(parent)
        if rest:
            parts[owner]["weights"][names.join(rest[len("vars/") :], key)] = weight
        else:
            parts[owner]["extras"][key] = weight
    if listing.datasets and not any("vars" in part["groups"] for part in parts.values()):
        raise KerasFileError(
            "It is HDF5, but not a format we read: it has neither Keras 3's `vars` groups nor "
            "the `layer_names` of a legacy Keras file."
        )
    nodes = {}
    for path in sorted(parts, key=lambda path: [names.natural(key) for key in path.split("/")]):
        part = parts[path]
        nodes[path] = Node(
            {key: part["weights"][key] for key in sorted(part["weights"], key=names.natural)},
            groups=part["groups"],
            extras=part["extras"],
            name=text(part["groups"].get("vars", {}).get("name")),
        )
    return assemble(nodes)


def to_listing(root: Node) -> Listing:
    listing = Listing()
    for path, node in root.walk():
        listing.groups[path] = {}
        listing.groups.update({names.join(path, k): value for k, value in node.groups.items()})
        listing.datasets.update({names.join(path, k): value for k, value in node.extras.items()})
        for key, weight in node.weights.items():
            listing.datasets[names.join(path, "vars", key)] = weight
    return listing


FORMAT = Format(
    "weights",
    "weights (HDF5)",
    recognises=lambda probe: probe.container == "hdf5" and not legacy.is_legacy(probe.hdf5),
    read=lambda probe: Checkpoint(to_tree(probe.hdf5)),
    write=lambda checkpoint, target: write_hdf5(to_listing(checkpoint.root), target.path),
    suffixes=(".weights.h5", ".lora.h5"),
)
