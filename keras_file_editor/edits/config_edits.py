"""The edits that change a config's layers and classes, and the keys that follow from them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..base import names
from ..base.errors import KerasFileError
from ..model import config_tree
from ..model.checkpoint import Checkpoint, Document, Layer, Node, assemble
from ..model.config_tree import Entry
from . import weight_edits


def _edited(checkpoint: Checkpoint, change: Callable[[Entry], None]) -> Checkpoint:
    """Apply `change` to a copy of the config, and move each object to its class's new key."""
    if checkpoint.config is None:
        raise KerasFileError(
            "it has no config to change. Pass your model to `repair`.", file=checkpoint.label
        )
    config = copy.deepcopy(checkpoint.config.value)
    before = config_tree.placed_layers(config)
    change(config)
    after = config_tree.placed_layers(config)
    new_paths = {id(entry): path for path, (entry, _, _) in after.items()}
    moves = {path: new_paths[id(e)] for path, (e, _, _) in before.items() if id(e) in new_paths}

    def follow(root: Node) -> Node:
        current = config_tree.current_paths(root)
        nodes: dict[str, Node] = {}
        for path, node in root.walk():
            place = moves.get(node.layer.config_path or "") if node.layer and path else None
            if node.layer and place:
                entry = after[place][0]
                layer = Layer(
                    entry["class_name"], config_tree.options_of(entry), node.layer.position, place
                )
                node = replace(node, layer=layer)
            weights = {
                k: replace(w, origin=w.origin and relocated(w.origin))
                for k, w in node.weights.items()
            }
            new = path if checkpoint.is_flat else config_tree.moved(current[path], moves)
            if new in nodes and (node.is_object or nodes[new].is_object):
                raise KerasFileError(
                    f"two objects would be at {new!r}. Move one first.",
                    file=checkpoint.label,
                    path=new,
                )
            nodes[new] = replace(node, weights=weights, children={})
        return assemble(nodes)

    def relocated(origin: str) -> str:
        owner, key = names.split(origin)
        return (
            origin
            if checkpoint.is_flat
            else names.join(config_tree.moved(stored.get(owner, owner), moves), key)
        )

    stored = config_tree.current_paths(checkpoint.baseline)
    trainable = checkpoint.trainable and tuple(map(relocated, checkpoint.trainable))
    root, baseline = follow(checkpoint.root), follow(checkpoint.baseline)
    return replace(
        checkpoint, root=root, baseline=baseline, trainable=trainable, config=Document.of(config)
    )


class RenameLayer(weight_edits.Edit, frozen=True):
    path: str
    new_name: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        node = weight_edits.node_at(checkpoint, self.path)
        if not self.new_name or "/" in self.new_name or "\0" in self.new_name:
            raise KerasFileError(f"Expected a layer name without `/`. Received: {self.new_name!r}")
        if not node.is_object:
            raise KerasFileError(
                f"{self.path!r} is a list, not a layer.", file=checkpoint.label, path=self.path
            )
        siblings = checkpoint.root[names.split(self.path)[0]].children.values() if self.path else ()
        taken = {other.name for other in siblings if other is not node}
        config = checkpoint.config
        if config and node.layer and node.layer.config_path is not None:
            value = copy.deepcopy(config.value)
            taken |= _rename_entry(value, node.layer.config_path, self.new_name)
            config = Document.of(value)
        if self.new_name in taken:
            raise KerasFileError(
                f"another layer beside {self.path!r} is already named "
                f"{self.new_name!r}. Rename that one first.",
                file=checkpoint.label,
                path=self.path,
            )
        root = checkpoint.root.with_node(self.path, node.named(self.new_name))
        renamed = replace(checkpoint, root=root, config=config)
        if checkpoint.is_flat and self.path:  # A legacy file's keys are its layers' names.
            return weight_edits.RenameObject(self.path, self.new_name).apply(renamed)
        return renamed


def _rename_entry(config: dict[str, Any], path: str, new_name: str) -> set[str | None]:
    """Rename the layer at `path` in place. Returns the names of the model's other layers."""
    placed = config_tree.placed_layers(config)
    if path not in placed:
        return set()
    entry, old_name = placed[path][0], config_tree.name_of(placed[path][0])
    others: set[str | None] = set()
    for model, _, _ in placed.values():
        members = config_tree.layers_of(model)
        if old_name and any(member is entry for member in members):
            others = {config_tree.name_of(member) for member in members if member is not entry}
            config_tree.rename_in_graph(model, {old_name: new_name})
    if old_name:
        config_tree.set_name(entry, new_name)
    return others


