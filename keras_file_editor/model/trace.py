"""What a model computes, as the flat graph of operations that its file has.

A SavedModel, a frozen graph, a TFLite model and an ONNX model are all read into this form. It holds
no code, and nothing runs until a `Runner` is called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base import names, text
from ..base.errors import KerasFileError
from ..base.ordering import inputs_first
from ..tensors import recipes
from ..tensors.recipes import Recipe
from ..tensors.tensor import Tensor

Shape = tuple[int | None, ...]


# A rebuilt file has this key in its metadata. It lists the custom layers that became operations.
REBUILT = "rebuilt_from_trace"
# With these keys, its source code can have classes again.
CLASSES = "rebuilt_classes"  # The class of each custom layer or PyTorch module.
MODULES = "rebuilt_modules"  # The module that each layer of an imported model came from.
ATTRIBUTES = "rebuilt_attributes"  # Such as {"encoder_block/dense_3": "feed_forward"}.


# Two sides that draw random numbers can be compared if every draw gives the same number on both.
# The uniform one is above any rate of dropout, so nothing is dropped and only the scaling shows.
FIXED_DRAWS = {"RandomUniform": 0.999, "RandomStandardNormal": 0.5}
_MOST_LISTED = 8


class Port(NamedTuple):
    """One output of an operation."""

    op: TracedOp
    number: int = 0

    @property
    def dtype(self) -> str:
        return self.op.dtypes[self.number]

    @property
    def shape(self) -> Shape | None:
        """None if the file does not even say how many axes it has."""
        return self.op.shapes[self.number] if self.number < len(self.op.shapes) else None


@dataclass(frozen=True, eq=False)
class TracedWeight:
    """
    Attributes:
        path: Where the file has it.
        is_constant: Whether the file has it as a constant, as a frozen graph has all its weights.
            It becomes a weight again where a layer takes it, or where it is large.
    """

    path: str
    recipe: Recipe
    tensor: Tensor
    trains: bool = True
    is_constant: bool = False

    def rewritten(self, step: Callable[..., Recipe], *others: TracedWeight) -> TracedWeight:
        """The weight after one more step, which also gets the recipe of each of the `others`."""
        weights = self, *others
        tensor = step(*(recipes.Value(each.tensor) for each in weights)).build({})
        return replace(self, recipe=step(*(each.recipe for each in weights)), tensor=tensor)

    def as_dtype(self, dtype: str) -> TracedWeight:
        if self.tensor.dtype.name == dtype:
            return self
        # Only a calculation takes whole numbers to floats.
        floats = self.rewritten(lambda of: recipes.Calculated("*", of, 1.0))
        return floats.rewritten(lambda of: recipes.Converted(of, dtype))


@dataclass(eq=False, repr=False)
class TracedOp:
    """
    Attributes:
        name: With the layers that it was made in, as in `model/encoder/dense/MatMul`.
        type: Its name in the trace's dialect, such as `MatMul`.
        position: Its place in the order in which the model's code made the operations.
        weight: The weight that it stands for, if it is a variable.
        constant: Reads its value, if it is a constant.
        size_names: For an input, what the file calls each of its free sizes.
        definition: What its own format needs in order to run it.
        subgraphs: Reads a loop's condition and body, or the sides of a branch, by their names.
        control_inputs: The operations that must run before it, though it reads nothing of theirs.
        output_names: What the user calls each output, in order to cut the graph there.
    """

    name: str
    type: str
    inputs: list[Port] = field(default_factory=list)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dtypes: Sequence[str] = ()
    shapes: Sequence[Shape | None] = ()
    position: int = 0
    weight: TracedWeight | None = None
    constant: Callable[[], np.ndarray] | None = None
    definition: Any = None
    size_names: Sequence[str | None] = ()
    subgraphs: Callable[[], Mapping[str, Subgraph]] | None = None
    control_inputs: Sequence[TracedOp] = ()
    output_names: Sequence[str] = ()

    @property
    def scope(self) -> tuple[str, ...]:
        return tuple(self.name.split("/")[:-1])


class Subgraph(NamedTuple):
    """The operations from `arguments`, which get their values in each call, to `outputs`."""

    arguments: list[Port]
    outputs: list[Port]

    def ops_for(self, outputs: Iterable[Port]) -> list[TracedOp]:
        """Those that some of its outputs depend on, each after its own inputs."""
        given = set(self.arguments)

        def makers(ports: Iterable[Port]) -> list[TracedOp]:
            return [port.op for port in ports if port not in given]

        return inputs_first(makers(outputs), lambda op: makers(op.inputs))

    def passes_on(self, argument: int, output: int) -> bool:
        """Whether that output is just that argument."""
        return without_identities(self.outputs[output]) == self.arguments[argument]


def with_inner_ops(ops: Iterable[TracedOp]) -> Iterator[TracedOp]:
    """Yields the operations, and all those in their loops and branches."""
    for op in ops:
        yield op
        for subgraph in op.subgraphs().values() if op.subgraphs else ():
            yield from with_inner_ops(subgraph.ops_for(subgraph.outputs))


class TracedLayer(NamedTuple):
    """A layer that Keras recorded beside the graph.

    Attributes:
        entry: Its class and its config.
        number: Its place in the checkpoint's graph of objects.
        holders: The names of the layers around it, outermost first.
        weights: The paths of its weights, and of those of its sublayers.
        attribute: Its name in the class that holds it: `query` for `self.query`. Empty in a list.
    """

    name: str
    entry: dict[str, Any]
    number: int
    holders: tuple[str, ...]
    weights: frozenset[str]
    trains: bool
    attribute: str = ""


class Table(NamedTuple):
    """A lookup table's contents."""

    keys: np.ndarray
    values: np.ndarray


