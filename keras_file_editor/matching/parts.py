"""A checkpoint as the matcher sees it: the parts that hold something, and the evidence on each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..base import names
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node, built_in_kind, chosen_name, class_of, gate_count
from ..model.live import LiveModel, live
from ..model.training_state import without_state

# For a legacy file, a model's sublayers are in the order in which it got them, attributes too.
SublayerOrder = Literal["insertion", "key"] | None
OWN_WEIGHTS = "own weights"
_ATTENTION_KEYS = {*layer_facts.projections("MultiHeadAttention", {})}
_SEE_THROUGH = {*layer_facts.WITH_A_CELL, "RNN", "TimeDistributed"}


@dataclass(eq=False)
class Part:
    """A layer, a nested model or a list. A wrapper and what it wraps are one part."""

    # unit: one layer with weights. layers: a model's `layers` list. group: a nested model or a
    # list. block: a custom layer that holds others. attention: a built-in attention layer.
    structure: Literal["unit", "layers", "group", "block", "attention"]
    paths: list[str]  # From the outermost wrapper inwards.
    node: Node  # The innermost one.
    class_key: str | None = None
    kind: str | None = None  # The built-in class that it is or derives from.
    names: list[str] = field(default_factory=list)  # Chosen ones only.
    attributes: set[str] = field(default_factory=set)
    order: tuple[str, int] | None = None  # (chain, place): one chain's members keep their order.
    members: list[Part] = field(default_factory=list)
    parent: Part | None = None
    gates: int = 1
    is_backward: bool = False

    @property
    def path(self) -> str:
        return self.paths[0]

    def walk(self) -> Iterator[Part]:
        yield self
        for member in self.members:
            yield from member.walk()

    def above(self) -> Iterator[Part]:
        if self.parent:
            yield self.parent
            yield from self.parent.above()

    @property
    def holds_assets(self) -> bool:
        return bool(self.node.assets) or self.kind in layer_facts.LOOKUPS


class _Builder:
    def __init__(
        self, checkpoint: Checkpoint, ranks: Mapping[str, int], sublayer_order: SublayerOrder
    ) -> None:
        self.sublayer_order = sublayer_order
        self.root, self.ranks = without_state(checkpoint.root), ranks
        self.is_model = isinstance(checkpoint, LiveModel)
        self.attributes: dict[str, set[str]] = {}
        for _, node in self.root.walk():
            for link in live(node).links:
                if not (last := names.split(link.access)[1]).isdecimal():
                    self.attributes.setdefault(link.target, set()).add(last.lstrip("_"))

    def part(self, path: str, node: Node, fixed_names: bool = False) -> Part | None:
        """The part for one object of the checkpoint, with its members. None if it holds no weights
        or assets.

        `fixed_names` is for the inside of a built-in layer, whose sublayers' names nobody chose.
        """
        is_list = bool(path) and not node.is_object and node.layer is None
        kind = None if is_list else built_in_kind(path, node)
        class_name = None if is_list else class_of(path, node)
        part = Part("unit", [path], node, class_name and names.class_key(class_name), kind)
        if path and not fixed_names and (name := chosen_name(path, node)):
            part.names.append(name)
        if kind in layer_facts.LOOKUPS or (path and node.assets and not node.children):
            return part
        keys = {key.lstrip("_") for key in node.children}
        is_attention = kind in layer_facts.ATTENTION or (
            class_name is None and keys >= _ATTENTION_KEYS
        )
        if (
            self.sublayer_order
            and node.layer
            and (kind is None or kind in layer_facts.MODELS)
            and not is_attention
        ):
            self.add_sublayers(part)
        else:
            self.add_members(part, is_list, is_attention or fixed_names)
        if not part.members:
            part.gates = gate_count(self.root, path) if node.weights else 1
            return part if node.weights else None
        inner = part.members[0]
        wraps = kind in _SEE_THROUGH or (kind is None and inner.attributes == {"cell"})
        if wraps and len(part.members) == 1 and not node.weights and path:
            inner.paths, inner.names = [path, *inner.paths], part.names + inner.names
            inner.kind = inner.kind or layer_facts.of(kind).cell
            inner.attributes, inner.order = set(), None
            return inner
        if node.weights:
            own = Part("unit", [path], node, part.class_key, attributes={OWN_WEIGHTS}, parent=part)
            part.members.insert(0, own)
        if is_list:
            part.structure = "layers" if names.split(path)[1] == "layers" else "group"
        elif is_attention:
            part.structure = "attention"
        else:
            is_plain = class_name in layer_facts.MODELS or [m.structure for m in part.members] == [
                "layers"
            ]
            part.structure = "group" if is_plain else "block"
        return part

    def add_sublayers(self, part: Part) -> None:
        """Give a model's part its sublayers as one list, in the order in which a legacy file stores
        them.
        """
        layer = live(part.node)
        holder = Part("layers", [names.join(part.path, "layers")], Node(), parent=part)
        for path in layer.sublayers_by_key if self.sublayer_order == "key" else layer.sublayers:
            node = self.root.get(path)
            if node and names.is_within(path, part.path) and (member := self.part(path, node)):
                member.parent, member.order = holder, ("", len(holder.members))
                holder.members.append(member)
        part.members += [holder] if holder.members else []

    def add_members(self, part: Part, is_list: bool, fixed_names: bool) -> None:
        """Give a part a member for each child object, with its attribute name or its place in the
        list.
        """
        places = {key: names.join(part.path, key) for key in part.node.children}
        for index, (key, child) in enumerate(part.node.children.items()):
            if (member := self.part(places[key], child, fixed_names)) is None:
                continue
            member.parent = part
            member.attributes |= self.attributes.get(places[key], set())
            if is_list:
                position = index if self.is_model else child.layer.position if child.layer else None
                rank = self.ranks.get(places[key], position)
                # Without a config, keys give the order of each class's layers only.
                member.order = ("", rank) if rank is not None else names.split_counter(key)
            elif key != "layers":
                member.attributes.add(key.lstrip("_"))
            for unit in member.walk() if key == "backward_layer" else ():
                unit.is_backward = True
            part.members.append(member)
        lacks_places = any(member.order and member.order[0] for member in part.members)
        if is_list and (lacks_places or not self.in_config_order(part)):
            for member in part.members:
                member.order = names.split_counter(names.split(member.path)[1])
        part.members.sort(key=lambda member: member.order or ("", -1))

    def in_config_order(self, part: Part) -> bool:
        """Whether each member of a list is still where the config puts it.

        Once the user has moved one, the keys say which order is meant.
        """
        layers = ((member.path, self.root[member.path].layer) for member in part.members)
        return all(not layer or layer.config_path in (None, path) for path, layer in layers)


def parts_of(
    checkpoint: Checkpoint, ranks: Mapping[str, int], sublayer_order: SublayerOrder = None
) -> Part:
    """The tree of parts. `ranks` overrides the order of list members."""
    builder = _Builder(checkpoint, ranks, sublayer_order)
    return builder.part("", builder.root) or Part("group", [""], builder.root)


def by_path(root: Part) -> dict[str, Part]:
    """Each part under each of its paths. A layer's own weights give way to the layer."""
    return {path: part for part in reversed([*root.walk()]) for path in part.paths}
