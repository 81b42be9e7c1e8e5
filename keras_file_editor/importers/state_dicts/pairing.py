"""Which module fills which layer.

Hints come first, then names, and then `look_alikes.py` pairs those that have the same shapes. What
is left belongs to a model that has changed, and goes to the one matcher as plain lists of layers.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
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
from .order import USUAL_ORDERS, LayerOrder
from .places import Place, Shape, any_layout

Pairs = dict[Place, tuple[Module, str]]  # With the evidence for each.


_ANSWERS_SHOWN = 2
_RIVALS = 32  # So many answers are looked at in each round of finding the hints for one.
_HOW_TO_SETTLE = (
    "A run can settle it: give an input and PyTorch's output for it, with the channels last, as "
    "`inputs` and `expected` (`--inputs x.npy --expected y.npy`)."
)


def _spelling(name: str) -> str:
    return re.sub(r"[./]", "_", name).lower()


def _names_in_model(model: LiveModel) -> dict[str, list[str]]:
    """{path: what its author may have called the layer}: by attributes, and by layers' names."""
    found: dict[str, list[str]] = {"": []}
    accesses = {"": ""}
    for path, node in model.root.walk():
        for link in live(node).links if path in accesses else ():
            accesses.setdefault(link.target, names.join(accesses[path], link.access))
        chain = [model.root[above].name for above in names.ancestors(path) if above]
        by_names = "/".join(filter(None, chain))
        found[path] = [*map(_spelling, filter(None, [node.name, by_names, accesses.get(path)]))]
    return found


def _by_name(modules: list[Module], places: list[Place], model: LiveModel) -> dict[Place, Module]:
    """A layer has a module's name, or the end of one such as `layer.0.attention`, in any
    spelling.
    """
    endings: dict[str, list[Module]] = {}
    whole: dict[str, list[Module]] = {}
    for module in modules:
        keys = module.name.split(".")
        whole.setdefault(_spelling(module.name), []).append(module)
        for start in range(len(keys) - 1):
            endings.setdefault(_spelling(".".join(keys[start:])), []).append(module)
        if keys[-1] == "l0":  # A recurrent module with one layer goes by its own name too.
            whole.setdefault(_spelling(".".join(keys[:-1])), []).append(module)
    known, pairs = _names_in_model(model), {}
    for place in places:
        owner, key = names.split(place.path)
        node = model.root.get(place.path)
        if node is None:  # It is a parameter.
            role = _spelling(str(model.root[owner].weights[key].role))
            spellings = [role, *(f"{name}_{role}" for name in known[owner])]
        else:
            # Keras's own `dense_1` says nothing about PyTorch's `dense_1`, but an attribute does.
            is_automatic = chosen_name(place.path, node) is None
            spellings = [s for s in known[place.path] if not is_automatic or s != node.name]
        found = next(
            filter(None, (table.get(s) for table in (whole, endings) for s in spellings)), []
        )
        if len(found) == 1 and found[0].kind == place.kind:
            pairs[place] = found[0]
    counts = Counter(pairs.values())
    return {place: module for place, module in pairs.items() if counts[module] == 1}


def _sort_key(name: str, siblings: Mapping[str, int]) -> str:
    """A key for the matcher's tree, in which `stem_1` comes before `stem_2`."""
    for number, order in enumerate(USUAL_ORDERS):
        if name in order:
            return f"usual{number}x_{order.index(name) + 1}"
    numbered = re.fullmatch(r"(.*?)(\d{1,6})", name)
    stem, count = (numbered[1], int(numbered[2]) + 1) if numbered else (name, 0)
    return names.numbered(f"{'numbered' if numbered else 'named'}{siblings[stem]}x", count)


def _paths_without_an_order(modules: list[Module]) -> Iterator[str]:
    """Only the numbers in the names give an order: `layers.0` is before `layers.1`."""
    stems: dict[str, int] = {}
    for module in modules:
        keys = module.name.split(".")
        for key in keys:
            stems.setdefault(re.sub(r"\d{1,6}$", "", key, count=1), len(stems))
        sorted_keys = [_sort_key(key, stems) for key in keys]
        yield names.join("layers", *sorted_keys, "itself")