class Levels(NamedTuple):
    """The values that a quantized tensor can take: from `lowest` to `highest`, `step` apart."""

    step: float
    lowest: float
    highest: float


class NotRunnableError(KerasFileError):
    """The graph has an operation that may not run, or its own runtime failed on it."""


class Runner(Protocol):
    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        """Run the graph, and give the values of these tensors, as far as the file has them."""


@dataclass(eq=False)
class Trace:
    """
    Attributes:
        inputs: The `Placeholder` operations, in the lists and dicts that the model takes.
        outputs: Ports, in the lists and dicts that it gives.
        runner: Makes a `Runner`. With `has_fixed_draws=True`, each random draw gives `FIXED_DRAWS`.
        layers: Keras's record of the layers, the whole model first. Empty if there is none.
        assigned: The paths of the variables that a call changes.
        notes: What to tell of how the graph was read.
        levels: For each tensor that a run rounds to whole numbers, what those stand for.
        dialect: Whose names its operations have.
        output_names: What the file calls each output, if it has a list of them.
        example: Inputs that the user gave, on which the graph is known to work.
        source: What a `Runner` runs, for a message.
        makes_masks: Whether a layer marked steps as padding, even if no output depends on that.
        module_classes: For a PyTorch module, the class of each part. None for PyTorch's own.
        unused_parameters: For a PyTorch module, the size of each one that its export lacks.
        momentums: Reads those of the file's moving averages. None stands for one that is unclear.
        training: Reads the function that `fit` calls, with `training` True or False.
    """

    inputs: Any
    outputs: Any
    runner: Callable[..., Runner]
    layers: Sequence[TracedLayer] = ()
    assigned: frozenset[str] = frozenset()
    notes: Sequence[str] = ()
    levels: Mapping[Port, Levels] = field(default_factory=dict)
    has_quantized_weights: bool = False
    dialect: str = "tensorflow"
    output_names: Sequence[str] = ()
    example: Sequence[np.ndarray] = ()
    source: str = "the file's graph"
    makes_masks: bool = False
    module_classes: Mapping[str, str | None] = field(default_factory=dict)
    unused_parameters: Mapping[str, int] = field(default_factory=dict)
    momentums: Callable[[], Collection[float | None]] = frozenset
    training: Callable[[bool], Training | None] = lambda is_training: None

    @functools.cached_property
    def is_rounded(self) -> bool:
        """Whether it computes with quantized numbers or 16-bit floats."""
        is_half = any("float16" in dtype for op in self.ops for dtype in op.dtypes)
        return is_half or self.has_quantized_weights or bool(self.levels)

    @property
    def input_ops(self) -> list[TracedOp]:
        return leaves(self.inputs)

    @property
    def output_ports(self) -> list[Port]:
        return leaves(self.outputs)

    @property
    def ops(self) -> list[TracedOp]:
        """Those that an output depends on, in the order in which they were made."""
        return sorted(upstream(self.output_ports), key=lambda op: op.position)


class Training(NamedTuple):
    """What a model computes in `fit`.

    Attributes:
        trace: Its outputs are the model's, then `penalties`, then `regularizers`.
        penalties: What the layers add to the loss in a call, as with `add_loss`.
        regularizers: What the weights add to the loss.
        random_ops: The operations that draw random numbers, and the loops and branches that do.
    """

    trace: Trace
    outputs: list[Port]
    penalties: list[Port]
    regularizers: list[Port]
    random_ops: frozenset[TracedOp]


