"""The summary of a checkpoint, as data and as text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import formats
from ..analysis.statistics import statistics
from ..base import collector, names, text
from ..base.errors import KerasFileError
from ..model import addressing, keras_hub_names
from ..model.checkpoint import Checkpoint, Node, class_of
from ..model.provenance import Layout
from ..model.trace import REBUILT
from ..model.training_state import training_state
from ..tensors.tensor import dtype_name
from . import progress
from .layers import LayerView, in_nested_order, layers_of, with_saved_model_names


def _totals(node: Node) -> dict[str, int]:
    tensors = [w.tensor for _, inner in node.walk() for w in inner.weights.values()]
    return {
        "tensors": len(tensors),
        "parameters": sum(tensor.size for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
    }


def _model_order(member: tuple[str, Node]) -> tuple[float, list[str | int]]:
    key, node = member
    position = node.layer.position if node.layer else None
    return math.inf if position is None else position, names.natural(key)


def _object(
    path: str, node: Node, depth: int | None, closed: set[str], is_in_order: bool
) -> dict[str, Any]:
    """Each level of `depth` is a level of layers; the lists that hold them do not count.

    `is_in_order` says that the file itself lists its layers in the model's order.
    """
    is_list = bool(path) and not node.is_object
    is_open = path not in closed and (depth is None or depth > 0 or (is_list and depth >= 0))
    below = depth if depth is None or is_list else depth - 1
    children = [*node.children.items()]
    if not is_in_order:
        children.sort(key=_model_order)
    return {
        "path": path,
        "name": node.name,
        "class": class_of(path, node) if node.is_object or node.layer else None,
        **_totals(node),
        "weights": [
            {
                "path": names.join(path, key),
                "name": weight.role
                or (weight.stored_name != names.join(path, key) and weight.stored_name)
                or None,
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
            _object(names.join(path, key), child, below, closed, is_in_order)
            for key, child in children
            if is_open
        ],
    }


def _without_slots(node: Node) -> Node:
    """TensorFlow stores each optimizer slot below the variable that it is for."""
    slots = ".OPTIMIZER_SLOT"
    kept = {k: c for k, c in node.children.items() if k != slots and [*c.children] != [slots]}
    return replace(node, children={key: _without_slots(child) for key, child in kept.items()})


def listed_weights(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield from entry["weights"]
    for child in entry["children"]:
        yield from listed_weights(child)


def _add_statistics(tree: dict[str, Any], root: Node) -> None:
    listed = {weight["path"]: weight for weight in listed_weights(tree)}
    weights = root.all_weights()
    with progress.reading("Reading", sum(weight["bytes"] for weight in listed.values())) as advance:
        for path, weight in listed.items():
            weight["statistics"] = vars(statistics(weights[path].tensor, advance))


def _facts_about_layers(checkpoint: Checkpoint) -> dict[str, str]:
    facts, config = {}, checkpoint.config
    rebuilt = checkpoint.metadata.value.get(REBUILT) if checkpoint.metadata else None
    if isinstance(rebuilt, list):
        custom = f", with the custom layers {_first_few([*map(repr, rebuilt)])}" if rebuilt else ""
        facts["Rebuilt"] = f"from a traced graph{custom}"
    if config and b'"training": true' in config.data:  # Most models need no closer look.
        forced = [layer.name for layer in layers_of(checkpoint) if layer.is_forced_to_train]
        facts |= {"Called with training=True": _first_few(forced)} if forced else {}
    return facts


@collector.paused()
def summarize(
    checkpoint: Checkpoint,
    pattern: str | None,
    depth: int | None,
    *,
    stats: bool = False,
    folds_state: bool = True,
) -> dict[str, Any]:
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise KerasFileError(f"Expected `depth` to be 0 or more. Received: {depth!r}")
    model = checkpoint.architecture
    if model and str(model.fields.get("module")).startswith(("keras_hub", "keras_nlp")):
        checkpoint = checkpoint.with_root(keras_hub_names.described(checkpoint.root))
    checkpoint = with_saved_model_names(checkpoint)
    root, state = checkpoint.root, training_state(checkpoint.root)
    totals = {kind: dict.fromkeys(_totals(Node()), 0) for kind in ("optimizer", "metrics")}
    totals = {"model": _totals(root), **totals}
    for path, kind in state.items():
        # TensorFlow may store a Keras 3 model's own weights under its optimizer.
        borrowed = _totals(root[path].get("_trainable_variables") or Node())
        for key, amount in _totals(root[path]).items():
            totals[kind][key] += amount - borrowed[key]
            totals["model"][key] -= amount - borrowed[key]
    # An optimizer's slots repeat the model's shapes, so they are listed only on request.
    closed = (
        set(state)
        if pattern is None and folds_state and not checkpoint.provenance.is_read_only
        else set()
    )
    extras = {
        names.join(p, k): w.tensor.nbytes for p, n in root.walk() for k, w in n.extras.items()
    }
    if pattern is None and folds_state and checkpoint.export.trace:  # It is a SavedModel.
        checkpoint = checkpoint.with_root(_without_slots(root))
        closed = {path for path in state if not root[path].get("_trainable_variables")}
    is_in_order = checkpoint.provenance.layout is Layout.FLAT
    tree = _object("", addressing.select(checkpoint, pattern), depth, closed, is_in_order)
    if stats:
        _add_statistics(tree, root)
    return {
        "file": checkpoint.label,
        "format": checkpoint.format,
        "keras_version": checkpoint.provenance.stated_version,
        "date_saved": checkpoint.metadata.value.get("date_saved") if checkpoint.metadata else None,
        "model_class": model.class_name if model else None,
        "model_name": (model.name if model else None) or root.name,
        "pattern": pattern,
        "tree": tree,
        "facts": {**checkpoint.export.facts, **_facts_about_layers(checkpoint)},
        "totals": totals,
        "other_members": {name: blob.size for name, blob in checkpoint.members.items()} | extras,
    }


def _figures(found: dict[str, Any] | None) -> list[str]:
    if not found:
        return []
    figures = [text.number(found[name]) for name in ("min", "max", "mean", "std")]
    zeros = "" if found["sparsity"] is None else f"{found['sparsity']:.1%}"
    odd = ", ".join(
        f"{found[key]:,} {name}" for key, name in (("nan", "NaN"), ("inf", "Inf")) if found[key]
    )
    values = [v if isinstance(v, str) else text.number(v) for v in found["unique"] or ()]
    return [*figures, zeros, odd and f"!! {odd} !!", " ".join(values)]


def _is_weightless(entry: dict[str, Any]) -> bool:
    has_data = entry["tensors"] or entry["assets"]
    return not has_data and all(map(_is_weightless, entry["children"]))


def _without_weightless(entry: dict[str, Any], left_out: list[dict[str, Any]]) -> dict[str, Any]:
    kept = []
    for child in entry["children"]:
        if not _is_weightless(child):
            kept.append(_without_weightless(child, left_out))
        else:  # A list is no layer, but its members are.
            left_out += [child] if child["class"] or not child["children"] else child["children"]
    return {**entry, "children": kept}


def _rows(entry: dict[str, Any], indent: str) -> Iterator[list[str]]:
    start = len(entry["path"]) + bool(entry["path"])
    for weight in entry["weights"]:
        about = [weight["name"] or "", "", str(tuple(weight["shape"])), weight["dtype"]]
        amounts = [f"{weight['parameters']:,}", text.size(weight["bytes"])]
        yield [
            indent + weight["path"][start:],
            *about,
            *amounts,
            *_figures(weight.get("statistics")),
        ]
    for name, size in entry["assets"].items():
        yield [indent + name, "", "(in assets/)", "", "", "", text.size(size)]
    for child in entry["children"]:
        inner = list(_rows(child, indent + "  "))
        folded = (
            f"[{text.count(child['tensors'], 'tensor')}]" if child["tensors"] and not inner else ""
        )
        amounts = (
            [f"{child['parameters']:,}", text.size(child["bytes"])] if child["tensors"] else []
        )
        yield [
            f"{indent}{child['path'][start:]}/",
            child["name"] or "",
            child["class"] or "",
            folded,
            "",
            *amounts,
        ]
        yield from inner


def _amounts(totals: dict[str, int]) -> str:
    tensors, parameters = text.count(totals["tensors"], "tensor"), totals["parameters"]
    return f"{text.count(parameters, 'parameter')} in {tensors}, {text.size(totals['bytes'])}"


def _facts(facts: dict[str, Any]) -> list[str]:
    width = max(len(label) for label, value in facts.items() if value) + 2
    return [names.printable(f"{k + ':':{width}}{value}") for k, value in facts.items() if value]


def head(summary: dict[str, Any]) -> dict[str, Any]:
    date, name = summary["date_saved"], summary["model_name"]
    return {
        "File": summary["file"],
        "Format": formats.named(summary["format"]).title,
        "Keras": summary["keras_version"],
        "Saved": date and str(date).replace("@", " "),
        "Model": " ".join(filter(None, (summary["model_class"], name and repr(name)))),
        **summary["facts"],
    }


def foot(summary: dict[str, Any]) -> dict[str, Any]:
    totals, members = summary["totals"], list(summary["other_members"])
    found = [
        (w["path"], w["statistics"]) for w in listed_weights(summary["tree"]) if "statistics" in w
    ]
    broken = [path for path, figures in found if figures["nan"] or figures["inf"]]
    return {
        "Matched": summary["pattern"] and _amounts(summary["tree"]),
        "Model weights": _amounts(totals["model"]),
        "Optimizer state": totals["optimizer"]["tensors"] and _amounts(totals["optimizer"]),
        "Metric state": totals["metrics"]["tensors"] and _amounts(totals["metrics"]),
        "Other members": _first_few(members),
        "NaN or Inf in": _first_few(broken) or (found and "none of the listed tensors"),
    }


def _first_few(words: list[str]) -> str:
    return ", ".join(words[:8]) + (f" and {len(words) - 8} more" if words[8:] else "")


def _wiring(layers: list[LayerView]) -> list[str]:
    """How the layers are wired, with the operations and inputs that the file stores nothing for."""
    depths, rows = {"": 0}, []
    for layer in in_nested_order(layers):
        depths[layer.path] = depths[layer.holder] + 1
        fed_by = ", ".join(source.name for source in layer.inputs)
        name = "  " * depths[layer.holder] + layer.name
        rows.append(
            [name, layer.layer.class_name, layer.output_shape, fed_by, ", ".join(layer.marks)]
        )
    return (
        [*text.table([["Layer", "Class", "Output", "Fed by", "Note"], *rows]), ""] if rows else []
    )


@collector.paused()
def lines(
    summary: dict[str, Any], checkpoint: Checkpoint, *, weightless: bool = False
) -> list[str]:
    left_out: list[dict[str, Any]] = []
    tree, closing = summary["tree"], foot(summary)
    if not weightless and summary["pattern"] is None:
        tree = _without_weightless(tree, left_out)
    if left_out:
        how = "`weightless=True` or `--weightless` lists them"
        closing["Not listed"] = f"{text.count(len(left_out), 'layer')} without weights; {how}"
    heading = ["Key", "Name", "Class", "Shape", "Dtype", "Parameters", "Size"]
    heading += ["Min", "Max", "Mean", "Std", "Zeros", "Not finite", "Distinct values"]
    rows = [row + [""] * (len(heading) - len(row)) for row in _rows(tree, "")]
    body = [*text.table([heading, *rows], right=range(5, 12)), ""] if rows else []
    if weightless and summary["pattern"] is None:
        body += _wiring(layers_of(with_saved_model_names(checkpoint), {}))
    return [*_facts(head(summary)), "", *body, *_facts(closing)]
