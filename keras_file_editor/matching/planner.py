"""From a checkpoint and a model to the plan that makes the one load into the other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..analysis import vocabularies
from ..analysis.findings import Finding
from ..base import names
from ..base.blob import blob_bytes
from ..base.errors import RepairError
from ..edits.fingerprint import Fingerprint, config_digest
from ..edits.plan import Plan
from ..edits.rebuild import PlacedObject, PlacedWeight, Rebuild
from ..edits.steps import Parameters, Step
from ..model.checkpoint import Checkpoint, Node, chosen_name
from ..model.live import live
from ..model.training_state import without_state
from ..runtime.reference import Reference
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor, Tensor
from . import fusion, optimizer_transfer, predictions, weight_transfer
from .hints import Hints, as_argument
from .pairing import Match, Pairing
from .predictions import Effects

_MOST_HINTS = 5


def _topmost(root: Node, chosen: set[str]) -> Iterator[str]:
    """Short names for a set of weights: a layer's path if all its weights are chosen, else each
    weight's.
    """
    pending = [("", root)]
    while pending:
        path, node = pending.pop()
        inside = node.all_weights(path).keys()
        if path and node.is_object and inside and inside <= chosen:
            yield path
        elif inside & chosen:
            yield from (p for key in node.weights if (p := names.join(path, key)) in chosen)
            pending += [
                (names.join(path, k), child) for k, child in reversed([*node.children.items()])
            ]


def _about(root: Node, path: str) -> str:
    """What a plan calls the layer or the weight at this path."""
    if node := root.get(path):
        return repr(node.name) if node.name else "this layer"
    owner, key = names.split(path)
    weight = (root.get(owner) or Node()).weights.get(key)
    return (weight and weight.role) or "this weight"


class _Planner:
    """Turns matches into the steps of a plan, and into the objects that the repaired file will
    have.

    `source_of` gives the saved path for each path of the model. `dropped` has the saved weights
    that nothing uses, and `initialized` the model's weights that nothing fills.
    """

    def __init__(
        self, pairing: Pairing, matches: list[Match], transfer: weight_transfer.Transfer
    ) -> None:
        self.saved, self.model, self.matches = pairing.saved, pairing.model, matches
        self.saved_tree, self.model_tree = (
            without_state(self.saved.root),
            without_state(self.model.root),
        )
        self.transfer = transfer
        self.source_of = {"": ""} | {m.target: m.source for m in matches if m.target}
        self.routed = pairing.hinted.routed
        self.self_sizing = self._keys_of_self_sizing_layers()
        used = {
            *self.transfer.sources.values(),
            *(p for r in self.transfer.made.values() for p in r.sources()),
        }
        used |= {
            names.join(self.source_of[path], key)
            for path, keys in self.self_sizing.items()
            for key in keys
        }
        self.dropped = self.saved_tree.all_weights().keys() - used
        self.initialized = self.model_tree.all_weights().keys() - self.transfer.made.keys()

    def _keys_of_self_sizing_layers(self) -> dict[str, list[str]]:
        """{model path: saved keys} for layers that take weights of any size, as a tf-idf lookup
        does.

        They have no weights to be paired by, so each gets the saved object under the same key of
        its parent. This also enters those in `source_of`.
        """
        found = {}
        taken = set(self.source_of.values())
        for path, node in self.model_tree.walk():
            parent, key = names.split(path)
            if path not in self.source_of and (parent in self.source_of or parent == "layers"):
                # What has no weights to match on stays with its parent.
                source = names.join(self.source_of.get(parent, parent), key)
                saved = self.saved_tree.get(source)
                is_open = live(node).loads != "mirror"
                if (
                    saved
                    and source not in taken
                    and not node.holds_data()
                    and (is_open or not saved.weights)
                ):
                    self.source_of[path] = source
            if live(node).loads != "mirror" and path in self.source_of:
                found[path] = list(self.saved_tree[self.source_of[path]].weights)
        return found

    def initial_idf_weights(self) -> dict[str, Mapping[str, Tensor]]:
        """The model's own idf weights, for the lookup layers that get none from the file."""
        return {
            path: live(node).open_weights
            for path, node in self.model_tree.walk()
            if live(node).open_weights and not self.self_sizing.get(path)
        }

    def moves(self) -> Iterator[Step]:
        """A step for each layer that gets another path or another chosen name.

        A sublayer that only comes along with its holder gets no step of its own.
        """
        arrived = {match.target: match.source for match in self.matches}
        for source, target, keys, reason, _ in self.matches:
            saved, wanted = self.saved_tree[source], self.model_tree[target]
            if source in self.routed:
                continue
            if not target or not source or not (keys or saved.children or saved.assets):
                continue
            comes_along = any(
                above in arrived
                and source == arrived[above] + target[len(above) :]
                and arrived[above]
                for above in names.ancestors(target)[:-1]
            )
            old, new = chosen_name(source, saved), chosen_name(target, wanted)
            if source != target and not comes_along and (keys or saved.holds_data()):
                yield Step("move", source, target, f"{reason} ({old!r})" if old else reason)
            if old and new and old != new:
                yield Step("rename", source, target, f"{old!r} is now named {new!r}")

    def losses(self) -> Iterator[Step]:
        """A step for all that is dropped from the file, and all that the model has to
        initialize.
        """
        why_not = self.transfer.why_not
        for path in _topmost(self.saved_tree, self.dropped):
            reason = why_not.get(
                path, f"nothing in the model is paired with {_about(self.saved_tree, path)}"
            )
            yield Step("drop", path, None, reason, "drop")
        taken = set(self.source_of.values())
        for path, node in self.saved_tree.walk():
            if (
                node.assets
                and node.is_object
                and path not in taken
                and not self.dropped.intersection(node.all_weights(path))
            ):
                yield Step("drop", path, None, "the model has no place for its assets", "drop")
        for path in _topmost(self.model_tree, self.initialized):
            reason = why_not.get(
                path, f"nothing in the file is paired with {_about(self.model_tree, path)}"
            )
            yield Step("initialize", None, path, reason, "initialize")
        for path in dict.fromkeys(
            p.removesuffix("/_lookup_layer") for p in self.initial_idf_weights()
        ):
            reason = f"the file has no idf weights for {_about(self.model_tree, path)}"
            yield Step("initialize", None, path, reason, "initialize")

    def suggested_hints(self, steps: list[Step], stored: Mapping[str, str]) -> list[str]:
        """A note with hints, if a dropped layer has the same shapes as an initialized one."""

        def look(root: Node, path: str) -> object:
            weights = node.all_weights().values() if (node := root.get(path)) else ()
            return tuple(weight.tensor.shape for weight in weights)

        spare: dict[object, list[str]] = {}
        for step in steps:
            if (
                step.action == "drop"
                and step.source
                and (shapes := look(self.saved_tree, step.source))
            ):
                spare.setdefault(shapes, []).append(stored.get(step.source, step.source))
        hints = {}
        for target in (
            step.target for step in steps if step.action == "initialize" and step.target
        ):
            if sources := spare.get(look(self.model_tree, target)):
                hints[sources.pop(0)] = target
        if not hints:
            return []
        shown = dict([*hints.items()][:_MOST_HINTS])
        question = "What is dropped looks like what is initialized. If they are the same layers, "
        return [f"{question}pass " + as_argument(shown)]

    def saved_lookup_settings(self, path: str) -> Mapping[str, Any]:
        """Those of the saved lookup layer whose vocabulary the model's object at `path` needs."""
        source = self.source_of.get(path.removesuffix("/_lookup_layer"))
        if source is None or not live(self.model_tree[path]).needs_assets:
            return {}
        layer = self.saved_tree[source].layer
        return layer.options if layer else {}

    def objects(self) -> dict[str, PlacedObject]:
        """Each object of the model, with the recipes for its weights, and its vocabulary."""
        placed, unfilled = {}, self.initial_idf_weights()
        for path, node in self.model_tree.walk():
            if node.layer is None or not node.is_object:
                continue
            source, weights = self.source_of.get(path), {}
            for key, weight in node.weights.items():
                made = self.transfer.made.get(names.join(path, key))
                weights[key] = PlacedWeight(
                    made or recipes.Value(recipes.Snapshot(weight.tensor)), weight.role
                )
            for key in self.self_sizing.get(path, ()):
                weights[key] = PlacedWeight(recipes.Saved(names.join(source or "", key)))
            for key, tensor in unfilled.get(path, {}).items():
                weights[key] = PlacedWeight(recipes.Value(tensor))
            idf_weights = vocabularies.idf_weights(self.saved_lookup_settings(path))
            if not weights and idf_weights is not None and live(node).loads == "anything":
                weights["idf_weights"] = PlacedWeight(recipes.Value(ArrayTensor(idf_weights)))
            has_own = source is not None and bool(self.saved_tree[source].assets)
            from_config = vocabularies.as_assets(self.saved_lookup_settings(path))
            if (
                live(node).needs_assets
                and not (has_own or from_config)
                and not path.endswith("/_lookup_layer")
            ):
                raise RepairError(
                    f"the vocabulary of the layer {node.name!r} was never "
                    "saved. Call `adapt` or `set_vocabulary` on it in your own model, and pass "
                    "that model to `repair`.",
                    file=self.saved.label,
                )
            assets = (
                {} if has_own else {name: blob_bytes(blob) for name, blob in node.assets.items()}
            )
            assets = from_config if live(node).needs_assets and not has_own else assets
            placed[path] = PlacedObject(node.layer.class_name, node.name, source, weights, assets)
        return placed

    def require_built_layers(self, hints: Hints) -> None:
        """Refuse to drop saved weights whose layer the model has, but has not built yet."""
        homes = {target: source for target, source in self.source_of.items() if target}
        unbuilt = {
            key: node
            for path, node in self.model_tree.walk()
            if not live(node).is_built and not node.holds_data()
            for key in (chosen_name(path, node), names.moved(path, homes))
            if key
        }
        owners = {place for path in self.dropped for place in names.ancestors(path)[:-1]}
        for path in sorted(owners) if unbuilt else ():
            node = unbuilt.get(path) or unbuilt.get(self.saved_tree[path].name or "")
            if node and not hints.keys() & {*names.ancestors(path)}:
                raise RepairError(
                    f"the layer {node.name!r} is not built, so it has no weights yet to take those "
                    f"at {path!r}. Build it in the `build` method of the layer that holds it, or "
                    "give a model that has been called on a batch.",
                    file=self.saved.label,
                    path=path,
                )

    def _was_deleted_by_an_edit(self, model_path: str) -> bool:
        """Whether the file had this layer of the model when it was opened."""
        if self.saved.baseline is self.saved.root:
            return False
        name = chosen_name(model_path, self.model_tree[model_path])
        remaining = {node.identity for _, node in self.saved.root.walk()}
        return any(
            node.identity not in remaining and (node.name == name if name else path == model_path)
            for path, node in self.saved.baseline.walk()
        )

    def causes(self, steps: list[Step]) -> list[str]:
        """What happened to the model, in a user's words."""

        def layers(root: Node, paths: Iterable[str | None], verb: str) -> list[str]:
            owners = (path if root.get(path) else names.split(path)[0] for path in paths if path)
            found = [repr(root[path].name or path) for path in dict.fromkeys(owners)]
            listed = ", ".join(found[:3]) + (f" and {len(found) - 3} more" if found[3:] else "")
            plural = f"layers {listed} {verb.replace('was', 'were').replace('has', 'have')}"
            return [plural if found[1:] else f"layer {listed} {verb}"] if found else []

        def paths(action: str, root: Node, whole: bool) -> list[str | None]:
            listed = (step.target or step.source for step in steps if step.action == action)
            return [path for path in listed if bool(root.get(path or "")) == whole]

        lacking = paths("initialize", self.model_tree, True)
        deleted = [path for path in lacking if self._was_deleted_by_an_edit(path or "")]
        found = [
            *layers(self.model_tree, deleted, "was deleted from the file's weights"),
            *layers(self.model_tree, (p for p in lacking if p not in deleted), "was inserted"),
            *layers(self.saved_tree, paths("drop", self.saved_tree, True), "was removed"),
            *layers(
                self.model_tree, paths("initialize", self.model_tree, False), "has new weights"
            ),
            *layers(self.saved_tree, paths("drop", self.saved_tree, False), "has lost weights"),
            *layers(self.model_tree, paths("resize", self.model_tree, False), "has another size"),
            *layers(
                self.saved_tree,
                (s.source for s in steps if s.action == "dequantize"),
                "was quantized",
            ),
            *dict.fromkeys(step.reason for step in steps if step.action == "reorder"),
        ]
        moved = [step.target for step in steps if step.action == "move"]
        return found or layers(self.model_tree, moved, "has moved")

    def parameters(self) -> Parameters:
        """How many parameters are kept, dropped and initialized."""
        sizes = [
            sum(w.tensor.size for w in root.all_weights().values())
            for root in (self.saved_tree, self.model_tree)
        ]
        passed = sum(
            self.saved_tree[self.source_of[p]].weights[k].tensor.size
            for p, keys in self.self_sizing.items()
            for k in keys
        )
        kept = self.transfer.kept
        return Parameters(
            kept + passed, sizes[0] - kept - passed - self.transfer.used_up, sizes[1] - kept
        )


