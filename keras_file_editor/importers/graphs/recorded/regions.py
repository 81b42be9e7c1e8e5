"""The stretches of a trace that one call of one layer made.

Keras puts a layer's name in front of each operation that the layer makes, and a trace keeps its
operations in the order in which they were made. So a call is a run of neighbours with one prefix:

    model/encoder/dense/MatMul       the call of `encoder`, and in it that of `dense`
    model/encoder/dense/BiasAdd      the same
    model/encoder/add                only the call of `encoder`
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ....model.trace import Port, Trace, TracedLayer, TracedOp

_MOST_SLASHES = 3  # In a layer's name, as in `conv2_block1/conv`.


@dataclass(eq=False)
class Region:
    """The operations that one call made under one scope, such as `model/encoder`.

    Attributes:
        layer: The layer that it is a call of, if Keras recorded one of this name.
        inner: The regions inside it.
    """

    scope: tuple[str, ...]
    ops: list[TracedOp]
    layer: TracedLayer | None = None
    inner: list[Region] = field(default_factory=list)

    @property
    def name(self) -> str:
        return (self.layer.name if self.layer else self.scope[-1]).replace("/", "_")

    @property
    def sources(self) -> list[Port]:
        """What it takes from outside, in the order of the first use."""
        inside = set(self.ops)
        ports = (port for op in self.ops for port in op.inputs if port.op not in inside)
        return list(dict.fromkeys(ports))

    @property
    def weights(self) -> set[str]:
        return {port.op.weight.path for port in self.sources if port.op.weight}

    def walk(self) -> Iterator[Region]:
        yield self
        for region in self.inner:
            yield from region.walk()


def _split_repeated_calls(ops: list[TracedOp]) -> list[list[TracedOp]]:
    """Splits a run of operations into calls, if one layer was called several times in a row.

    Each such call makes the same operations on the same weights. Without weights, nothing is split.
    """
    signatures = [(op.type, [port.op.weight for port in op.inputs]) for op in ops]
    if any(weight for _, weights in signatures for weight in weights):
        for length in range(1, len(ops) // 2 + 1):
            # A list equals itself shifted by `length` if it repeats with that period.
            if len(ops) % length == 0 and signatures[length:] == signatures[:-length]:
                return [ops[start : start + length] for start in range(0, len(ops), length)]
    return [ops]


def _is_a_variable_or_constant(op: TracedOp) -> bool:
    """Those have no scope and no inputs. The only other such operation is a model's input."""
    return not op.scope and not op.inputs and op.type != "Placeholder"


def unconnected_parts(region: Region) -> list[Region]:
    """Splits a region into parts that share no tensor, such as `dropout(a)` and `dropout(b)`."""
    parents: dict[object, object] = {}  # A union-find of its operations and of outside tensors.

    def root_of(item: object) -> object:
        while parents.setdefault(item, item) != item:
            item = parents[item]
        return item

    inside = set(region.ops)
    for op in region.ops:
        for port in op.inputs:
            if port.op in inside:
                parents[root_of(port.op)] = root_of(op)
            elif not _is_a_variable_or_constant(port.op):  # Each call of a layer reads those.
                parents[root_of(port)] = root_of(op)
    parts: dict[object, list[TracedOp]] = {}
    for op in region.ops:
        parts.setdefault(root_of(op), []).append(op)
    return [Region(region.scope, ops, region.layer) for ops in parts.values()]


class _Finder:
    def __init__(self, layers: Sequence[TracedLayer]) -> None:
        self.by_name: dict[str, list[TracedLayer]] = {}
        for layer in layers[1:]:  # The first is the whole model.
            self.by_name.setdefault(layer.name, []).append(layer)

    def _named_like(self, scope: tuple[str, ...]) -> list[TracedLayer]:
        """The layers whose name is the end of the scope. The longest such name counts."""
        for count in range(_MOST_SLASHES + 1, 0, -1):
            name = "/".join(scope[-count:])
            if name in self.by_name:
                return self.by_name[name]
        return []

    def layer_of(self, region: Region) -> TracedLayer | None:
        """The recorded layer that the region is a call of, if there is one.

        Two blocks may each have a `dense`. The weights tell those apart, or else the holders.
        """
        candidates = self._named_like(region.scope)
        if len(candidates) > 1:
            weights = region.weights
            with_all_weights = [layer for layer in candidates if layer.weights >= weights]
            candidates = with_all_weights or candidates
        scope = set(region.scope)
        return max(candidates, key=lambda layer: len(scope & set(layer.holders)), default=None)

    def regions(self, ops: list[TracedOp], depth: int) -> list[Region]:
        """Groups the operations by their scope's name at this depth, and so on inwards."""
        regions = []
        # `name` is a tuple of one name, or is empty if the scope is not that deep.
        for name, run in itertools.groupby(ops, lambda op: op.scope[depth : depth + 1]):
            if not name:  # These operations lie directly in the outer scope.
                continue
            for call in _split_repeated_calls(list(run)):
                region = Region(call[0].scope[: depth + 1], call)
                region.layer = self.layer_of(region)
                region.inner = self.regions(call, depth + 1)
                regions.append(region)
        return regions


def regions_of(ops: list[TracedOp], layers: Sequence[TracedLayer]) -> list[Region]:
    """The outermost regions below the scope of the whole model."""
    scoped = [op for op in ops if op.scope]
    if layers:
        model_name = layers[0].name
        has_model_scope = any(op.scope[0] == model_name for op in scoped)
    else:  # A scope that all the computing operations lie in is taken for the model's.
        has_model_scope = len({op.scope[0] for op in scoped if op.inputs}) == 1
    depth = 1 if has_model_scope else 0
    # A variable or a captured constant comes up where it is first used, and must not cut a run.
    return _Finder(layers).regions([op for op in ops if op.inputs or op.scope], depth)


def layer_name_of(op: TracedOp, layers: Sequence[TracedLayer]) -> str:
    """The name of the innermost recorded layer that made the operation, or else the model's.

    Without recorded layers, any scope counts as one.
    """
    if not layers:
        return op.scope[-1] if op.scope else "model"
    recorded = {layer.name for layer in layers}
    model_name = layers[0].name
    return next((name for name in reversed(op.scope) if name in recorded), model_name)


def layer_exits(trace: Trace) -> dict[str, list[Port]]:
    """For each of the model's own layers, the tensors that leave its first call."""
    ops = trace.ops
    region_of = {op: region for region in regions_of(ops, trace.layers) for op in region.ops}
    # (a tensor, the region that uses it, or None for a use outside all regions)
    uses = [(port, region_of.get(op)) for op in ops for port in op.inputs]
    uses += [(port, None) for port in trace.output_ports]
    first_calls: dict[str, Region] = {}
    exits: dict[str, list[Port]] = {}
    for port, user in uses:
        region = region_of.get(port.op)
        # A "resource" or a "variant" is a handle, such as a variable's, and holds no numbers.
        if region is None or region is user or port.dtype in ("resource", "variant"):
            continue
        if first_calls.setdefault(region.name, region) is region:
            exits.setdefault(region.name, []).append(port)
    return {name: list(dict.fromkeys(ports)) for name, ports in exits.items()}
