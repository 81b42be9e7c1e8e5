"""`extract`: keeping the part of a model between some layers' outputs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...base import text
from ...base.errors import KerasFileError
from ...model.graph import Component, Dialect, Graph, Value, built_in, name_in_graph
from ...model.mask_rules import makes_a_mask
from ...runtime.shapes import Spec
from . import finding
from .finding import Found
from .inline import Inliner, can_be_inlined
from .outcome import Outcome
from .sequential import as_sequential_if_possible


class _Cut(NamedTuple):
    """A named layer. `call` picks one call of a shared layer, as `encoder:1` does."""

    found: Found
    call: int | None


def _find(model: Component, word: str) -> _Cut:
    numbered = re.fullmatch(r"(.+):(\d+)", word) if isinstance(word, str) else None
    is_a_name = any(found.name == word for found in finding.all_layers(model))
    name, call = (numbered[1], int(numbered[2])) if numbered and not is_a_name else (word, None)
    found = finding.only_match(model, name)
    for holder in found.around[1:]:
        if not can_be_inlined(holder):
            raise KerasFileError(
                f"{found.name!r} is applied by the {holder.class_name} {holder.name!r}, so the "
                f"model cannot be cut there. Name {holder.name!r}."
            )
    if found.layer.class_name == "InputLayer" and found.around[1:]:
        raise KerasFileError(
            f"{found.name!r} is the input of the nested model {found.around[-1].name!r}. Name the "
            "layer that feeds that model."
        )
    return _Cut(found, call)


def _value(cut: _Cut) -> Value:
    layer, name = cut.found.layer, name_in_graph(cut.found.layer)
    count = max(1, len(layer.calls))
    if (cut.call is None and count > 1) or (cut.call or 0) >= count:
        raise KerasFileError(
            f"{name!r} is called {count} times. Say which call, from '{name}:0' to "
            f"'{name}:{count - 1}'."
        )
    return Value(layer, cut.call or 0)


def _outputs(first: Value, specs: dict[Value, Spec]) -> list[Value]:
    """All that the call gives, as `layer.output` does. An LSTM may also give its states."""
    values = (Value(first.layer, first.call_number, number) for number in itertools.count(1))
    return [first, *itertools.takewhile(specs.__contains__, values)]


def _new_input(value: Value, spec: Spec | None) -> Value:
    """It takes the name of the layer whose output it stands for."""
    if not value.layer.calls:
        return value
    name = name_in_graph(value.layer)
    if spec is None or spec.shape is None:
        raise KerasFileError(
            f"the shape of the output of {name!r} is not known, so no input can take its place. "
            "Repair the file first, or give its custom classes in `custom_objects`."
        )
    return Value(built_in("InputLayer", name=name, batch_shape=spec.shape, dtype=spec.dtype))


def _cut_inputs(graph: Graph, values: list[Value], specs: dict[Value, Spec]) -> None:
    new = {value: _new_input(value, specs.get(value)) for value in values}
    old_inputs = graph.input_values
    graph.replace_values(lambda value: new.get(value, value))
    graph.layers += [value.layer for value in new.values() if value not in old_inputs]
    graph.inputs = [*new.values()] if len(new) > 1 else new[values[0]]
    used = {value for layer, n in graph.calls_in_order() for value in layer.calls[n].inputs}
    if needed := [value for value in old_inputs if value in used and value not in new]:
        raise KerasFileError(
            f"the outputs also depend on the input {needed[0].layer.name!r}, by a way that does "
            f"not "
            f"pass {', '.join(repr(name_in_graph(value.layer)) for value in values)}. Add that "
            "input, or a layer on that way, to `inputs`."
        )
    if idle := [value for value in new.values() if value not in used]:
        raise KerasFileError(f"no layer lies between {idle[0].layer.name!r} and the outputs.")


def _drop_unused_inputs(graph: Graph) -> None:
    used = graph.used_layers()
    kept = [value for value in graph.input_values if value.layer in used]
    if len(kept) == len(graph.input_values):
        return
    if isinstance(graph.inputs, dict) and all(isinstance(v, Value) for v in graph.inputs.values()):
        graph.inputs = {key: value for key, value in graph.inputs.items() if value in kept}
    else:
        graph.inputs = kept if kept[1:] else kept[0]


def _has_masks(model: Component) -> bool:
    return any(map(makes_a_mask, model.walk()))


def extract(
    model: Component,
    outputs: Sequence[str],
    inputs: Sequence[str],
    find_specs: Callable[[], dict[Value, Spec]],
    dialect: Dialect,
    spells_masks_out: bool,
) -> Outcome:
    """`find_specs` works out the shape of each tensor of the model as it then is."""
    assert model.graph
    was_sequential, had_masks = model.graph.is_sequential, _has_masks(model)
    ends, starts = ([_find(model, word) for word in words] for words in (outputs, inputs))
    inliner = Inliner(model, dialect, spells_masks_out)
    graph = inliner.graph
    for cut in (*ends, *starts):
        for holder in cut.found.around[1:]:
            if holder in graph.layers:
                inliner.inline(holder)
                inliner.finish()
    if missing := [cut for cut in (*ends, *starts) if cut.found.layer not in graph.layers]:
        raise KerasFileError(
            f"{missing[0].found.name!r} is a model that was opened to reach a layer inside it. "
            "Name its last layer instead."
        )

    specs = find_specs()
    old_outputs, kept = graph.output_values, None
    if ends:
        values = [output for cut in ends for output in _outputs(_value(cut), specs)]
        if unchanged := [value for value in values if not value.layer.calls]:
            raise KerasFileError(f"{unchanged[0].layer.name!r} is an input, and so no output.")
        graph.outputs = values if values[1:] else values[0]
        kept = [old_outputs.index(value) if value in old_outputs else None for value in values]
    if starts:
        _cut_inputs(graph, [*map(_value, starts)], specs)
    else:
        _drop_unused_inputs(graph)
    graph.drop_unused_calls()
    for source in (
        value.layer for value in graph.input_values
    ):  # A shared layer may still be there.
        taken = {name_in_graph(layer) for layer in graph.layers if layer is not source}
        source.rename(finding.free_name(name_in_graph(source), taken))
    model.fields.pop("build_config", None)
    if was_sequential:
        as_sequential_if_possible(model)

    notes = inliner.notes
    if starts and had_masks and not _has_masks(model):
        notes.append(
            "The layer that made the mask is cut off, so padded steps are no longer masked."
        )
    ends_now = text.quoted(name_in_graph(value.layer) for value in graph.output_values)
    effect = f"the model ends at {ends_now}, and its layers compute what they did"
    return Outcome(effect, notes=notes, outputs_kept=kept, keeps_shapes=True)
