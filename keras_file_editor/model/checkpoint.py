"""The one data model: an immutable tree of objects with lazy tensors, a config and assets."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from ..base import names
from ..base.blob import Blob
from ..base.errors import KerasFileError
from ..base.shared_mapping import with_entry
from ..base.url import Url
from ..tensors.tensor import Tensor
from . import layer_facts
from .automatic_names import class_behind, is_automatic
from .config import read_config
from .entries import is_entry
from .export import Export
from .graph import Component
from .provenance import Layout, Provenance

Attributes = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Document:
    """Parsed JSON with the bytes that it came from, so that saving changes none of them."""

    value: dict[str, Any]
    data: bytes

    @functools.cached_property
    def model(self) -> Component | None:
        """The model that it describes. This one is shared: to change one, call `read_config`."""
        return read_config(self.value) if is_entry(self.value) else None

    @classmethod
    def of(cls, value: dict[str, Any]) -> Document:
        data = json.dumps(value).encode()
        return cls(json.loads(data), data)


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    tensor: Tensor
    role: str | None = None  # `kernel`, where the key is `0`.
    trainable: bool | None = None
    origin: str | None = None  # Its path in `Checkpoint.baseline`; None if it is new.
    attributes: Attributes = field(default_factory=dict)
    stored_name: str | None = None  # Its full name in a legacy file or a TensorFlow checkpoint.


@dataclass(frozen=True, eq=False, slots=True)
class Layer:
    """What a config or a model says about an object. It moves with the object."""

    class_name: str  # Empty where it is not known.
    options: Mapping[str, Any] = field(default_factory=dict)
    position: int | None = None  # Among its siblings.
    config_path: str | None = None  # Where the config puts it.

    @property
    def built_in_class(self) -> str | None:
        return self.class_name if self.class_name in layer_facts.BUILT_IN_CLASSES else None


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A layer, an optimizer, or a list of them."""

    weights: Mapping[str, Weight] = field(default_factory=dict)
    children: Mapping[str, Node] = field(default_factory=dict)
    # The attributes of its HDF5 groups: "" is its own, and "vars" marks it as an object.
    groups: Mapping[str, Attributes] = field(default_factory=dict)
    extras: Mapping[str, Weight] = field(default_factory=dict)  # Datasets outside `vars`.
    assets: Mapping[str, Blob] = field(default_factory=dict)
    name: str | None = None
    layer: Layer | None = None
    identity: object = field(default_factory=object)  # Stays the same through edits.

    @property
    def is_object(self) -> bool:
        return "vars" in self.groups or bool(self.weights)

    def get(self, path: str) -> Node | None:
        node: Node | None = self
        for key in path.split("/") if path else ():
            node = node.children.get(key) if node else None
        return node

    def __getitem__(self, path: str) -> Node:
        if (node := self.get(path)) is None:
            raise KeyError(path)
        return node

    def walk(self, path: str = "") -> Iterator[tuple[str, Node]]:
        """Every node, parents first."""
        pending = [(path, self)]
        while pending:
            path, node = pending.pop()
            yield path, node
            if node.children:
                prefix = f"{path}/" if path else ""
                pending += [(prefix + key, child) for key, child in node.children.items()][::-1]

    def all_weights(self, path: str = "") -> dict[str, Weight]:
        return {
            names.join(place, key): weight
            for place, node in self.walk(path)
            for key, weight in node.weights.items()
        }

    def holds_data(self) -> bool:
        return any(node.weights or node.assets for _, node in self.walk())

    def with_node(self, path: str, node: Node | None) -> Node:
        """A tree with `node` at `path`, or with nothing there. Missing parents are made."""
        if not path:
            return node or Node()
        key, _, rest = path.partition("/")
        if rest:
            node = self.children.get(key, Node()).with_node(rest, node)
        if node is None:
            children = dict(self.children.items())
            del children[key]
            return replace(self, children=children)
        return replace(self, children=with_entry(self.children, key, node))

    def mapped(self, change: Callable[[str, Node], Node], path: str = "") -> Node:
        """A tree with `change` applied to every node, children first."""
        children = {k: c.mapped(change, names.join(path, k)) for k, c in self.children.items()}
        return change(path, replace(self, children=children) if children else self)

    def named(self, name: str | None) -> Node:
        if name is None:
            return self
        groups = {**self.groups, "vars": {**self.groups.get("vars", {}), "name": name}}
        return replace(self, name=name, groups=groups)


