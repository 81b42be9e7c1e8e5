"""The one edit that a repair makes: a new tree, with every weight placed at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import msgspec

from ..base import names
from ..base.blob import blob_bytes
from ..base.errors import KerasFileError
from ..model import preset
from ..model.checkpoint import Checkpoint, Document, Layer, Node, Weight, assemble
from ..model.owned import OwnedObject
from ..model.placement import annotate
from ..model.provenance import Layout
from ..model.training_state import training_state
from ..tensors import transforms
from ..tensors.recipes import Recipe, Reordered, Saved
from ..tensors.tensor import Tensor
from . import config_edits, optimizer_slots, weight_edits


class PlacedWeight(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    recipe: Recipe
    role: str | None = None


class PlacedObject(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    class_name: str
    name: str | None = None
    source: str | None = None  # The saved object whose attributes and assets it takes over.
    weights: dict[str, PlacedWeight] = {}
    assets: dict[str, bytes] = {}  # From the reference, where the file has none.
    position: int | None = None  # In its list, where no config says.


def as_placed(objects: Mapping[str, OwnedObject]) -> dict[str, PlacedObject]:
    """The objects of a graph as a plan holds them: by their recipes, without any tensor."""
    return {
        path: PlacedObject(
            owned.class_name,
            owned.name,
            owned.source,
            {key: PlacedWeight(each.recipe, each.role) for key, each in owned.weights.items()},
            {} if owned.source else {name: blob_bytes(b) for name, b in owned.assets.items()},
            owned.position,
        )
        for path, owned in objects.items()
    }


def _lacks_its_state(placed: PlacedObject, saved: Mapping[str, Weight]) -> bool:
    """A plan also fits a file that was saved without its optimizer's state."""
    sources = (path for weight in placed.weights.values() for path in weight.recipe.sources())
    return placed.class_name == "Optimizer" and any(path not in saved for path in sources)


def _with_the_users_own(root: Node, checkpoint: Checkpoint) -> Node:
    """Add the attributes and datasets that the user had put into a legacy `.h5`."""
    own: Node | None = checkpoint.format_data.get("users_own")
    if own is None or checkpoint.provenance.layout is not Layout.FLAT:
        return root

    def free(path: str) -> str:
        is_taken = path.split("/")[0] in ("vars", *root.children)
        return f"own_{path}" if is_taken else path

    groups = {free(path): attributes for path, attributes in own.groups.items()}
    extras = {free(path): dataset for path, dataset in own.extras.items()}
    return replace(root, groups={**root.groups, **groups}, extras={**root.extras, **extras})


