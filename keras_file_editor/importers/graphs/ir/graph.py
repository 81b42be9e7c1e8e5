"""The graph that every source is lowered into, and that passes rewrite."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ....base import limits
from ....base.ordering import inputs_first
from ....model.trace import Port, TracedWeight
from ....ops.sizes import UnsupportedError
from ....tensors import recipes
from ....tensors.tensor import ArrayTensor, as_dtype, dtype_name
from . import dims
from .dims import Dim, Formula, Shape

LARGEST_CONSTANT = 64  # A constant of floats with more elements is kept as a weight.
_MOST_USES_SEARCHED = 50  # How many of a value's latest uses are searched for a node to reuse.
_LAST_POSITION = 2**62  # Later than that of any operation of a file.


class Site(NamedTuple):
    """Where in the file a node comes from.

    Attributes:
        position: Its place in the order of the file's operations.
        description: For a message, such as "the Conv2D in 'model/stem'".
        name: What to call a layer that is made of it.
        holders: The nested models that it is to lie in, outermost first.
    """

    position: int = 0
    description: str = ""
    name: str | None = None
    holders: tuple[Any, ...] = ()


@dataclass(eq=False, repr=False)
class IrValue:
    """One tensor.

    Attributes:
        known: Its elements, if no input decides them. Sizes among them are `Formula`s.
        weight: The weight that it is, or that it only rearranges.
        origin: The file's own tensor that has the same values, so that a run can compare them.
        successor: What has taken its place.
    """

    node: IrNode
    shape: Shape
    dtype: str
    uses: list[IrNode] = field(default_factory=list)
    known: np.ndarray | None = None
    weight: TracedWeight | None = None
    origin: Port | None = None
    successor: IrValue | None = None

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def inputs(self) -> list[IrValue]:
        return self.node.inputs

    @property
    def graph(self) -> IrGraph:
        return self.node.graph

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_constant(self) -> bool:
        """Whether its numbers are known now, and no training changed them."""
        if self.known is not None:
            return not has_sizes(self.known)
        return self.weight is not None and self.weight.is_constant

    @property
    def depends_on_inputs(self) -> bool:
        return self.known is None and self.weight is None

    @property
    def array(self) -> np.ndarray:
        """Its elements. Raises unless they are `known`, or are those of a constant weight."""
        if self.known is not None:
            return self.known
        if self.weight is None or not self.weight.is_constant:
            raise UnsupportedError("it needs a size or an axis that depends on the inputs' values")
        return np.asarray(self.weight.tensor)

    @property
    def number(self) -> Any:
        """The number that all its elements equal. None if they differ, or are not known.

        A weight with several elements gives None too, even if they happen to be equal.
        """
        source = self.inputs[0] if self.op == "broadcast_to" else self
        if source.known is None or not source.known.size:
            return None
        element = source.known.flat[0]
        if source.known.size > 1 and (source.weight or not np.all(source.known == element)):
            return None
        return element.item() if isinstance(element, np.generic) else element

    def __getitem__(self, attribute: str) -> Any:
        """An attribute of the node that made the value: `y["axes"]`, if `y` is a transpose."""
        return self.node.attributes[attribute]


@dataclass(eq=False, repr=False)
class IrNode:
    """One call of an operation. `op` is named as in `keras.ops`, or after a kind of layer."""

    graph: IrGraph
    op: str
    inputs: list[IrValue]
    attributes: dict[str, Any]
    site: Site
    outputs: list[IrValue] = field(default_factory=list)


def has_sizes(array: np.ndarray) -> bool:
    """Whether any element is a free size, as in the shape `[batch, 28, 28]`."""
    return array.dtype.hasobject and any(isinstance(item, Formula) for item in array.flat)


class EqualSizesError(Exception):
    """The graph only works if two of its inputs' sizes are equal. Lowering starts again."""

    def __init__(self, kept: str, other: str) -> None:
        self.kept, self.other = kept, other


