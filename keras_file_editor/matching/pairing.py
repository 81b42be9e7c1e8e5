"""From all the evidence to one pairing of saved layers with the model's, or a refusal."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base import names
from ..base.errors import KerasFileError, RepairError
from ..model import addressing
from ..model.checkpoint import Checkpoint, chosen_name
from ..model.graph import Component
from ..model.live import LiveModel
from . import layer_weights
from .answers import Answer, Pair
from .matcher import Matcher
from .parts import ByOrder, Part, parts_of
from .wiring import Graphs

Hints = Mapping[str, str | None]  # None: the saved layer has no place in the model.
_MOST_SHOWN = 8
_MOST_ROUNDS = 4


class Match(NamedTuple):
    """A saved object and the model's, with the weights that pair by key."""

    source: str
    target: str
    keys: layer_weights.KeyPairs
    reason: str
    roles: dict[str, str | None] = {}  # What the saved weights are, by key.


def _moves(pairs: tuple[Pair, ...]) -> dict[str, str]:
    return {
        p.saved.path: p.wanted.path for p in pairs if not p.saved.members and not p.wanted.members
    }


class Pairing:
    def __init__(
        self,
        saved: Checkpoint,
        model: LiveModel,
        model_config: Callable[[], Component | None],
        by_order: ByOrder = None,
    ) -> None:
        self.by_order = by_order
        self.stored_paths: Mapping[str, str] = {}  # What hints are to call the saved paths.
        self.saved, self.model, self._model_config = saved, model, model_config
        self.saved_graphs = Graphs(saved.architecture, saved.root)

    @functools.cached_property
    def model_graphs(self) -> Graphs:
        return Graphs(self._model_config(), self.model.root)

    def depends_on_graph(self) -> bool:
        """Whether unnamed look-alikes sit in branches, where Keras's order is not to be trusted."""
        unnamed = Counter(
            (names.split(path)[0], *(w.tensor.shape for w in node.all_weights().values()))
            for path, node in self.saved.root.walk()
            if path in self.saved_graphs.known and node.holds_data() and not chosen_name(path, node)
        )
        has_twins = any(count > 1 for count in unnamed.values())
        return has_twins and self.saved_graphs.has_branches and self.model_graphs.has_branches

    @staticmethod
    def _find(side: Checkpoint, word: str) -> str:
        return word if side.root.get(str(word)) else addressing.find_object(side, word)

    def _resolve(self, hints: Hints) -> tuple[Hints, dict[str, dict[str, str]]]:
        """(paired objects, paired keys by saved object)"""
        objects: dict[str, str | None] = {}
        keys: dict[str, dict[str, str]] = {}
        weights = self.saved.root.all_weights() if hints else {}
        for source, target in hints.items():
            if target is None:
                source = self._find(self.saved, source)
            elif source in weights:
                (source, key), (owner, other) = names.split(source), names.split(str(target))
                target = addressing.find_object(self.model, f"/{owner}")
                keys.setdefault(source, {})[key] = addressing.find_weight(self.model, target, other)
            else:
                source, target = self._find(self.saved, source), self._find(self.model, target)
            if objects.setdefault(source, target) != target:
                raise KerasFileError(f"The hints send {source!r} to two places.")
        if twice := [
            path for path, count in Counter(objects.values()).items() if path and count > 1
        ]:
            raise KerasFileError(f"The hints send two saved layers to {twice[0]!r}.")
        return objects, keys

    def _attempt(self, hints: Hints, order: str) -> Answer:
        graphs = (self.saved_graphs, self.model_graphs) if order != "stored" else None
        ranks = (
            [g.flow if order == "flow" else g.input_first() for g in graphs] if graphs else [{}, {}]
        )
        roots = parts_of(self.saved, ranks[0]), parts_of(self.model, ranks[1], self.by_order)
        index = [{path: p for p in reversed([*root.walk()]) for path in p.paths} for root in roots]
        for side, paths, parts in (
            (self.saved, hints, index[0]),
            (self.model, hints.values(), index[1]),
        ):
            if empty := [path for path in paths if path is not None and path not in parts]:
                raise KerasFileError(f"the hint's {empty[0]!r} holds no weights.", file=side.label)
        inputs: dict[Part, frozenset[str]] = {}
        if self.saved_graphs.inputs:
            labels = [
                set().union(*g.inputs.values()) for g in (self.saved_graphs, self.model_graphs)
            ]
            are_named = all(label.startswith("<") for label in labels[0])
            for graph, parts in zip((self.saved_graphs, self.model_graphs), index):
                if labels[0] == labels[1] and (are_named or order == "input"):
                    fed = (
                        (p, graph.inputs[path]) for path, p in parts.items() if path in graph.inputs
                    )
                    inputs |= {inner: sources for part, sources in fed for inner in part.walk()}
        return Matcher(
            *roots,
            {index[0][s]: None if t is None else index[1][t] for s, t in hints.items()},
            inputs,
        ).answer()

    def _best(self, hints: Hints) -> Answer:
        """Under Keras's order and the graph's. The winner loses in neither weights nor edges."""
        answers = [self._attempt(hints, "stored")]
        if self.saved_graphs.has_branches and self.model_graphs.has_branches:
            orders = ["flow", "input"] if self.saved_graphs.inputs else ["flow"]
            answers += [self._attempt(hints, order) for order in orders]

        def merit(answer: Answer) -> tuple[int, int]:
            moves = {pair.saved.path: pair.wanted.path for pair in answer.pairs}
            return answer.score, self.saved_graphs.edges_kept(self.model_graphs, moves)

        if len(answers) == 1:
            return answers[0]
        best = max(answers, key=lambda answer: (merit(answer), answer.rival is not None))
        for other in answers:
            beaten = merit(other) != merit(best) and merit(other)[1] <= merit(best)[1]
            if best.rival is None and not beaten and _moves(other.pairs) != _moves(best.pairs):
                return best._replace(rival=other.pairs)
        return best

    def matches(self, hints: Hints) -> list[Match]:
        objects, keys = self._resolve(hints)
        answer = self._best(objects)
        if answer.rival is not None:
            raise self._tie(hints, objects, _moves(answer.pairs), _moves(answer.rival))
        found = []
        for saved, wanted, reason in answer.pairs:
            wrappers = zip(saved.paths[:-1], wanted.paths[:-1])
            found += [Match(source, target, [], reason) for source, target in wrappers]
            source, target = saved.paths[-1], wanted.paths[-1]
            if saved.members:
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

    def _tie(self, given: Hints, objects: Hints, *answers: dict[str, str]) -> RepairError:
        choices = [
            {**given, **self._hints_for(objects, *pair)} for pair in (answers, answers[::-1])
        ]
        return self.refusal(choices, "which saved layer is which of the model's")

    def _hints_for(self, given: Hints, wanted: dict[str, str], rival: dict[str, str]) -> Hints:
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
        every = (part.path for part in parts_of(self.saved, {}).walk() if not part.members)
        return against(dict.fromkeys(every, "?"))

    def refusal(self, answers: Sequence[Hints], question: str) -> RepairError:
        lines = [f"the repair is ambiguous. Nothing says {question}."]
        choices = [{self.stored_paths.get(s, s): t for s, t in hints.items()} for hints in answers]
        for number, (hints, choice) in enumerate(zip(answers, choices), 1):
            shown = [
                (
                    f"{stored}{self._name_at(source, self.saved)} -> "
                    f"{target or 'nothing'}{self._name_at(target, self.model)}"
                )
                for stored, (source, target) in zip(choice, hints.items())
            ]
            more = [f"... and {len(shown) - _MOST_SHOWN} more"] if shown[_MOST_SHOWN:] else []
            lines += [f"Answer {number}:", *(f"  {line}" for line in shown[:_MOST_SHOWN] + more)]
            lines.append(f"  To choose it, pass hints={choice!r}")
        return RepairError(
            "\n".join(map(names.printable, lines)), hints=choices, file=self.saved.label
        )

    @staticmethod
    def _name_at(path: str | None, side: Checkpoint) -> str:
        node = side.root.get(path) if path else None
        return f" ({node.name})" if node and node.name else ""
