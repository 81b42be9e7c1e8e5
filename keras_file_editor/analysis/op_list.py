"""The growing list of a dataflow's ops. It leaves out those that change nothing."""

from __future__ import annotations

from typing import Any

from ..model import layer_facts
from ..model.graph import Component
from . import op_kinds
from .automatic_masks import SpelledOutMasks
from .dataflow import Axes, Op, Port

_FLOATS = ("bfloat16", "float16", "float32", "float64")  # Narrowest first.


def _only_restates(op: Op) -> bool:
    """Whether it does nothing to a lookup's counts, other than give them their dtype or shape.

    A repair adds such layers to a Keras 2 model, and the user's own model need not have them.
    """
    before = op.inputs[0].op
    if before.kind not in layer_facts.LOOKUPS or before.settings.get("output_mode", "int") == "int":
        return False
    if op.kind == "Rescaling":
        return op.settings.get("scale") == 1 and not op.settings.get("offset")
    return op.kind == "Flatten" and before.kind == "TextVectorization"


def _before_casting(port: Port, dtype: str) -> Port:
    """A layer casts floats to its own dtype, so a cast to that dtype in front of it is idle."""
    if port.op.kind == "Cast" and port.op.settings.get("dtype") == dtype:
        source = port.op.inputs[0]
        if source.dtype in _FLOATS:
            return port._replace(op=source.op, output=source.output)
    return port


class OpList:
    def __init__(self) -> None:
        self._ops: list[Op] = []
        self.spelled_out_masks = SpelledOutMasks()

    def _add(self, op: Op) -> Op:
        op.number = len(self._ops)
        self._ops.append(op)
        if op.inputs:
            self.spelled_out_masks.note(op)
        return op

    def leading_to(self, ports: list[Port]) -> list[Op]:
        """The ops that these ports depend on. Those that only rebuilt an automatic mask are
        left out.
        """
        used = {port.op for port in ports}
        for op in reversed(self._ops):
            if op in used:
                used.update(port.op for port in op.inputs)
        return [op for op in self._ops if op in used]

    def add_input(self, layer: Component) -> Port:
        shape, dtype = layer.settings.get("batch_shape"), layer.settings.get("dtype")
        dtype = dtype if isinstance(dtype, str) else None
        op = self._add(Op("Input", {"shape": shape, "dtype": dtype}, [], layer.name))
        return Port(op, rank=len(shape) if isinstance(shape, list) else None, dtype=dtype)

    def with_transposition_made(self, port: Port, name: str | None) -> Port:
        if not port.axes:
            return port
        op = Op(
            "Transpose", {"axes": list(port.axes)}, [port.untransposed()], name, is_substep=True
        )
        return port._replace(op=self._add(op), output=0, axes=None)

    def converted(self, port: Port, dtype: Any, name: str | None) -> Port:
        """The tensor as `dtype`. That is an op only where it can change the values."""
        if not isinstance(dtype, str) or dtype == port.dtype:
            return port
        is_whole_to_whole = "int" in dtype and port.dtype not in _FLOATS
        if dtype in ("float32", "float64", "string") or is_whole_to_whole:
            return port._replace(dtype=dtype)
        cast = self.apply(Op("Cast", {"dtype": dtype}, [port], name, is_substep=True))
        return cast._replace(dtype=dtype, shape=port.shape, mask=port.mask)

    def autocast(self, port: Port, dtype: str, name: str | None) -> Port:
        """The tensor as a layer's `call` gets it. Keras casts floats, and leaves integers alone."""
        is_float = port.dtype is None or port.dtype in _FLOATS
        return self.converted(port, dtype, name) if is_float else port

    def apply_layer(self, op: Op, step_axes: int) -> Port:
        """Add a layer's op, unless the layer does nothing at inference. Returns its output, with
        its dtype.

        `step_axes` is the number of TimeDistributed layers around it.
        """
        first, dtype = op.inputs[0], op.settings.get("dtype", "float32")
        facts = layer_facts.of(op.kind)
        if facts.outside_training == "casts its input" and not op.settings.get("training"):
            return self.converted(first, dtype, op.name)
        if facts.outside_training and not op.settings.get("training"):
            return self.autocast(first, dtype, op.name)
        if _only_restates(op):
            return first
        if op.kind == "Transpose":  # It may go on as a pending transposition, which has no dtype.
            op.inputs[0] = self.autocast(first, op.settings.pop("dtype", dtype), op.name)
        else:
            op.inputs = [_before_casting(port, dtype) for port in op.inputs]

        only_moves = facts.is_spatial or facts.packs_features or op.kind == "Transpose"
        if only_moves and first.dtype not in (None, *_FLOATS):
            if facts.is_spatial:  # Whole numbers are pooled and resized to whole numbers.
                op.settings["the dtype of its input"] = first.dtype
            dtype = first.dtype
        elif facts.chooses_its_dtype:
            dtype = "int64"
        return self.apply(op, step_axes)._replace(dtype=dtype)

    def apply_operation(self, op: Op, step_axes: int) -> Port:
        """An operation computes in the dtype of its inputs, where a layer has one of its own."""
        if op.kind == "Identity":
            return op.inputs[0]
        dtypes = [port.dtype for port in op.inputs]
        floats = [dtype for dtype in _FLOATS if dtype in dtypes]
        dtype = op.settings.get("dtype") or (floats[-1] if floats else dtypes[0])
        if op.kind == "Cast" and dtype == dtypes[0]:
            return op.inputs[0]
        if op.kind != "Transpose" and dtype in ("bfloat16", "float16", "float64", "uint8", "int8"):
            op.settings["dtype"] = dtype
        return self.apply(op, step_axes)._replace(dtype=dtype)

    def apply(self, op: Op, step_axes: int = 0) -> Port:
        """Add an op. A pending transposition passes through it where it can."""
        kind, settings, first = op.kind, op.settings, op.inputs[0]
        facts = layer_facts.of(kind)
        if kind == "Transpose" and first.rank and not step_axes:
            axes = [axis % first.rank for axis in settings.get("axes", ())]
            if axes[:1] == [0] and sorted(axes) == list(range(first.rank)):
                return first.transposed(axes)

        rank = op_kinds.output_rank(kind, settings, first.rank)
        pending: Axes | None = None
        has_channels = facts.is_spatial or facts.ends_with_activation or kind == "Flatten"
        is_channels_first = has_channels and settings.get("data_format") == "channels_first"
        if is_channels_first and first.rank and not step_axes:
            del settings["data_format"]
            first = op.inputs[0] = first.transposed([0, *range(2, first.rank), 1])
            pending = (0, rank - 1, *range(1, rank - 1)) if rank and rank > 2 else None

        is_along_axis = facts.works_along_axis and isinstance(settings.get("axis"), int)
        inputs_agree = len({each.axes for each in op.inputs}) == 1
        if inputs_agree and (is_along_axis or op_kinds.is_elementwise(kind, settings)):
            op.inputs, pending = [each.untransposed() for each in op.inputs], first.axes
            if is_along_axis and first.axes:
                settings["axis"] = first.axes[settings["axis"]]
        elif kind != "Flatten":  # It keeps the order in which it reads the axes.
            op.inputs = [self.with_transposition_made(each, op.name) for each in op.inputs]

        if first.rank and "axis" in settings and not op.is_custom:
            settings["axis"] = op_kinds.axis_from_the_end(kind, settings["axis"], first.rank)
        if step_axes and not op_kinds.treats_steps_alike(kind, settings):
            settings["the number of TimeDistributed layers around it"] = step_axes
        return Port(self._add(op), 0, pending, rank)
