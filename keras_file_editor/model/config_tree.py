"""Reading a model config as data: which layer it puts at which path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..base import names
from . import layer_facts
from .checkpoint import Document, Layer, Node, Weight, chosen_name

Entry = dict[str, Any]  # {"class_name": ..., "config": {...}, ...}
OLD_LAYER_LIST = "_layer_checkpoint_dependencies"  # Keras 2.13's key for `layers`.
REPLACED = "written_for_keras_3"  # Marks an entry that the rules for older versions leave alone.
OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def is_entry(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("class_name"), str)
        and isinstance(value.get("config"), dict | list)
    )


def options_of(entry: Entry) -> dict[str, Any]:
    """A Sequential's config is a bare list up to Keras 2.1."""
    config = entry["config"]
    return config if isinstance(config, dict) else {"layers": config}


def name_of(entry: Entry) -> str | None:
    name = options_of(entry).get("name", entry.get("name"))
    if entry["class_name"] == "TensorFlowOpLayer":  # Its config lacks the prefix `tf_op_layer_`.
        name = entry.get("name", name)
    return name if isinstance(name, str) else None


def is_model(entry: Entry) -> bool:
    options = options_of(entry)
    listed = isinstance(options.get("layers"), list)
    return listed and (entry["class_name"] == "Sequential" or "output_layers" in options)


def layers_of(entry: Entry) -> list[Entry]:
    return [e for e in options_of(entry)["layers"] if is_entry(e)] if is_model(entry) else []


