"""Running a traced graph in TensorFlow, if all that it does is to compute.

Only the operations that the outputs depend on are given to TensorFlow, and only if each is on the
list below. Variables and tables get their values from our own reader, so none of the file's
initializers is run.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base import limits
from ...model import elementwise
from ...model.selection import NeedsSelectionError, cut_without
from ...model.trace import (
    FIXED_DRAWS,
    NotRunnableError,
    Port,
    Table,
    TracedOp,
    listed_by_place,
)
from .tf_frames import needed_to_run, pivots_of

_COMPUTING = """
    Add AddN All Angle Any ArgMax ArgMin AsString AvgPool AvgPool3D BatchMatMul BatchMatMulV2
    BatchMatMulV3 BatchToSpaceND BiasAdd Bincount BroadcastArgs BroadcastTo Bucketize Cast
    CheckNumerics CheckNumericsV2 Cholesky ClipByValue Complex ComplexAbs ConcatV2 Conj Const Conv
    Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 Cross Cumprod Cumsum DenseBincount
    DepthToSpace DepthwiseConv2dNative Div Einsum EnsureShape ExpandDims ExtractImagePatches FFT
    FFT2D FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Fill
    FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 Gather GatherNd GatherV2 IFFT IFFT2D IRFFT
    Identity IdentityN Imag InvertPermutation L2Loss LRN LeakyRelu Lgamma ListDiff LogSoftmax MatMul
    MatrixBandPart MatrixDeterminant MatrixDiagPartV3 MatrixDiagV3 MatrixInverse MatrixSetDiagV3
    MatrixSolve Max MaxPool MaxPool3D MaxPoolV2 Mean Min MirrorPad MulNoNan NoOp OneHot OnesLike
    Pack Pad PadV2 Placeholder PlaceholderWithDefault PreventGradient Prod RFFT Range Rank Real
    Reshape ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2
    Rint Roll ScaleAndTranslate ScatterNd Select SelectV2 Shape ShapeN Size Slice Snapshot Softmax
    SpaceToBatchND SpaceToDepth Split SplitV SquaredDifference Squeeze StridedSlice Sum
    TensorScatterAdd TensorScatterUpdate Tile TopKV2 Transpose TruncateDiv Unique Unpack
    UnsortedSegmentSum Where Xdivy Xlog1py Xlogy ZerosLike

    Assert Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile
    While EmptyTensorList OptionalFromValue OptionalNone TensorListFromTensor TensorListGetItem
    TensorListLength TensorListPushBack TensorListReserve TensorListSetItem TensorListStack

    Enter Exit LoopCond Merge NextIteration RefEnter RefSwitch Switch _SwitchN
    TensorArrayGatherV3 TensorArrayReadV3
    TensorArrayScatterV3 TensorArraySizeV3 TensorArrayV3 TensorArrayWriteV3

    Dequantize QuantizeDownAndShrinkRange QuantizeV2 QuantizedAdd QuantizedAvgPool QuantizedBiasAdd
    QuantizedConcat QuantizedConv2D QuantizedMatMul QuantizedMaxPool QuantizedMul QuantizedRelu
    QuantizedRelu6 QuantizedReshape RequantizationRange Requantize

    BatchNormWithGlobalNormalization Concat CropAndResize DecodeJpeg DecodePng NonMaxSuppressionV2
    NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5 TruncatedNormal

    RandomStandardNormal RandomUniform ReadVariableOp ResourceGather VarHandleOp VariableV2
    Bitcast RngReadAndSkip StatelessRandomUniformIntV2 StatelessRandomUniformV2

    HashTableV2 LookupTableFindV2 LookupTableSizeV2 RaggedBincount RaggedGather RaggedRange
    RaggedTensorToSparse RaggedTensorToTensor ReduceJoin SparseCross SparseCrossHashed
    SparseReshape
    SparseToDense StaticRegexReplace StringJoin StringLength StringLower StringNGrams StringSplitV2
    StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber UnicodeDecode
    UnicodeEncode
