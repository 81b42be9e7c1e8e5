"""From all the evidence to one pairing of saved layers with the model's, or a refusal."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..analysis.dataflow import Dataflow, pair_inputs
from ..analysis.dataflow_builder import DataflowBuilder
from ..base import names
from ..base.advice import joined
from ..base.errors import KerasFileError, RepairError
from ..edits.steps import allow_argument
from ..model.checkpoint import Checkpoint, Document
from ..model.graph import Component
from ..model.live import LiveModel
from ..model.provenance import Layout
from ..model.training_state import without_state
from . import fusion, layer_weights, routes
from .answers import Answer, Pair
from .creation_order import CreationOrder, crosses_a_list, pair_by_creation
from .evidence import Evidence
from .hints import HintPaths, Hints, as_argument, as_text, paths_of, with_paths
from .layer_inputs import feeding_inputs
from .look_alikes import LookAlikes, look_alikes
from .matcher import Matcher
from .named_pairs import NamedPairs
from .parts import Part, SublayerOrder, by_path, parts_of
from .wiring import pair_by_wiring

Pairs = Mapping[str, str | None]  # Hints for whole objects.
Evident = dict[Part, tuple[Part, Evidence]]  # {saved part: (the model's, why)}
_MOST_SHOWN = 8
_MOST_ROUNDS = 4


class Match(NamedTuple):
    """A saved object and the model's, with the weights that pair by key."""

    source: str
    target: str
    keys: layer_weights.KeyPairs
    reason: Evidence
    roles: dict[str, str | None] = {}  # What the saved weights are, by key.


def _with_evidence(reason: Evidence, pairs: Mapping[Part, Part]) -> Evident:
    return {saved: (wanted, reason) for saved, wanted in pairs.items()}


def _own(part: Part, path: str) -> Part:
    """The part that holds the object's own weights."""
    return next((member for member in part.members if member.path == path), part)


def _has_all(answer: Answer, pairs: Mapping[Part, Part]) -> bool:
    return pairs.items() <= {(pair.saved, pair.wanted) for pair in answer.pairs}


def _lacks_only_an_order(answer: Answer) -> bool:
    """Whether the answer and its rival use the same layers, and differ only in which goes with
    which.
    """
    first, second = _moves(answer.pairs), _moves(answer.rival or ())
    return first.keys() == second.keys() and {*first.values()} == {*second.values()}


def _overrules_attributes(answer: Answer, created: Mapping[Part, Part]) -> bool:
    """Whether the pairs by creation order would move a layer out of an attribute that the answer
    paired by name.
    """
    holders = {p.saved: p.wanted for p in answer.pairs if p.reason is Evidence.ATTRIBUTE_NAME}
    return any(
        holders[part] not in (wanted, *wanted.above())
        for saved, wanted in created.items()
        for part in (saved, *saved.above())
        if part in holders
    )


