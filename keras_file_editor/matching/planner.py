"""From a checkpoint and a model to the plan that makes the one load into the other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..analysis.compare import compare
from ..analysis.loading import Loading
from ..base import names
from ..base.blob import blob_bytes
from ..base.errors import RepairError
from ..edits.fingerprint import Fingerprint
from ..edits.plan import Plan
from ..edits.rebuild import PlacedObject, PlacedWeight, Rebuild
from ..edits.steps import Parameters, Step
from ..model.checkpoint import Checkpoint, Node, chosen_name
from ..model.graph import Component
from ..model.live import LiveModel, live
from ..model.training_state import without_state
from ..runtime.reference import Reference
from ..tensors import recipes
from ..tensors.tensor import Tensor
from . import optimizer_transfer, weight_transfer
from .pairing import Match, Pairing
from .parts import ByOrder

_MOST_HINTS = 5


def pairing_with(saved: Checkpoint, model: Reference, by_order: ByOrder = None) -> Pairing:
    def config() -> Component | None:
        return model.documents[0].model if model.documents else None

    return Pairing(saved, model.checkpoint, config, by_order)


def in_place(saved: Checkpoint, model: Checkpoint) -> list[Match]:
    """The pairs that Keras's own load makes."""
    wanted = dict(without_state(model.root).walk())
    return [
        Match(source, target, [(k, k) for k in wanted[target].weights], "Keras's older layout")
        for target, source in Loading(saved, model).sources.items()
        if target in wanted and saved.root.get(source)
    ]


def _from_newer_keras(saved: Checkpoint, model: LiveModel) -> dict[str, str]:
    """Hints for lists inside lists, if the file would fit in the Keras that can save those."""
    root, newer = without_state(saved.root), model.newer_paths
    moves = {
        old: new
        for old, new in newer.items()
        if root.get(old) and not root.get(new) and root[old].holds_data()
    }
    for old, new in moves.items():
        root = root.with_node(new, root.get(old)).with_node(old, None)
    if not moves or not compare(saved.with_root(root), model).ok:
        return {}
    layers = root["layers"].children.items() if root.get("layers") else ()
    stayed = (f"layers/{key}" for key, node in layers if node.holds_data())
    return {path: path for path in stayed if path not in moves.values()} | moves


def _matches(pairing: Pairing, hints: Mapping[str, str | None]) -> list[Match]:
    saved, model = pairing.saved, pairing.model
    if hints or not compare(without_optimizers(saved), model).ok:
        return pairing.matches(hints or _from_newer_keras(saved, model))
    loaded = in_place(saved, model)
    if pairing.depends_on_graph():
        found = pairing.matches({})
        homes = {match.source: match.target for match in loaded}
        if any(match.keys and homes.get(match.source) != match.target for match in found):
            return [
                m._replace(reason="the graph in the config") if "order" in m.reason else m
                for m in found
            ]
    return loaded


