"""Keras 2 kept calls of TensorFlow's functions as layers. Keras operations take their place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...model.config import write_config
from ...model.graph import TF_OP_LAYERS, Call, Component, Constant, map_nested, name_in_graph
from ...runtime import built_ins
from .. import tf_functions, tf_graph_ops
from ..interface import Migration, Note, Pass, refusal
from ..tf_functions import Sources, UnsupportedCallError
from ..tf_graph_ops import TfCall

_UNKNOWN_FORM = UnsupportedCallError, KeyError, TypeError, ValueError, IndexError


def _function(op: Component) -> str:
    return str(op.settings.get("function") or op.settings.get("node_def", {}).get("op"))


def _calls(op: Component) -> Iterator[TfCall]:
    function = _function(op)
    for call in op.calls:
        first, keywords = map_nested(
            lambda item: item.value if isinstance(item, Constant) else item,
            [call.args[0], call.kwargs],
        )
        if op.class_name == "TensorFlowOpLayer":
            yield tf_graph_ops.as_call(op.settings, first)
        elif any(module in function for module in ("backend", "image", "numpy")):
            raise UnsupportedCallError  # Other functions under the same last name.
        else:
            yield TfCall(function.rpartition(".")[2], first, keywords)


def _convert(op: Component, sources: Sources) -> None:
    translated = [tf_functions.translate(call, sources) for call in _calls(op)]
    new = translated[0][0]
    accepted = built_ins.arguments(new.class_name, new.fields["module"])
    if accepted is None or any(write_config(other) != write_config(new) for other, _ in translated):
        raise UnsupportedCallError
    if "name" in accepted:
        new.settings["name"] = name_in_graph(op)
    op.replace_with(new)
    op.calls = [Call(inputs) for _, inputs in translated]


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    ops = {each: _function(each) for each in layer.layers if each.class_name in TF_OP_LAYERS}
    if not ops or not layer.graph or layer.graph.is_sequential:
        return
    sources: Sources = {}
    for op in ops:
        with contextlib.suppress(*_UNKNOWN_FORM):
            (sources[op],) = _calls(op)
    failed = []
    for op in ops:
        try:
            _convert(op, sources)
        except _UNKNOWN_FORM:
            failed.append(op)
    # What only computed a size for a reshape is no longer used.
    used = layer.graph.used_layers()
    layer.graph.layers = [each for each in layer.layers if each in used or each not in ops]
    for op in filter(used.__contains__, failed):
        yield refusal(
            f"Its layer {op.name!r} calls TensorFlow's {ops[op]} in a way that has no exact "
            "counterpart."
        )
    if len(failed) < len(ops):
        yield Note("TensorFlow op layers are gone; Keras operations take their place.")


PASS = Pass("tf_op_layers", _rewrite)
