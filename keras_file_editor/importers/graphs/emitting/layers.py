"""From a node's `LayerSpec` to a component that owns its weights."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....base import names, text
from ....model import layer_facts
from ....model.graph import Component, built_in, find_all
from ....model.owned import OwnedWeight
from ....model.trace import TracedWeight
from ....tensors import recipes
from ....tensors.tensor import dtype_name, is_float
from .. import ir
from ..ir import IrGraph, IrNode, LayerSpec

_EXACT_IN_FLOAT32 = 2**24  # Every whole number up to this one.
_STORED_ORDER = (
    "kernel",
    "depthwise_kernel",
    "pointwise_kernel",
    "recurrent_kernel",
    "bias",
    "gamma",
    "beta",
    "moving_mean",
    "moving_variance",
)


def _stored_position(key: str) -> int:
    """A sort key for a weight such as `cell/bias`, by where Keras stores its role in a layer."""
    _, role = names.split(key)
    return _STORED_ORDER.index(role) if role in _STORED_ORDER else 0


def identity_of(spec: LayerSpec) -> str | None:
    """A key that is equal for two calls of one layer. None without weights: it is never shared."""
    weights = {role: (weight.path, weight.recipe) for role, weight in spec.weights.items()}
    return repr([spec.class_name, spec.settings, weights]) if weights else None


def _weights_by_part(spec: LayerSpec, dtype: str) -> dict[str, list[OwnedWeight]]:
    """The weights of the layer itself ("") and of each sublayer, in Keras's stored order."""
    by_part: dict[str, list[OwnedWeight]] = {}
    for key in sorted(spec.weights, key=_stored_position):
        part, role = names.split(key)
        weight = spec.weights[key]
        if is_float(weight.tensor.dtype):
            weight = weight.as_dtype(dtype)
        by_part.setdefault(part, []).append(OwnedWeight(weight.recipe, weight.tensor, role))
    return by_part


def component_for(spec: LayerSpec, dtype: str) -> Component:
    """The layer with its weights. It is frozen if it has parameters and none of them trains."""
    layer = built_in(spec.class_name, **spec.settings)
    for part, weights in _weights_by_part(spec, dtype).items():
        layer.set_weights(weights, part)
    parameters = [w for key, w in spec.weights.items() if key not in layer_facts.STATISTICS]
    is_trainable = not parameters or any(weight.trains for weight in parameters)
    # The settings may hold further layers, as a Bidirectional's do.
    for component in layer, *find_all(Component, layer.settings):
        component.settings["trainable"] = is_trainable
        if dtype != "float32":
            component.settings["dtype"] = dtype
        if dtype in ("float16", "bfloat16") and layer_facts.of(component.class_name).cell:
            # The default, "orthogonal", cannot be computed in half precision on JAX.
            component.settings["recurrent_initializer"] = "glorot_uniform"
    if spec.class_name == "Bidirectional":
        layer.add_backward_layer()
    if spec.name:
        layer.settings["name"] = spec.name
    return layer


def holder_for(weight: TracedWeight) -> Component:
    """An Embedding that holds a weight which no layer owns, as its one row."""
    size, is_a_float = math.prod(weight.tensor.shape), is_float(weight.tensor.dtype)
    dtype = dtype_name(weight.tensor.dtype)
    # On PyTorch, Keras cannot build an Embedding of whole numbers.
    if not is_a_float and np.abs(np.asarray(weight.tensor)).max(initial=0) <= _EXACT_IN_FLOAT32:
        weight, dtype = weight.as_dtype("float32"), "float32"
    settings = {"input_dim": 1, "output_dim": size, "embeddings_initializer": "zeros"}
    _, weight_name = names.split(weight.path)
    name = names.for_a_layer(weight_name.removeprefix("module."))  # `FlatModule` adds that prefix.
    spec = LayerSpec(
        "Embedding", settings, {"embeddings": ir.reshaped_weight(weight, 1, size)}, name
    )
    holder = component_for(spec, dtype)
    holder.settings["trainable"] = weight.trains and is_a_float
    return holder


def _uses_of_weights(node: IrNode) -> Iterator[tuple[TracedWeight, str | None]]:
    """(a weight, the identity of the layer that owns it here, or None for a plain operation)

    A layer that takes all of one variable in two roles, as query and key, counts as two owners.
    """
    if node.op == "weight":
        yield node.attributes["weight"], None
    elif isinstance(spec := node.attributes.get("layer"), LayerSpec):
        taken_whole: set[str] = set()
        for role, weight in spec.weights.items():
            is_a_second_use = weight.path in taken_whole and _is_a_whole_variable(weight)
            yield weight, f"{identity_of(spec)} {role}" if is_a_second_use else identity_of(spec)
            if _is_a_whole_variable(weight):
                taken_whole.add(weight.path)