class Rebuild(weight_edits.Edit, frozen=True):
    """
    Attributes:
        objects: The new tree, by path.
        kept: {new path: saved path} of optimizers that come along as they are.
        slots: The top-level optimizer's new variables, if it is rearranged.
        trainable: The weights that train, in the optimizer's order.
        config: The config that describes the new tree, if the model could give one.
        keeps_compile_settings: Whether the file's stay if `config` has none.
        slot_starts: By index, what the new part of a slot starts at, where that is not zero.
        learning_rate: Takes the place of the top-level optimizer's stored one.
        task_config: A KerasHub task's config, if `objects` holds its head.

    The last three are new in plan format 2.
    """

    objects: dict[str, PlacedObject]
    kept: dict[str, str] = {}
    slots: list[optimizer_slots.Slot] | None = None
    trainable: tuple[str, ...] | None = None
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] = {}
    keeps_compile_settings: bool = True
    slot_starts: dict[int, float | Literal["weight"]] = {}
    learning_rate: float | None = None
    task_config: dict[str, Any] | None = None
    needs_writable_file = False

    def __repr__(self) -> str:
        return "repair(...)"

    def _node(
        self,
        placed: PlacedObject,
        checkpoint: Checkpoint,
        saved: dict[str, Weight],
        tensors: dict[str, Tensor],
    ) -> Node:
        old = Node() if placed.source is None else checkpoint.root.get(placed.source) or Node()
        weights = {}
        for key, (recipe, role) in ((k, (w.recipe, w.role)) for k, w in placed.weights.items()):
            weight_edits.check_key(key.replace("/", "_"))
            tensor = recipe.build(tensors)
            attributes = saved[recipe.path].attributes if isinstance(recipe, Saved) else {}
            weights[key] = Weight(tensor, role, attributes=attributes)
        old = replace(old, groups={**old.groups, "vars": old.groups.get("vars", {})})
        assets = {
            **{k: weight_edits.asset(k, data) for k, data in placed.assets.items()},
            **old.assets,
        }
        layer = Layer(placed.class_name, position=placed.position)
        return replace(old, weights=weights, children={}, assets=assets, layer=layer).named(
            placed.name
        )

    def _unknown_members(self, checkpoint: Checkpoint, nodes: dict[str, Node]) -> dict[str, Node]:
        """Groups that are no part of the model, and so are not the repair's to remove."""
        used = {placed.source for placed in self.objects.values()}
        state = training_state(checkpoint.root)
        return {
            path: replace(node, children={})
            for path, node in checkpoint.root.walk()
            if not node.is_object
            and (node.extras or node.assets or node.groups.get(""))
            and path not in used
            and path not in nodes
            and not any(names.is_within(path, other) for other in state)
        }

    def _with_optimizer(self, root: Node, saved: Node | None) -> Node:
        if self.slots is not None and saved and optimizer_slots.has_slots(saved):
            # A slot's rows move as those of its weight do.
            weights = dict(saved.weights)
            for source, owner in self.slots:
                path, key = names.split(owner or "")
                recipe = self.objects[path].weights[key].recipe if owner else None
                if source is not None and isinstance(recipe, Reordered):
                    weights[source] = replace(
                        weights[source], tensor=recipe.applied_to(weights[source].tensor)
                    )
            plan = optimizer_slots.Rearrangement(self.slots, self.slot_starts)
            root = optimizer_slots.with_slots(root, replace(saved, weights=weights), plan)
        optimizer = root.get("optimizer")
        if self.learning_rate is not None and optimizer and (old := optimizer.weights.get("1")):
            rate = replace(old, tensor=transforms.filled((), old.tensor.dtype, self.learning_rate))
            root = root.with_node(
                "optimizer", replace(optimizer, weights={**optimizer.weights, "1": rate})
            )
        return root

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        saved = checkpoint.root.all_weights()
        tensors = {path: weight.tensor for path, weight in saved.items()}
        for key in {key for path in (*self.objects, *self.kept) if path for key in path.split("/")}:
            weight_edits.check_key(key)
        nodes = {
            path: self._node(placed, checkpoint, saved, tensors)
            for path, placed in self.objects.items()
            if not _lacks_its_state(placed, saved)
        }
        root = replace(
            assemble(nodes | self._unknown_members(checkpoint, nodes)),
            identity=checkpoint.root.identity,
        )
        if not set(self.trainable or ()) <= root.all_weights().keys():
            raise KerasFileError("The plan lists a trainable weight that it does not place.")
        for path, source in self.kept.items():
            root = root.with_node(path, node) if (node := checkpoint.root.get(source)) else root
        root = self._with_optimizer(root, checkpoint.root.get("optimizer"))
        root = _with_the_users_own(root, checkpoint)
        result = replace(
            checkpoint,
            root=root,
            trainable=self.trainable,
            packaging=(),
            provenance=replace(
                checkpoint.provenance,
                layout=Layout.KERAS3,
                hides_bfloat16=False,
                has_old_config=False,
            ),
            config=checkpoint.config if self.keeps_compile_settings else None,
        )
        if self.task_config is not None:
            result = replace(result, task_config=Document.of(self.task_config))
        elif head := preset.head_of(checkpoint):
            result = result.with_root(root := root.with_node(preset.TASK, head))
        if self.config is None:
            if self.metadata:
                result = result.with_metadata(Document.of(self.metadata))
            return replace(result, config_source="outdated").rebased()
        result = config_edits.with_config(
            result, Document.of(self.config), Document.of(self.metadata)
        )
        root = annotate(root, result.architecture)
        return replace(result, root=root, config_source="repair").rebased()
