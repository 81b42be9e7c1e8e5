"""The first half of repairing an old file: the same model, as the installed Keras would save it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base import names
from ..edits import optimizer_slots
from ..edits.rebuild import PlacedObject, PlacedWeight, Rebuild
from ..edits.steps import Step
from ..model.checkpoint import Checkpoint
from ..model.config import write_config
from ..model.live import LiveModel
from ..model.old_keys import current_paths
from ..model.placement import placed_layers
from ..model.provenance import Layout
from ..model.training_state import training_state, without_state
from ..runtime import built_ins
from ..tensors import recipes
from . import tf_checkpoint_layout
from .interface import Migration
from .legacy_layout import LayerTree
from .passes import compile_settings, hard_sigmoid
from .passes.adam_state import adam_state

_WHY_REARRANGED = {
    Layout.FLAT: "a legacy file lists weights flat; Keras 3 stores them layer by layer",
    Layout.TENSORFLOW: "Keras 3 cannot read a TensorFlow checkpoint",
    Layout.OLD_KEYS: "Keras 2.13, and Keras 2 on Windows, used other keys",
}


@dataclass
class Upgrade:
    """
    Attributes:
        edit: Turns the file into the same model in Keras 3's layout.
        is_by_order: Whether some layers are known only by the order of their weights.
        training_only: The names of the layers that the new config leaves out.
    """

    edit: Rebuild
    steps: list[Step] = field(default_factory=list)
    is_by_order: bool = False
    notes: list[str] = field(default_factory=list)
    training_only: set[str | None] = field(default_factory=set)

    def stored_scopes(self, saved: Checkpoint) -> dict[str, str]:
        """{upgraded layer: what comes before the role in its weights' stored names}"""
        weights, found = saved.root.all_weights(), {}
        for path, placed in self.edit.objects.items():
            sources = (s for weight in placed.weights.values() for s in weight.recipe.sources())
            scopes = {names.split(weights[source].stored_name or "")[0] for source in sources}
            if len(scopes) == 1:
                found[path] = scopes.pop()
        return found

    def stored_paths(self, is_flat: bool) -> dict[str, str]:
        """{upgraded path: the file's path}, for weights and for the file's own layers."""
        found = {path: placed.source for path, placed in self.edit.objects.items() if placed.source}
        for path, placed in self.edit.objects.items():
            layer = "/".join(path.split("/")[:2]) if is_flat else path
            for key, weight in placed.weights.items():
                for source in weight.recipe.sources()[:1]:
                    found[names.join(path, key)], found[layer] = source, names.split(source)[0]
        counts = Counter(found.values())
        return {new: stored for new, stored in found.items() if counts[stored] == 1}


def _rule_steps(migration: Migration, *, rules: tuple[str, ...] | None) -> list[Step]:
    changes = [
        c
        for c in migration.changes
        if c.effect in ("loud", "silent") and (rules is None or c.rule in rules)
    ]
    counts, first = Counter(c.message for c in changes), {c.message: c for c in reversed(changes)}
    return [
        Step(
            "upgrade",
            first[message].layer if count == 1 else f"{count} layers",
            None,
            f"{first[message].rule}: {message}",
        )
        for message, count in counts.items()
    ]


def _rekeyed(saved: Checkpoint, migration: Migration | None) -> dict[str, PlacedObject]:
    """The objects of a file in Keras 3's layout, under the keys that their classes have now."""
    placed = placed_layers(migration.model if migration else None)
    saved_paths = migration.saved_paths if migration else {}
    moves = {saved_paths[p.layer]: path for path, p in placed.items() if p.layer in saved_paths}
    gone, current, objects = {*saved_paths.values()} - moves.keys(), current_paths(saved.root), {}
    for path, node in without_state(saved.root).walk():
        new = names.moved(current[path], moves)
        if node.is_object and (current[path] not in gone or node.holds_data()):
            weights = {
                key: PlacedWeight(recipes.Saved(names.join(path, key)), weight.role)
                for key, weight in node.weights.items()
            }
            name = placed[new].layer.name if new in placed else None
            objects[new] = PlacedObject("", name or node.name, path, weights)
    return objects


def _carry_training_state(saved: Checkpoint, edit: Rebuild, is_scaled: bool) -> Iterator[Step]:
    """Add to `edit` the optimizers that can come along, and say what becomes of each."""
    source, config = saved.provenance, saved.config.value if saved.config else {}
    optimizer = ((edit.config or {}).get("compile_config") or {}).get("optimizer")
    as_saved = (compile_settings.settings_of(config, saved.training_config) or {}).get("optimizer")
    for path, kind in training_state(saved.root).items():
        node = saved.root[path]
        if path.endswith(".OPTIMIZER_SLOT") or not node.holds_data():
            continue  # The optimizer's own step speaks for its slots.
        is_usable = kind == "optimizer" and not is_scaled
        variables = {names.join(path, key): weight for key, weight in node.weights.items()}
        if source.is_read_only:
            listed, held = (
                tf_checkpoint_layout.optimizer_variables(saved, edit.objects),
                saved.root.all_weights(),
            )
            variables = {each: held[each] for each in listed} if held.keys() >= {*listed} else {}
        if is_usable and source.is_at_least(3) and not node.children and not source.is_read_only:
            edit.kept[current_paths(saved.root)[path]] = path
        elif (
            is_usable
            and path == "optimizer"
            and (adam := adam_state(variables, optimizer, as_saved))
        ):
            edit.objects[path] = adam
            yield Step("upgrade", path, path, "Adam's state, in Keras 3's layout")
        elif kind == "metrics" or source.is_read_only or optimizer_slots.has_slots(node):
            reason = f"{kind} state is left out: it cannot be carried over exactly"
            yield Step("leave out", path, None, reason)


def upgrade(saved: Checkpoint, migration: Migration | None, model: LiveModel | None) -> Upgrade:
    """`model` is the user's; without one the migrated config is what will be loaded."""
    tree, layout = LayerTree(saved, migration, model), saved.provenance.layout
    if layout is Layout.FLAT:
        tree.whole(saved, migration.model if migration else None)
    elif layout is Layout.TENSORFLOW:
        tf_checkpoint_layout.unfold(saved, tree, migration.model if migration else None)
    objects = tree.objects or _rekeyed(saved, migration)
    steps = [Step("upgrade", None, None, why)] if (why := _WHY_REARRANGED.get(layout)) else []
    is_scaled = migration is not None and hard_sigmoid.scale_by_config(objects, migration, model)
    if migration and model is None:
        steps += _rule_steps(migration, rules=None)
    elif migration and is_scaled:  # The model's config takes over, so only weights matter.
        steps += _rule_steps(migration, rules=(hard_sigmoid.PASS.name,))
    edit = Rebuild(
        objects,
        config=write_config(migration.model) if migration else None,
        metadata={"keras_version": built_ins.version()},
        keeps_compile_settings=False,
    )
    steps += _carry_training_state(saved, edit, is_scaled)
    if not migration or model is not None:
        return Upgrade(edit, steps, tree.is_by_order)
    return Upgrade(edit, steps, tree.is_by_order, migration.left_out, migration.training_only)
