"""Which layers half precision would break, where it only rounds the others.

float16 ends at 65,504, and holds whole numbers only up to 2,048; bfloat16 holds them up to 256. So
a price of 300,000 becomes infinite, and the id 3,001 looks up row 3,000.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ...model import layer_facts
from ...model.graph import Component, Value, find_all
from . import finding

_MARGIN = 16  # Later layers add values up, and a rounding error should stay a small share.
_TAKES_IDS = {"Take": 1, "TakeAlongAxis": 1, "OneHot": 0}  # The argument that has them.
Neighbours = dict[Component, list[Component]]


def _wiring(model: Component) -> tuple[Neighbours, Neighbours]:
    """(each layer's producers, its consumers), through nested models and wrappers."""
    producers: Neighbours = defaultdict(list)
    for layer in (found.layer for found in finding.all_layers(model)):
        given = [value.layer for call in layer.calls for value in call.inputs]
        producers[layer] += given
    for holder in (found.layer for found in finding.all_layers(model)):
        if holder.graph:
            first = [value.layer for value in holder.graph.input_values]
            last = [value.layer for value in holder.graph.output_values]
        else:
            first = last = finding.held_layers(holder)
        if first:
            for layer in first:
                producers[layer] += producers[holder]
            producers[holder] = last
    consumers: Neighbours = defaultdict(list)
    for layer, sources in producers.items():
        for source in sources:
            consumers[source].append(layer)
    return producers, consumers


def _reached(
    starts: Iterable[Component], neighbours: Neighbours, passes: Callable[[Component], bool]
) -> set[Component]:
    """The layers that can be reached from `starts`, up to the first that does not pass."""
    found: set[Component] = set()
    pending = [layer for start in starts for layer in neighbours[start]]
    while pending:
        layer = pending.pop()
        if layer not in found and passes(layer):
            found.add(layer)
            pending += neighbours[layer]
    return found


def _is_untrained(layer: Component) -> bool:
    facts = layer_facts.of(layer.class_name)
    return facts.preprocesses or bool(finding.held_layers(layer)) or not layer.owns_data


def _keeps_magnitudes(layer: Component) -> bool:
    return "gamma" not in layer_facts.of(layer.class_name).roles


def _numbers_in(nested: Any) -> Iterator[float]:
    if isinstance(nested, dict):
        nested = [*nested.values()]
    if isinstance(nested, list):
        for item in nested:
            yield from _numbers_in(item)
    elif isinstance(nested, int | float):
        yield abs(nested)


def _has_unfit_constant(layer: Component, limits: Any) -> bool:
    """An operation computes in its input's dtype, where a mask's `-1e9` or a `1e-9` may be lost."""
    if not layer.is_operation:
        return False
    numbers = _numbers_in([[call.args, call.kwargs] for call in layer.calls])
    smallest = _MARGIN * float(limits.smallest_subnormal)
    return any(float(limits.max) < n < np.inf or 0 < n < smallest for n in numbers)


def _divides_by_a_length(layer: Component) -> bool:
    """In float16, the squares overflow from 256 on, and the guard against a length of 0 is lost."""
    if layer.class_name == "Dot":
        return bool(layer.settings.get("normalize"))
    return layer.class_name in ("UnitNormalization", "Normalize", "Norm")


def _vectors(layer: Component) -> dict[str | None, np.ndarray]:
    """Biases and statistics show how large a layer's values are, and are quick to read."""
    weights = (each for each in layer.weights() if each.tensor.ndim == 1 and each.tensor.size)
    return {each.role: np.asarray(each.tensor).astype("float64") for each in weights}


def _reads_large_values(layer: Component, limits: Any) -> bool:
    """A year such as 2,020 with a spread of 5 is large too: rounding it loses the spread."""
    vectors = _vectors(layer)
    if "moving_mean" not in vectors or "moving_variance" not in vectors:
        return False
    mean = np.abs(vectors["moving_mean"])
    variance = vectors["moving_variance"] + layer.settings.get("epsilon", 0)
    is_swamped = _MARGIN * mean * float(limits.eps) > np.sqrt(np.abs(variance))
    return bool(is_swamped.any() or variance.max() > float(limits.max))


def _gives_large_values(layer: Component, limits: Any) -> bool:
    if layer_facts.of(layer.class_name).preprocesses:
        factors = _numbers_in([layer.settings.get("scale"), layer.settings.get("offset")])
        return bool(layer.settings.get("invert")) or any(n > _MARGIN for n in factors)
    sizes = (np.abs(each).max() for role, each in _vectors(layer).items() if role)
    return _keeps_magnitudes(layer) and _MARGIN * max(sizes, default=0) > float(limits.max)


def _sources_of_ids(layer: Component, producers: Neighbours) -> list[Component]:
    if layer.is_operation and layer.class_name in _TAKES_IDS:
        place = _TAKES_IDS[layer.class_name]
        given = [[call.args[place : place + 1], call.kwargs] for call in layer.calls]
        return [value.layer for value in find_all(Value, given)]
    if layer.is_operation and layer.class_name == "Cast":
        return producers[layer] if "int" in str(layer.settings.get("dtype")) else []
    return producers[layer] if layer_facts.of(layer.class_name).takes_ids else []


def must_stay_in_float32(model: Component, dtype: str) -> set[Component]:
    """`dtype` is what the others are to compute in: float16 or bfloat16."""
    limits = ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))
    everything = list(finding.all_layers(model))
    layers = [found.layer for found in everything]
    producers, consumers = _wiring(model)

    preprocessing = {each for each in layers if layer_facts.of(each.class_name).preprocesses}
    preprocessing |= {each for each in layers if each.class_name == "Masking"}
    kept = preprocessing | _reached(preprocessing, producers, _is_untrained)

    ids = {source for each in layers for source in _sources_of_ids(each, producers)}
    kept |= ids | _reached(ids, producers, _is_untrained)
    for found in everything:  # A TimeDistributed casts the ids before its Embedding gets them.
        if layer_facts.of(found.layer.class_name).takes_ids and not found.around[-1].graph:
            kept.add(found.around[-1])

    readers = {each for each in layers if _reads_large_values(each, limits)}
    kept |= readers | _reached(readers, producers, _keeps_magnitudes)

    makers = {each for each in layers if _gives_large_values(each, limits)}
    kept |= makers | _reached(makers, consumers, _keeps_magnitudes)

    squaring = {each for each in layers if dtype == "float16" and _divides_by_a_length(each)}
    kept |= squaring

    operations = {each for each in layers if _has_unfit_constant(each, limits)}
    operations |= {each for each in squaring if each.is_operation}
    operations |= _reached(operations, producers, lambda each: each.is_operation)
    kept |= {source for each in operations for source in producers[each]}
    kept |= _reached(operations, consumers, _is_untrained)

    # A Sequential or a wrapper casts its input before the layers inside it see that.
    return kept | {holder for found in everything if found.layer in kept for holder in found.around}
