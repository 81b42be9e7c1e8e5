"""Which module fills which layer.

Hints come first, then names, and then `look_alikes.py` pairs those that have the same shapes. What
is left belongs to a model that has changed, and goes to the one matcher as plain lists of layers.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...analysis.dataflow import Dataflow
from ...base import names
from ...base.errors import KerasFileError
from ...matching import hints as hinting
from ...matching.hints import Hints
from ...matching.pairing import Pairing, TieError
from ...model import addressing
from ...model.automatic_names import creation_number
from ...model.checkpoint import Checkpoint, Layer, Node, Weight, assemble, chosen_name
from ...model.live import LiveLayer, LiveModel, live
from ...tensors.tensor import Tensor
from .look_alikes import Answer, Group, LookAlikes
from .modules import LINEAR, Module
from .order import USUAL_ORDERS, LayerOrder, numbered_from_another_start, without_numbers
from .places import Place, Shape, any_layout

Pairs = dict[Place, tuple[Module, str]]  # With the evidence for each.


_NO_CONFIGS = (None, None)  # The matcher gets a config for neither the file nor the model.
_ANSWERS_SHOWN = 2
_RIVALS = 32  # How many answers each round of `_hints_for` looks at.
_HOW_TO_SETTLE = (
    "A run can settle it: give an input and PyTorch's output for it, with the channels last, as "
    "`inputs` and `expected` (`--inputs x.npy --expected y.npy`)."
)


def _spelling(name: str) -> str:
    """One form for all spellings of a name: `Block.0/fc` becomes `block_0_fc`."""
    return re.sub(r"[./]", "_", name).lower()


def _names_in_model(model: LiveModel) -> dict[str, list[str]]:
    """For each object's path, the spellings of what the model's author may have called it.

    Those are its own name, that name behind its holders' names, and the attributes that lead to it.
    """
    spellings: dict[str, list[str]] = {"": []}
    by_attributes = {"": ""}
    for path, node in model.root.walk():
        if path in by_attributes:
            # A link says that `access`, such as an attribute, leads from this object to `target`.
            for link in live(node).links:
                by_attributes.setdefault(link.target, names.join(by_attributes[path], link.access))
        chain = [model.root[above].name for above in names.ancestors(path) if above]
        by_holders = "/".join(filter(None, chain))
        candidates = [node.name, by_holders, by_attributes.get(path)]
        spellings[path] = [_spelling(name) for name in candidates if name]
    return spellings


def _spellings_of(place: Place, model: LiveModel, by_path: Mapping[str, list[str]]) -> list[str]:
    """The spellings under which a module's name counts as this place's. See `_names_in_model`."""
    node = model.root.get(place.path)
    if node is None:  # It is a parameter.
        owner, key = names.split(place.path)
        role = _spelling(str(model.root[owner].weights[key].role))
        return [role, *(f"{name}_{role}" for name in by_path[owner])]
    if chosen_name(place.path, node) is None:
        # Keras's own `dense_1` says nothing about PyTorch's `dense_1`, but an attribute does.
        return [spelling for spelling in by_path[place.path] if spelling != node.name]
    return by_path[place.path]


class _ModuleIndex:
    """Finds modules by their whole names, or by ends of them such as `layer.0.attention`."""

    def __init__(self, modules: list[Module]) -> None:
        self._by_whole_name: dict[str, list[Module]] = {}
        self._by_ending: dict[str, list[Module]] = {}
        for module in modules:
            keys = module.name.split(".")
            self._by_whole_name.setdefault(_spelling(module.name), []).append(module)
            for start in range(len(keys) - 1):  # An ending has at least two keys.
                self._by_ending.setdefault(_spelling(".".join(keys[start:])), []).append(module)
            if keys[-1] == "l0":  # A recurrent module with one layer goes by its own name too.
                self._by_whole_name.setdefault(_spelling(".".join(keys[:-1])), []).append(module)

    def find(self, spellings: list[str]) -> list[Module]:
        """The modules for the first spelling that has any. Whole names go before endings."""
        for table in self._by_whole_name, self._by_ending:
            for spelling in spellings:
                if spelling in table:
                    return table[spelling]
        return []


def _by_name(modules: list[Module], places: list[Place], model: LiveModel) -> dict[Place, Module]:
    """Pairs each layer with the one module of its family that has its name, in any spelling.

    A module that several layers are named after stays unpaired. So does `fc1` of `fc1, fc2`, if the
    model has `fc0, fc1`.
    """
    index, spellings_by_path = _ModuleIndex(modules), _names_in_model(model)
    spellings = {place: _spellings_of(place, model, spellings_by_path) for place in places}
    pairs = {}
    for place in places:
        candidates = index.find(spellings[place])
        if len(candidates) == 1 and candidates[0].kind == place.kind:
            pairs[place] = candidates[0]
    counts = Counter(pairs.values())
    shifted = numbered_from_another_start(
        [_spelling(module.name) for module in modules],
        [name for place in places for name in spellings[place]],
    )
    return {
        place: module
        for place, module in pairs.items()
        if counts[module] == 1 and without_numbers(_spelling(module.name)) not in shifted
    }


def _sort_key(name: str, stem_numbers: Mapping[str, int]) -> str:
    """Rewrites one part of a module's name as a key whose counter the matcher reads as an order.

    The matcher takes `stem_1` to come before `stem_2`. So if `conv` is stem number 3, `conv1`
    becomes `numbered3x_2`, and `conv2` becomes `numbered3x_3`.
    """
    for number, order in enumerate(USUAL_ORDERS):
        if name in order:
            return f"usual{number}x_{order.index(name) + 1}"
    if match := re.fullmatch(r"(.*?)(\d{1,6})", name):
        stem, count = match[1], int(match[2])
        return f"numbered{stem_numbers[stem]}x_{count + 1}"
    return f"named{stem_numbers[name]}x"


def _paths_without_an_order(modules: list[Module]) -> Iterator[str]:
    """Yields a path in the matcher's tree for each module of a file that has lost its order.

    Only the numbers in the names then give an order: `layers.0` is before `layers.1`. The matcher
    reads an order only from keys such as `dense_1` and `dense_2` below `layers`, so `_sort_key`
    writes each part of a name in that form.
    """
    stem_numbers: dict[str, int] = {}
    for module in modules:
        keys = module.name.split(".")
        for key in keys:
            # Each key's stem, such as `conv` for `conv1`, gets a number when it is first met.
            stem_numbers.setdefault(re.sub(r"\d{1,6}$", "", key, count=1), len(stem_numbers))
        sort_keys = [_sort_key(key, stem_numbers) for key in keys]
        # A module may hold others, so its own weights get a leaf beside those.
        yield names.join("layers", *sort_keys, "itself")


def _paths_in_order(modules: list[Module]) -> Iterator[str]:
    """Yields a path in the matcher's tree for each module, numbered within its family.

    A class often defines all its convolutions first, so only each family keeps its order.
    """
    seen: Counter[str] = Counter()
    for module in modules:
        yield f"layers/{names.numbered(names.class_key(module.kind), seen[module.kind])}"
        seen[module.kind] += 1


def _stand_in(layer: Layer, shapes: Mapping[str, Shape]) -> Node:
    """A node for the matcher, with weights that have these shapes and no values."""
    weights = {
        str(number): Weight(Tensor(shape, np.dtype("float32")), role)
        for number, (role, shape) in enumerate(sorted(shapes.items(), reverse=True))
    }
    return Node(weights, groups={"vars": {}}, layer=layer)


def _shapes(module: Module) -> dict[str, Shape]:
    """The module's shapes by role, in the form in which `Place.shapes` has them."""
    shapes = {role: weight.tensor.shape for role, weight in module.weights.items()}
    # `any_layout` gives (C, H, W) and (H, W, C) one form, as Keras may have the channels last.
    if module.kind == "PReLU":  # This kind stands for any module with one lone parameter.
        return {"value": any_layout(next(iter(shapes.values())))}
    if module.kind == "LayerNormalization":
        return {role: any_layout(shape) for role, shape in shapes.items()}
    return shapes


