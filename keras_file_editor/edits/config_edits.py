"""The edits that change a config's layers and classes, and the keys that follow from them."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..base import names, text
from ..base.errors import KerasFileError
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Document, Layer, Node, assemble
from ..model.config import read_config, read_nested, write_config
from ..model.graph import TF_OP_LAYERS, Call, Component, name_in_graph, rename_layer
from ..model.old_keys import current_paths
from ..model.placement import placed_layers
from ..model.provenance import Layout
from . import weight_edits
from .model import compile_settings
from .model.finding import all_layers


def _edited(checkpoint: Checkpoint, change: Callable[[Component], None]) -> Checkpoint:
    """Apply `change` to a copy of the model, and move each object to its class's new key."""
    if checkpoint.config is None or checkpoint.architecture is None:
        raise KerasFileError(
            "it has no config to change. Pass your model to `repair`.", file=checkpoint.label
        )
    model = read_config(checkpoint.config.value)
    before = placed_layers(model)
    change(model)
    after = placed_layers(model)
    new_paths = {placed.layer: path for path, placed in after.items()}
    moves = {path: new_paths[p.layer] for path, p in before.items() if p.layer in new_paths}
    if checkpoint.provenance.is_read_only:  # TensorFlow's keys say nothing of a layer's class.
        return replace(checkpoint, config=Document.of(write_config(model)))
    # A legacy file's keys are its layers' names, which say nothing of the class.
    key_moves = {} if checkpoint.provenance.layout is Layout.FLAT else moves

    def follow(root: Node) -> Node:
        current = current_paths(root)
        nodes: dict[str, Node] = {}
        for path, node in root.walk():
            place = moves.get(node.layer.config_path or "") if node.layer and path else None
            if node.layer and place:
                now = after[place].layer
                layer = Layer(now.class_name, now.settings, node.layer.position, place)
                node = replace(node, layer=layer)
            weights = {
                k: replace(w, origin=w.origin and relocated(w.origin))
                for k, w in node.weights.items()
            }
            new = names.moved(current[path], key_moves)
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
        return names.join(names.moved(stored.get(owner, owner), key_moves), key)

    stored = current_paths(checkpoint.baseline)
    trainable = checkpoint.trainable and tuple(map(relocated, checkpoint.trainable))
    root, baseline = follow(checkpoint.root), follow(checkpoint.baseline)
    return replace(
        checkpoint,
        root=root,
        baseline=baseline,
        trainable=trainable,
        config=Document.of(write_config(model)),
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
        if config and config.model and node.layer and node.layer.config_path is not None:
            model = read_config(config.value)
            taken |= rename_at(model, node.layer.config_path, self.new_name)
            config = Document.of(write_config(model))
        if self.new_name in taken:
            raise KerasFileError(
                f"another layer beside {self.path!r} is already named "
                f"{self.new_name!r}. Rename that one first.",
                file=checkpoint.label,
                path=self.path,
            )
        root = checkpoint.root.with_node(self.path, node.named(self.new_name))
        renamed = replace(checkpoint, root=root, config=config)
        if (
            checkpoint.provenance.layout is Layout.FLAT and self.path
        ):  # A legacy file's keys are its layers' names.
            return weight_edits.RenameObject(self.path, self.new_name).apply(renamed)
        return renamed


def rename_at(model: Component, path: str, new_name: str) -> set[str | None]:
    """Rename the layer at `path`. Returns the names of the other layers of its model."""
    placed = placed_layers(model)
    if path not in placed or not (layer := placed[path].layer).name:
        return set()
    holder = next((each.layer for each in placed.values() if layer in each.layer.layers), None)
    if holder is None:
        layer.rename(new_name)
        return set()
    rename_layer(holder, layer, new_name)
    return {other.name for other in holder.layers if other is not layer}


def _require_the_same_roles(old: Component, new: Component, label: str) -> None:
    """Raise if a saved weight would get another role in the new layer.

    Weights are kept by position. A normalization with `scale=False` has its beta first, and one
    with `center=False` would load that as its gamma.
    """
    if not (old.is_built_in and new.is_built_in):
        return
    saved_roles = layer_facts.configured_roles(old.class_name, old.settings)
    wanted_roles = layer_facts.configured_roles(new.class_name, new.settings)
    for saved, wanted in zip(saved_roles, wanted_roles):
        if saved != wanted and saved in layer_facts.of(new.class_name).roles:
            raise KerasFileError(
                f"the {saved} of {old.name!r} would become the new layer's {wanted}. To change a "
                "setting, use `update_layer`, which pairs the weights by their roles.",
                file=label,
            )


class ReplaceLayer(weight_edits.Edit, frozen=True):
    layer_name: str
    entry: dict[str, Any]
    needs_writable_file = False

    def __repr__(self) -> str:
        return f"replace_layer({self.layer_name!r}, {self.entry.get('class_name')}(...))"

    def _find(self, checkpoint: Checkpoint, model: Component) -> Component:
        placed = {path: each.layer for path, each in placed_layers(model).items()}
        node = checkpoint.root.get(self.layer_name) if "/" in self.layer_name else None
        if node and node.layer and (path := node.layer.config_path) and path in placed:
            return placed[path]
        layers = (each for holder in placed.values() for each in (holder, *holder.layers))
        found = {layer for layer in layers if layer.name == self.layer_name}
        if not found:  # It may be a name such as `backbone/stem`.
            found = {each.layer for each in all_layers(model) if each.full_name == self.layer_name}
        if len(found) != 1:
            raise KerasFileError(
                f"{'several layers are' if found else 'no layer is'} named {self.layer_name!r} "
                "in the config. `summary()` lists names and paths.",
                file=checkpoint.label,
            )
        return found.pop()

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        def change(model: Component) -> None:
            old, new = self._find(checkpoint, model), read_config(self.entry)
            _require_the_same_roles(old, new, checkpoint.label)
            new.mark_as_written_for_keras_3()
            if "batch_input_shape" in old.settings:
                new.settings["batch_input_shape"] = old.settings["batch_input_shape"]
            new.settings["name"] = old.name
            if old.settings.get("trainable") is False:
                for part in (part for part in new.walk() if "trainable" in part.settings):
                    part.settings["trainable"] = False
            outputs = compile_settings.outputs_of(model) if model.graph else None
            if old.class_name in TF_OP_LAYERS:  # An op's constants are not the new layer's.
                tensors = (call.inputs for call in old.calls)
                old.calls = [Call([each] if len(each) > 1 else each) for each in tensors]
            # Keras records `mask=None` for a class that takes a mask. The new class may not take
            # that argument.
            for call in old.calls:
                if call.kwargs.get("mask") is None:
                    call.kwargs.pop("mask", None)
            old.replace_with(new)
            if outputs:
                compile_settings.follow_outputs(model, outputs, kept=None)

        return _edited(checkpoint, change)


class RenameClass(weight_edits.Edit, frozen=True):
    class_name: str
    new_class_name: str
    module: str | None
    registered_name: str | None
    needs_writable_file = False

    def __repr__(self) -> str:
        return f"rename_class({self.class_name!r}, {self.registered_name or self.new_class_name!r})"

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        def change(model: Component) -> None:
            found = [
                each
                for each in model.walk()
                if self.class_name
                in (
                    each.class_name,
                    each.class_name.rpartition(">")[2],
                    each.fields.get("registered_name"),
                )
            ]
            if not found:
                listed = sorted({each.class_name for each in model.walk()})
                raise KerasFileError(
                    f"the config has no class {self.class_name!r}. It has {listed}.",
                    file=checkpoint.label,
                )
            for each in found:
                if "module" in each.fields:
                    each.class_name = self.new_class_name
                    each.fields.update(module=self.module, registered_name=self.registered_name)
                else:
                    # A legacy config has no `module` or `registered_name`, only a `class_name`.
                    each.class_name = self.registered_name or self.new_class_name

        return _edited(checkpoint, change)


class UpdateSettings(weight_edits.Edit, frozen=True):
    """`update_layer` for a model that its class builds from its settings, as KerasHub's are."""

    pattern: str
    settings: dict[str, Any]
    remove: tuple[str, ...] = ()
    needs_writable_file = False

    def __repr__(self) -> str:
        removed = f", remove={list(self.remove)}" if self.remove else ""
        return f"update_layer({self.pattern!r}, {self.settings!r}{removed})"

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        def is_named(part: Component) -> bool:
            words = part.name or "", part.class_name.rpartition(">")[2]
            return any(fnmatch.fnmatchcase(word, self.pattern) for word in words)

        def change(model: Component) -> None:
            chosen = list(filter(is_named, model.walk()))
            for key in (*self.settings, *self.remove):
                having = [part for part in chosen if key in part.settings]
                if not having:
                    known = sorted(
                        {part.name for part in model.walk() if part.name and key in part.settings}
                    )
                    others = f" These have: {text.quoted(known)}." if known else ""
                    raise KerasFileError(
                        "its class builds its layers, so only its config's own settings can be "
                        f"changed. Nothing there that matches {self.pattern!r} has the setting "
                        f"{key!r}.{others}",
                        file=checkpoint.label,
                    )
                for part in having:
                    if key in self.settings:
                        part.settings[key] = read_nested(self.settings[key])
                    else:
                        del part.settings[key]

        return _edited(checkpoint, change)


# The edits after which a config may describe other weights than the file has.
CONFIG_EDITS = (ReplaceLayer, RenameClass, UpdateSettings, weight_edits.SetConfig)


def with_config(checkpoint: Checkpoint, config: Document, metadata: Document) -> Checkpoint:
    """The checkpoint under a model's config. An uncompiled model keeps the file's settings."""
    old = checkpoint.config
    settings = old.value.get("compile_config") if old else None
    if (
        settings
        and not checkpoint.provenance.is_before(3)
        and not config.value.get("compile_config")
    ):
        before, after = _output_names(checkpoint.architecture), _output_names(config.model)
        is_keyed = any(isinstance(v, dict) and "class_name" not in v for v in settings.values())
        if before == after or (len(before) < 2 and len(after) < 2 and not is_keyed):
            config = Document.of({**config.value, "compile_config": settings})
    kept = checkpoint.metadata.value if checkpoint.metadata else {}
    return replace(checkpoint, config=config, config_source="repair").with_metadata(
        Document.of({**kept, **metadata.value})
    )


def _output_names(model: Component | None) -> list[str]:
    if not model or not model.graph or model.graph.is_sequential:
        return []
    return [name_in_graph(value.layer) for value in model.graph.output_values]