def _paths_in_order(modules: list[Module]) -> Iterator[str]:
    """A class often defines all its convolutions first, so only each family keeps its order."""
    seen: Counter[str] = Counter()
    for module in modules:
        yield f"layers/{names.numbered(names.class_key(module.kind), seen[module.kind])}"
        seen[module.kind] += 1


def _unit(layer: Layer, shapes: Mapping[str, Shape]) -> Node:
    weights = {
        str(number): Weight(Tensor(shape, np.dtype("float32")), role)
        for number, (role, shape) in enumerate(sorted(shapes.items(), reverse=True))
    }
    return Node(weights, groups={"vars": {}}, layer=layer)


def _shapes(module: Module) -> dict[str, Shape]:
    shapes = {role: weight.tensor.shape for role, weight in module.weights.items()}
    if module.kind == "PReLU":
        return {"value": any_layout(next(iter(shapes.values())))}
    is_per_feature = module.kind == "LayerNormalization"
    return {role: any_layout(shape) if is_per_feature else shape for role, shape in shapes.items()}


def _orders(places: list[Place], model: LiveModel) -> list[list[Place]]:
    """The layers as Keras stores them, and as they were made, where their names show that."""

    def made(place: Place) -> tuple[str, int] | None:
        node = model.root.get(place.path)
        return creation_number(node.name) if node and not chosen_name(place.path, node) else None

    by_class: dict[str, list[Place]] = {}
    for place in sorted(filter(made, places), key=lambda place: made(place) or ("", 0)):
        by_class.setdefault((made(place) or ("", 0))[0], []).append(place)
    if any(len({made(p) for p in listed}) < len(listed) for listed in by_class.values()):
        return [places]
    by_creation = [by_class[found[0]].pop(0) if (found := made(p)) else p for p in places]
    return [places] if by_creation == places else [by_creation, places]


