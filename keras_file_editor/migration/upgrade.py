"""The first half of repairing an old file: the same model, as the installed Keras would save it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from ..base import names
from ..base.errors import RepairError
from ..edits import optimizer_slots
from ..edits.rebuild import PlacedObject, PlacedWeight, Rebuild
from ..edits.steps import Step
from ..edits.weight_edits import Edit
from ..model import config_tree
from ..model.checkpoint import Checkpoint, training_state, without_state
from ..runtime import built_ins
from ..tensors import recipes
from . import compiling, doubts, meanings, tf_checkpoint_layout
from .legacy_layout import LayerTree
from .rules import Upgraded
from .writer import version_of

_LAYOUTS = {
    "legacy": "a legacy file lists weights flat; Keras 3 stores them layer by layer",
    "tf_checkpoint": "Keras 3 cannot read a TensorFlow checkpoint",
    "keys": "Keras 2.13, and Keras 2 on Windows, used other keys",
}


@dataclass
class Stage:
    edit: Rebuild
    steps: list[Step] = field(default_factory=list)
    is_by_order: bool = False

    def stored_paths(self, is_flat: bool) -> dict[str, str]:
        """{staged path: the file's path}, for weights and for the file's own layers."""
        found = {path: placed.source for path, placed in self.edit.objects.items() if placed.source}
        for path, placed in self.edit.objects.items():
            layer = "/".join(path.split("/")[:2]) if is_flat else path
            for key, weight in placed.weights.items():
                for source in weight.recipe.sources()[:1]:
                    found[names.join(path, key)], found[layer] = source, names.split(source)[0]
        counts = Counter(found.values())
        return {staged: stored for staged, stored in found.items() if counts[stored] == 1}

    def scale_for(self, model: Checkpoint, placing: Iterable[Edit]) -> None:
        """With no config, the layers that get a hard_sigmoid in the model show which had one."""
        slopes = doubts.slopes_of(model)
        factors: dict[str, tuple[float, ...]] = {}
        for edit in (edit for edit in placing if isinstance(edit, Rebuild)):
            for path in slopes.keys() & edit.objects.keys():
                for weight in edit.objects[path].weights.values():
                    factors |= {names.split(s)[0]: slopes[path] for s in weight.recipe.sources()}
        _scale(self.edit.objects, factors)
        if factors:
            reason = f"hard_sigmoid: {meanings.SLOPE_CHANGED}"
            self.steps.append(Step("upgrade", None, None, reason))


def old_layout(saved: Checkpoint) -> str | None:
    """Why the file's weights are not where Keras 3 keeps them, if they are not."""
    if saved.is_flat or (saved.format == "tf_checkpoint" and saved.is_read_only):
        return _LAYOUTS[saved.format]
    moved = any(old != new for old, new in config_tree.current_paths(saved.root).items())
    return _LAYOUTS["keys"] if moved else None


def _rekeyed(saved: Checkpoint, upgraded: Upgraded | None) -> dict[str, PlacedObject]:
    placed = config_tree.placed_layers(upgraded.config) if upgraded else {}
    old_paths = upgraded.old_paths if upgraded else {}
    moves = {old_paths[id(e)]: path for path, (e, _, _) in placed.items() if id(e) in old_paths}
    current, objects = config_tree.current_paths(saved.root), {}
    for path, node in without_state(saved.root).walk():
        new = config_tree.moved(current[path], moves)
        is_gone = upgraded and current[path] in old_paths.values() and current[path] not in moves
        if node.is_object and not (is_gone and not node.holds_data()):
            weights = {
                k: PlacedWeight(recipes.Saved(names.join(path, k)), w.role)
                for k, w in node.weights.items()
            }
            name = config_tree.name_of(placed[new][0]) if new in placed else None
            objects[new] = PlacedObject("", name or node.name, path, weights)
    return objects


def _scale_inputs(
    objects: dict[str, PlacedObject], upgraded: Upgraded, model: Checkpoint | None
) -> bool:
    """Make up for hard_sigmoid's new slope, unless the user's model no longer uses Keras's own."""
    placed, scales = config_tree.placed_layers(upgraded.config), upgraded.context.scales
    factors = {}
    for path, (entry, _, _) in placed.items():
        options, parent = config_tree.options_of(entry), names.split(path)[0]
        if path.endswith(("forward_layer", "backward_layer")):
            held = config_tree.options_of(placed[parent][0])
            entry = (path.endswith("backward_layer") and held.get("backward_layer")) or held[
                "layer"
            ]
        if id(entry) in scales:
            factors[
                f"{path}/cell" if f"{path}/cell" in placed and "cell" not in options else path
            ] = scales[id(entry)]
    if model and factors:
        using = doubts.slopes_of(model)
        if not using:
            return False
        if len(using) != len(factors):
            raise RepairError(
                f"The file has {len(factors)} layers with Keras 2's hard_sigmoid, and the "
                f"model has {len(using)} with Keras 3's. Call `repair()` without a model first."
            )
    _scale(objects, factors)
    return bool(factors)


def _scale(objects: dict[str, PlacedObject], factors: dict[str, tuple[float, ...]]) -> None:
    for path in factors.keys() & objects.keys():
        weights = {
            key: w
            if w.role == "depthwise_kernel"
            else PlacedWeight(recipes.Scaled(w.recipe, factors[path]), w.role)
            for key, w in objects[path].weights.items()
        }
        objects[path] = msgspec.structs.replace(objects[path], weights=weights)


def _rule_steps(upgraded: Upgraded, *, rules: tuple[str, ...] | None) -> list[Step]:
    changes = [
        c for c in upgraded.changes if c.effect != "refused" and (rules is None or c.rule in rules)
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


def _is_interleaved(saved: Checkpoint) -> bool | None:
    """Whether Keras 2's Adam was the new kind, which keeps each weight's two slots together."""
    settings = compiling.settings_of(
        saved.config.value if saved.config else {}, saved.details.get("training_config")
    )
    optimizer = (settings or {}).get("optimizer")
    if not config_tree.is_entry(optimizer) or optimizer is None:
        return None
    return "decay" not in config_tree.options_of(optimizer)


def stage(saved: Checkpoint, upgraded: Upgraded | None, model: Checkpoint | None) -> Stage:
    """`model` is the user's; without one the upgraded config is what will be loaded."""
    tree, layout = LayerTree(saved, upgraded, model), old_layout(saved)
    if saved.is_flat:
        tree.whole(saved, upgraded.config if upgraded else None)
    elif layout == _LAYOUTS["tf_checkpoint"]:
        tf_checkpoint_layout.unfold(saved, tree)
    objects = tree.objects or _rekeyed(saved, upgraded)
    steps = [Step("upgrade", None, None, layout)] if layout else []
    is_scaled = upgraded is not None and _scale_inputs(objects, upgraded, model)
    if upgraded:
        steps += _rule_steps(
            upgraded, rules=None if model is None else ("hard_sigmoid",) * is_scaled
        )
    settings = (upgraded.config.get("compile_config") if upgraded else None) or {}
    kept = {}
    for path, kind in training_state(saved.root).items():
        if path.endswith(".OPTIMIZER_SLOT"):
            continue  # The optimizer's own step speaks for its slots.
        node, why_not = (
            saved.root[path],
            f"{kind} state is left out: it cannot be carried over exactly",
        )
        is_usable = kind == "optimizer" and not is_scaled and saved.format != "tf_checkpoint"
        if is_usable and (version_of(saved) or (2,)) >= (3,) and not node.children:
            kept[config_tree.current_paths(saved.root)[path]] = path
        elif (
            is_usable
            and path == "optimizer"
            and (
                adam := compiling.adam_state(
                    node, settings.get("optimizer"), _is_interleaved(saved)
                )
            )
        ):
            objects[path] = adam
            steps.append(Step("upgrade", path, path, "Adam's state, in Keras 3's layout"))
        elif kind == "metrics" or saved.is_read_only or optimizer_slots.has_slots(node):
            steps += [Step("leave out", path, None, why_not)] if node.holds_data() else []
    edit = Rebuild(
        objects,
        kept,
        config=upgraded.config if upgraded else None,
        metadata={"keras_version": built_ins.version()},
        keeps_compile_settings=False,
    )
    return Stage(edit, steps, tree.is_by_order)
