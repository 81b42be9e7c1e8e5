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
# The first input of each is a path. Savers and tables have them, and they are judged by that path.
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
    from tensorflow.python.framework import op_def_registry

    if is_listed(node.op) or _WITH_AN_INNER_STATE.fullmatch(node.op):
        return True
    if node.op == "PrintV2":  # It can also append to a file.
        return not node.attr["output_stream"].s.startswith(b"file:")
    known = op_def_registry.get(node.op)
    is_outward = OUTWARD.search(node.op) or "Proto" in node.op  # That one reads its descriptors.
    return known is not None and not known.is_stateful and not is_outward


class _Paths:
    """Where the path comes from that an operation reads or writes."""

    def __init__(self, graph: Any, meta_graph: Any) -> None:
        functions = {each.signature.name: each for each in graph.library.function}
        self.nodes = {("", node.name): node for node in graph.node}
        self.nodes |= {(name, n.name): n for name, f in functions.items() for n in f.node_def}
        self._given: dict[Place, list[Place | None]] = {}
        for (home, _), node in self.nodes.items():
            called = [
                node.op,
                *(f.name for a in node.attr.values() for f in (a.func, *a.list.func)),
            ]
            is_plain_call = node.op.endswith("PartitionedCall") or node.op in functions
            for name in (name for name in called if name in functions):
                for number, argument in enumerate(functions[name].signature.input_arg):
                    is_known = is_plain_call and number < len(node.input)
                    source = self.place_of(home, node.input[number]) if is_known else None
                    self._given.setdefault((name, argument.name), []).append(source)
        self._file_name = meta_graph and self.place_of(
            "", meta_graph.saver_def.filename_tensor_name
        )
        assets = list(meta_graph.asset_file_def) if meta_graph else []
        if meta_graph and "saved_model_assets" in meta_graph.collection_def:
            from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

            listed = meta_graph.collection_def["saved_model_assets"].any_list.value
            assets += [AssetFileDef.FromString(each.value) for each in listed]
        inside = (each for each in assets if not _leads_elsewhere(each.filename.encode()))
        self._assets = {self.place_of("", each.tensor_info.name) for each in inside}

    @staticmethod
    def place_of(home: str, reference: str) -> Place:
        return home, reference.partition(":")[0]

    def _roots(self, start: Place) -> Iterator[Place | None]:
        """None stands for one that cannot be followed."""
        pending: list[Place | None] = [start]
        seen = set()
        while pending:
            place = pending.pop()
            if place in seen:
                continue
            seen.add(place)
            node = self.nodes.get(place) if place else None
            inputs = [each for each in node.input if each[0] != "^"] if node else []
            if place and inputs and not self._is_the_file_name(place):
                pending += [self.place_of(place[0], each) for each in inputs]
            elif place and node is None:
                pending += self._given.get(place, [])
            else:
                yield place

    def _is_the_file_name(self, place: Place) -> bool:
        return place == self._file_name or bool(
            not place[0] and _SAVERS_FILE_NAME.fullmatch(place[1])
        )

    def _texts_at(self, place: Place) -> list[bytes]:
        node = self.nodes[place]
        return list(node.attr["value"].tensor.string_val) if "value" in node.attr else []

    def is_the_loader_s_own(self, place: Place) -> bool:
        """Whether the operation only touches the checkpoint or an asset that the loader names."""
        node = self.nodes[place]
        number = 1 if _OF_A_TABLE.fullmatch(node.op) or node.op == "MergeV2Checkpoints" else 0
        found = (
            [*self._roots(self.place_of(place[0], node.input[number]))]
            if node.input[number:]
            else [None]
        )
        roots = [each for each in found if each]
        if len(roots) < len(found):
            return False
        if _OF_A_TABLE.fullmatch(node.op):
            return all(each in self._assets or not self._texts_at(each) for each in roots)
        others = [
            text
            for each in roots
            if not self._is_the_file_name(each)
            for text in self._texts_at(each)
        ]
        is_appended = all(
            text.startswith((b"_temp", b".part", b"/part")) and b".." not in text for text in others
        )
        return any(map(self._is_the_file_name, roots)) and is_appended


def _leads_elsewhere(path: bytes) -> bool:
    return b".." in path or path.startswith((b"/", b"\\")) or b":" in path


def _in_graph(graph: Any, meta_graph: Any = None) -> Iterator[tuple[str, str]]:
    paths = _Paths(graph, meta_graph)
    functions = {each.signature.name for each in graph.library.function}
    for place, node in paths.nodes.items():
        takes_a_path = _OF_A_SAVER.fullmatch(node.op) or _OF_A_TABLE.fullmatch(node.op)
        if takes_a_path and paths.is_the_loader_s_own(place):
            continue
        is_a_call = node.op in functions and not takes_a_path and not OUTWARD.search(node.op)
        if not (is_a_call or _only_computes(node)):
            yield "/".join(filter(None, place)), _about(node.op)


def _about(operation: str) -> str:
    return f"The graph has the operation {operation}, which is not known to only compute."


def in_tensorflow(probe: Probe, kind: str) -> Iterator[tuple[str, str]]:
    """`kind` is `SavedModel`, `MetaGraphDef` or `GraphDef`."""
    exported.import_tensorflow("It is a TensorFlow graph. Reading it")
    from google.protobuf import text_format
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    message = {"SavedModel": SavedModel, "MetaGraphDef": MetaGraphDef, "GraphDef": GraphDef}[kind]()
    data = probe.window.read(0, probe.window.size)
    with exported.parsing(f"a {kind}"):
        if re.match(rb"[\s#a-z_]{4}", data):
            text_format.Parse(data, message)
        else:
            message.ParseFromString(data)
        if kind == "GraphDef":
            yield from _in_graph(message)
        for each in {
            "SavedModel": getattr(message, "meta_graphs", ()),
            "MetaGraphDef": [message],
        }.get(kind, ()):
            yield from _in_graph(each.graph_def, each)


def in_tflite(probe: Probe) -> Iterator[tuple[str, str]]:
    from ...formats.tflite.reading import custom_operators

    for code in custom_operators(probe.window):
        is_from_tensorflow = code.startswith("Flex") and is_listed(code.removeprefix("Flex"))
        if not is_from_tensorflow and code not in _COMPUTING_IN_TFLITE:
            yield "", _about(code)


def in_onnx(probe: Probe) -> Iterator[tuple[str, str]]:
    from ...formats.onnx.onnx_model import OnnxModel, type_of
    from ...formats.onnx.onnx_subgraphs import all_nodes

    with exported.parsing("ONNX"):
        nodes = all_nodes(OnnxModel.read(probe).proto.graph.node)
        yield from (
            (n.name, _about(type_of(n))) for n in nodes if n.domain not in _COMPUTING_IN_ONNX
        )
