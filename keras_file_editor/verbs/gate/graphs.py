"""The operations of a graph that do more than compute, in any of its functions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...formats import exported
from ...formats.interface import Probe
from ...formats.tensorflow.tf_trace_run import ALLOWED, OUTWARD

# These have a state, and it stays inside the graph.
_WITH_AN_INNER_STATE = re.compile(
    r"(Resource)?(Sparse)?(Apply|Scatter|Gather|StridedSliceAssign)\w*|Assign\w*|Var\w+|Read\w*Var\w*"
    r"|IsVariableInitialized|CountUpTo|(Destroy)?TemporaryVariable|DestroyResourceOp|DisableCopyOnRead"
    r"|\w*Random\w*|Multinomial|Stateful(Uniform|StandardNormal|TruncatedNormal)\w*|Cudnn\w+|Timestamp"
    r"|\w*HashTable\w*|LookupTable\w+|InitializeTable(V2)?|TensorArray\w*|Stack\w*|\w*Queue\w*|Print"
    r"|(Scalar|Histogram|Image|Audio|Merge|Tensor)Summary(V2)?|IteratorGetNext\w*"
)
# Each of these takes a path. Savers and tables have them, and they are judged by that path.
_OF_A_SAVER = re.compile(r"Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|ShardedFilename")
_SAVERS_FILE_NAME = re.compile(r"(.*/)?save(_\d+)?/(Const|filename)")
_OF_A_TABLE = re.compile(r"InitializeTableFromTextFile(V2)?")
_COMPUTING_IN_TFLITE = (
    *("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc", "Convolution2DTransposeBias"),
    *("MaxPoolingWithArgmax2D", "MaxUnpooling2D", "TFLM_DECODE"),
)
_COMPUTING_IN_ONNX = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")

Place = tuple[str, str]  # (a function, or "" for the graph itself; a node or an argument)


def is_listed(operation: str) -> bool:
    """Whether a TensorFlow operation only computes, as far as that shows without TensorFlow."""
    return operation in ALLOWED


def _only_computes(node: Any) -> bool:
    """Whether a TensorFlow node is known to touch nothing outside the graph."""
    from tensorflow.python.framework import op_def_registry

    if is_listed(node.op) or _WITH_AN_INNER_STATE.fullmatch(node.op):
        return True
    if node.op == "PrintV2":  # It can also append to a file.
        return not node.attr["output_stream"].s.startswith(b"file:")
    definition = op_def_registry.get(node.op)
    is_outward = OUTWARD.search(node.op) or "Proto" in node.op  # Those read descriptor files.
    return definition is not None and not definition.is_stateful and not is_outward


def _place_of(function: str, reference: str) -> Place:
    """The place that an input such as `concat:output:0` refers to inside `function`."""
    node_name, _, _output = reference.partition(":")
    return function, node_name


def _sources_of_arguments(
    nodes: dict[Place, Any], functions: dict[str, Any]
) -> dict[Place, list[Place | None]]:
    """{a function's argument: what each caller passes for it, or None if that is not known}

    It is known only for a plain call, and not for a loop's body or a branch.
    """
    sources: dict[Place, list[Place | None]] = {}
    for (caller, _), node in nodes.items():
        # A node calls a function by having it as its op, or by naming it in an attribute.
        called = [node.op]
        for attribute in node.attr.values():
            called += [function.name for function in (attribute.func, *attribute.list.func)]
        is_plain_call = node.op.endswith("PartitionedCall") or node.op in functions
        for name in called:
            if name not in functions:
                continue
            for number, argument in enumerate(functions[name].signature.input_arg):
                is_known = is_plain_call and number < len(node.input)
                source = _place_of(caller, node.input[number]) if is_known else None
                sources.setdefault((name, argument.name), []).append(source)
    return sources


def _asset_places(meta_graph: Any) -> set[Place]:
    """The nodes that the loader feeds with the path of a file inside the model's `assets`."""
    assets = list(meta_graph.asset_file_def)
    if "saved_model_assets" in meta_graph.collection_def:
        from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

        listed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets += [AssetFileDef.FromString(packed.value) for packed in listed]
    return {
        _place_of("", asset.tensor_info.name)
        for asset in assets
        if not _leads_elsewhere(asset.filename.encode())
    }


class _Paths:
    """Finds where the path comes from that an operation reads or writes.

    Attributes:
        nodes: Every node of the graph and of its functions.
    """

    def __init__(self, graph: Any, meta_graph: Any) -> None:
        functions = {function.signature.name: function for function in graph.library.function}
        self.nodes = {("", node.name): node for node in graph.node}
        for name, function in functions.items():
            self.nodes |= {(name, node.name): node for node in function.node_def}
        self._argument_sources = _sources_of_arguments(self.nodes, functions)
        self._file_name: Place | None = None  # The loader feeds it with the checkpoint's path.
        self._assets: set[Place] = set()
        if meta_graph:
            self._file_name = _place_of("", meta_graph.saver_def.filename_tensor_name)
            self._assets = _asset_places(meta_graph)

    def _roots(self, start: Place) -> Iterator[Place | None]:
        """The nodes that the value at `start` is made from, followed back through calls.

        The search stops at nodes without inputs and at the checkpoint's file name. None stands for
        a source that cannot be followed.
        """
        pending: list[Place | None] = [start]
        seen = set()
        while pending:
            place = pending.pop()
            if place in seen:
                continue
            seen.add(place)
            if place is None:
                yield None
            elif place not in self.nodes:  # Then it is a function's argument.
                pending += self._argument_sources.get(place, [])
            else:
                # An input that starts with `^` only says what must run first.
                inputs = [name for name in self.nodes[place].input if name[0] != "^"]
                if inputs and not self._is_the_file_name(place):
                    function, _ = place
                    pending += [_place_of(function, name) for name in inputs]
                else:
                    yield place

    def _is_the_file_name(self, place: Place) -> bool:
        """Whether the loader feeds this node with the checkpoint's path."""
        function, name = place
        if place == self._file_name:
            return True
        # A saver's node is also known by its usual name, `save/Const`, outside any function.
        return not function and bool(_SAVERS_FILE_NAME.fullmatch(name))

    def _texts_at(self, place: Place) -> list[bytes]:
        """The strings that the node holds, if it is a constant."""
        node = self.nodes[place]
        return list(node.attr["value"].tensor.string_val) if "value" in node.attr else []

    def uses_only_the_models_files(self, place: Place) -> bool:
        """Whether the operation only touches the checkpoint or an asset that the loader names."""
        node = self.nodes[place]
        is_a_table = _OF_A_TABLE.fullmatch(node.op)
        # The path is the first input, unless the table or the checkpoints to merge come before it.
        path_input = 1 if is_a_table or node.op == "MergeV2Checkpoints" else 0
        if len(node.input) <= path_input:
            return False
        function, _ = place
        followed = list(self._roots(_place_of(function, node.input[path_input])))
        if None in followed:  # A part of the path cannot be followed.
            return False
        roots = [root for root in followed if root]
        if is_a_table:  # Its path must be an asset's, and not be written into the graph.
            return all(root in self._assets or not self._texts_at(root) for root in roots)
        # A saver appends such as `_temp/part` to the checkpoint's path.
        for root in roots:
            if not self._is_the_file_name(root):
                for text in self._texts_at(root):
                    if not text.startswith((b"_temp", b".part", b"/part")) or b".." in text:
                        return False
        return any(map(self._is_the_file_name, roots))


def _leads_elsewhere(path: bytes) -> bool:
    """Whether the path may lead out of the folder that it is relative to."""
    return b".." in path or path.startswith((b"/", b"\\")) or b":" in path


def _in_graph(graph: Any, meta_graph: Any = None) -> Iterator[tuple[str, str]]:
    """(the node's place, a sentence) for each node that is not known to only compute."""
    paths = _Paths(graph, meta_graph)
    functions = {function.signature.name for function in graph.library.function}
    for place, node in paths.nodes.items():
        takes_a_path = _OF_A_SAVER.fullmatch(node.op) or _OF_A_TABLE.fullmatch(node.op)
        if takes_a_path and paths.uses_only_the_models_files(place):
            continue
        # A call is fine, since the function's nodes are checked too. But a function that is named
        # like a dangerous operation must not excuse that operation.
        is_a_call = node.op in functions and not takes_a_path and not OUTWARD.search(node.op)
        if not (is_a_call or _only_computes(node)):
            yield "/".join(filter(None, place)), _objection_to(node.op)


def _objection_to(operation: str) -> str:
    return f"The graph has the operation {operation}, which is not known to only compute."


def in_tensorflow(probe: Probe, kind: str) -> Iterator[tuple[str, str]]:
    """(a node's place, a sentence) for each node of a TensorFlow file that may do more than
    compute.

    `kind` is `SavedModel`, `MetaGraphDef` or `GraphDef`. The file may be text or binary.
    """
    exported.import_tensorflow("It is a TensorFlow graph. Reading it")
    from google.protobuf import text_format
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    message = {"SavedModel": SavedModel, "MetaGraphDef": MetaGraphDef, "GraphDef": GraphDef}[kind]()
    data = probe.window.read(0, probe.window.size)
    with exported.parsing(f"a {kind}"):
        is_text = re.match(rb"[\s#a-z_]{4}", data)  # It starts with a field's name or a comment.
        if is_text:
            text_format.Parse(data, message)
        else:
            message.ParseFromString(data)
        if kind == "GraphDef":
            yield from _in_graph(message)
        elif kind == "MetaGraphDef":
            yield from _in_graph(message.graph_def, message)
        else:
            for meta_graph in message.meta_graphs:
                yield from _in_graph(meta_graph.graph_def, meta_graph)


def in_tflite(probe: Probe) -> Iterator[tuple[str, str]]:
    """As `in_tensorflow`, for custom operators. `FlexAdd`, for one, is TensorFlow's `Add`."""
    from ...formats.tflite.reading import custom_operators

    for code in custom_operators(probe.window):
        is_from_tensorflow = code.startswith("Flex") and is_listed(code.removeprefix("Flex"))
        if not is_from_tensorflow and code not in _COMPUTING_IN_TFLITE:
            yield "", _objection_to(code)


def in_onnx(probe: Probe) -> Iterator[tuple[str, str]]:
    """As `in_tensorflow`, for the nodes from a domain that is not known to only compute."""
    from ...formats.onnx.onnx_model import OnnxModel, type_of
    from ...formats.onnx.onnx_subgraphs import all_nodes

    with exported.parsing("ONNX"):
        for node in all_nodes(OnnxModel.read(probe).proto.graph.node):
            if node.domain not in _COMPUTING_IN_ONNX:
                yield node.name, _objection_to(type_of(node))
