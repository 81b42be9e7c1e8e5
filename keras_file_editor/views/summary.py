"""The summary of a checkpoint, as data and as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import addressing, config_tree, names
from ..checkpoint import Checkpoint, Node, class_of, training_state
from ..errors import KerasFileError
from ..tensor import dtype_name
from . import text

_FORMATS = {
    "keras": ".keras archive",
    "weights": "weights (HDF5)",
    "sharded": "sharded weights",
    "folder": "model folder",
    "legacy": "legacy HDF5",
    "tf_checkpoint": "TensorFlow checkpoint",
}


def _totals(node: Node) -> dict[str, int]:
    tensors = [w.tensor for _, inner in node.walk() for w in inner.weights.values()]
    return {
        "tensors": len(tensors),
        "parameters": sum(tensor.size for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
    }


def _object(path: str, node: Node, depth: int | None, closed: set[str]) -> dict[str, Any]:
    """Each level of `depth` is a level of layers; the lists that hold them do not count."""
    is_list = bool(path) and not node.is_object
    is_open = path not in closed and (depth is None or depth > 0 or (is_list and depth >= 0))
    below = depth if depth is None or is_list else depth - 1
    children = sorted(node.children.items(), key=lambda item: names.natural(item[0]))
    return {
        "path": path,
        "name": node.name,
        "class": class_of(path, node) if node.is_object or node.layer else None,
        **_totals(node),
        "weights": [
            {
                "path": names.join(path, key),
                "name": weight.role,
                "shape": list(weight.tensor.shape),
                "dtype": dtype_name(weight.tensor.dtype),
                "parameters": weight.tensor.size,
                "bytes": weight.tensor.nbytes,
            }
            for key, weight in node.weights.items()
            if is_open
        ],
        "assets": {name: blob.size for name, blob in node.assets.items() if is_open},
        "children": [
            _object(names.join(path, key), child, below, closed)
            for key, child in children
            if is_open
        ],
    }


def summarize(checkpoint: Checkpoint, pattern: str | None, depth: int | None) -> dict[str, Any]:
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise KerasFileError(f"Expected `depth` to be 0 or more. Received: {depth!r}")
    root, state = checkpoint.root, training_state(checkpoint.root)
    totals = {kind: dict.fromkeys(_totals(Node()), 0) for kind in ("optimizer", "metrics")}
    totals = {"model": _totals(root), **totals}
    for path, kind in state.items():
        for key, amount in _totals(root[path]).items():
            totals[kind][key] += amount
            totals["model"][key] -= amount
    config = checkpoint.config.value if checkpoint.config else {}
    has_model = config_tree.is_entry(config)
    # An optimizer's slots repeat the model's shapes, so they are listed only on request.
    closed = set(state) if pattern is None else set()
    extras = {
        names.join(p, k): w.tensor.nbytes for p, n in root.walk() for k, w in n.extras.items()
    }
    return {
        "file": checkpoint.label,
        "format": checkpoint.format,
        "keras_version": checkpoint.keras_version,
        "date_saved": checkpoint.metadata.value.get("date_saved") if checkpoint.metadata else None,
        "model_class": config["class_name"] if has_model else None,
        "model_name": (config_tree.name_of(config) if has_model else None) or root.name,
        "pattern": pattern,
        "tree": _object("", addressing.select(checkpoint, pattern), depth, closed),
        "totals": totals,
        "other_members": {name: blob.size for name, blob in checkpoint.members.items()} | extras,
    }


def _rows(entry: dict[str, Any], indent: str) -> Iterator[list[str]]:
    start = len(entry["path"]) + bool(entry["path"])
    for weight in entry["weights"]:
        shape, amount = str(tuple(weight["shape"])), f"{weight['parameters']:,}"
        label = indent + weight["path"][start:]
        yield [
            label,
            weight["name"] or "",
            "",
            shape,
            weight["dtype"],
            amount,
            text.size(weight["bytes"]),
        ]
    for name, size in entry["assets"].items():
        yield [indent + name, "", "(asset)", "", "", "", text.size(size)]
    for child in entry["children"]:
        inner = list(_rows(child, indent + "  "))
        folded = child["tensors"] and not inner
        yield [
            f"{indent}{child['path'][start:]}/",
            child["name"] or "",
            child["class"] or "",
            f"[{text.count(child['tensors'], 'tensor')}]" if folded else "",
            "",
            f"{child['parameters']:,}" if child["tensors"] else "",
            text.size(child["bytes"]) if child["tensors"] else "",
        ]
        yield from inner


def _amounts(totals: dict[str, int]) -> str:
    tensors, parameters = text.count(totals["tensors"], "tensor"), totals["parameters"]
    return f"{text.count(parameters, 'parameter')} in {tensors}, {text.size(totals['bytes'])}"


def _facts(facts: dict[str, Any]) -> list[str]:
    width = max(len(label) for label, value in facts.items() if value) + 2
    return [names.printable(f"{k + ':':{width}}{value}") for k, value in facts.items() if value]


def lines(summary: dict[str, Any]) -> list[str]:
    date, name = summary["date_saved"], summary["model_name"]
    head = {
        "File": summary["file"],
        "Format": _FORMATS.get(summary["format"], summary["format"]),
        "Keras": summary["keras_version"],
        "Saved": date and str(date).replace("@", " "),
        "Model": " ".join(filter(None, (summary["model_class"], name and repr(name)))),
    }
    heading = ["Key", "Name", "Class", "Shape", "Dtype", "Parameters", "Size"]
    rows = list(_rows(summary["tree"], ""))
    totals, members = summary["totals"], list(summary["other_members"])
    foot = {
        "Matched": summary["pattern"] and _amounts(summary["tree"]),
        "Model weights": _amounts(totals["model"]),
        "Optimizer state": totals["optimizer"]["tensors"] and _amounts(totals["optimizer"]),
        "Metric state": totals["metrics"]["tensors"] and _amounts(totals["metrics"]),
        "Other members": ", ".join(members[:8])
        + (f" and {len(members) - 8} more" if members[8:] else ""),
    }
    body = [*text.table([heading, *rows], right={5, 6}), ""] if rows else []
    return [*_facts(head), "", *body, *_facts(foot)]