"""
ALLOWED = frozenset([*_COMPUTING.split(), *elementwise.BY_TENSORFLOW_NAME])
# These reach outside the graph. A graph that has one is not run, even if no output needs it.
OUTWARD = re.compile(
    r"File|PyFunc|^Save|Restore|Reader|Dataset|Summary|Checkpoint|Debug|Print|Remote|Rpc|^Immutable"
    r"|Vocab|LoadAndRemap|Send|Recv|Abort|Xla|^_(?!SwitchN$)"
)
# A call may run these for their effect alone. They are left out, and no output misses them.
_ONLY_REPORTING = ("Print", "PrintV2")


def _functions_used(ops: Iterable[TracedOp], library: Any) -> Iterator[tuple[TracedOp, Any]]:
    """(a loop or a branch, a function that it can call, directly or not)"""
    remaining = {function.signature.name: function for function in library.function}
    for op in ops:
        nodes = [op.definition] if op.definition is not None else []
        for node in nodes:
            held = (f.name for a in node.attr.values() for f in (a.func, *a.list.func))
            for name in filter(None, held):
                if name in remaining:
                    nodes += remaining[name].node_def
                    yield op, remaining.pop(name)
                elif all(function.signature.name != name for function in library.function):
                    raise NotRunnableError(f"{op.name!r} calls {name!r}, which is not in the file.")


def types_run_by(op: TracedOp, library: Any) -> set[str]:
    """The operation's own type, and for a loop or a branch also those in its functions."""
    if not op.subgraphs:
        return {op.type}
    return {op.type, *(n.op for _, each in _functions_used([op], library) for n in each.node_def)}


def _fix_draws(nodes: Any, *, is_function: bool) -> None:
    """Turn each random draw among the nodes into a `Fill` of its shape with one fixed number."""
    import tensorflow as tf

    for node in [node for node in nodes if node.op in FIXED_DRAWS]:
        dtype, index_type = node.attr["dtype"].type, node.attr["T"].type
        number = nodes.add(name=f"{node.name}_fixed", op="Const")
        number.attr["dtype"].type = dtype
        number.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(FIXED_DRAWS[node.op], dtype))
        if not is_function:  # In TensorFlow 1's loops, that puts the number inside the same loop.
            number.input.append(f"^{node.input[0].partition(':')[0]}")
        node.op = "Fill"
        node.input.insert(1, f"{number.name}:output:0" if is_function else number.name)
        node.ClearField("attr")
        node.attr["T"].type, node.attr["index_type"].type = dtype, index_type


def require_harmless(outputs: Sequence[Port], everything: list[TracedOp], library: Any) -> None:
    """`everything` also has what a call would run only for its effects."""
    outward = [op for op in everything if OUTWARD.search(op.type)]
    outward = [op for op in outward if op.type not in _ONLY_REPORTING]
    if outward:
        raise NotRunnableError(
            f"its graph has {listed_by_place(outward)}, which could touch files, call Python or "
            "reach a network. So it is not run."
        )
    needed = needed_to_run(outputs)
    unknown = [op for op in needed if op.type not in ALLOWED]
    for op, function in _functions_used(needed, library):
        unknown += [TracedOp(op.name, n.op) for n in function.node_def if n.op not in ALLOWED]
    if unknown:
        raise NeedsSelectionError(
            f"its graph has {listed_by_place(unknown)}. Only operations that are known to do "
            "nothing but compute are run.",
            cut_without([op for op in needed if op.type not in ALLOWED], list(outputs)),
        )
    for shape in (shape for op in needed if not op.weight for shape in op.shapes if shape):
        limits.check_tensor(shape)


def copy_of(outputs: Sequence[Port]) -> list[TracedOp]:
    """What a session needs for these outputs, as it is now. Each keeps its position."""
    ops = needed_to_run(outputs)
    return [replace(op, control_inputs=pivots_of(op)) for op in ops]


