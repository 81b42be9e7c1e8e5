"""The first half of repairing an old file: the same model, as the installed Keras would save it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ..base import names
from ..edits import owned_slots
from ..edits.rebuild import Rebuild, as_placed
from ..edits.steps import Step
from ..model import owners
from ..model.checkpoint import Checkpoint
from ..model.config import write_config
from ..model.graph import Component
from ..model.provenance import Layout
from ..runtime import built_ins
from ..tensors import recipes
from . import attaching, lora
from .interface import Change, Migration
from .passes.shared_layers import note_on_a_copy

_WHY_REARRANGED = {
    Layout.FLAT: "the weights, in Keras 3's layout",
    Layout.TENSORFLOW: "the TensorFlow variables, in Keras 3's layout",
    Layout.OLD_KEYS: "Keras 2.13, and Keras 2 on Windows, used other keys",
}


@dataclass
class Upgrade:
    """The edit that upgrades an old file, and what a plan says of it.

    Attributes:
        edit: Turns the file into the same model in Keras 3's layout.
        is_by_order: Whether some layers are known only by the order of their weights.
        notes: What the new config leaves out.
    """

    edit: Rebuild
    steps: list[Step]
    is_by_order: bool
    notes: list[str]

    def stored_scopes(self, saved: Checkpoint) -> dict[str, str]:
        """{upgraded layer's path: the scope of its weights' stored names}, where they share one.

        The scope is what comes before the role: `dense` in `dense/kernel:0`.
        """
        weights, by_layer = saved.root.all_weights(), {}
        for path, placed in self.edit.objects.items():
            sources = (s for weight in placed.weights.values() for s in weight.recipe.sources())
            scopes = {names.split(weights[source].stored_name or "")[0] for source in sources}
            if len(scopes) == 1:
                by_layer[path] = scopes.pop()
        return by_layer

    def stored_paths(self, is_flat: bool) -> dict[str, str]:
        """{upgraded path: the file's path}, for weights and for the file's own layers.

        A flat file has only top-level layers, such as `layers/lstm`. A path of the file that
        several upgraded paths come from is left out.
        """
        objects = self.edit.objects
        origins = {path: placed.source for path, placed in objects.items() if placed.source}
        for path, placed in objects.items():
            # In a flat file, `layers/lstm/cell` counts as `layers/lstm`.
            layer_path = "/".join(path.split("/")[:2]) if is_flat else path
            for key, weight in placed.weights.items():
                if sources := weight.recipe.sources():
                    source = sources[0]  # A weight that is made of several goes by the first.
                    source_layer, _ = names.split(source)
                    origins[names.join(path, key)] = source
                    origins[layer_path] = source_layer
        counts = Counter(origins.values())
        return {new: stored for new, stored in origins.items() if counts[stored] == 1}


def rule_steps(migration: Migration) -> list[Step]:
    """One step for each thing that the passes have said, however many layers it is about."""
    by_message: dict[str, list[Change]] = {}
    for change in migration.changes:
        # These are the changes that were made. Refusals and what is left out are no steps.
        if change.effect in ("loud", "silent"):
            by_message.setdefault(change.message, []).append(change)
    steps = []
    for message, changes in by_message.items():
        first_layer = changes[0].inner_layer or changes[0].layer
        subject = first_layer if len(changes) == 1 else f"{len(changes)} layers"
        steps.append(Step("upgrade", subject, None, f"{changes[0].rule}: {message}"))
    return steps


def _notes_on_copies(model: Component, objects: owners.Objects) -> Iterator[str]:
    """A SavedModel's config lists a shared layer in each of its models, and does not mark it."""
    paths_by_source: dict[str, list[str]] = {}
    for path, key in map(names.split, owned_slots.trained_weights(model, objects)):
        if isinstance(recipe := objects[path].weights[key].recipe, recipes.Saved):
            paths_by_source.setdefault(recipe.path, []).append(path)
    copied = (paths[0] for paths in paths_by_source.values() if len(paths) > 1)
    for name in dict.fromkeys(objects[path].name for path in copied):
        yield note_on_a_copy(name)


def upgrade(saved: Checkpoint, migration: Migration) -> Upgrade:
    """The edit that gives the file the config and the weights of the migrated model."""
    if migration.attached.failure:
        raise migration.attached.failure
    model, steps = migration.model, []
    if why := _WHY_REARRANGED.get(saved.provenance.layout):
        steps.append(Step("upgrade", None, None, why))
    elif lora.has_unmerged_adapters(saved):
        steps.append(Step("upgrade", None, None, "Keras 3 loads a kernel with its LoRA merged in"))
    if not migration.is_for_users_model:  # Otherwise that model's config takes over.
        steps += rule_steps(migration)

    objects, state_steps = owners.place(model), list(migration.attached.steps)
    trained = owned_slots.weights_with_slots(objects)
    trained_weights = (objects[path].weights[key] for path, key in map(names.split, trained))
    if any(not weight.slots for weight in trained_weights):
        # The optimizer keeps values for each trained weight, its slots, such as Adam's momentum.
        # The upgrade has rewritten a weight whose slots no longer apply, so the optimizer's state
        # is left out.
        state_steps = [step for step in state_steps if step.source != owned_slots.PATH]
        state_steps.append(attaching.state_left_out(owned_slots.PATH))
    elif model.optimizer:
        objects |= owned_slots.lay_out(model, objects, trained)
    edit = Rebuild(
        as_placed(objects),
        trainable=tuple(trained) or None,
        config=write_config(model) if saved.architecture else None,
        metadata={"keras_version": built_ins.version()},
        keeps_compile_settings=False,
    )
    notes = []
    if not migration.is_for_users_model:
        notes = list(dict.fromkeys([*migration.left_out, *_notes_on_copies(model, objects)]))
    return Upgrade(edit, [*steps, *state_steps], migration.attached.is_by_order, notes)