class IrGraph:
    """Makes the nodes of one model, and keeps track of its inputs, outputs and free sizes.

    Args:
        equal_names: {the name of an input's size: that of another, which it is known to equal}
        loose: The paths of the weights that no single layer may own, as they have several uses.

    Attributes:
        site: Where the nodes come from that are made next.
        end: A node that computes nothing, and whose inputs are the model's outputs.
        is_lowered: Whether the whole trace has been read, so that only passes change the graph.
        measured_at: For each size that an operation leaves open, the tensor that has it.
        unscaled: The paths of quantized kernels whose step the graph multiplies by afterwards.
        notes: What lowering has to tell the user, such as a dropout that it could not keep.
        has_folded_statistics: Whether a converter turned normalizations into a scale and a shift.
    """

    def __init__(self, equal_names: Mapping[str, str] = {}, loose: Collection[str] = ()) -> None:
        self.site = Site()
        self.inputs: list[IrValue] = []
        self.end = IrNode(self, "outputs", [], {}, Site(position=_LAST_POSITION))
        self.measured_at: dict[str, IrValue] = {}
        self.unscaled: set[str] = set()
        self.notes: list[str] = []
        self.has_folded_statistics = self.is_lowered = False
        self.loose, self._equal_names = loose, equal_names
        self._input_names: list[str] = []
        self._constants: dict[Any, IrValue] = {}
        self._recent: list[IrNode] = []  # The new or replaced nodes, for `drop_unused` to check.
        self._count = itertools.count()

    def new_name(self, stem: str) -> str:
        return f"{stem} {next(self._count)}"

    def input_size(self, name: str) -> Formula:
        """The formula for a free size of an input. Sizes that are known to be equal share one."""
        while name in self._equal_names:
            name = self._equal_names[name]
        if name not in self._input_names:
            self._input_names.append(name)
        return dims.named(name)

    def same_size(self, first: Dim, second: Dim) -> Dim:
        """Returns the more telling of two sizes that the graph needs to be equal.

        A number is best, then a formula that need not be measured on a tensor, then the shorter.
        During lowering, two different sizes of inputs raise `EqualSizesError` instead.
        """
        if first == second or isinstance(first, int):
            return first
        if isinstance(second, int):
            return second
        names = [dims.name_of(first), dims.name_of(second)]
        are_sizes_of_inputs = all(name in self._input_names for name in names)
        if are_sizes_of_inputs and not self.is_lowered:
            earlier, later = sorted(map(str, names), key=self._input_names.index)
            raise EqualSizesError(kept=earlier, other=later)

        def cost(dim: Dim) -> tuple[bool, int]:
            is_measured = dims.name_of(dim) in self.measured_at
            return is_measured, len(repr(dim))

        return min(first, second, key=cost)

    def add_node(
        self,
        op: str,
        inputs: Sequence[IrValue],
        results: Sequence[tuple[Any, str]],
        **attributes: Any,
    ) -> IrNode:
        """Adds a node with one output for each (shape, dtype) in `results`.

        A size of None gets a new name, and is measured on that output when the model runs.
        """
        node = IrNode(self, op, list(inputs), attributes, self.site)
        for shape, dtype in results:
            output = IrValue(node, (), dtype)
            sizes: list[Dim] = []
            for size in shape:
                if size is None:
                    name = self.new_name("size")
                    self.measured_at[name] = output
                    sizes.append(dims.named(name))
                else:
                    sizes.append(size if isinstance(size, Formula) else int(size))
            output.shape = tuple(sizes)
            node.outputs.append(output)
        for value in inputs:
            value.uses.append(node)
        self._recent.append(node)
        return node

    def add(
        self, op: str, inputs: Sequence[IrValue], shape: Any, dtype: str, /, **attributes: Any
    ) -> IrValue:
        """Returns the result of an operation that only computes. An equal node is reused."""
        # An equal node uses every input, so it is enough to search the shortest list of uses.
        fewest_uses = min((value.uses for value in inputs), key=len)
        for node in fewest_uses[-_MOST_USES_SEARCHED:]:
            if node.op != op or node.site.holders != self.site.holders:
                continue  # It is another operation, or it lies in another nested model.
            if node.inputs == list(inputs) and node.attributes == attributes:
                return node.outputs[0]
        return self.add_node(op, inputs, [(shape, dtype)], **attributes).outputs[0]

    def add_input(self, name: str, shape: Shape, dtype: str) -> IrValue:
        (value,) = self.add_node("input", [], [(shape, dtype)], name=name).outputs
        self.inputs.append(value)
        return value

    def constant(self, given: Any, dtype: str | None = None) -> IrValue:
        """Returns a value with these elements, which may be numbers, strings or free sizes.

        Small constants that are equal are one value, so that rules can compare them by `is`.
        """
        array = np.asarray(given)
        if has_sizes(array):  # It stays an array of objects, since no other can hold a `Formula`.
            dtype = dtype or "int32"
        else:
            dtype = dtype or dtype_name(array.dtype)
            if dtype != "string":
                array = array.astype(as_dtype(dtype), copy=False)
        limits.check(array.size, limits.TRACED_TENSOR_ELEMENTS, "The size of a constant")
        is_small = array.size <= LARGEST_CONSTANT
        key = (dtype, array.shape, repr(array.tolist())) if is_small else None
        if key in self._constants:
            return self._constants[key]
        value = self.add_node("constant", [], [(array.shape, dtype)]).outputs[0]
        value.known = array
        if is_small:
            self._constants[key] = value
        return value

    def weight(self, weight: TracedWeight) -> IrValue:
        """Adds a value for the weight, which a layer may then own, unless the weight is `loose`.

        The elements of a small constant weight are also `known`, so that they can be folded.
        """
        shape, dtype = weight.tensor.shape, dtype_name(weight.tensor.dtype)
        (value,) = self.add_node("weight", [], [(shape, dtype)], weight=weight).outputs
        if weight.path not in self.loose:
            value.weight = weight
        if weight.is_constant and weight.tensor.size <= LARGEST_CONSTANT:
            value.known = np.asarray(weight.tensor)
        return value

    def as_weight(self, value: IrValue) -> TracedWeight | None:
        """The value as a weight that a layer can own, or None. A float constant becomes one."""
        if not value.is_float:
            return None
        if value.weight:
            return value.weight
        if not value.is_constant:
            return None
        tensor = ArrayTensor(value.array)
        path = self.new_name("constant")
        return TracedWeight(path, recipes.Value(tensor), tensor, trains=False, is_constant=True)

    def set_outputs(self, outputs: Sequence[IrValue]) -> None:
        self.end.inputs = list(outputs)

    def nodes(self) -> list[IrNode]:
        """The nodes that an output depends on, in the file's order as far as that is possible."""

        def sources(node: IrNode) -> list[IrNode]:
            return [value.node for value in node.inputs]

        # The first walk finds the nodes. The second keeps each after its inputs, once sorted.
        needed = inputs_first([self.end], sources)
        return inputs_first(sorted(needed, key=lambda node: node.site.position), sources)

    def recount_uses(self) -> list[IrNode]:
        """Forget the uses by nodes that no output depends on. Returns `nodes()`."""
        nodes = self.nodes()
        results = [value for node in nodes for value in node.outputs]
        for value in [*self.inputs, *self._constants.values(), *results]:
            value.uses = []
        for node in nodes:
            for value in node.inputs:
                value.uses.append(node)
        self._recent = []
        return nodes

    def replace(self, old: IrValue, new: IrValue) -> None:
        """Makes every node that reads `old` read `new` instead."""
        for node in old.uses:
            node.inputs = [new if value is old else value for value in node.inputs]
        new.uses += old.uses
        # `new` now has the values of the file's tensor that `old` stood for.
        new.origin = old.origin or new.origin
        old.uses, old.successor = [], new
        self._recent.append(old.node)

    def drop_unused(self) -> None:
        """Removes each new or replaced node that nothing reads from the `uses` of its inputs.

        The nodes that made those inputs may then be unused too, so they are checked in turn.
        """
        while self._recent:
            node = self._recent.pop()
            if any(output.uses for output in node.outputs):
                continue
            for value in node.inputs:
                if node in value.uses:
                    value.uses.remove(node)
                    self._recent.append(value.node)
