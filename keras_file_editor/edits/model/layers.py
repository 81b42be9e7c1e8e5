"""`remove_layer` and `insert_layer`."""

from __future__ import annotations

from collections.abc import Callable

from ...base import text
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.automatic_names import is_automatic
from ...model.graph import Component, Graph, Value, find_all, name_in_graph
from ...model.mask_rules import makes_a_mask
from ...runtime.shapes import Spec
from . import casting, finding
from .finding import Found
from .outcome import CHANGED, SAME, Outcome


def _does_nothing(layer: Component) -> bool:
    """Whether it gives its input unchanged outside training."""
    if layer.graph:
        return all(each.class_name == "InputLayer" or _does_nothing(each) for each in layer.layers)
    if any(call.kwargs.get("training") for call in layer.calls):
        return False
    if layer.class_name == "Activation":
        return layer.settings.get("activation") in ("linear", None)
    return layer_facts.of(layer.innermost.class_name).outside_training is not None


def _used_values(graph: Graph) -> set[Value]:
    used = (value for each in graph.layers for call in each.calls for value in call.inputs)
    return {*used, *graph.output_values}


def _require_one_input(found: Found) -> None:
    if found.layer.class_name == "InputLayer":
        raise KerasFileError(f"{found.name!r} is an input. To keep only a part, use `extract`.")
    for call in found.layer.calls:
        tensors = [*find_all(Value, call.args)]
        others = [key for key, v in call.kwargs.items() if any(find_all(Value, v))]
        if len(tensors) != 1 or any(not key.endswith("mask") for key in others):
            raise KerasFileError(
                f"{found.name!r} has {len(call.inputs)} inputs, so nothing says which one would "
                "take its place. To keep only a part of the model, use `extract`."
            )


def _require_removable(graph: Graph, chosen: list[Found]) -> None:
    with_several_outputs = {value.layer for value in _used_values(graph) if value.output_number}
    keywords = (
        item for each in graph.layers for call in each.calls for item in call.kwargs.items()
    )
    passes_masks = any(find_all(Value, [value for key, value in keywords if key.endswith("mask")]))
    for found in chosen:
        _require_one_input(found)
        if found.layer in with_several_outputs:
            raise KerasFileError(
                f"{found.name!r} has several outputs, and only one input for them."
            )
        if passes_masks and any(map(makes_a_mask, found.layer.walk())):
            raise KerasFileError(
                f"{found.name!r} makes a mask, and the config passes masks to later layers as "
                "arguments. Those would keep it, so the layer cannot be taken out exactly."
            )


def _remove(chosen: list[Found]) -> None:
    """Remove layers of one graph. A nested model that would be left empty is removed itself."""
    first, layers = chosen[0], {found.layer for found in chosen}
    graph, holder = first.graph, first.around[-1]
    if all(layer in layers or layer.class_name == "InputLayer" for layer in graph.layers):
        if len(first.around) == 1:
            raise KerasFileError(f"{chosen[-1].name!r} is the last layer that the model has.")
        _remove([Found(holder, first.around[:-1])])
        return
    graph.remove(*layers)
    graph.drop_unused_calls()  # What only made a removed layer's mask goes with it.
    if any(value in graph.input_values for value in graph.output_values):
        raise KerasFileError(
            f"without {chosen[-1].name!r}, an output of {holder.name!r} would be one of its "
            "inputs, which Keras does not allow."
        )


def _by_graph(chosen: list[Found]) -> dict[Graph, list[Found]]:
    """Inner graphs come first, since emptying one removes it from the graph around it."""
    groups: dict[Graph, list[Found]] = {}
    for found in sorted(chosen, key=lambda found: -len(found.around)):
        groups.setdefault(found.graph, []).append(found)
    return groups


def remove_layer(
    model: Component, pattern: str, find_specs: Callable[[], dict[Value, Spec]]
) -> Outcome:
    """`find_specs` works out the dtype of each tensor of the model as it then is."""
    chosen = finding.matching(model, pattern)
    layers = {found.layer for found in chosen}
    outermost = [found for found in chosen if layers.isdisjoint(found.around)]
    # A glob may happen to match an input, or a layer that a wrapper shares with the graph.
    removable = [found for found in outermost if found.layer.calls] or outermost
    idle = {f.layer for f in removable if _does_nothing(f.layer) and not f.is_forced_to_train}
    for graph, group in _by_graph(removable).items():
        _require_removable(graph, group)
    casts = casting.keep_needed_casts(model, idle, find_specs)
    for group in _by_graph([found for found in removable if found.layer not in casts]).values():
        _remove(group)
    effect = SAME if len(idle) == len(removable) else CHANGED
    if casts:
        names = text.some_of([repr(layer.name) for layer in casts])
        effect += f". A cast that a removed layer also made stays, as {names}"
    return Outcome(effect, changed=set(casts))


def insert_layer(model: Component, layer: Component, after: str) -> Outcome:
    """`layer` owns its weights if it was built. If not, it gets them from its initializers."""
    found = finding.only_match(model, after)
    graph = found.graph
    values = [value for value in _used_values(graph) if value.layer is found.layer]
    values.sort(key=lambda value: value.call_number)
    if any(value.output_number for value in values):
        raise KerasFileError(f"{found.name!r} has several outputs, so the place is not clear.")
    if not values:
        raise KerasFileError(f"nothing uses the output of {found.name!r}.")
    name, taken = name_in_graph(layer), set(map(name_in_graph, graph.layers))
    if name in taken and not is_automatic(name, layer.class_name):
        raise KerasFileError(
            f"there is a layer named {name!r} already. Give the new one another name."
        )
    layer.rename(finding.free_name(name, taken))
    graph.insert(layer, values)
    is_same = _does_nothing(layer) and not found.is_forced_to_train
    new = set() if layer.owns_data else set(layer.walk())
    return Outcome(SAME if is_same else CHANGED, changed=set(layer.walk()), new=new)