def _better_answer(
    by_position: Answer, by_creation: Answer, created: Mapping[Part, Part], may_settle: bool
) -> Answer:
    """Choose between the answer by position and the answer by creation order.

    The one that keeps more weights wins. If they keep equally many and differ, that is a tie,
    unless position left only the order open and `may_settle` lets creation order decide it.
    """
    kept = [answer.score // layer_weights.KEPT for answer in (by_position, by_creation)]
    if kept[0] > kept[1]:
        return by_position
    if not _overrules_attributes(by_position, created):
        is_open = may_settle and _lacks_only_an_order(by_position)
        if kept[0] < kept[1] or (is_open and not crosses_a_list(created.items())):
            return by_creation
    if _moves(by_position.pairs) == _moves(by_creation.pairs):
        return by_position
    # The author may only have reordered some lines.
    return by_position._replace(rival=by_creation.pairs)


def _moves(pairs: tuple[Pair, ...]) -> dict[str, str]:
    """{saved path: model path} for the paired layers that have weights of their own."""
    return {
        p.saved.path: p.wanted.path for p in pairs if not p.saved.members and not p.wanted.members
    }


class TieError(RepairError):
    """
    Attributes:
        is_about_creation: Whether the order of creation is what speaks for one answer.
        given: The hints that the user has given already.
        look_alikes: The layers to pair, if there are more answers than `hints` lists.
        more_answers: Gives the answers that `hints` leaves out, where they can be listed.
    """

    is_about_creation = False
    given: Hints = {}
    look_alikes: Sequence[LookAlikes] = ()
    more_answers: Iterable[Hints] = ()

    def every_answer(self) -> Iterator[Hints]:
        return itertools.chain(self.hints, self.more_answers)

    def explain(self, line: str) -> None:
        """End the message with one more line."""
        self.reason = joined("\n", [self.reason, line])
        self.args = (f"{self.file}: {self.reason}",)


def _lines_on_other_answers(groups: Sequence[LookAlikes]) -> list[str]:
    def listed(layers: Mapping[str, str | None]) -> str:
        shown = [f"{path} ({name})" if name else path for path, name in layers.items()]
        more = f" and {len(shown) - _MOST_SHOWN} more" if shown[_MOST_SHOWN:] else ""
        return names.printable(", ".join(shown[:_MOST_SHOWN]) + more)

    if not groups:
        return []
    lines = ["There are other answers too, because these layers have the same shapes:"]
    for group in groups:
        lines += [
            f"  In the file: {listed(group.saved)}",
            f"  In the model: {listed(group.wanted)}",
        ]
    example = {[*groups[0].saved][-1]: next(iter(groups[0].wanted))}
    return [*lines, "  Pair them with a hint for each pair, such as " + as_argument(example)]


class Pairing:
    """Pairs a file's layers with a model's.

    Attributes:
        stored_paths: What hints are to call the saved paths.
        by_stored_names: {saved path: model path} that an old file's names of weights settle.
        fill: What a resize adds, in place of the model's own values.
        hinted: What the hints of the latest `matches` settle.

    Args:
        configs: (the file's, the model's). None where there is none to trust.
        sublayer_order: For a file whose layers are known only by position, how to list the
            model's sublayers to match it: `"key"` before Keras 3, and `"insertion"` since.
    """

    def __init__(
        self,
        saved: Checkpoint,
        model: LiveModel,
        configs: tuple[Document | None, Document | None],
        sublayer_order: SublayerOrder = None,
    ) -> None:
        self.saved, self.model, self._configs = saved, model, configs
        self.stored_paths: Mapping[str, str] = {}
        self.by_stored_names: Mapping[str, str] = {}
        self.fill: float | None = None
        self.hinted = routes.Hinted()
        self._sublayer_order = sublayer_order
        self._is_creation_in_doubt = False

    @property
    def architectures(self) -> list[Component | None]:
        return [config.model if config else None for config in self._configs]

    @functools.cached_property
    def builders(self) -> list[DataflowBuilder | None]:
        return [
            DataflowBuilder(side, config, self.model.custom_classes) if config else None
            for side, config in zip((self.saved, self.model), self.architectures)
        ]

    @functools.cached_property
    def flows(self) -> list[Dataflow | None]:
        """What the file and the model compute, where their configs say."""
        return [
            builder.build(config) if builder and config else None
            for builder, config in zip(self.builders, self.architectures)
        ]

    @property
    def both_flows(self) -> tuple[Dataflow, Dataflow] | None:
        saved, wanted = self.flows
        return (saved, wanted) if saved and wanted else None

    @functools.cached_property
    def _trees(self) -> tuple[Part, Part]:
        """The parts of the file and of the model.

        Where both have a graph, layers are ordered branch by branch. Keras's own order is by depth,
        which one inserted layer can shuffle.
        """
        ranks: list[dict[str, int]] = [{}, {}]
        for side, flow in zip(ranks, self.both_flows or ()):
            for op in flow.ops:
                for path in names.ancestors(op.path or "") if op.has_weights else ():
                    side.setdefault(path, op.number)
        return parts_of(self.saved, ranks[0]), parts_of(self.model, ranks[1], self._sublayer_order)

    @functools.cached_property
    def _parts(self) -> list[dict[str, Part]]:
        return [by_path(tree) for tree in self._trees]

    @functools.cached_property
    def _inputs(self) -> dict[Part, frozenset[str]]:
        """For each part, the model inputs that feed it.

        A layer of the image branch then cannot pair with one of the text branch. Empty unless it is
        certain which input is which.
        """
        pairs, is_certain = pair_inputs(*self.both_flows) if self.both_flows else ({}, False)
        if not self.both_flows or not is_certain or len(pairs) < 2:
            return {}
        labels = {op: str(number) for number, pair in enumerate(pairs.items()) for op in pair}
        return {
            inner: fed
            for flow, parts in zip(self.both_flows, self._parts)
            for path, fed in feeding_inputs(flow, labels).items()
            if path in parts
            for inner in parts[path].walk()
        }

    def _as_parts(self, hints: Pairs) -> dict[Part, Part | None]:
        """The hinted paths as parts.

        A part that is paired with None takes no part in the search.
        """
        saved, wanted = self._parts
        for side, paths, parts in (self.saved, hints, saved), (self.model, hints.values(), wanted):
            if empty := [path for path in paths if path is not None and path not in parts]:
                raise KerasFileError(f"the hint's {empty[0]!r} holds no weights.", file=side.label)
        found = {saved[s]: None if t is None else wanted[t] for s, t in hints.items()}
        alone = [_own(wanted[path], path) for path in self.hinted.reserved if path in wanted]
        if self.saved.provenance.layout is Layout.EXPORT:
            # The shapes in an export, such as a .tflite, do not show what a weight is for. So its
            # layers are not paired by shape.
            alone += [part for part in self._trees[0].walk() if not part.members]
        return {**dict.fromkeys(alone), **found}

    def _by_stored_names(self, hinted: Mapping[Part, Part | None]) -> Evident:
        """Those of the pairs that neither a hint nor a layer's own name has spoken for."""
        saved, wanted = self._parts
        known = NamedPairs(*self._trees, hinted) if self.by_stored_names else None
        pairs = {}
        for source, target in self.by_stored_names.items():
            first, second = saved.get(source), wanted.get(target)
            if known and first and second and not {first, second} & known.settled:
                pairs[first] = second
        return _with_evidence(Evidence.STORED_NAME, pairs)

    def _by_wiring(self, hinted: Mapping[Part, Part | None]) -> list[Evident]:
        """One answer, or two that tie. Each includes what the stored names settle."""
        stored = self._by_stored_names(hinted)
        if not self.both_flows:
            return [stored]
        known = NamedPairs(*self._trees, hinted, stored)
        answers = pair_by_wiring(self.both_flows, self._trees, known)
        return [_with_evidence(Evidence.WIRING, answer) | stored for answer in answers]

    def _by_creation(self, hinted: Mapping[Part, Part | None], evident: Evident) -> CreationOrder:
        known = NamedPairs(*self._trees, hinted, evident)
        return pair_by_creation(self._trees, (self.saved.root, self.model.root), known)

    def _search(self, hinted: Mapping[Part, Part | None], evident: Evident) -> Answer:
        return Matcher(
            *self._trees, NamedPairs(*self._trees, hinted, evident), self._inputs
        ).answer()

    def agrees_with(self, moves: Mapping[str, str]) -> bool:
        """Whether the graph and the order of creation have nothing against these pairs."""
        evident, *rivals = self._by_wiring({})
        pairs = {saved: wanted for saved, (wanted, _) in evident.items()}
        pairs |= self._by_creation({}, evident).certain
        return not rivals and all(moves.get(a.path) == b.path for a, b in pairs.items())

    def _best(self, hints: Pairs) -> Answer:
        """The best answer, from the strongest evidence to the weakest.

        Hints and names come first, then the graph, and last the layers' positions and their order
        of creation, which are weighed against each other.
        """
        hinted = self._as_parts(hints)
        evident, *rivals = self._by_wiring(hinted)
        answer = self._search(hinted, evident)
        if rivals:
            return answer._replace(rival=self._search(hinted, rivals[0]).pairs)
        created = self._by_creation(hinted, evident)

        def with_pairs(pairs: Mapping[Part, Part]) -> Answer:
            return self._search(hinted, evident | _with_evidence(Evidence.CREATION_ORDER, pairs))

        best = answer
        if created.certain and (answer.rival is not None or not _has_all(answer, created.certain)):
            # A legacy file lists every layer, so an order is open only where that list is in doubt.
            may_settle = self._sublayer_order is None
            best = _better_answer(answer, with_pairs(created.certain), created.certain, may_settle)
        # Without the file's graph, its order is Keras's order by depth, which breaks no tie.
        has_branches = self.flows[1] is not None and self.flows[1].has_branches
        for pairs in created.answers if has_branches and not self.both_flows else ():
            if best.rival is None and not _has_all(best, pairs):
                other = with_pairs(pairs)
                best = best._replace(rival=other.pairs) if other.score >= best.score else best
        self._is_creation_in_doubt = best is not answer
        return best

    def matches(self, hints: Hints) -> list[Match]:
        """Which saved object is which of the model's, down to each weight.

        Raises `TieError` for a tie.
        """
        self.hinted = routes.resolve(hints, self.saved, self.model, self._parts)
        objects, keys, routed = self.hinted.objects, self.hinted.keys, self.hinted.routed
        answer = self._best(objects)
        if answer.rival is not None:
            is_about_creation = self._is_creation_in_doubt
            error = self._tie(hints, objects, answer)
            error.is_about_creation = is_about_creation
            raise error
        found = []
        for saved, wanted, reason in answer.pairs:
            wrappers = zip(saved.paths[:-1], wanted.paths[:-1])
            found += [Match(source, target, [], reason) for source, target in wrappers]
            source, target = saved.paths[-1], wanted.paths[-1]
            if saved.members or source in routed:
                found.append(Match(source, target, [], reason))
                continue
            first, *rivals = layer_weights.pair_weights(saved, wanted, keys.get(source, {}))
            if rivals:
                paths = (
                    {names.join(source, a): names.join(target, b) for a, b in p}
                    for p in (first, rivals[0])
                )
                raise self.refusal(
                    [{**hints, **each} for each in paths], f"what the weights of {source!r} are"
                )
            roles = layer_weights.possible_roles(saved, wanted) if saved.node.weights else []
            known = dict(zip(saved.node.weights, roles[0])) if len(roles) == 1 else {}
            found.append(Match(source, target, first, reason, known))
        return found

    def likely_fusions(
        self, moves: Iterable[tuple[str, str]], about: set[str] | None = None
    ) -> dict[HintPaths, HintPaths]:
        """Hints for layers that seem to have been split or fused, going by their shapes.

        `moves` are the layers that are paired. If `about` is given, the hints are returned only if
        they concern one of those saved layers.
        """
        roots = [without_state(side.root) for side in (self.saved, self.model)]
        homes: dict[str, str | None] = {names.split(a)[0]: names.split(b)[0] for a, b in moves}
        homes |= {path: None for path, target in self.hinted.objects.items() if target is None}
        found = {} if self.hinted.routes else fusion.likely_hints(roots[0], roots[1], homes)
        if about is not None and about.isdisjoint(p for side in found for p in paths_of(side)):
            return {}
        return fusion.with_stars({with_paths(s, self.stored_paths): t for s, t in found.items()})

    def _tie(self, given: Hints, objects: Pairs, answer: Answer) -> TieError:
        """The error for two equally good answers, with the hints that choose each."""
        answers = _moves(answer.pairs), _moves(answer.rival or ())
        in_doubt = {source for source, _ in answers[0].items() ^ answers[1].items()}
        if likely := self.likely_fusions(answers[0].items(), in_doubt):
            hints = {**given, **likely}
            message = "the repair is ambiguous. " + fusion.advice(hints)
            return TieError(message, hints=[hints], file=self.saved.label)
        choices = [
            {**given, **self._hints_for(objects, *pair)} for pair in (answers, answers[::-1])
        ]
        groups = [
            group._replace(saved={self.stored_paths.get(p, p): n for p, n in group.saved.items()})
            for group in look_alikes(answer, self._trees, objects)
        ]
        if math.prod(group.pairings for group in groups) <= len(choices):
            groups = []
        error = self.refusal(choices, "which saved layer is which of the model's", groups)
        error.given = {with_paths(side, self.stored_paths): to for side, to in given.items()}
        return error

    def _hints_for(self, given: Pairs, wanted: dict[str, str], rival: dict[str, str]) -> Pairs:
        """A short list of hints under which `wanted` is the only answer."""

        def against(other: Mapping[str, str | None]) -> dict[str, str | None]:
            sources = (s for s in {**wanted, **other} if s not in given)
            return {s: wanted.get(s) for s in sources if wanted.get(s) != other.get(s)}

        differing = [*against(rival).items()]
        # In a long run of look-alikes, order carries one hint at an end to all the others.
        tries = [differing[-1:], differing[:1]] if len(differing) > _MOST_SHOWN else []
        for hints in map(dict, [*tries, differing]):
            answer = self._best({**given, **hints})
            if answer.rival is None and _moves(answer.pairs) == wanted:
                return hints
        for _ in range(_MOST_ROUNDS):
            hints |= against(_moves(answer.pairs)) | against(_moves(answer.rival or answer.pairs))
            answer = self._best({**given, **hints})
            if answer.rival is None and _moves(answer.pairs) == wanted:
                return hints
        every = (part.path for part in self._trees[0].walk() if not part.members)
        return against(dict.fromkeys(every, "?"))

    def refusal(
        self, answers: Sequence[Hints], question: str, others: Sequence[LookAlikes] = ()
    ) -> TieError:
        """The error that lists the answers to a tie, each with the hints that choose it."""
        lines = [f"the repair is ambiguous. Nothing says {names.printable(question)}."]
        choices = [
            {with_paths(s, self.stored_paths): t for s, t in each.items()} for each in answers
        ]
        for number, (hints, choice) in enumerate(zip(answers, choices), 1):
            shown = [
                (
                    f"{as_text(stored)}{self._name_at(source, self.saved)} -> "
                    f"{as_text(target) or 'nothing'}{self._name_at(target, self.model)}"
                )
                for stored, (source, target) in zip(choice, hints.items())
            ]
            more = [f"... and {len(shown) - _MOST_SHOWN} more"] if shown[_MOST_SHOWN:] else []
            lines += [
                f"Answer {number}:",
                *(f"  {names.printable(line)}" for line in shown[:_MOST_SHOWN] + more),
            ]
            lines.append("  To choose it, pass " + as_argument(choice))
        lines += _lines_on_other_answers(others)
        if any(None in choice.values() for choice in choices):
            lines.append("A layer that goes to nothing also needs " + allow_argument(("drop",)))
        error = TieError(joined("\n", lines), hints=choices, file=self.saved.label)
        error.look_alikes = others
        return error

    @staticmethod
    def _name_at(path: HintPaths | None, side: Checkpoint) -> str:
        node = side.root.get(path) if path and isinstance(path, str) else None
        return f" ({node.name})" if node and node.name else ""
