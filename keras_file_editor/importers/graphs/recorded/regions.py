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
    """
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


def _repeats(ops: list[TracedOp]) -> list[list[TracedOp]]:
    """Split calls that follow each other directly, and so share one run. Each makes the same
    operations on the same weights.
    """
    kinds = [(op.type, [port.op.weight for port in op.inputs]) for op in ops]
    if any(weight for _, weights in kinds for weight in weights):
        for length in range(1, len(ops) // 2 + 1):
            if len(ops) % length == 0 and kinds[length:] == kinds[:-length]:
                return [ops[start : start + length] for start in range(0, len(ops), length)]
    return [ops]


def unconnected_parts(region: Region) -> list[Region]:
    """For `dropout(a), dropout(b)`, one region for each call. Their operations share no tensor."""
    leader: dict[object, object] = {}

    def find(item: object) -> object:
        while leader.setdefault(item, item) != item:
            item = leader[item]
        return item

    inside = set(region.ops)
    for op in region.ops:
        for port in op.inputs:
            is_shared_by_calls = port.op not in inside and not port.op.scope and not port.op.inputs
            if port.op.type == "Placeholder" or not is_shared_by_calls:
                leader[find(port.op if port.op in inside else port)] = find(op)
    parts: dict[object, list[TracedOp]] = {}
    for op in region.ops:
        parts.setdefault(find(op), []).append(op)
    return [Region(region.scope, ops, region.layer) for ops in parts.values()]


class _Finder:
    def __init__(self, layers: Sequence[TracedLayer]) -> None:
        self.by_name: dict[str, list[TracedLayer]] = {}
        for layer in layers[1:]:
            self.by_name.setdefault(layer.name, []).append(layer)

    def layer_of(self, region: Region) -> TracedLayer | None:
        """Two blocks may each have a `dense`. The weights tell them apart, or else the holders."""
        ends = ("/".join(region.scope[-count:]) for count in range(_MOST_SLASHES + 1, 0, -1))
        named = next((self.by_name[end] for end in ends if end in self.by_name), [])
        if len(named) > 1:
            weights = region.weights
            named = [layer for layer in named if layer.weights >= weights] or named
        return max(named, key=lambda each: len({*each.holders} & {*region.scope}), default=None)

    def regions(self, ops: list[TracedOp], depth: int) -> list[Region]:
        found = []
        for name, run in itertools.groupby(ops, lambda op: op.scope[depth : depth + 1]):
            for call in _repeats(list(run)) if name else ():
                region = Region(call[0].scope[: depth + 1], call)
                region.layer, region.inner = self.layer_of(region), self.regions(call, depth + 1)
                found.append(region)
        return found


def regions_of(ops: list[TracedOp], layers: Sequence[TracedLayer]) -> list[Region]:
    """The outermost regions below the scope of the whole model."""
    scoped = [op for op in ops if op.scope]
    if layers:
        depth = int(any(op.scope[0] == layers[0].name for op in scoped))
    else:
        depth = int(len({op.scope[0] for op in scoped if op.inputs}) == 1)
    # A variable or a captured constant comes up where it is first used, and must not cut a run.
    return _Finder(layers).regions([op for op in ops if op.inputs or op.scope], depth)


def layer_name_of(op: TracedOp, layers: Sequence[TracedLayer]) -> str:
    """The name of the innermost recorded layer that made the operation, or else the model's."""
    recorded = {layer.name for layer in layers}
    names = [name for name in op.scope if name in recorded or not layers]
    return names[-1] if names else layers[0].name if layers else "model"


def layer_exits(trace: Trace) -> dict[str, list[Port]]:
    """For each of the model's own layers, the tensors that leave its first call."""
    ops = trace.ops
    exits: dict[str, tuple[Region, dict[Port, None]]] = {}
    regions = {op: region for region in regions_of(ops, trace.layers) for op in region.ops}
    used = [(port, regions.get(op)) for op in ops for port in op.inputs]
    for port, user in [*used, *((port, None) for port in trace.output_ports)]:
        region = regions.get(port.op)
        if region and region is not user and port.dtype not in ("resource", "variant"):
            first, ports = exits.setdefault(region.name, (region, {}))
            ports |= {port: None} if first is region else {}
    return {name: list(ports) for name, (_, ports) in exits.items()}