class SessionRunner:
    """A `Runner` with a TensorFlow session of its own. `ops` is from `copy_of`."""

    def __init__(
        self, inputs: list[TracedOp], ops: list[TracedOp], graph: Any, has_fixed_draws: bool = False
    ) -> None:
        import tensorflow as tf

        self._tf, self._inputs = tf, inputs
        self._ops = [op for op in ops if op.type != "Placeholder"]
        # As constants of the graph, TensorFlow would keep several copies of these.
        constants = (op for op in self._ops if op.type == "Const" and not op.control_inputs)
        self._fed_weights = {op: op.weight for op in constants if op.weight}
        part = tf.compat.v1.GraphDef(versions=graph.versions)
        part.library.function.extend(f for _, f in _functions_used(self._ops, graph.library))
        for op in dict.fromkeys([*inputs, *self._ops]):
            self._write_node(op, part.node.add())
        if has_fixed_draws:
            _fix_draws(part.node, is_function=False)
            for function in part.library.function:
                _fix_draws(function.node_def, is_function=True)
        options = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        options.graph_options.rewrite_options.disable_meta_optimizer = True
        options.operation_timeout_in_ms = 1000 * limits.TRACE_SECONDS
        self._graph = tf.Graph()
        try:
            with self._graph.as_default():
                tf.import_graph_def(part, name="")
                self._require_small_tensors()
                self._session = tf.compat.v1.Session(config=options)
                self._fill_variables_and_tables()
        except (tf.errors.OpError, ValueError, TypeError, KeyError) as error:
            raise NotRunnableError(f"TensorFlow rejects its graph: {_brief(error)}") from None

    def _require_small_tensors(self) -> None:
        """A frozen graph states no shapes, but TensorFlow has just worked them out."""
        for op in self._graph.get_operations():
            for shape in (each.shape for each in op.outputs if each.shape.rank):
                limits.check_tensor(shape.as_list())

    def _write_node(self, op: TracedOp, node: Any) -> None:
        if op in self._inputs or op in self._fed_weights:
            node.op = "Placeholder"
            node.attr["dtype"].type = self._tf.as_dtype(op.dtypes[0]).as_datatype_enum
            shape = op.weight.tensor.shape if op.weight else Port(op).shape
            if shape:  # An input takes any batch, even if the file states one.
                sizes = shape if op.weight else (None, *shape[1:])
                node.attr["shape"].shape.CopyFrom(self._tf.TensorShape(sizes).as_proto())
        else:
            node.op = op.type
            for key in (key for key in op.definition.attr if not key.startswith("_")):
                node.attr[key].CopyFrom(op.definition.attr[key])
            if op.weight and op.type == "Const":  # Nothing can be fed inside a loop.
                tensor = self._tf.make_tensor_proto(np.asarray(op.weight.tensor))
                node.attr["value"].tensor.CopyFrom(tensor)
        node.name = f"op{op.position}"
        node.input.extend(f"op{port.op.position}:{port.number}" for port in op.inputs)
        node.input.extend(f"^op{each.position}" for each in op.control_inputs)
        if "shared_name" in node.attr or op.type in ("VarHandleOp", "HashTableV2"):
            node.attr["shared_name"].s = node.name.encode()  # Two variables may have one name.

    def _tensor(self, port: Port) -> Any:
        return self._graph.get_tensor_by_name(f"op{port.op.position}:{port.number}")

    def _fill_variables_and_tables(self) -> None:
        tf, steps, values = self._tf, [], {}

        def fed(array: np.ndarray, dtype: Any) -> Any:
            placeholder = tf.compat.v1.placeholder(dtype)
            values[placeholder] = array
            return placeholder

        for op in self._ops:
            handle = self._tensor(Port(op)) if op.type.startswith(("Var", "Hash")) else None
            if isinstance(table := op.attributes.get("table"), Table):
                keys = fed(table.keys, op.attributes["key_dtype"])
                found = fed(table.values, op.attributes["value_dtype"])
                steps.append(
                    tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=found)
                )
            elif op.weight and handle is not None:
                value = fed(np.asarray(op.weight.tensor), op.attributes["dtype"])
                if op.type == "VarHandleOp":
                    steps.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
                else:
                    steps.append(tf.raw_ops.Assign(ref=handle, value=value).op)
        self._session.run(steps, values)

    def __call__(
        self, inputs: Sequence[np.ndarray], ports: Collection[Port]
    ) -> dict[Port, np.ndarray]:
        feed = {self._tensor(Port(op)): x for op, x in zip(self._inputs, inputs, strict=True)}
        feed |= {
            self._tensor(Port(op)): np.asarray(w.tensor) for op, w in self._fed_weights.items()
        }
        try:
            arrays = self._session.run([*map(self._tensor, ports)], feed)
        except (self._tf.errors.OpError, ValueError, TypeError) as error:
            raise NotRunnableError(f"TensorFlow cannot run its graph: {_brief(error)}") from None
        return dict(zip(ports, map(np.asarray, arrays)))


def _brief(error: Exception) -> str:
    """TensorFlow puts a Python traceback before the cause, and often another after it."""
    cause = str(error).partition("Original stack trace")[0].rpartition("\nNode: ")[2]
    return " ".join(cause.split())[:300]