def without_optimizers(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.with_root(without_state(checkpoint.root))


def _topmost(root: Node, chosen: set[str]) -> Iterator[str]:
    """The chosen weights, each run of them named by the outermost layer that they fill."""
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
    if node := root.get(path):
        return repr(node.name) if node.name else "this layer"
    owner, key = names.split(path)
    weight = (root.get(owner) or Node()).weights.get(key)
    return (weight and weight.role) or "this weight"


class _Planner:
    def __init__(self, pairing: Pairing, matches: list[Match]) -> None:
        self.saved, self.model, self.matches = pairing.saved, pairing.model, matches
        self.held, self.wanted = without_state(self.saved.root), without_state(self.model.root)
        self.transfer = weight_transfer.transfer(pairing, matches)
        self.homes = {"": ""} | {m.target: m.source for m in matches if m.target}
        self.opaque = self._opaque()
        used = {
            *self.transfer.sources.values(),
            *(p for r in self.transfer.made.values() for p in r.sources()),
        }
        used |= {
            names.join(self.homes[path], key) for path, keys in self.opaque.items() for key in keys
        }
        self.dropped = self.held.all_weights().keys() - used
        self.fresh = self.wanted.all_weights().keys() - self.transfer.made.keys()

    def _opaque(self) -> dict[str, list[str]]:
        """Layers that size their weights on loading take whatever their saved twin has."""
        found = {}
        taken = set(self.homes.values())
        for path, node in self.wanted.walk():
            parent, key = names.split(path)
            if path not in self.homes and (parent in self.homes or parent == "layers"):
                # What has no weights to match on stays with its parent.
                source = names.join(self.homes.get(parent, parent), key)
                saved = self.held.get(source)
                is_open = live(node).loads != "mirror"
                if (
                    saved
                    and source not in taken
                    and not node.holds_data()
                    and (is_open or not saved.weights)
                ):
                    self.homes[path] = source
            if live(node).loads != "mirror" and path in self.homes:
                found[path] = list(self.held[self.homes[path]].weights)
        return found

    def unfilled(self) -> dict[str, Mapping[str, Tensor]]:
        """The own values of such layers, where they have no twin to take any from."""
        return {
            path: live(node).open_weights
            for path, node in self.wanted.walk()
            if live(node).open_weights and not self.opaque.get(path)
        }

    def moves(self) -> Iterator[Step]:
        arrived = {match.target: match.source for match in self.matches}
        for source, target, keys, reason, _ in self.matches:
            saved, wanted = self.held[source], self.wanted[target]
            if not target or not source or not (keys or saved.children or saved.assets):
                continue
            comes_along = any(
                above in arrived
                and source == arrived[above] + target[len(above) :]
                and arrived[above]
                for above in names.ancestors(target)[:-1]
            )
            if source != target and not comes_along and (keys or saved.holds_data()):
                yield Step("move", source, target, reason)
            old, new = chosen_name(source, saved), chosen_name(target, wanted)
            if old and new and old != new:
                yield Step("rename", source, target, f"{old!r} is now named {new!r}")

    def losses(self) -> Iterator[Step]:
        why_not = self.transfer.why_not
        for path in _topmost(self.held, self.dropped):
            reason = why_not.get(path, f"the model has no place for {_about(self.held, path)}")
            yield Step("drop", path, None, reason, "drop")
        taken = set(self.homes.values())
        for path, node in self.held.walk():
            if (
                node.assets
                and node.is_object
                and path not in taken
                and not self.dropped.intersection(node.all_weights(path))
            ):
                yield Step("drop", path, None, "the model has no place for its assets", "drop")
        for path in _topmost(self.wanted, self.fresh):
            reason = why_not.get(path, f"the file has nothing for {_about(self.wanted, path)}")
            yield Step("initialize", None, path, reason, "initialize")
        for path in dict.fromkeys(p.removesuffix("/_lookup_layer") for p in self.unfilled()):
            reason = f"the file has no idf weights for {_about(self.wanted, path)}"
            yield Step("initialize", None, path, reason, "initialize")

    def look_alikes(self, steps: list[Step], stored: Mapping[str, str]) -> list[str]:
        def look(root: Node, path: str) -> object:
            weights = node.all_weights().values() if (node := root.get(path)) else ()
            return tuple(weight.tensor.shape for weight in weights)

        spare: dict[object, list[str]] = {}
        for step in steps:
            if step.action == "drop" and step.source and (shapes := look(self.held, step.source)):
                spare.setdefault(shapes, []).append(stored.get(step.source, step.source))
        hints = {}
        for target in (
            step.target for step in steps if step.action == "initialize" and step.target
        ):
            if sources := spare.get(look(self.wanted, target)):
                hints[sources.pop(0)] = target
        if not hints:
            return []
        shown = dict([*hints.items()][:_MOST_HINTS])
        return [
            "What is dropped looks like what is initialized. If they are the same layers, "
            f"pass hints={shown!r}"
        ]

    def objects(self) -> dict[str, PlacedObject]:
        placed, unfilled = {}, self.unfilled()
        for path, node in self.wanted.walk():
            if node.layer is None or not node.is_object:
                continue
            source, weights = self.homes.get(path), {}
            for key, weight in node.weights.items():
                made = self.transfer.made.get(names.join(path, key))
                weights[key] = PlacedWeight(
                    made or recipes.Value(recipes.Snapshot(weight.tensor)), weight.role
                )
            for key in self.opaque.get(path, ()):
                weights[key] = PlacedWeight(recipes.Saved(names.join(source or "", key)))
            for key, tensor in unfilled.get(path, {}).items():
                weights[key] = PlacedWeight(recipes.Value(tensor))
            has_own = source is not None and bool(self.held[source].assets)
            if live(node).needs_assets and not has_own and not path.endswith("/_lookup_layer"):
                raise RepairError(
                    f"the vocabulary of the layer {node.name!r} was never "
                    "saved. Call `adapt` or `set_vocabulary` on it in your own model, and pass "
                    "that model to `repair`.",
                    file=self.saved.label,
                )
            assets = (
                {} if has_own else {name: blob_bytes(blob) for name, blob in node.assets.items()}
            )
            placed[path] = PlacedObject(node.layer.class_name, node.name, source, weights, assets)
        return placed

    def parameters(self) -> Parameters:
        sizes = [
            sum(w.tensor.size for w in root.all_weights().values())
            for root in (self.held, self.wanted)
        ]
        passed = sum(
            self.held[self.homes[p]].weights[k].tensor.size
            for p, keys in self.opaque.items()
            for k in keys
        )
        kept = self.transfer.kept
        return Parameters(
            kept + passed, sizes[0] - kept - passed - self.transfer.used_up, sizes[1] - kept
        )


def plan_for(
    saved: Checkpoint,
    model: Reference,
    hints: Mapping[str, str | None],
    *,
    by_order: ByOrder = None,
    has_keras_paths: bool = True,
    stored_paths: Mapping[str, str] | None = None,
) -> Plan:
    """If `saved` is halfway through an upgrade, `stored_paths` gives the paths that users know."""
    pairing = pairing_with(saved, model, by_order)
    pairing.stored_paths = stored_paths or {}
    has_real_paths = not by_order and has_keras_paths
    matches = _matches(pairing, hints) if has_real_paths else pairing.matches(hints)
    planner = _Planner(pairing, matches)
    moves = {match.source: match.target for match in matches}
    state = optimizer_transfer.decide(saved, model.checkpoint, planner.transfer.sources, moves)
    steps = [*planner.moves(), *planner.transfer.steps, *planner.losses(), *state.steps]
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    objects, changes = planner.objects(), []
    if steps or stored_paths is not None:
        config, metadata = (d.value for d in model.documents) if model.documents else (None, {})
        trainable = model.checkpoint.trainable
        changes.append(Rebuild(objects, state.kept, state.slots, trainable, config, metadata or {}))
    notes = planner.look_alikes(steps, pairing.stored_paths)
    return Plan(Fingerprint.of(saved), changes, steps, planner.parameters(), notes)
