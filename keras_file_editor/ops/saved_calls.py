"""One call of a Keras operation in a config, with its arguments as Python values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..model.graph import Component, Graph, Value, built_in, map_nested, name_in_graph
from ..runtime import built_ins
from .rewriting import Rewriter
from .sizes import UnsupportedError


def python_value(saved: Any) -> Any:
    """Saved arguments, with the dicts that stand for tuples, slices and arrays converted.

    A tuple becomes a list. `Value`s stay.
    """

    def convert(item: Any) -> Any:
        match item:
            case {"class_name": "__tuple__", "config": {"value": items}}:
                return python_value(list(items))
            case {"class_name": "__slice__", "config": parts}:
                return slice(*(python_value(parts[key]) for key in ("start", "stop", "step")))
            case {"class_name": "__ellipsis__"}:
                return ...
            case {
                "class_name": "__numpy__" | "__tensor__",
                "config": {"value": value, "dtype": dtype},
            }:
                return np.array(value, "float64" if "float" in dtype else str(dtype))
        return item

    return map_nested(convert, saved)


def as_json(value: Any) -> Any:
    """A constant as JSON has it."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class SavedCall:
    """One call of an operation in a graph, which can add layers to take its place.

    Attributes:
        args: The tensors and constants that it is called on.
        options: The operation's settings, with their defaults, and the call's keywords.
    """

    def __init__(self, rewriter: Rewriter, graph: Graph, layer: Component, number: int) -> None:
        self.rewriter, self.graph, self.kind = rewriter, graph, layer.class_name
        self.name, self.output = name_in_graph(layer), Value(layer, number)
        call = layer.calls[number]
        defaults = built_ins.defaults(layer.class_name, layer.fields.get("module")) or {}
        self.args: list[Any] = python_value(call.args)
        self.options: dict[str, Any] = python_value({**defaults, **layer.settings, **call.kwargs})

    def shape(self, value: Value) -> list[int | None]:
        return list(self.rewriter.describe(value)["shape"])

    def dtype(self, value: Value) -> str:
        return str(self.rewriter.describe(value).get("dtype") or "float32")

    def axes_option(self, value: Value) -> list[int]:
        """The axes that the call's `axis` option names, sorted and counted from the front.

        `value` only gives the rank: with three axes, `axis=-1` is `[2]`. Without that option, these
        are all of its axes.
        """
        rank, axis = len(self.shape(value)), self.options.get("axis")
        if axis is None:
            return list(range(rank))
        return sorted(number % rank for number in np.ravel(axis).tolist())

    def require_unset(self, *keys: str) -> None:
        """Refuse the call if any of these options is set to something other than None or False."""
        for key in keys:
            if self.options.get(key) not in (None, False):
                raise UnsupportedError(f"with `{key}`")

    def add_layer(self, class_name: str, first: Any, **settings: Any) -> Value:
        layer = built_in(class_name, **settings)
        return self.rewriter.add_call(self.graph, self.name, layer, first)
