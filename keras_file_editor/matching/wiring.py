"""What the graphs in a config say about layers: their order, their neighbours, their inputs."""

from __future__ import annotations

from collections.abc import Iterable

from ..model.automatic_names import is_automatic
from ..model.checkpoint import Node
from ..model.graph import Component, Graph, name_in_graph
from ..model.live import live
from ..model.placement import placed_layers

# The order of their inputs does not change their result.
_SYMMETRIC = {"Add", "Multiply", "Average", "Maximum", "Minimum"}
# They lay several things side by side on one axis, so a change of size shifts what is on it.
PACKING = {"Flatten", "Reshape", "Concatenate", "Bidirectional"}
_NEW_FEATURES = ("Dense", "Conv", "LSTM", "GRU", "RNN", "Embedding", "Attention")
_MOST_ROUTES = 16

Edge = tuple[str, tuple[str, ...], str]  # (from, the weightless layers and slots passed, to)


class _ModelGraph:
    def __init__(self, graph: Graph) -> None:
        self.entries = {name_in_graph(layer): layer for layer in graph.layers}
        self.feeders = {n: self.known(graph.producers(each)) for n, each in self.entries.items()}
        self.inputs = [] if graph.is_sequential else self.known(v.layer for v in graph.input_values)
        self.outputs = self.known(value.layer for value in graph.output_values)

    def known(self, layers: Iterable[Component]) -> list[str]:
        return [name for name in map(name_in_graph, layers) if name in self.entries]

    def flow(self) -> list[str]:
        """Branch by branch. Keras goes by depth, which an insertion anywhere can reshuffle."""
        done: dict[str, None] = {}
        seen, pending = set(), [(name, False) for name in reversed(self.outputs)]
        while pending:
            name, is_fed = pending.pop()
            if is_fed:
                done[name] = None
            elif name not in seen:
                seen.add(name)
                pending += [(name, True), *((f, False) for f in reversed(self.feeders[name]))]
        return list(done)


class Graphs:
    """The graphs of all the models in a config, by the paths that their layers have now.

    Attributes:
        flow: Each layer's place in its model's branch-by-branch order.
        inputs: Which of its model's inputs feed each layer, where there are several.
        edges: Which layer with weights feeds which, and through what.
        packed: The layers whose input comes from a Flatten or the like.
        known: The layers that the graphs cover.
    """

    def __init__(self, model: Component | None, root: Node) -> None:
        self.flow: dict[str, int] = {}
        self.inputs: dict[str, frozenset[str]] = {}
        self.edges: set[Edge] = set()
        self.packed: set[str] = set()
        self.known: set[str] = set()
        self.has_branches = False
        nodes = dict(root.walk())
        now = {n.layer.config_path: p for p, n in nodes.items() if n.layer and n.layer.config_path}
        placed = placed_layers(model)
        is_model = bool(live(root).links)
        self._paths = {e: p if is_model else now.get(p) for p, (e, _, _) in placed.items()}
        self._weighted = {p for p in self._paths.values() if p in nodes and nodes[p].holds_data()}
        for path, (entry, _, _) in placed.items():
            if entry.graph:
                self._add(_ModelGraph(entry.graph), self._paths[entry] or path)

    def _add(self, graph: _ModelGraph, model_path: str) -> None:
        chosen = all(not is_automatic(name, "InputLayer") for name in graph.inputs)
        labels = {name: f"<{name}>" if chosen else f"#{i}" for i, name in enumerate(graph.inputs)}
        self.has_branches |= any(len(set(f)) > 1 for f in (*graph.feeders.values(), graph.outputs))
        sources: dict[str, frozenset[str]] = {}
        routes: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        packs: dict[str, bool] = {}
        for rank, name in enumerate(graph.flow()):
            entry, feeders = graph.entries[name], [f for f in graph.feeders[name] if f in sources]
            kind, path = entry.class_name, self._paths.get(entry)
            own = {labels[name]} if name in labels else set()
            sources[name] = frozenset(own.union(*(sources[feeder] for feeder in feeders)))
            has_slots = len(feeders) > 1 and kind not in _SYMMETRIC
            arriving = [
                (start, (*passed, str(slot)) if has_slots else passed)
                for slot, feeder in enumerate(feeders)
                for start, passed in routes[feeder]
            ]
            is_packed = any(packs[f] for f in feeders) if feeders else model_path in self.packed
            packs[name] = kind in PACKING or (
                is_packed and not any(k in kind for k in _NEW_FEATURES)
            )
            if path in self._weighted:
                self.edges.update((start, passed, path) for start, passed in arriving)
                routes[name] = [(path, ())]
            else:
                routes[name] = [(start, (*passed[-8:], kind)) for start, passed in arriving]
                routes[name] = routes[name][:_MOST_ROUTES] + [(label, ()) for label in own]
            if path:
                self.flow[path] = rank
                self.known.add(path)
                self.packed.update([path] if is_packed else [])
                self.inputs.update({path: sources[name]} if len(labels) > 1 else {})
        for slot, name in enumerate(graph.outputs):
            self.edges.update(
                (start, passed, f"#out {slot}") for start, passed in routes.get(name, ())
            )

    def input_first(self) -> dict[str, int]:
        """The flow order, with the layers behind the first input ahead of the others."""
        fed = {path: sorted(self.inputs.get(path, ())) for path in self.flow}
        ordered = sorted(self.flow, key=lambda p: (len(fed[p]), fed[p], self.flow[p]))
        return {path: rank for rank, path in enumerate(ordered)}

    def edges_kept(self, other: Graphs, moves: dict[str, str]) -> int:
        """How many of the edges `other` has too, after `moves`. Inputs and outputs stay put."""

        def moved(end: str) -> str | None:
            return moves.get(end) if end in self._weighted else end

        return sum((moved(a), passed, moved(b)) in other.edges for a, passed, b in self.edges)