def _is_a_whole_variable(weight: TracedWeight) -> bool:
    is_cut = any(isinstance(step, recipes.Sliced | recipes.Picked) for step in weight.recipe.walk())
    return weight.path in weight.recipe.sources() and not weight.is_constant and not is_cut


def _cuts(weight: TracedWeight) -> list[tuple[int, int, int]]:
    """The (axis, start, stop) of each slice in the weight's recipe."""
    steps = weight.recipe.walk()
    return [(s.axis, s.start, s.stop) for s in steps if isinstance(s, recipes.Sliced)]


def _have_different_slices(cuts_by_owner: list[list[tuple[int, int, int]]]) -> bool:
    """Whether each owner takes a slice of the weight, and no two of those overlap."""

    def are_apart(first: tuple[int, int, int], second: tuple[int, int, int]) -> bool:
        (axis, start, stop), (other_axis, other_start, other_stop) = first, second
        return axis == other_axis and (stop <= other_start or other_stop <= start)

    # Two owners' parts are disjoint as soon as one cut of each is: rows 0:4 and rows 4:8, say.
    return all(
        any(itertools.starmap(are_apart, itertools.product(first, second)))
        for first, second in itertools.combinations(cuts_by_owner, 2)
    )


def _tables_with_a_transposed_copy(graph: IrGraph) -> Iterator[str]:
    """An export stores the head that is tied to an embedding as a kernel of its own."""
    layers = (node.attributes.get("layer") for node in graph.nodes())
    specs = [layer for layer in layers if isinstance(layer, LayerSpec)]
    tables = [spec.weights["embeddings"] for spec in specs if spec.class_name == "Embedding"]
    kernels = [spec.weights["kernel"] for spec in specs if spec.class_name == "Dense"]
    for table, kernel in itertools.product(tables, kernels):
        could_be_tied = table.trains and table.tensor.shape == kernel.tensor.shape[::-1]
        if could_be_tied and table.path != kernel.path:
            values = np.asarray(table.tensor)
            if values.any() and np.array_equal(values.T, kernel.tensor):
                yield table.path


def notes_on_copies(graph: IrGraph) -> Iterator[str]:
    """Yields a note on the weights that the model has more than once. See `contested_weights`."""
    specs = [node.attributes["layer"] for node in graph.nodes() if node.op == "recurrent"]
    distinct = {identity_of(spec): spec for spec in specs}.values()
    weights = [weight for spec in distinct for weight in spec.weights.values()]
    trained = (w for w in weights if w.trains and (w.tensor.ndim > 1 or not w.is_constant))
    counts = Counter((weight.path, repr(weight.recipe)) for weight in trained)
    paths = {path for (path, _recipe), count in counts.items() if count > 1}
    for weight, ops in _copied_weights(graph):
        # Two constant vectors may be equal by chance, as biases of zeros are, but no two kernels.
        is_tied = not weight.is_constant or weight.tensor.ndim > 1
        if weight.trains and is_tied and ops != {"weight"}:
            paths.add(weight.path)
    paths.update(_tables_with_a_transposed_copy(graph))
    if paths:
        yield (
            f"The source uses {text.quoted(sorted(paths))} in several places. The Keras layers "
            "hold a copy for each place, and training moves those copies apart."
        )


class _Copied(NamedTuple):
    """A weight of which several layers would each have a copy. `ops` are the kinds of those."""

    weight: TracedWeight
    ops: set[str]


def _copied_weights(graph: IrGraph) -> Iterator[_Copied]:
    """Yields the weights that several layers use. Different slices of one weight do not count."""
    uses_by_path: dict[str, list[tuple[TracedWeight, str | None, str]]] = {}
    for node in graph.nodes():
        for weight, owner in _uses_of_weights(node):
            uses_by_path.setdefault(weight.path, []).append((weight, owner, node.op))
    for uses in uses_by_path.values():
        cuts_by_owner = {owner: _cuts(weight) for weight, owner, _op in uses}
        if len(cuts_by_owner) > 1 and not _have_different_slices(list(cuts_by_owner.values())):
            first_weight, _owner, _op = uses[0]
            yield _Copied(first_weight, {op for _weight, _owner, op in uses})


def contested_weights(graph: IrGraph) -> set[str]:
    """The paths of the weights that no layer may own, because its copy would train apart.

    A recurrent layer must own its weights. And a converter stores equal constants once, such as two
    biases of zeros, so of constants only a table that is also a kernel counts.
    """
    return {
        weight.path
        for weight, ops in _copied_weights(graph)
        if "recurrent" not in ops and (not weight.is_constant or "embedding" in ops)
    }
