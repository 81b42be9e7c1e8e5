"""From a legacy file's flat lists of weights to a tree of layers."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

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

# {a projection's name in a scope: the key that Keras 3 stores it under}
_ATTENTION = {name: key for key, name in layer_facts.projections("MultiHeadAttention", {}).items()}
_SIDES = ["forward", "backward"]
# The end of a scope that lies inside a built-in layer.
_INNER = re.compile(rf"(/({'|'.join(_ATTENTION)})|/(forward|backward)_.*|/\w*_cell)(_\d+)?$")


def _by_scope(weights: list[OwnedWeight]) -> list[list[OwnedWeight]]:
    """The weights in groups of one layer each, by scope: the `dense` in `dense/kernel:0`.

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
    """Whether the groups are the projections of one MultiHeadAttention, in their usual order."""
    # The scope `attention/query_1` gives `query`. All weights of a group have the same scope.
    layer_names = [re.sub(r"_\d+$", "", group[0].scope.rpartition("/")[2]) for group in groups]
    return layer_names == list(_ATTENTION)


def _direction_of(scope: str) -> str | None:
    """`forward` for a scope such as `bidirectional/forward_lstm`. None if it names no side."""
    return next((side for side in _SIDES if f"/{side}_" in f"/{scope}"), None)


def _are_directions(groups: list[list[OwnedWeight]]) -> bool:
    """Whether the groups are the forward and the backward layer of one Bidirectional."""
    return [_direction_of(group[0].scope) for group in groups] == _SIDES


def _are_stacked_cells(groups: list[list[OwnedWeight]]) -> bool:
    """Whether the groups are all recurrent cells, and lie inside the same layer."""
    are_cells = all(old_weights.class_from_roles(group).endswith("Cell") for group in groups)
    layer_scopes = {_INNER.sub("", group[0].scope) for group in groups}  # `rnn` of `rnn/lstm_cell`.
    return are_cells and len(layer_scopes) == 1


# The tests for the built-in layers whose weights lie in several scopes.
_COMPOUNDS = _are_attention, _are_directions, _are_stacked_cells


def _flat_order(layer: Component) -> list[tuple[str, str]]:
    """(path, role) of each weight as a legacy file lists them: those that train come first."""
    trainable: list[tuple[str, str]] = []
    frozen: list[tuple[str, str]] = []
    for path, (sublayer, _, trains) in placed_layers(layer, as_in_keras_2=True).items():
        for role in layer_facts.configured_roles(sublayer.class_name, sublayer.settings):
            if sublayer.class_name == "SpectralNormalization" and role != "vector_u":
                continue  # The kernel is listed for the layer that it wraps.
            if trains and role not in layer_facts.STATISTICS:
                trainable.append((path, role))
            else:
                frozen.append((path, role))
    return trainable + frozen


def _sublayer_named_in(scope: str, holders: Mapping[str, set[str]]) -> str | None:
    """The one sublayer that has all the layers which `scope` names. None if there is not just one.

    `holders` is {a layer's name: the sublayers that are or contain a layer of that name}. A name
    may have slashes in it, so for `a/b` the names `a`, `a/b` and `b` are looked up.
    """
    keys = scope.split("/")
    bounds = itertools.combinations(range(len(keys) + 1), 2)
    possible_names = ("/".join(keys[start:end]) for start, end in bounds)
    candidates = [holders[name] for name in possible_names if name in holders]
    if not candidates:
        return None
    common = set.intersection(*candidates)
    return common.pop() if len(common) == 1 else None


def _weights_by_layer(groups: list[list[OwnedWeight]]) -> dict[str, list[OwnedWeight]]:
    """{a layer's scope: its weights}, with the groups inside one built-in layer joined.

    `attention/query` and `attention/key` both go to `attention`. If that leaves one layer whose
    groups are not those of any built-in layer, each group is a layer after all.
    """
    layers: dict[str, list[OwnedWeight]] = {}
    for group in groups:
        layers.setdefault(_INNER.sub("", group[0].scope), []).extend(group)
    if len(layers) == 1 and len(groups) > 1 and not any(test(groups) for test in _COMPOUNDS):
        # The index keeps apart the groups that have the same scope.
        return {f"{group[0].scope}-{index}": group for index, group in enumerate(groups)}
    return layers