def entries(value: Any) -> Iterator[Entry]:
    """Every serialized object inside `value`, parents first."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            if isinstance(item.get("class_name"), str) and "config" in item:
                yield item
            item = list(item.values())
        if isinstance(item, list):
            pending.extend(v for v in reversed(item) if isinstance(v, dict | list))


def class_of(entry: Entry) -> str:
    """Older Keras 3 writes one class under the name that it is exported by."""
    return entry["class_name"].replace("GroupQueryAttention", "GroupedQueryAttention")


def _keyed(members: list[Entry], prefix: str) -> Iterator[tuple[str, Entry]]:
    seen: Counter[str] = Counter()
    for member in members:
        stem = names.class_key(class_of(member))
        yield f"{prefix}/{names.numbered(stem, seen[stem])}", member
        seen[stem] += 1


def _implied(class_name: str, options: Mapping[str, Any]) -> Entry:
    return {"class_name": class_name, "config": {k: v for k, v in options.items() if k != "name"}}


def sublayers(entry: Entry) -> Iterator[tuple[str, Entry]]:
    """(relative path, entry) of what a built-in layer or model holds, in the order it is built."""
    class_name, options = class_of(entry), options_of(entry)
    if is_model(entry):
        members = layers_of(entry)
        if class_name == "Sequential":
            members = [member for member in members if member["class_name"] != "InputLayer"]
        operations = ("keras.src.ops.", "keras.src.backend.")
        members = [m for m in members if not str(m.get("module")).startswith(operations)]
        yield from _keyed(members, "layers")
    elif class_name in layer_facts.CELLS:
        yield "cell", _implied(layer_facts.CELLS[class_name], options)
    elif class_name in layer_facts.ATTENTION:
        bias = {"bias_axes": "" if options.get("use_bias", True) else None}
        for key in layer_facts.ATTENTION[class_name]:
            yield key, _implied("EinsumDense", {**options, **bias})
    elif class_name == "Bidirectional" and is_entry(options.get("layer")):
        backward: Any = options.get("backward_layer")
        for key, held in ("forward_layer", options["layer"]), ("backward_layer", backward):
            held = held if is_entry(held) else options["layer"]
            yield key, _implied(held["class_name"], options_of(held))
    elif class_name == "StackedRNNCells" and isinstance(options.get("cells"), list):
        yield from _keyed([cell for cell in options["cells"] if is_entry(cell)], "cells")
    elif class_name in layer_facts.WRAPPERS:
        yield from ((k, options[k]) for k in ("layer", "cell") if is_entry(options.get(k)))


def placed_layers(config: Entry) -> dict[str, tuple[Entry, int, bool]]:
    """{path: (entry, position among its siblings, whether it trains)}"""
    placed: dict[str, tuple[Entry, int, bool]] = {}

    def visit(path: str, entry: Entry, position: int, trains: bool) -> None:
        trains = trains and bool(options_of(entry).get("trainable", True))
        placed[path] = entry, position, trains
        for index, (relative, held) in enumerate(sublayers(entry)):
            visit(names.join(path, relative), held, index, trains)

    if is_entry(config):
        visit("", config, 0, True)
    return placed


def current_paths(root: Node) -> dict[str, str]:
    """{path: the path that Keras 3 uses}, for Keras 2.13's keys and Windows's backslashes."""
    paths = {path: path.replace("\\", "/") for path, _ in root.walk()}
    if not any(OLD_LAYER_LIST in path for path in paths):
        return paths
    members: dict[tuple[str, str], set[int]] = {}
    for path in paths.values():
        for ancestor in names.ancestors(path):
            parent, key = names.split(ancestor)
            if parent.endswith(OLD_LAYER_LIST):
                stem, count = names.split_counter(key)
                members.setdefault((parent, stem), set()).add(count)
    # Keras 2.13 counts each layer with weights twice.
    ranks = {group: {n: i for i, n in enumerate(sorted(seen))} for group, seen in members.items()}

    def current_key(path: str) -> str:
        parent, key = names.split(path)
        stem, count = names.split_counter(key)
        if (parent, stem) in ranks:
            return names.numbered(stem, ranks[parent, stem][count])
        return "layers" if key == OLD_LAYER_LIST else key

    return {old: "/".join(map(current_key, names.ancestors(new))) for old, new in paths.items()}


def moved(path: str, moves: Mapping[str, str]) -> str:
    """Where a path is once the nearest object at or above it has moved."""
    nearest = next((place for place in reversed(names.ancestors(path)) if place in moves), None)
    return path if nearest is None else moves[nearest] + path[len(nearest) :]


def _with_roles(node: Node, entry: Entry, trains: bool) -> Mapping[str, Weight]:
    options = options_of(entry)
    roles = layer_facts.configured_roles(entry["class_name"], options)
    if list(node.weights) != [str(index) for index in range(len(roles))]:
        return node.weights
    # Which weights of a quantized or LoRA layer train is not for the config to say.
    plain = not (layer_facts.quantization_mode(options) or options.get("lora_rank"))
    return {
        key: replace(
            weight,
            role=weight.role or role,
            trainable=(trains and role not in layer_facts.STATISTICS) if plain else None,
        )
        for (key, weight), role in zip(node.weights.items(), roles)
    }


def annotate(root: Node, config: Entry) -> Node:
    """The tree with the names, classes and weight names that its config gives."""
    placed, current = placed_layers(config), current_paths(root)

    def describe(path: str, node: Node) -> Node:
        place = current[path]
        if place not in placed:  # Keras 2 stores attention's sublayers as `_query_dense`.
            parent, key = names.split(place)
            place = names.join(parent, key.removeprefix("_"))
        if place not in placed:
            return node
        entry, position, trains = placed[place]
        if node.layer and node.layer.position is not None:
            position = node.layer.position
        layer = Layer(class_of(entry).rpartition(">")[2], options_of(entry), position, place)
        node = replace(node, layer=layer, weights=_with_roles(node, entry, trains))
        # A chosen name stored beside the weights outranks the config: it moved with them.
        return replace(node, name=chosen_name(path, node) or name_of(entry) or node.name)

    return root.mapped(describe)


def reannotate(root: Node, old: Document | None, new: Entry) -> Node:
    """The tree after its config was edited: each object follows the entry that described it."""
    before, after = placed_layers(old.value if old else {}), placed_layers(new)

    def describe(path: str, node: Node) -> Node:
        place = node.layer.config_path if node.layer else None
        if not node.layer or place not in before or place not in after:
            return node
        entry, _, trains = after[place]
        if entry["class_name"] != before[place][0]["class_name"]:
            return node
        layer = replace(node.layer, options=options_of(entry))
        # Weights keep their names: the new config does not change what they are.
        if trains != before[place][2]:
            node = replace(node, weights=_with_roles(node, entry, trains))
        renamed = name_of(entry) != name_of(before[place][0])
        return replace(node.named(name_of(entry)) if renamed else node, layer=layer)

    return root.mapped(describe)


def rename_in_graph(model: Entry, renamed: Mapping[str, str]) -> None:
    """Rename direct layers of `model` in place, with every reference to them."""
    options = options_of(model)

    def follow(value: Any) -> None:
        for reference in tensor_references(value):
            reference[0] = renamed.get(reference[0], reference[0])

    for layer in layers_of(model):
        if (name := name_of(layer) or "") in renamed:
            set_name(layer, renamed[name])
        follow(layer.get("inbound_nodes"))
    follow([options.get("input_layers"), options.get("output_layers")])
    compiled = model.get("compile_config")
    # Losses and metrics of a model with several outputs are keyed by output name.
    if isinstance(compiled, dict) and not isinstance(options.get("output_layers"), dict):
        for key in ("loss", "loss_weights", "metrics", "weighted_metrics"):
            if isinstance(compiled.get(key), dict) and not is_entry(compiled[key]):
                compiled[key] = {renamed.get(k, k): v for k, v in compiled[key].items()}


def set_name(entry: Entry, name: str) -> None:
    options_of(entry)["name"] = name
    if "name" in entry:
        entry["name"] = name


def is_tensor_reference(value: Any) -> bool:
    """[layer name, node index, tensor index], perhaps followed by keyword arguments."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
        and type(value[2]) is int
    )


def tensor_references(value: Any) -> Iterator[list[Any]]:
    """The references in a node, or in a model's inputs or outputs. Dicts go by key, as in Keras."""
    if is_tensor_reference(value):
        yield value
        value = value[3:]
    elif isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    for item in value if isinstance(value, list) else ():
        yield from tensor_references(item)


def feeders(value: Any) -> Iterator[str]:
    """The names of the layers that those references point to."""
    return (reference[0] for reference in tensor_references(value))
