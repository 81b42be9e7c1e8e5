"""A list of tensors, which a loop reads its steps from and writes its results to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue, dims
from ..ir.dims import Dim


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list of tensors, as an immutable value. It is followed while lowering, and has no node.

    Attributes:
        stacked: All its items along axis 0, if it was made of one tensor.
        written: The items that were set since, by their places.
    """

    length: Dim
    stacked: IrValue | None = None
    written: Mapping[Dim, IrValue] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: IrValue) -> TensorList:
        return cls(tensor.shape[0], tensor)

    def item(self, place: Dim) -> IrValue:
        """The item at this place: the one that was written there, or else that row of `stacked`."""
        if place in self.written:
            return self.written[place]
        # An item that was written at a place such as `step` might be this one.
        if self.stacked is None or not dims.is_fixed(self.written.keys()):
            raise UnsupportedError("it reads an item of a list that may not have been set")
        return ir.squeeze(ir.entry(self.stacked, 0, place), [0])

    def with_item(self, place: Dim, item: IrValue) -> TensorList:
        """A copy with this item set. A list of a fixed length grows if it has to."""
        length = self.length
        if isinstance(length, int) and isinstance(place, int):
            length = max(length, place + 1)
        return replace(self, length=length, written={**self.written, place: item})

    def without_gradient(self) -> TensorList:
        """A copy whose items pass no gradient on, as after a loop with `back_prop=False`."""

        def stopped(x: IrValue) -> IrValue:
            return ir.apply("stop_gradient", x) if x.is_float else x

        written = {place: stopped(item) for place, item in self.written.items()}
        return TensorList(self.length, self.stacked and stopped(self.stacked), written)

    def appended(self, item: IrValue) -> TensorList:
        return replace(self.with_item(self.length, item), length=self.length + 1)

    def as_tensor(self) -> IrValue:
        """The items, stacked along axis 0. An item that was never set is zeros."""
        if self.stacked and not self.written:
            return self.stacked
        if not self.written or not dims.is_fixed([self.length, *self.written]):
            raise UnsupportedError("only a run will tell which items of its list are set")
        example = next(iter(self.written.values()))
        zeros = ir.full(example.graph, example.shape, 0, example.dtype)
        (length,) = dims.fixed([self.length])
        items = []
        for place in range(length):
            is_set = self.stacked is not None or place in self.written
            items.append(self.item(place) if is_set else zeros)
        if example.rank < 2:  # Such items are no (batch, features).
            return ir.stack(*items, axis=0)
        # The batch stays first, where Keras's layers have it, and this transpose cancels later.
        return ir.move_axis(ir.stack(*items, axis=1), 1, 0)