def assemble(nodes: Mapping[str, Node]) -> Node:
    """One tree from childless nodes by path. Missing parents are made."""
    children: dict[str, dict[str, Node]] = {"": {}}
    for path in nodes:
        for ancestor in [path] if names.split(path)[0] in children else names.ancestors(path):
            if ancestor not in children:
                parent, key = names.split(ancestor)
                children[ancestor] = {}
                node = nodes.get(ancestor) or Node()
                children[parent][key] = replace(node, children=children[ancestor])
    return replace(nodes.get("") or Node(), children=children[""])


def with_origins(root: Node) -> Node:
    """The tree with each weight marked as belonging where it is now."""

    def mark(path: str, node: Node) -> Node:
        if not node.weights:
            return node
        weights = {  # `replace` would take a tenth of the time of opening a file.
            k: Weight(
                w.tensor, w.role, w.trainable, names.join(path, k), w.attributes, w.stored_name
            )
            for k, w in node.weights.items()
        }
        return replace(node, weights=weights)

    return root.mapped(mark)


def class_of(path: str, node: Node) -> str | None:
    """The node's class: from the config, else from its key in a list or its automatic name."""
    by_name = class_behind(node.name) if node.name else None
    if node.layer:
        return node.layer.class_name or by_name
    parent, key = names.split(path)
    if names.split(parent)[1] == "layers" and key != node.name:
        return class_behind(key) or names.split_counter(key)[0]
    return by_name or (class_behind(key) if parent and key != node.name else None)


def chosen_name(path: str, node: Node) -> str | None:
    if node.name is None:
        return None
    automatic = is_automatic(node.name, class_of(path, node))
    if not automatic and node.layer is None and "/" in path and names.split(path)[1] != node.name:
        automatic = is_automatic(node.name, names.split_counter(names.split(path)[1])[0])
    return None if automatic else node.name