def _fitting_weight_count(answer: Mapping[Place, Module]) -> int:
    """How many weights have the same role and shape on both sides of the answer's pairs."""
    return sum(
        len(place.shapes.items() & _shapes(module).items()) for place, module in answer.items()
    )


def _groups_by_shapes(modules: Iterable[Module], places: Iterable[Place]) -> list[Group]:
    """Groups both sides by family and shapes, and keeps the groups that have as many of each."""
    groups: dict[object, Group] = {}
    for module in modules:
        key = module.kind, frozenset(_shapes(module).items())
        groups.setdefault(key, Group([], [])).modules.append(module)
    for place in places:
        key = place.kind, frozenset(place.shapes.items())
        groups.setdefault(key, Group([], [])).places.append(place)
    return [group for group in groups.values() if len(group.modules) == len(group.places)]


def _in_order_of_creation(places: list[Place], model: LiveModel) -> list[Place] | None:
    """The places, with the automatically named layers of each class sorted as they were made.

    Their names show that: `dense_3` was made before `dense_7`. The layers of one class only swap
    positions among themselves. None if two of them have the same name.
    """
    created: dict[Place, tuple[str, int]] = {}  # Such as ("dense", 3).
    for place in places:
        node = model.root.get(place.path)
        if node and not chosen_name(place.path, node) and (number := creation_number(node.name)):
            created[place] = number
    if len(set(created.values())) < len(created):
        return None
    queues: dict[str, list[Place]] = {}
    for place, (stem, _) in sorted(created.items(), key=lambda item: item[1]):
        queues.setdefault(stem, []).append(place)
    ordered = []
    for place in places:
        if place in created:
            stem, _ = created[place]
            ordered.append(queues[stem].pop(0))  # The earliest of its class that is left.
        else:
            ordered.append(place)
    return ordered


