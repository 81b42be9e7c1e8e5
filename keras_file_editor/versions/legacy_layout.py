"""From a legacy file's flat lists of weights to a tree of layers."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..base import names
from ..base.errors import RepairError
from ..formats.keras_files.legacy import key_for
from ..model import layer_facts
from ..model.automatic_names import class_behind
from ..model.checkpoint import Checkpoint, Node
from ..model.graph import Component
from ..model.live import live
from ..model.owned import OwnedObject, OwnedWeight
from ..model.placement import placed_layers, sublayers
from . import old_weights
from .passes import keras1_weights, library_wrappers
from .weight_order import in_keras3_form

_ATTENTION = {name: key for key, name in layer_facts.projections("MultiHeadAttention", {}).items()}
_SIDES = ["forward", "backward"]
# The end of a scope that lies inside a built-in layer.
_INNER = re.compile(rf"(/({'|'.join(_ATTENTION)})|/(forward|backward)_.*|/\w*_cell)(_\d+)?$")


def _by_scope(weights: list[OwnedWeight]) -> list[list[OwnedWeight]]:
    """The weights in groups of one layer each, by what precedes the role in their stored names.

    TensorFlow 1 gives stacked cells one scope, so a second `kernel` in a scope starts a new group.
    """
    groups: dict[tuple[str, int], list[OwnedWeight]] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for weight in weights:
        repeats = seen[weight.scope, weight.role] if weight.role in layer_facts.KNOWN_ROLES else 0
        groups.setdefault((weight.scope, repeats), []).append(weight)
        seen[weight.scope, weight.role] += 1
    return list(groups.values())


def _are_attention(groups: list[list[OwnedWeight]]) -> bool:
    ends = [re.sub(r"_\d+$", "", group[0].scope.rpartition("/")[2]) for group in groups]
    return ends == list(_ATTENTION)


def _are_directions(groups: list[list[OwnedWeight]]) -> bool:
    scopes = [f"/{group[0].scope}" for group in groups]
    return [next((s for s in _SIDES if f"/{s}_" in scope), None) for scope in scopes] == _SIDES


def _are_stacked_cells(groups: list[list[OwnedWeight]]) -> bool:
    are_cells = all(old_weights.class_from_roles(group).endswith("Cell") for group in groups)
    return are_cells and len({_INNER.sub("", group[0].scope) for group in groups}) == 1


_COMPOUNDS = _are_attention, _are_directions, _are_stacked_cells


def _flat_order(layer: Component) -> list[tuple[str, str]]:
    """(path, role) of each weight as a legacy file lists them: those that train come first."""
    listed = [
        (not trains or role in layer_facts.STATISTICS, path, role)
        for path, (held, _, trains) in placed_layers(layer, as_in_keras_2=True).items()
        for role in layer_facts.configured_roles(held.class_name, held.settings)
        if held.class_name != "SpectralNormalization" or role == "vector_u"
    ]
    return [(path, role) for _, path, role in sorted(listed, key=lambda item: item[0])]


class LayerTree:
    """
    Attributes:
        objects: The tree, by path.
        is_by_order: Whether some layers are known only by the order of their weights.
    """

    def __init__(self, saved: Checkpoint, model: Checkpoint | None) -> None:
        self.objects: dict[str, OwnedObject] = {}
        self.is_by_order = False
        self.saved, self.label, self.source = saved, saved.label, saved.provenance
        self.is_keras1 = self.source.is_before(2)
        layers = [live(node) for _, node in model.root.walk()] if model else []
        formats = {
            layer.options.get("data_format") for layer in layers if "Conv" in (layer.base or "")
        }
        self.model_names = {node.name for _, node in model.root.walk()} if model else set()
        self.model_options = {"data_format": formats.pop()} if len(formats) == 1 else {}
        trains = {
            w.trainable
            for w in (model.root.all_weights().values() if model else ())
            if w.role not in layer_facts.STATISTICS
        }
        self.model_is_partly_frozen = trains >= {True, False}

    def old_weights_of(self, path: str, node: Node) -> list[OwnedWeight]:
        """The weights that a legacy file lists for one layer.

        Keras 1's separate gates are joined.
        """
        weights = [
            old_weights.of_stored(
                names.join(path, key),
                w.stored_name or w.role or key,
                w.tensor,
                self.is_keras1,
            )
            for key, w in node.weights.items()
        ]
        # A weight that the user added has no stored name, and belongs with its neighbours.
        scope = next((weight.scope for weight in weights if weight.scope), "")
        weights = [
            w if h.stored_name else replace(w, scope=scope)
            for w, h in zip(weights, node.weights.values())
        ]
        return keras1_weights.with_gates_joined(weights) if self.is_keras1 else weights

    def add_layer(
        self,
        path: str,
        weights: list[OwnedWeight],
        kind: str,
        options: Mapping[str, Any],
        name: str | None,
        position: int | None = None,
    ) -> None:
        """Add one layer that holds its weights itself, with them in Keras 3's order and shapes.

        `kind` is its class, or empty if that is not known.
        """
        if not kind and {"kernel", "vector_u"} <= {weight.role for weight in weights}:
            inner = [weight for weight in weights if weight.role != "vector_u"]
            self.add_layer(names.join(path, "layer"), inner, "", options, None)
            kind, weights = "SpectralNormalization", [w for w in weights if w.role != "bias"]
        formed = in_keras3_form(weights, kind, options, self.source)
        placed = {str(number): weight for number, weight in enumerate(formed)}
        self.objects[path] = OwnedObject(kind, name, weights=placed, position=position)

    def add_legacy_file(self, config: Component) -> None:
        """Add all the file's layers. Those that the config does not list go under `unlisted/`."""
        saved = self.saved
        layers = dict((saved.root.get("layers") or Node()).children)
        self.add_layer(
            "", self.old_weights_of("", saved.root), config.class_name, {}, saved.root.name
        )
        if not config.graph:
            self.is_by_order = True
            for position, (key, node) in enumerate(layers.items()):
                self.add_undescribed_layer(
                    f"layers/{key}",
                    self.old_weights_of(f"layers/{key}", node),
                    node.name or key,
                    position,
                )
            return
        keys = {node.name: key for key, node in layers.items()}
        for relative, layer in sublayers(config):
            if key := keys.get(layer.name, ""):
                self.add_described_layer(
                    relative, self.old_weights_of(f"layers/{key}", layers.pop(key)), layer
                )
        for key, node in layers.items():
            self.add_undescribed_layer(
                f"unlisted/{key}",
                self.old_weights_of(f"layers/{key}", node),
                node.name or key,
                None,
            )

    def add_described_layer(self, path: str, weights: list[OwnedWeight], layer: Component) -> None:
        """Add a layer of the config, and divide its flat list of weights among its sublayers."""
        kind, options, name = layer.class_name, layer.settings, layer.name
        weights = library_wrappers.unwrapped_weights(layer, weights)
        held = dict(sublayers(layer))
        if not held:
            if kind not in layer_facts.WITH_WEIGHTS and len(_by_scope(weights)) > 1:
                self.add_undescribed_layer(path, weights, name, None, kind)
            else:
                self.add_layer(path, weights, kind, options, name)
            return
        own = [
            weight
            for weight in weights
            if weight.role == "vector_u" and kind == "SpectralNormalization"
        ]
        weights = [weight for weight in weights if weight not in own]
        self.add_layer(
            path,
            [w for w in weights if own and w.role in ("kernel", "embeddings")] + own,
            kind,
            options,
            name,
        )
        if len(held) == 1:
            shares = dict.fromkeys(held, weights)
        else:
            shares = self.divided_by_name(weights, held) or self.divided_by_order(
                weights, layer, held
            )
        for relative, share in shares.items():
            self.add_described_layer(names.join(path, relative), share, held[relative])

    def divided_by_name(
        self, weights: list[OwnedWeight], held: dict[str, Component]
    ) -> dict[str, list[OwnedWeight]] | None:
        """{sublayer: its weights}, if each weight's stored name mentions exactly one sublayer."""
        owners: dict[str, set[str]] = {}
        for relative, member in held.items():
            for layer, _, _ in placed_layers(member).values():
                if layer.name:
                    owners.setdefault(layer.name, set()).add(relative)
        shares: dict[str, list[OwnedWeight]] = {relative: [] for relative in held}
        for weight in weights:
            keys = weight.scope.split("/")
            spans = (
                "/".join(keys[i:j]) for i, j in itertools.combinations(range(len(keys) + 1), 2)
            )
            found = [owners[span] for span in spans if span in owners]
            if not found or len(only := set.intersection(*found)) != 1:
                return None
            shares[only.pop()].append(weight)
        sizes = (
            (len(shares[relative]), len(_flat_order(member))) for relative, member in held.items()
        )
        return shares if all(count >= least for count, least in sizes) else None

    def divided_by_order(
        self, weights: list[OwnedWeight], layer: Component, held: dict[str, Component]
    ) -> dict[str, list[OwnedWeight]]:
        """{sublayer: its weights}, by the order in which Keras 2 listed them.

        Raises if that does not add up.
        """
        shares: dict[str, list[OwnedWeight]] = {relative: [] for relative in held}
        order, groups = _flat_order(layer), _by_scope(weights)
        if not layer.graph and len(groups) == len(held):
            return dict(zip(held, groups))
        named = all(
            w.role in (role, "depthwise_kernel") or w.role not in layer_facts.KNOWN_ROLES
            for w, (_, role) in zip(weights, order)
        )
        if len(order) != len(weights) or not named:
            raise RepairError(
                f"neither names nor order show which weights of the layer "
                f"{layer.name!r} belong to which of its sublayers. Load the file "
                "in the Keras that wrote it, and save it as .keras.",
                file=self.label,
            )
        for weight, (path, _) in zip(weights, order):
            shares[next(p for p in names.ancestors(path) if p in held)].append(weight)
        return shares

    def add_undescribed_layer(
        self,
        path: str,
        weights: list[OwnedWeight],
        name: str | None,
        position: int | None,
        kind: str = "",
    ) -> None:
        """A layer that no config describes, taken apart by its weights' stored names."""
        groups = _by_scope(weights)
        known = class_behind(name or "") or ""
        if groups and not kind and known == "TimeDistributed":
            self.objects[path] = OwnedObject(known, name, position=position)
            self.add_undescribed_layer(f"{path}/layer", weights, None, None)
        elif len(groups) == 1 and known not in layer_facts.MODELS:
            kind = kind or old_weights.class_from_roles(weights)
            known = "" if known in layer_facts.WRAPPERS else known
            self.add_layer(
                path,
                weights,
                kind or (known if known in layer_facts.WITH_WEIGHTS else ""),
                self.model_options,
                name,
                position,
            )
        elif _are_attention(groups):
            self.objects[path] = OwnedObject("MultiHeadAttention", name, position=position)
            for key, group in zip(_ATTENTION.values(), groups):
                self.add_layer(f"{path}/{key}", group, "EinsumDense", {}, None)
        elif _are_directions(groups):
            self.objects[path] = OwnedObject("Bidirectional", name, position=position)
            for side, group in zip(_SIDES, groups):
                self.add_undescribed_layer(f"{path}/{side}_layer", group, None, None)
        elif _are_stacked_cells(groups):
            self.objects[path] = OwnedObject("RNN", name, position=position)
            self.objects[f"{path}/cell"] = OwnedObject("StackedRNNCells")
            for index, group in enumerate(groups):
                self.add_undescribed_layer(f"{path}/cell/cells/cell-{index}", group, None, index)
        elif groups:
            self.is_by_order = True
            self.objects[path] = OwnedObject(kind, name, position=position)
            self.add_sublayers(path, groups)

    def add_sublayers(self, path: str, groups: list[list[OwnedWeight]]) -> None:
        """Add the layers inside a model or a custom layer that no config describes.

        Keras lists frozen weights last, so the stored order may not be the layers' order. Each run
        of layers whose order can be trusted gets keys with a stem of its own, and the matcher keeps
        the order only within a stem.
        """
        layers: dict[str, list[OwnedWeight]] = {}
        for group in groups:
            layers.setdefault(_INNER.sub("", group[0].scope), []).extend(group)
        if len(layers) == 1 < len(groups) and not any(test(groups) for test in _COMPOUNDS):
            layers = {f"{group[0].scope}-{index}": group for index, group in enumerate(groups)}
        sorts: dict[object, list[str]] = {}
        for scope, weights in layers.items():
            first = weights[0]
            sorts.setdefault(
                (
                    first.role,
                    len(first.shape),
                    old_weights.class_from_roles(weights),
                    len(_by_scope(weights)),
                ),
                [],
            ).append(scope)
        chains = (chain for scopes in sorts.values() for chain in self.chains(scopes))
        for number, chain in enumerate(chains):
            own_names = [key_for(scope.rpartition("/")[2]) for scope in chain]
            for index, (scope, name) in enumerate(zip(chain, own_names)):
                key = names.numbered(
                    f"{own_names[0]}-run{number}", index
                )  # A key's stem is its chain.
                self.add_undescribed_layer(
                    names.join(path, "layers", key), layers[scope], name, None
                )

    def chains(self, scopes: list[str]) -> list[list[str]]:
        """Divide layers of one sort, given by their scopes, into runs whose order can be trusted.

        `dense_1, dense_2` is one run. `dense_2, dense_1` is sorted into one if the model is partly
        frozen, which explains it, and is otherwise two.
        """
        last = [scope.rpartition("/")[2] for scope in scopes]
        counters = [names.split_counter(name) for name in last if class_behind(name)]
        stem = Counter(stem for stem, _ in counters).most_common(1)[0][0] if counters else None
        counts = [count for each, count in counters if each == stem]
        descents = sum(first > second for first, second in itertools.pairwise(counts))
        if not descents:
            return [scopes]
        # Out of the order in which they were made: the model must confirm that some were frozen.
        if descents == 1 and len(counts) == len(scopes) and self.model_is_partly_frozen:
            return [[scope for _, scope in sorted(zip(counts, scopes))]]
        return [[scope] for scope in scopes]
