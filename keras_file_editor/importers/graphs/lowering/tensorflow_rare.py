"""TensorFlow's operations that no pattern looks for. Most become one `call` of Keras operations."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ....model.trace import Table, TracedOp
from ....ops import creating
from ....ops.handlers import Handlers
from ....ops.operands import keras_ops
from ....ops.sizes import UnsupportedError
from ....ops.tables import TENSORFLOW
from ....runtime.keras_internals import import_keras
from .. import ir
from ..ir import IrValue

HANDLERS = Handlers()
# These take their inputs in the order of the function, and have no attributes.
_FUNCTIONS = {
    **{op: op.lower() for op in ("Cholesky", "Cross", "Roll", "Xdivy", "Xlog1py", "Xlogy")},
    **{"MulNoNan": "multiply_no_nan", "MatrixDeterminant": "det", "TopKV2": "top_k"},
}


@HANDLERS.handles(*_FUNCTIONS)
def _as_function(op: TracedOp, *inputs: IrValue) -> list[IrValue]:
    return ir.call(TENSORFLOW[_FUNCTIONS[op.type]], *inputs)


@HANDLERS.handles("Cumsum", "Cumprod")
def _cumulative(op: TracedOp, x: IrValue, axis: IrValue) -> list[IrValue]:
    options = {key: op.attributes[key] for key in ("exclusive", "reverse")}
    function = functools.partial(TENSORFLOW[op.type.lower()], axis=axis.number, **options)
    return ir.call(function, x, result=(x.shape, x.dtype))


@HANDLERS.handles("MatrixInverse", "MatrixSolve")
def _solve(op: TracedOp, matrix: IrValue, *right_side: IrValue) -> list[IrValue]:
    matrix = ir.swap_last_axes(matrix) if op.attributes.get("adjoint") else matrix
    return ir.call(TENSORFLOW["solve" if right_side else "inv"], matrix, *right_side)


@HANDLERS.handles("Bucketize")
def _bucketize(op: TracedOp, x: IrValue) -> IrValue:
    """Counts the boundaries that each element is not below. NaN thus gets the last bucket."""
    boundaries = x.graph.constant(op.attributes["boundaries"], "float32")
    is_below = ir.apply("less", ir.expand_dims(ir.cast(x, "float32"), -1), boundaries)
    is_reached = ir.cast(ir.apply("logical_not", is_below), "int32")
    return ir.reduce("sum", is_reached, [-1], keepdims=False)


def _constant_and_operand(op: TracedOp, kind: str) -> tuple[int, TracedOp] | None:
    """Returns (the number, the tensor's op) if `op` is a `kind` of a constant and a tensor.

    `kind` is "Minimum" or "Maximum".
    """
    if op.type == kind:
        for number, other in op.inputs, op.inputs[::-1]:
            if number.op.constant:
                return int(number.op.constant()), other.op
    return None


def number_of_bins(size: TracedOp) -> int:
    """The fixed number of bins that the op `size` computes. Raises if the data decide it.

    `bincount(ids, minlength=5, maxlength=5)` has `min(5, max(5, largest id + 1))` bins: five.
    """
    if minimum := _constant_and_operand(size, "Minimum"):
        most_bins, inner = minimum
        if maximum := _constant_and_operand(inner, "Maximum"):
            fewest_bins, _ = maximum
            if fewest_bins >= most_bins:
                return most_bins
    raise UnsupportedError("its number of bins depends on the values that it counts")


@HANDLERS.handles("DenseBincount")
def _count(op: TracedOp, ids: IrValue, size: IrValue, weights: IrValue) -> IrValue:
    """Counts how often each id occurs along the last axis, by summing their one-hot vectors."""
    if 0 not in weights.shape:  # An empty tensor stands for no weights.
        raise UnsupportedError("it counts with weights")
    size_port = op.inputs[1]  # `size` as the file has it, for when it is no constant.
    bins = size.number or number_of_bins(size_port.op)
    one, zero = ids.graph.constant(1, op.dtypes[0]), ids.graph.constant(0, op.dtypes[0])
    one_hot = ir.one_hot(ids, bins, on=one, off=zero)
    reduction = "max" if op.attributes["binary_output"] else "sum"
    return ir.reduce(reduction, one_hot, [-2], keepdims=False)  # `one_hot` is (..., ids, bins).


@HANDLERS.handles("AsString")
def _as_string(op: TracedOp, x: IrValue) -> IrValue:
    """Adds a node that only a hash can read. Keras has no such operation, but its Hashing layer
    writes whole numbers out by itself.
    """
    return x.graph.add("as_string", [x], x.shape, "string")


@HANDLERS.handles("StringToHashBucketFast", "StringToHashBucketStrong")
def _hash_buckets(op: TracedOp, x: IrValue) -> list[IrValue]:
    if x.op == "as_string" and "int" in x.inputs[0].dtype:
        x = x.inputs[0]  # The Hashing layer turns whole numbers into strings by itself.

    def hashed(tensor: Any) -> Any:
        return import_keras().layers.Hashing(
            op.attributes["num_buckets"], salt=op.attributes.get("key")
        )(tensor)

    return ir.call(hashed, x, result=(x.shape, "int64"))


@HANDLERS.handles("RandomStandardNormal")
def _random_normal(op: TracedOp, shape: IrValue) -> list[IrValue]:
    # The zeros only give the draw its shape.
    zeros = ir.full(shape.graph, ir.sizes_in(shape), 0, op.dtypes[0])
    return ir.call(creating.standard_normal, zeros, result=(zeros.shape, zeros.dtype))


@HANDLERS.handles("RandomUniform")
def _random_uniform(op: TracedOp, shape: IrValue) -> list[IrValue]:
    """Adds a node that `as_dropout` looks for. Keras has no such layer, so any other use fails."""
    results = [(ir.sizes_in(shape), op.dtypes[0])]
    return shape.graph.add_node("random_uniform", [], results).outputs


@HANDLERS.handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
@HANDLERS.handles("FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(op: TracedOp, x: IrValue, *limits: IrValue) -> IrValue:
    """Round to evenly spaced levels between two limits, which move so that zero is a level."""
    if limits:
        low, high = limits
    else:  # FakeQuantWithMinMaxArgs has them as attributes.
        low, high = (x.graph.constant(op.attributes[key], x.dtype) for key in ("min", "max"))
    first_level = 1.0 if op.attributes["narrow_range"] else 0.0
    last_level = 2.0 ** op.attributes["num_bits"] - 1
    step = ir.divide(ir.subtract(high, low), last_level - first_level)

    def rounded(value: IrValue) -> IrValue:
        return ir.clip(ir.apply("floor", ir.add(value, 0.5)), first_level, last_level)

    level_of_zero = rounded(ir.subtract(first_level, ir.apply("divide_no_nan", low, step)))
    level = rounded(ir.add(ir.apply("divide_no_nan", x, step), level_of_zero))
    quantized = ir.multiply(ir.subtract(level, level_of_zero), step)
    lowest, highest = (
        ir.multiply(ir.subtract(end, level_of_zero), step) for end in (first_level, last_level)
    )
    clipped = ir.apply("minimum", ir.apply("maximum", x, lowest), highest)
    # The result is `quantized`, but its gradient is that of `clipped`.
    return ir.add(clipped, ir.apply("stop_gradient", ir.subtract(quantized, clipped)))


@HANDLERS.handles("HashTableV2")
def _table(op: TracedOp) -> Table:
    if "table" not in op.attributes:
        raise UnsupportedError("its contents are not in the graph")
    return op.attributes["table"]


@HANDLERS.handles("LookupTableSizeV2")
def _table_size(op: TracedOp, table: Table) -> np.ndarray:
    return np.array(len(table.keys))


def _looked_up(table: Table, default: Any, keys: Any) -> Any:
    """Looks up a Keras tensor of keys in the table. A key that is not there gives `default`.

    It first finds each key's place in the table, counted from 1 and with 0 for none.
    """
    layers, ops = import_keras().layers, keras_ops()
    if table.keys.dtype.hasobject:  # The keys are strings.
        words = [key.decode() for key in table.keys]
        unknown = "[UNK]" + "_" * max(map(len, words), default=0)  # It is longer than any key.
        places = layers.StringLookup(vocabulary=words, oov_token=unknown)(keys)
    else:  # An IntegerLookup would run only on TensorFlow.
        is_key = ops.cast(ops.equal(keys[..., None], table.keys), "int32")
        places = ops.sum(is_key * np.arange(1, len(table.keys) + 1, dtype="int32"), axis=-1)
    if not table.values.dtype.hasobject:  # The values are numbers.
        return ops.take(np.array([default, *table.values], table.values.dtype), places)
    words = [value.decode() for value in table.values]
    return layers.StringLookup(vocabulary=words, oov_token=default.decode(), invert=True)(places)


def looked_up(table: Table, keys: IrValue, default: Any, dtype: str) -> IrValue:
    function = functools.partial(_looked_up, table, default)
    return ir.call(function, keys, result=(keys.shape, dtype))[0]


@HANDLERS.handles("LookupTableFindV2")
def _look_up(op: TracedOp, table: Table, keys: IrValue, default: IrValue) -> IrValue:
    return looked_up(table, keys, default.array.item(), op.dtypes[0])


def words_at(words: np.ndarray, indices: IrValue) -> IrValue:
    """`words[indices]`, as when a classifier gives the names of its classes."""
    # A StringLookup takes each word only once.
    distinct, numbers = np.unique(words, return_inverse=True)
    vocabulary = [word.decode() for word in distinct]
    unknown = "[UNK]" + "_" * max(map(len, vocabulary))  # It is longer than any word.

    def looked_up(tensor: Any) -> Any:
        places = keras_ops().take(np.int32(numbers + 1), tensor)  # Place 0 is the unknown word's.
        return import_keras().layers.StringLookup(
            vocabulary=vocabulary, oov_token=unknown, invert=True
        )(places)

    return ir.call(looked_up, indices, result=(indices.shape, "string"))[0]