def _possible_orders(places: list[Place], model: LiveModel) -> list[list[Place]]:
    """The orders of layers to try: as they were made, if that differs, and as Keras stores them."""
    by_creation = _in_order_of_creation(places, model)
    if by_creation is None or by_creation == places:
        return [places]
    return [by_creation, places]


def _tree_of(nodes: Mapping[str, Node]) -> Node:
    """A model without weights of its own, with these nodes at their paths."""
    return assemble({"": Node(groups={"vars": {}}), **nodes})


class ModulePairing:
    """Pairs a state dict's modules with a model's layers.

    In its methods, `settled` has the pairs that are decided already, and `gone` the modules that
    are to fill no layer.
    """

    def __init__(
        self,
        saved: Checkpoint,
        modules: list[Module],
        places: list[Place],
        model: LiveModel,
        flow: Dataflow | None,
        trusts_order: bool,
    ) -> None:
        order = LayerOrder(model.root, flow)
        self._look_alikes = LookAlikes(modules, saved.export.keeps_order, order, trusts_order)
        self.saved, self.modules, self.places, self.model = saved, modules, places, model
        nodes = {
            module.name or "model": _stand_in(Layer(""), _shapes(module)) for module in modules
        }
        # The file as hints see it: one object for each module.
        self.listed = replace(saved, root=assemble(nodes))

    def _place_for_hint(self, module: Module, source: str, target: str) -> Place:
        """The one place that a hint's `target` names. Raises if it cannot take the module."""
        # A place's path may be a weight's, which is no object that `find_object` could find.
        if target and any(place.path == target for place in self.places):
            path = target
        else:
            path = addressing.find_object(self.model, target)
        inside = [place for place in self.places if names.is_within(place.path, path)]
        families = {module.kind, *(place.kind for place in inside)}
        # An Embedding's weight looks like that of a Linear without a bias.
        are_compatible = len(families) == 1 or families == {LINEAR, "Embedding"}
        if len(inside) != 1 or not are_compatible:
            raise KerasFileError(f"The layer {target!r} cannot take the module {source!r}.")
        return inside[0]

    def _hinted(self, given: Hints) -> tuple[dict[Place, Module], set[Module]]:
        """The pairs that the hints give, and the modules that they drop.

        If a hint names a tuple of layers, they all get the one module.
        """
        modules = {module.name or "model": module for module in self.modules}
        pairs, gone = {}, set()
        for source, targets in hinting.expand(given, self.listed, self.model).items():
            if not isinstance(source, str):
                raise KerasFileError("A hint cannot fuse PyTorch modules. Name one for each layer.")
            module = modules[addressing.find_object(self.listed, source)]
            if not targets:
                gone.add(module)
            for target in hinting.paths_of(targets):
                pairs[self._place_for_hint(module, source, target)] = module
        return pairs, gone

    def _unpaired(
        self, settled: Mapping[Place, Module], gone: set[Module]
    ) -> tuple[list[Module], list[Place]]:
        modules = [m for m in self.modules if m not in gone and m not in settled.values()]
        return modules, [place for place in self.places if place not in settled]

    def _ask_the_matcher(
        self, modules: list[Module], places: list[Place], named: Mapping[Place, Module]
    ) -> list[Answer]:
        """The matcher's answer for the model's layers in this order, or the two that tie.

        Both sides go to it as trees of stand-ins, in which each `named` pair shares a name.
        """
        find_paths = _paths_in_order if self.saved.export.keeps_order else _paths_without_an_order
        sources = dict(zip(find_paths(modules), modules))
        targets = {f"layers/layer_{number + 1}": place for number, place in enumerate(places)}
        labels: dict[Place | Module, str] = {}
        for number, (place, module) in enumerate(named.items()):
            labels[place] = labels[module] = f"Pair{number}"
        source_nodes = {
            path: _stand_in(Layer(module.kind), _shapes(module)).named(labels.get(module))
            for path, module in sources.items()
        }
        target_nodes = {}
        for path, place in targets.items():
            layer = LiveLayer(place.kind, base=place.kind)
            target_nodes[path] = _stand_in(layer, place.shapes).named(labels.get(place))
        pairing = Pairing(
            Checkpoint(_tree_of(source_nodes)), LiveModel(_tree_of(target_nodes)), _NO_CONFIGS
        )
        try:
            choices = [pairing.matches(hints={})]
        except TieError as tie:
            choices = [pairing.matches(hints) for hints in tie.hints]
        # A match without `keys` pairs no weights, as that of the two roots does not.
        return [
            {targets[m.target]: sources[m.source] for m in matches if m.keys} for matches in choices
        ]

    def _completed(self, settled: Mapping[Place, Module], gone: set[Module]) -> list[Answer]:
        """Adds the matcher's pairs for the rest to `settled`. Gives one answer, or two that tie."""
        modules, places = self._unpaired(settled, gone)
        if not modules or not places:
            return [dict(settled)]
        named = _by_name(modules, places, self.model)
        answers_by_order = [
            self._ask_the_matcher(modules, order, named)
            for order in _possible_orders(places, self.model)
        ]
        # An order under which fewer weights fit is not the one that PyTorch had. If an order has
        # two answers, those tie, so the first stands for both.
        scores = [_fitting_weight_count(answers[0]) for answers in answers_by_order]
        best_answers = []
        for answers, score in zip(answers_by_order, scores):
            if score == max(scores):
                best_answers += answers
        best = best_answers[0]
        rivals = [answer for answer in best_answers if answer != best]
        return [{**settled, **answer} for answer in (best, *rivals[:1])]

    def _every_answer(self, settled: Mapping[Place, Module], gone: set[Module]) -> Iterator[Answer]:
        """Yields each way to pair the whole model that keeps `settled`. Several mean a tie."""
        modules, places = self._unpaired(settled, gone)
        named = _by_name(modules, places, self.model)
        groups = _groups_by_shapes(
            [module for module in modules if module not in named.values()],
            [place for place in places if place not in named],
        )
        # Any pairing within the groups keeps their members from the matcher. It is dropped below.
        grouped: Answer = {}
        for group in groups:
            grouped.update(zip(group.places, group.modules))
        for answer in self._completed({**settled, **named, **grouped}, gone):
            ungrouped = {place: module for place, module in answer.items() if place not in grouped}
            yield from self._look_alikes.answers(groups, ungrouped)

    def _hints_for(
        self, wanted: Answer, settled: Answer, gone: set[Module]
    ) -> dict[str, str | None]:
        """Hints under which `wanted` is the only answer: {a module's name: its layer, or None}.

        Each round adds a hint for every module that a rival answer still pairs in another way.
        """
        place_of = {module: place for place, module in wanted.items()}
        hinted: dict[Module, Place | None] = {}
        while True:
            pairs = {place: module for module, place in hinted.items() if place}
            # A hinted module that `wanted` does not pair is hinted to fill no layer.
            left_out = gone | (hinted.keys() - place_of.keys())
            answers = self._every_answer({**settled, **pairs}, left_out)
            differing: set[Module] = set()
            for answer in itertools.islice(answers, _RIVALS):
                # `^` gives the pairs that only one of the two answers has.
                differing.update(module for _, module in answer.items() ^ wanted.items())
            if differing <= hinted.keys():  # There is no further hint to add.
                break
            hinted |= {module: place_of.get(module) for module in differing}
        return {
            module.name: place_of[module].path if module in place_of else None
            for module in self.modules
            if module in hinted
        }

    def _tie_error(self, choices: Iterator[Hints]) -> TieError:
        """The error for a tie. `choices` has the hints that select each of its answers."""
        shown = list(itertools.islice(choices, _ANSWERS_SHOWN))
        pairing = Pairing(self.listed, self.model, _NO_CONFIGS)
        tie = pairing.refusal(shown, "which module is which of the model's layers")
        if (another := next(choices, None)) is not None:
            tie.more_answers = itertools.chain([another], choices)
            tie.explain("There are more answers than these.")
        tie.explain(_HOW_TO_SETTLE)
        return tie

    def pairs(self, given: Hints) -> Pairs:
        """Each layer's module, with the evidence. Raises `TieError` if two answers are as good."""
        hinted, gone = self._hinted(given)
        answers = self._every_answer(hinted, gone)
        answer, *rivals = itertools.islice(answers, _ANSWERS_SHOWN)
        if rivals:
            tied = itertools.chain([answer, *rivals], answers)
            raise self._tie_error({**given, **self._hints_for(one, hinted, gone)} for one in tied)
        named = _by_name(self.modules, self.places, self.model)
        evidence = {place: "same name" for place in named if named[place] is answer.get(place)}
        evidence |= dict.fromkeys(hinted, "hinted")
        return {
            place: (answer[place], evidence.get(place, "shapes and order"))
            for place in self.places
            if place in answer
        }