class ReplaceLayer(weight_edits.Edit, frozen=True):
    layer_name: str
    entry: dict[str, Any]

    def __repr__(self) -> str:
        return f"replace_layer({self.layer_name!r}, {self.entry.get('class_name')}(...))"

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        def change(config: Entry) -> None:
            placed = config_tree.placed_layers(config)
            members = [
                layer for entry, _, _ in placed.values() for layer in config_tree.layers_of(entry)
            ]
            node = checkpoint.root.get(self.layer_name) if "/" in self.layer_name else None
            path = node.layer.config_path if node and node.layer else None
            found = [placed[path][0]] if path in placed and path else []
            found = found or [
                e
                for e in (*members, *(e for e, _, _ in placed.values()))
                if config_tree.name_of(e) == self.layer_name
            ]
            if len({*map(id, found)}) != 1:
                raise KerasFileError(
                    f"{'several layers are' if found else 'no layer is'} named "
                    f"{self.layer_name!r} in the config. `summary()` lists names and paths.",
                    file=checkpoint.label,
                )
            old, name = found[0], config_tree.name_of(found[0])
            kept = {key: old[key] for key in ("name", "inbound_nodes") if key in old}
            if old["class_name"] in config_tree.OP_LAYERS:  # An op's constants are not the layer's.
                kept["inbound_nodes"] = [
                    [[*r[:3], {}] for r in config_tree.tensor_references(node)]
                    for node in old["inbound_nodes"]
                ]
            shape = {
                k: v for k, v in config_tree.options_of(old).items() if k == "batch_input_shape"
            }
            old.clear()
            old.update(copy.deepcopy(self.entry), **kept)
            for entry in config_tree.entries({k: v for k, v in old.items() if k == "config"}):
                entry[config_tree.REPLACED] = True
            old[config_tree.REPLACED] = True
            config_tree.options_of(old).update(shape, name=name)

        return _edited(checkpoint, change)


class RenameClass(weight_edits.Edit, frozen=True):
    class_name: str
    new_class_name: str
    module: str | None
    registered_name: str | None

    def __repr__(self) -> str:
        return f"rename_class({self.class_name!r}, {self.registered_name or self.new_class_name!r})"

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        def change(config: Entry) -> None:
            entries = list(config_tree.entries(config))
            found = [
                e
                for e in entries
                if self.class_name
                in (e["class_name"], e["class_name"].rpartition(">")[2], e.get("registered_name"))
            ]
            if not found:
                listed = sorted(
                    {e["class_name"] for e in entries if not e["class_name"].startswith("__")}
                )
                raise KerasFileError(
                    f"the config has no class {self.class_name!r}. It has {listed}.",
                    file=checkpoint.label,
                )
            for entry in found:
                if "module" in entry:
                    entry.update(
                        class_name=self.new_class_name,
                        module=self.module,
                        registered_name=self.registered_name,
                    )
                else:  # A legacy file knows a class by one name.
                    entry["class_name"] = self.registered_name or self.new_class_name

        return _edited(checkpoint, change)


def with_config(checkpoint: Checkpoint, config: Document, metadata: Document) -> Checkpoint:
    """The checkpoint under a model's config. An uncompiled model keeps the file's settings."""
    is_usable = not (checkpoint.keras_version or "").startswith("2.")
    old, new = checkpoint.config.value if checkpoint.config and is_usable else {}, config.value
    same_outputs = _output_names(old) == _output_names(new) or len(_output_names(new)) < 2
    if old.get("compile_config") and not new.get("compile_config") and same_outputs:
        keyed = any(
            isinstance(value, dict) and "class_name" not in value
            for value in old["compile_config"].values()
        )
        if _output_names(old) == _output_names(new) or (len(_output_names(old)) < 2 and not keyed):
            config = Document.of({**new, "compile_config": old["compile_config"]})
    kept = checkpoint.metadata.value if checkpoint.metadata else {}
    return replace(checkpoint, config=config, metadata=Document.of({**kept, **metadata.value}))


def _output_names(config: dict) -> list[str]:
    options = config.get("config")
    return [*config_tree.feeders(options.get("output_layers"))] if isinstance(options, dict) else []
