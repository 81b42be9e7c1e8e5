"""Finding the layers that a user names, at any depth of nested models."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator
from typing import NamedTuple

from ...base import names
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.addressing import suggest
from ...model.graph import Component, Graph, find_all, name_in_graph
from ...model.owners import sharing_key
from ...model.placement import placed_layers


class Found(NamedTuple):
    """A layer, and the models and wrappers around it, from the whole model inwards."""

    layer: Component
    around: tuple[Component, ...]

    @property
    def name(self) -> str:
        return name_in_graph(self.layer)

    @property
    def full_name(self) -> str:
        """Such as `backbone/stem`, without the name of the whole model."""
        return "/".join(map(name_in_graph, (*self.around[1:], self.layer)))

    @property
    def graph(self) -> Graph:
        """The graph that it is a layer of. Raises for a layer that a wrapper applies."""
        holder = self.around[-1]
        if holder.graph is None:
            raise KerasFileError(
                f"{self.name!r} is applied by the {holder.class_name} {holder.name!r}, so it has "
                f"no tensors of its own in the graph. Name {holder.name!r}."
            )
        return holder.graph

    @property
    def is_forced_to_train(self) -> bool:
        """Whether it, or a model around it, is called with `training=True`."""
        calls = (call for layer in (*self.around, self.layer) for call in layer.calls)
        return any(call.kwargs.get("training") for call in calls)


def held_layers(layer: Component) -> list[Component]:
    """A model's layers, or those that a built-in wrapper applies."""
    if layer.graph:
        return layer.layers
    facts = layer_facts.of(layer.class_name)
    keys = [facts.wraps, *facts.directions] if facts.wraps else []
    return list(find_all(Component, [layer.settings.get(key) for key in keys]))


def all_layers(model: Component, around: tuple[Component, ...] = ()) -> Iterator[Found]:
    for layer in held_layers(model):
        yield Found(layer, (*around, model))
        yield from all_layers(layer, (*around, model))


def _not_found(word: str, everything: list[Found]) -> KerasFileError:
    for found in everything:
        if not held_layers(found.layer) and word in (each.name for each in found.layer.walk()):
            return KerasFileError(
                f"{word!r} lies inside the custom layer {found.name!r}. Only that layer's code "
                "says how it is used there, so it cannot be edited in the file."
            )
    advice = suggest(word, (found.name for found in everything), "summary(weightless=True)")
    return KerasFileError(f"no layer's name matches {word!r}. {advice}", path=word)


def matching(model: Component, pattern: str) -> list[Found]:
    """The layers with this name, full name or stored path. Failing that, `pattern` is a glob."""
    if not isinstance(pattern, str):
        raise KerasFileError(f"Expected a layer's name as a string. Received: {pattern!r}")
    everything = list(all_layers(model))
    paths = {placed.layer: path for path, placed in placed_layers(model).items()}

    def words(found: Found) -> tuple[str, ...]:
        return found.name, found.full_name, paths.get(found.layer, "")

    chosen = [found for found in everything if pattern and pattern in words(found)]
    if not chosen:
        # A `*` also matches a slash, so a glob is held against a full name only if it has one.
        count = 3 if "/" in pattern else 1
        chosen = [
            found
            for found in everything
            if any(word and fnmatch.fnmatchcase(word, pattern) for word in words(found)[:count])
        ]
    if not chosen:
        raise _not_found(pattern, everything)
    # A layer that a wrapper shares with the graph is in the config twice, and is one layer.
    shared, layers = {sharing_key(f.layer) for f in chosen} - {None}, {f.layer for f in chosen}
    return [f for f in everything if f.layer in layers or sharing_key(f.layer) in shared]


def only_match(model: Component, word: str) -> Found:
    found = matching(model, word)
    found = [each for each in found if each.around[-1].graph] or found
    if len(found) > 1:
        exact = [each for each in found if each.full_name == word]
        if len(exact) == 1:
            return exact[0]
        listed = ", ".join(repr(each.full_name) for each in found[:10])
        raise KerasFileError(f"{word!r} fits several layers: {listed}. Name one of them.")
    return found[0]


def free_name(wanted: str, *taken: set[str]) -> str:
    """`dense` if it is free, and otherwise `dense_1`, `dense_2` and so on."""
    stem, count = names.split_counter(wanted)
    while any(wanted in each for each in taken):
        count += 1
        wanted = names.numbered(stem, count)
    return wanted