class _Signature(NamedTuple):
    """What the weights of two layers of the same class have in common."""

    first_role: str | None
    first_rank: int
    class_name: str
    scope_count: int


def _signature(weights: list[OwnedWeight]) -> _Signature:
    return _Signature(
        first_role=weights[0].role,
        first_rank=len(weights[0].shape),
        class_name=old_weights.class_from_roles(weights),
        scope_count=len(_by_scope(weights)),
    )


def _convolution_options(model: Checkpoint) -> dict[str, Any]:
    """`{"data_format": ...}` if all of the model's convolutions agree on that, and else `{}`."""
    layers = [live(node) for _, node in model.root.walk()]
    formats = {layer.options.get("data_format") for layer in layers if "Conv" in (layer.base or "")}
    return {"data_format": formats.pop()} if len(formats) == 1 else {}


def _is_partly_frozen(model: Checkpoint) -> bool:
    """Whether some weights train and others do not. Statistics, which never do, do not count."""
    weights = model.root.all_weights().values()
    flags = {weight.trainable for weight in weights if weight.role not in layer_facts.STATISTICS}
    return True in flags and False in flags


class LayerTree:
    """Collects an old file's weights into layers, at the paths where Keras 3 would store them.

    `model` is the user's model, if there is one. It settles what a file without a config leaves
    open.

    Attributes:
        objects: The tree, by path.
        is_by_order: Whether some layers are known only by the order of their weights.
    """

    def __init__(self, saved: Checkpoint, model: Checkpoint | None) -> None:
        self.objects: dict[str, OwnedObject] = {}
        self.is_by_order = False
        self.saved, self.label, self.source = saved, saved.label, saved.provenance
        self.is_keras1 = self.source.is_before(2)
        self.model_names = {node.name for _, node in model.root.walk()} if model else set()
        self.model_options = _convolution_options(model) if model else {}
        self.model_is_partly_frozen = _is_partly_frozen(model) if model else False

    def old_weights_of(self, path: str, node: Node) -> list[OwnedWeight]:
        """The weights that a legacy file lists for one layer.

        Keras 1's separate gates are joined.
        """
        weights = []
        for key, stored in node.weights.items():
            name = stored.stored_name or stored.role or key
            weights.append(
                old_weights.of_stored(names.join(path, key), name, stored.tensor, self.is_keras1)
            )
        # A weight that the user added has no stored name, and belongs with its neighbours.
        scope = next((weight.scope for weight in weights if weight.scope), "")
        for index, stored in enumerate(node.weights.values()):
            if not stored.stored_name:
                weights[index] = replace(weights[index], scope=scope)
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
            # A SpectralNormalization. Keras 3 stores the kernel both for it and for its layer.
            inner = [weight for weight in weights if weight.role != "vector_u"]
            self.add_layer(names.join(path, "layer"), inner, "", options, None)
            kind, weights = "SpectralNormalization", [w for w in weights if w.role != "bias"]
        formed = in_keras3_form(weights, kind, options, self.source)
        placed = {str(number): weight for number, weight in enumerate(formed)}
        self.objects[path] = OwnedObject(kind, name, weights=placed, position=position)

    def add_legacy_file(self, config: Component) -> None:
        """Add all the file's layers. Those that the config does not list go under `unlisted/`."""
        root = self.saved.root
        remaining = dict((root.get("layers") or Node()).children)
        # The weights that the model has itself, outside its layers.
        self.add_layer("", self.old_weights_of("", root), config.class_name, {}, root.name)
        if not config.graph:  # No config lists the layers, as in a weights file.
            self.is_by_order = True
            for position, (key, node) in enumerate(remaining.items()):
                weights = self.old_weights_of(f"layers/{key}", node)
                self.add_undescribed_layer(f"layers/{key}", weights, node.name or key, position)
            return
        keys_by_name = {node.name: key for key, node in remaining.items()}
        for path, layer in sublayers(config):
            if key := keys_by_name.get(layer.name, ""):
                weights = self.old_weights_of(f"layers/{key}", remaining.pop(key))
                self.add_described_layer(path, weights, layer)
        for key, node in remaining.items():
            weights = self.old_weights_of(f"layers/{key}", node)
            self.add_undescribed_layer(f"unlisted/{key}", weights, node.name or key, None)

    def add_described_layer(self, path: str, weights: list[OwnedWeight], layer: Component) -> None:
        """Add a layer of the config, and divide its flat list of weights among its sublayers."""
        kind, options, name = layer.class_name, layer.settings, layer.name
        weights = library_wrappers.unwrapped_weights(layer, weights)
        members = dict(sublayers(layer))
        if not members:
            if kind not in layer_facts.WITH_WEIGHTS and len(_by_scope(weights)) > 1:
                # A custom layer with layers inside, which its config does not list.
                self.add_undescribed_layer(path, weights, name, None, kind)
            else:
                self.add_layer(path, weights, kind, options, name)
            return
        # Of the layers with sublayers, only a SpectralNormalization stores weights itself: its
        # layer's kernel once more, and `vector_u`.
        own_weights = []
        vectors = [weight for weight in weights if weight.role == "vector_u"]
        if kind == "SpectralNormalization" and vectors:
            weights = [weight for weight in weights if weight not in vectors]
            kernels = [weight for weight in weights if weight.role in ("kernel", "embeddings")]
            own_weights = kernels + vectors
        self.add_layer(path, own_weights, kind, options, name)
        if len(members) == 1:
            # A wrapper's only sublayer, or a recurrent layer's cell, gets all the weights.
            shares = dict.fromkeys(members, weights)
        else:
            by_name = self.divided_by_name(weights, members)
            shares = by_name or self.divided_by_order(weights, layer, members)
        for relative, share in shares.items():
            self.add_described_layer(names.join(path, relative), share, members[relative])

    def divided_by_name(
        self, weights: list[OwnedWeight], members: dict[str, Component]
    ) -> dict[str, list[OwnedWeight]] | None:
        """{sublayer's path: its weights}, by the layer names in the weights' stored names.

        Returns None unless each stored name mentions exactly one sublayer, and each sublayer gets
        at least as many weights as its config calls for.
        """
        holders: dict[str, set[str]] = {}
        for relative, member in members.items():
            for layer, _, _ in placed_layers(member).values():
                if layer.name:
                    holders.setdefault(layer.name, set()).add(relative)
        shares: dict[str, list[OwnedWeight]] = {relative: [] for relative in members}
        for weight in weights:
            owner = _sublayer_named_in(weight.scope, holders)
            if owner is None:
                return None
            shares[owner].append(weight)
        for relative, member in members.items():
            if len(shares[relative]) < len(_flat_order(member)):
                return None
        return shares

    def divided_by_order(
        self, weights: list[OwnedWeight], layer: Component, members: dict[str, Component]
    ) -> dict[str, list[OwnedWeight]]:
        """{sublayer: its weights}, by the order in which Keras 2 listed them.

        Raises if that does not add up.
        """
        shares: dict[str, list[OwnedWeight]] = {relative: [] for relative in members}
        order, groups = _flat_order(layer), _by_scope(weights)
        if not layer.graph and len(groups) == len(members):
            # A layer such as a Bidirectional, with one scope for each of its sublayers.
            return dict(zip(members, groups))
        # Keras 3 calls a `depthwise_kernel` `kernel`. A name such as `param_0` fits any role.
        roles_fit = all(
            w.role in (role, "depthwise_kernel") or w.role not in layer_facts.KNOWN_ROLES
            for w, (_, role) in zip(weights, order)
        )
        if len(order) != len(weights) or not roles_fit:
            raise RepairError(
                f"neither names nor order show which weights of the layer "
                f"{layer.name!r} belong to which of its sublayers. Load the file "
                "in the Keras that wrote it, and save it as .keras.",
                file=self.label,
            )
        for weight, (path, _) in zip(weights, order):
            owner = next(ancestor for ancestor in names.ancestors(path) if ancestor in members)
            shares[owner].append(weight)
        return shares

    def add_undescribed_layer(
        self,
        path: str,
        weights: list[OwnedWeight],
        name: str | None,
        position: int | None,
        kind: str = "",
    ) -> None:
        """Add a layer that no config describes. Its weights' stored names show its sublayers.

        `kind` is its class, or empty if that is not known.
        """
        groups = _by_scope(weights)
        named_class = class_behind(name or "") or ""  # `Dense` for the automatic name `dense_3`.
        if groups and not kind and named_class == "TimeDistributed":
            self.objects[path] = OwnedObject(named_class, name, position=position)
            # A TimeDistributed has no weights itself. They are all those of the layer inside.
            self.add_undescribed_layer(f"{path}/layer", weights, None, None)
        elif len(groups) == 1 and named_class not in layer_facts.MODELS:
            # One plain layer. Its weights show its class, or else its automatic name does.
            kind = kind or old_weights.class_from_roles(weights)
            is_wrapper = named_class in layer_facts.WRAPPERS
            if not kind and named_class in layer_facts.WITH_WEIGHTS and not is_wrapper:
                kind = named_class
            self.add_layer(path, weights, kind, self.model_options, name, position)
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
        elif groups:  # A nested model, or a custom layer with layers inside.
            self.is_by_order = True
            self.objects[path] = OwnedObject(kind, name, position=position)
            self.add_sublayers(path, groups)

    def add_sublayers(self, path: str, groups: list[list[OwnedWeight]]) -> None:
        """Add the layers inside a model or a custom layer that no config describes.

        Keras lists frozen weights last, so the stored order may not be the layers' order. Each run
        of layers whose order can be trusted gets keys with a stem of its own, such as `dense-run0`
        and `dense-run0_1`, and the matcher keeps the order only within a stem.
        """
        layers = _weights_by_layer(groups)
        similar_layers: dict[_Signature, list[str]] = {}
        for scope, weights in layers.items():
            similar_layers.setdefault(_signature(weights), []).append(scope)
        runs = (run for scopes in similar_layers.values() for run in self.ordered_runs(scopes))
        for number, run in enumerate(runs):
            layer_names = [key_for(scope.rpartition("/")[2]) for scope in run]
            stem = f"{layer_names[0]}-run{number}"
            for index, (scope, name) in enumerate(zip(run, layer_names)):
                layer_path = names.join(path, "layers", names.numbered(stem, index))
                self.add_undescribed_layer(layer_path, layers[scope], name, None)

    def ordered_runs(self, scopes: list[str]) -> list[list[str]]:
        """Divide similar layers, given by their scopes, into runs whose order can be trusted.

        `dense_1, dense_2` is one run. `dense_2, dense_1` is sorted into one if the model is partly
        frozen, which explains it, and is otherwise two.
        """
        layer_names = [scope.rpartition("/")[2] for scope in scopes]
        # (stem, number) of each automatic name, such as ("dense", 2) for `dense_2`.
        automatic = [names.split_counter(name) for name in layer_names if class_behind(name)]
        if not automatic:
            return [scopes]
        usual_stem, _ = Counter(stem for stem, _ in automatic).most_common(1)[0]
        numbers = [number for stem, number in automatic if stem == usual_stem]
        descents = sum(first > second for first, second in itertools.pairwise(numbers))
        if not descents:
            return [scopes]
        # Out of the order in which they were made: the model must confirm that some were frozen.
        # Listing the frozen layers last makes the numbers fall once, as in 3, 4, 1, 2.
        all_are_numbered = len(numbers) == len(scopes)
        if descents == 1 and all_are_numbered and self.model_is_partly_frozen:
            return [[scope for _, scope in sorted(zip(numbers, scopes))]]
        return [[scope] for scope in scopes]