class Repair(NamedTuple):
    """A plan, and what was learnt in making it.

    Attributes:
        causes: What happened to the model, in a user's words.
        warnings: What may change the predictions even after the plan. Its notes say the same.
        matches: Which saved object is which of the model's.
        objection: Why nobody should be advised to accept the plan's losses, if there is a reason.
        keeps_what_predicts: Whether the plan loses nothing that an output depends on.
        load_problem: Why `load_model` will fail on the result, if that was found.
    """

    plan: Plan
    causes: list[str]
    warnings: list[Finding]
    matches: list[Match]
    objection: str | None = None
    keeps_what_predicts: bool = False
    load_problem: str | None = None


def _has_another_config(saved: Checkpoint, model: Reference) -> bool:
    """Whether the file's config has to give way to the model's, although all the weights fit.

    A config that the user wrote through `editor.config` stays.
    """
    if saved.config is None or saved.config_source == "user" or not model.documents:
        return False
    return config_digest(saved) != config_digest(Checkpoint(Node(), config=model.documents[0]))


def plan_for(
    pairing: Pairing,
    matches: list[Match],
    model: Reference,
    hints: Hints,
    *,
    is_own: bool,
    is_upgraded: bool = False,
    rewrites: weight_transfer.Rewrites | None = None,
) -> Repair:
    """
    Args:
        is_own: Whether the model was built from the file's config, so that the two cannot differ.
        is_upgraded: Whether the file is halfway through an upgrade, which the plan must finish.
        rewrites: What the weights of some of the model's layers need, for a change in Keras.
    """
    saved = pairing.saved
    effects = Effects([], {}, []) if is_own else predictions.effects(pairing, matches)
    transfer = weight_transfer.transfer(pairing, matches, effects.reorderings, rewrites or {})
    planner = _Planner(pairing, matches, transfer)
    planner.require_built_layers(hints)
    moves = {match.source: match.target for match in matches}
    state = optimizer_transfer.decide(saved, model.checkpoint, planner.transfer, moves)
    steps = [*planner.moves(), *planner.transfer.steps, *planner.losses(), *state.steps]
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    if saved.provenance.hides_bfloat16:
        steps.append(Step("repackage", None, None, "its bfloat16 weights get their dtype's name"))
    objects, changes = planner.objects(), []
    if steps or is_upgraded or (not is_own and _has_another_config(saved, model)):
        config, metadata = (d.value for d in model.documents) if model.documents else (None, {})
        rebuild = Rebuild(
            objects,
            state.kept,
            state.slots,
            model.checkpoint.trainable,
            config,
            metadata or {},
            slot_starts=state.slot_starts,
            learning_rate=state.learning_rate,
            task_config=model.task_config.value if model.task_config else None,
        )
        changes.append(rebuild)
    of_layers = [(match.source, match.target) for match in matches if match.keys]
    likely = pairing.likely_fusions(of_layers) if any(step.loss for step in steps) else {}
    notes = (
        [fusion.advice(likely)] if likely else planner.suggested_hints(steps, pairing.stored_paths)
    )
    # An upgraded file is only a stage, and the whole plan gets the fingerprint of the real one.
    fits = Fingerprint({}, {}, {}, None) if is_upgraded else Fingerprint.of(saved)
    plan = Plan(fits, changes, steps, planner.parameters(), notes)
    return Repair(
        plan, planner.causes(steps), effects.warnings, matches, keeps_what_predicts=not plan.losses
    )