class ModulePairing:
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
        nodes = {module.name or "model": _unit(Layer(""), _shapes(module)) for module in modules}
        # The file as hints see it: one object for each module.
        self.listed = replace(saved, root=assemble(nodes))

    def _hinted(self, given: Hints) -> tuple[dict[Place, Module], set[Module]]:
        """(the pairs, the modules that are gone). A tuple of layers all get the one module."""
        modules = {module.name or "model": module for module in self.modules}
        pairs, gone = {}, set()
        for source, target in hinting.expand(given, self.listed, self.model).items():
            if not isinstance(source, str):
                raise KerasFileError("A hint cannot fuse PyTorch modules. Name one for each layer.")
            module = modules[addressing.find_object(self.listed, source)]
            gone |= set() if target else {module}
            for word in hinting.paths_of(target):
                path = word if any(p.path == word for p in self.places) else None
                path = path or addressing.find_object(self.model, word)
                inside = [place for place in self.places if names.is_within(place.path, path)]
                families = {module.kind, *(place.kind for place in inside)}
                if len(inside) != 1 or (len(families) > 1 and families != {LINEAR, "Embedding"}):
                    raise KerasFileError(f"The layer {word!r} cannot take the module {source!r}.")
                pairs[inside[0]] = module
        return pairs, gone

    def _answers(
        self, modules: list[Module], places: list[Place], named: Mapping[Place, Module]
    ) -> list[dict[Place, Module]]:
        """The matcher's answer for the model's layers in this order, or the two that tie."""
        find_paths = _paths_in_order if self.saved.export.keeps_order else _paths_without_an_order
        sources = dict(zip(find_paths(modules), modules))
        targets = {f"layers/layer_{number + 1}": place for number, place in enumerate(places)}
        labels: dict[object, str] = {}
        for number, pair in enumerate(named.items()):
            labels |= dict.fromkeys(pair, f"Pair{number}")
        trees = [
            assemble({"": Node(groups={"vars": {}}), **nodes})
            for nodes in (
                {
                    path: _unit(Layer(m.kind), _shapes(m)).named(labels.get(m))
                    for path, m in sources.items()
                },
                {
                    path: _unit(LiveLayer(p.kind, base=p.kind), p.shapes).named(labels.get(p))
                    for path, p in targets.items()
                },
            )
        ]
        pairing = Pairing(Checkpoint(trees[0]), LiveModel(trees[1]), (None, None))
        try:
            choices = [pairing.matches({})]
        except TieError as tie:
            choices = [pairing.matches(hints) for hints in tie.hints]
        return [
            {targets[m.target]: sources[m.source] for m in matches if m.keys} for matches in choices
        ]

    def _best(
        self, settled: Mapping[Place, Module], gone: set[Module]
    ) -> list[dict[Place, Module]]:
        """One answer for all the layers, or two that tie."""
        modules = [m for m in self.modules if m not in gone and m not in settled.values()]
        places = [place for place in self.places if place not in settled]
        named = _by_name(modules, places, self.model)
        orders = _orders(places, self.model) if modules and places else []
        found = [self._answers(modules, order, named) for order in orders] or [[{}]]
        # An order under which fewer weights fit is not the one that PyTorch had.
        best = max(_fitting(answers[0]) for answers in found)
        first, *others = [answer for each in found if _fitting(each[0]) == best for answer in each]
        rivals = [answer for answer in others if answer != first]
        return [{**settled, **answer} for answer in (first, *rivals[:1])]

    def _every_answer(self, settled: Mapping[Place, Module], gone: set[Module]) -> Iterator[Answer]:
        """There is more than one only for a tie."""
        modules = [m for m in self.modules if m not in gone and m not in settled.values()]
        places = [place for place in self.places if place not in settled]
        named = _by_name(modules, places, self.model)
        by_shapes: dict[object, Group] = {}
        for module in (module for module in modules if module not in named.values()):
            key = module.kind, frozenset(_shapes(module).items())
            by_shapes.setdefault(key, Group([], [])).modules.append(module)
        for place in (place for place in places if place not in named):
            key = place.kind, frozenset(place.shapes.items())
            by_shapes.setdefault(key, Group([], [])).places.append(place)
        groups = [group for group in by_shapes.values() if len(group.modules) == len(group.places)]
        known = {**settled, **named}
        grouped = {place: module for group in groups for module, place in zip(*group)}
        for changed in self._best({**known, **grouped}, gone):
            others = {place: module for place, module in changed.items() if place not in grouped}
            yield from self._look_alikes.answers(groups, others)

    def _hints_for(
        self, wanted: Answer, settled: Answer, gone: set[Module]
    ) -> dict[str, str | None]:
        """Hints under which `wanted` is the only answer."""
        homes = {module: place for place, module in wanted.items()}
        hinted: dict[Module, Place | None] = {}
        while True:
            pairs = {place: module for module, place in hinted.items() if place}
            left_out = gone | (hinted.keys() - homes.keys())
            answers = itertools.islice(self._every_answer({**settled, **pairs}, left_out), _RIVALS)
            differing = {m for answer in answers for _, m in answer.items() ^ wanted.items()}
            if differing <= hinted.keys():
                break
            hinted |= {module: homes.get(module) for module in differing}
        listed = [module for module in self.modules if module in hinted]
        return {module.name: homes[module].path if module in homes else None for module in listed}

    def pairs(self, given: Hints) -> Pairs:
        """Raises `TieError` if two answers are equally good."""
        hinted, gone = self._hinted(given)
        answers = self._every_answer(hinted, gone)
        answer, *rivals = itertools.islice(answers, _ANSWERS_SHOWN)
        if rivals:
            choices = (
                {**given, **self._hints_for(each, hinted, gone)}
                for each in itertools.chain([answer, *rivals], answers)
            )
            shown = list(itertools.islice(choices, _ANSWERS_SHOWN))
            pairing = Pairing(self.listed, self.model, (None, None))
            tie = pairing.refusal(shown, "which module is which of the model's layers")
            if (another := next(choices, None)) is not None:
                tie.more_answers = itertools.chain([another], choices)
                tie.explain("There are more answers than these.")
            tie.explain(_HOW_TO_SETTLE)
            raise tie
        named = _by_name(self.modules, self.places, self.model)
        evidence = {place: "same name" for place in named if named[place] is answer.get(place)}
        evidence |= dict.fromkeys(hinted, "hinted")
        listed = (place for place in self.places if place in answer)
        return {place: (answer[place], evidence.get(place, "shapes and order")) for place in listed}


def _fitting(answer: Mapping[Place, Module]) -> int:
    return sum(len(p.shapes.items() & _shapes(module).items()) for p, module in answer.items())
