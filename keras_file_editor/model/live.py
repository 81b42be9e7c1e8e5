"""What only a live model knows, beyond what a file says of its layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..tensors.tensor import Tensor
from .checkpoint import Checkpoint, Layer, Node, Weight


class Link(NamedTuple):
    """One way in which Keras gets from a model's object to another while loading."""

    relative: str
    target: str  # The path under which the other object is saved.
    access: str  # The same step in Python: the attribute, then list indices and dict keys.


@dataclass(frozen=True, eq=False, slots=True)
class LiveLayer(Layer):
    """
    Attributes:
        base: The nearest built-in class that it derives from.
        sublayers: Their paths, in the order in which it got them.
        sublayers_by_key: The same with the members of each dict sorted, as Keras 2 has them.
        flat_weights: Its weights and its sublayers' by path, as a legacy file lists them.
        loads: Whether it loads just what it saves (`mirror`), weights of any size, or who knows.
        open_weights: What a layer that loads any size has now, and needs under the same keys.
    """

    base: str | None = None
    links: tuple[Link, ...] = ()
    sublayers: tuple[str, ...] = ()
    sublayers_by_key: tuple[str, ...] = ()
    flat_weights: Mapping[str, Weight] = field(default_factory=dict)
    loads: Literal["mirror", "anything", "unknown"] = "mirror"
    needs_assets: bool = False
    is_built: bool = True
    input_shape: tuple[int | None, ...] | None = None
    open_weights: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def built_in_class(self) -> str | None:
        return self.base


_NO_LAYER = LiveLayer("")


def live(node: Node) -> LiveLayer:
    """The layer of a model's node. A list has none, and gets one that says nothing."""
    return node.layer if isinstance(node.layer, LiveLayer) else _NO_LAYER


class ClassSignature(NamedTuple):
    """What a layer class says of itself, as far as that bears on comparing two of its configs.

    Attributes:
        defaults: The plain defaults of its constructor.
        call_parameters: The names of its call's arguments, in order.
        call_defaults: Their plain defaults.
        passes_mask: Whether a custom class passes on the mask of its input. None if it makes one.
        may_force_training: Whether its code may call a sublayer with `training=True` of its own
            accord, as a wrapper for Monte Carlo dropout does.
    """

    defaults: Mapping[str, Any] = {}
    call_parameters: tuple[str, ...] = ()
    call_defaults: Mapping[str, Any] = {}
    passes_mask: bool | None = None
    may_force_training: bool = True


@dataclass(frozen=True, eq=False)
class LiveModel(Checkpoint):
    """A model as a checkpoint, whose tensors read its variables."""

    # {where a later Keras would save an object: where this one does}
    newer_paths: Mapping[str, str] = field(default_factory=dict)
    # The classes in it that are not Keras's own, by name.
    custom_classes: Mapping[str, ClassSignature] = field(default_factory=dict)