@dataclass(frozen=True, eq=False)
class Checkpoint:
    root: Node
    path: Path | Url | None = None
    format: str = ""  # Its name in `formats`, which alone gives it a meaning.
    provenance: Provenance = field(default_factory=Provenance)
    config: Document | None = None
    metadata: Document | None = None
    members: Mapping[str, Blob] = field(default_factory=dict)  # Files that we do not interpret.
    # What merely lies beside the model in its folder, such as a `.env`. No archive gets these.
    neighbours: Mapping[str, Blob] = field(default_factory=dict)
    # The tree that the config and the optimizer's slots describe.
    baseline: Node = field(default_factory=Node)
    # Whose the config is: the file's, the user's, a repair's, a model edit's, or nobody's now.
    config_source: Literal["file", "user", "repair", "edit", "outdated"] = "file"
    # The baseline's trainable weights in the optimizer's order, where a model has told us.
    trainable: tuple[str, ...] | None = None
    packaging: tuple[str, ...] = ()  # Why Keras will not open the file as it is wrapped or named.
    is_unpacked: bool = False  # `path` is a zip or a tar, which may hold other files too.
    # The `.json` or `.yaml` that describes it, where a folder or an archive held the two.
    architecture_file: Path | None = None
    training_config: dict[str, Any] | None = None  # Compile settings kept outside the config.
    task_config: Document | None = None  # A KerasHub task's, where `config` is its backbone's.
    export: Export = field(default_factory=Export)
    format_data: Mapping[str, Any] = field(default_factory=dict)  # For its own format's writer.
    # {key or layer name: paths}, filled on first use. A changed copy starts without it.
    _paths_by_word: dict[str, list[str]] = field(default_factory=dict, init=False, repr=False)

    @property
    def label(self) -> str:
        return str(self.path) if self.path else "the model"

    @property
    def architecture(self) -> Component | None:
        return self.config.model if self.config else None

    @property
    def is_only_a_graph(self) -> bool:
        """Whether it has a traced graph, and no layers until its repair."""
        return self.config is None and self.export.trace is not None

    @property
    def has_a_graph_to_cut(self) -> bool:
        """Whether `extract` and `bind_input` go by the names of a traced graph's tensors."""
        return self.is_only_a_graph and self.export.read_trace is not None

    def require_writable(self) -> None:
        if not self.provenance.is_read_only:
            return
        advice = "`export` writes its tensors"
        if self.provenance.layout is Layout.TENSORFLOW:
            how = (
                "`repair()` turns it into a Keras model"
                if self.config or self.export.trace
                else "`repair(model)` turns it into Keras weights"
            )
            advice = f"{how}; {advice}"
        elif self.export.trace:
            advice = f"`repair()` turns it into a Keras model; {advice}"
        elif self.export.facts.get("Made for") == "pt":
            advice = f"`repair(model)` (`--model`) brings it into the same model in Keras; {advice}"
        else:
            advice = f"`repair(model, hints=...)` places the weights that the hints name; {advice}"
        raise KerasFileError(
            f"it is read-only: it is not a Keras file. {advice}, and "
            "`copy_object(..., source=...)` brings them into a Keras file.",
            file=self.label,
        )

    def with_metadata(self, metadata: Document) -> Self:
        provenance = self.provenance.with_metadata(metadata.value)
        return replace(self, metadata=metadata, provenance=provenance)

    def with_root(self, root: Node) -> Self:
        return replace(self, root=root)

    def with_weights(self, path: str, weights: Mapping[str, Weight]) -> Checkpoint:
        """The checkpoint with other weights in the object at `path`."""
        node = self.root[path]
        node = replace(node, weights=weights, groups={"vars": {}, **node.groups})
        changed = self.with_root(self.root.with_node(path, node))
        object.__setattr__(changed, "_paths_by_word", self._paths_by_word)  # No object has moved.
        return changed

    def paths_called(self, word: str) -> list[str]:
        """The objects whose key or layer name is `word`."""
        if not self._paths_by_word:
            for path, node in self.root.walk():
                for each in {names.split(path)[1], node.name or ""} - {""} if path else ():
                    self._paths_by_word.setdefault(each, []).append(path)
        return self._paths_by_word.get(word, [])

    def rebased(self) -> Self:
        """The checkpoint with its present tree as the baseline."""
        root = with_origins(self.root)
        return replace(self, root=root, baseline=root)


def built_in_kind(path: str, node: Node) -> str | None:
    kind = (node.layer and node.layer.built_in_class) or class_of(path, node)
    return kind if kind in layer_facts.BUILT_IN_CLASSES else None


def gate_count(root: Node, path: str) -> int:
    """How many gates the last axis of an object's weights holds: 4 in an LSTM's cell, else 1."""
    node, parent = root[path], names.split(path)[0]
    kind = (node.layer and node.layer.built_in_class) or class_of(path, node)
    if not layer_facts.of(kind).gates and names.split(path)[1] == "cell":
        kind = layer_facts.of(class_of(parent, root[parent])).cell or kind
        recurrent = node.weights.get("1")
        if kind is None and recurrent and recurrent.tensor.ndim == 2 and recurrent.tensor.size:
            units, columns = recurrent.tensor.shape
            kind = None if columns % units else layer_facts.cell_with(columns // units)
    return len(layer_facts.of(kind).gates) or 1