def listed_by_place(ops: Iterable[TracedOp]) -> str:
    """Such as `Unique and Where in 'model/head'; SparseToDense in 'model/text'`."""
    places: dict[str, dict[str, None]] = {}
    for op in ops:
        places.setdefault("/".join(op.scope), {})[op.type] = None
    # A layer's own scope says enough for the scopes inside it.
    for place in sorted(places, key=len, reverse=True):
        if outer := next((each for each in names.ancestors(place)[:-1] if each in places), None):
            places[outer] |= places.pop(place)
    # One that many layers have is named once, at the first of them.
    first_places: dict[str, str] = {}
    for place, types in places.items():
        first_places |= {kind: place for kind in types if kind not in first_places}
    listed = []
    for place in dict.fromkeys(first_places.values()):
        kinds = [kind for kind, first in first_places.items() if first == place]
        listed.append(text.some_of(kinds, _MOST_LISTED) + (f" in {place!r}" if place else ""))
    more = (
        f"; and others in {len(listed) - _MOST_LISTED} more places" if listed[_MOST_LISTED:] else ""
    )
    return "; ".join(listed[:_MOST_LISTED]) + more


def without_identities(port: Port) -> Port:
    """The port that the value was made at, before any operation that only passes it on."""
    while port.op.type in ("Identity", "ReadVariableOp", "Snapshot"):
        port = port.op.inputs[0]
    return port


def constant_at(port: Port) -> Any:
    """As a number or a list. None if the port is no constant."""
    port = without_identities(port)
    if port.op.type == "PlaceholderWithDefault":
        return constant_at(port.op.inputs[0])
    constant = port.op.constant
    return constant().tolist() if constant else None


def upstream(ports: Iterable[Port]) -> list[TracedOp]:
    """The operations that these ports depend on, each after its own inputs."""
    return inputs_first([port.op for port in ports], lambda op: [port.op for port in op.inputs])


def one_or_list(items: list[Any]) -> Any:
    """A model's inputs or outputs: a single one as it is, and several as a list."""
    return items if items[1:] else items[0]


def one_or_named(items: dict[str, Any]) -> Any:
    """As `one_or_list`, for a file that keeps its inputs' names and not their order."""
    return items if len(items) > 1 else next(iter(items.values()))


def leaves(nested: Any) -> list[Any]:
    """The items of nested lists and dicts. A dict's keys are sorted, as in Keras."""
    if isinstance(nested, dict):
        return leaves([nested[key] for key in sorted(nested)])
    if isinstance(nested, list):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def with_leaves(nested: Any, new_leaves: Iterable[Any]) -> Any:
    """The same lists and dicts, around other items."""
    remaining = iter(new_leaves)

    def rebuilt(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: rebuilt(item[key]) for key in sorted(item)}
        return [rebuilt(each) for each in item] if isinstance(item, list) else next(remaining)

    return rebuilt(nested)


def digest(trace: Trace) -> str:
    """Equal for the checkpoints of one model: it covers the graph and its constants, no weights."""
    return _digest_of(upstream(trace.output_ports))


def digest_of_subgraphs(trace: Trace) -> str | None:
    """A hash of the operations inside the graph's loops and branches. None if it has none."""
    pending, inner = upstream(trace.output_ports), []
    for op in pending:
        for subgraph in op.subgraphs().values() if op.subgraphs else ():
            ops = subgraph.ops_for(subgraph.outputs)
            pending += ops
            inner += [port.op for port in subgraph.arguments if not port.op.inputs] + ops
    return _digest_of(inner) if inner else None


def _digest_of(ops: list[TracedOp]) -> str:
    import hashlib  # OpenSSL is slow to load, and a summary has no use for it.

    hashed = hashlib.sha256()
    numbers = {op: number for number, op in enumerate(ops)}
    for op in ops:
        inputs = [(numbers.get(port.op), port.number) for port in op.inputs]
        attributes = {
            key: [part.tolist() for part in value] if isinstance(value, Table) else value
            for key, value in sorted(op.attributes.items())
            if key != "shared_name"
        }
        hashed.update(repr((op.type, inputs, attributes, op.weight and op.weight.path)).encode())
        if op.constant and op.weight:
            for block in op.weight.tensor._blocks():
                hashed.update(block.tobytes())
        elif op.constant:
            value = op.constant()
            hashed.update(
                repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
            )
    return hashed.hexdigest()
