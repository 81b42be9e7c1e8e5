"""Evaluating a function's expression on symbolic tensors, with only the known functions."""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..analysis.bytecode.expression import CLASSIC_DIVIDE, Function
from ..runtime.keras_internals import import_keras
from .known import KnownFunctions, canonical
from .operands import is_tensor, require_small
from .sizes import Size, Sizes, UnsupportedError

# Globals are not saved with a function, so these are known by convention alone.
_USUAL_GLOBALS = {
    **dict.fromkeys(("K", "backend"), "keras.backend"),
    **dict.fromkeys(("tf", "tensorflow"), "tensorflow"),
    **dict.fromkeys(("np", "numpy"), "numpy"),
    **dict.fromkeys(("layers", "KL"), "keras.layers"),
    **{"ops": "keras.ops", "keras": "keras", "math": "math"},
}
_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "truediv"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "floormod", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.BitAnd: "logical_and", ast.BitOr: "logical_or", ast.Invert: "logical_not"},
    **{ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.USub: "negative", ast.UAdd: "identity"},
}
# `&`, `|` and `~` are logical for booleans only.
_ON_BITS = {
    "logical_and": "bitwise.bitwise_and",
    "logical_or": "bitwise.bitwise_or",
    "logical_not": "bitwise.invert",
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"truediv": operator.truediv, "floordiv": operator.floordiv, "floormod": operator.mod},
    # A huge power of whole numbers would take for ever. As floats, it overflows at once.
    **{"pow": lambda a, b: a**b if abs(b) < 64 and abs(a) < 1e9 else math.pow(a, b)},
    "negative": operator.neg,
    "identity": operator.pos,
}
_BUILT_INS: dict[str, Callable[..., Any]] = {
    "float": float,
    "int": int,
    "len": len,
    "tuple": tuple,
    "list": list,
}


class _Dotted(NamedTuple):
    """A module, or something in one, by its full name."""

    name: str


def _is_number(value: Any) -> bool:
    """Whether it is a plain Python number, and small enough to compute with."""
    return isinstance(value, int | float) and abs(value) < 1e300


def _is_boolean(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) == "bool"


def _is_like_a_tensor(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, Size | Sizes | np.ndarray)


def _repeated(left: Any, right: Any) -> list[Any] | None:
    """A list times a whole number. None for any other operands."""
    items, count = (right, left) if isinstance(left, int) else (left, right)
    if type(items) not in (list, tuple) or not isinstance(count, int):
        return None
    item_count = max(len(items), len(import_keras().tree.flatten(items)))  # Nested ones count too.
    require_small([item_count, count])
    return list(items) * count


class Evaluation:
    """Computes a function's expression, node by node, without running any of its code.

    Attributes:
        assumed: {global name: the module that it was taken for}
    """

    def __init__(
        self, function: Function, known: KnownFunctions, custom: Mapping[str, Any]
    ) -> None:
        self.function, self.known, self.custom = function, known, custom
        self.assumed: dict[str, str] = {}
        self._variables: dict[str, Any] = {}
        self._values: dict[ast.expr, Any] = {}

    def call(
        self,
        first: Any,
        arguments: Mapping[str, Any],
        defaults: Sequence[Any],
        closure: Sequence[Any],
    ) -> Any:
        """The function's result for `first`, its input.

        The other arguments are those that Keras saved with it.
        """
        function = self.function
        positional = function.parameters[: len(function.parameters) - function.keyword_only_count]
        self._variables = {
            **dict(zip(function.free_variables, closure, strict=True)),
            **dict(zip(positional[::-1], defaults[::-1])),  # Defaults are for the last parameters.
            **arguments,
            positional[0]: first,
        }
        self._values = {}
        # After `a, b = x`, the body has only `x[0]` and `x[1]`, so the length is checked here.
        for whole, count in function.unpacked:
            if len(self.value(whole)) != count:
                raise UnsupportedError(f"it unpacks {ast.unparse(whole)} into {count} values")
        return self.value(function.body)

    def _name(self, name: str) -> Any:
        """What a name in the function stands for.

        It is looked for among the variables, the imports, the user's objects, the usual module
        names such as `K`, and a few built-ins.
        """
        if name in self._variables:
            return self._variables[name]
        if name in self.function.imports:
            return _Dotted(name)
        if name in self.function.parameters:
            raise UnsupportedError(f"nothing gives its argument {name!r}")
        if name in self.custom:
            value = self.custom[name]
            return _Dotted(value.__name__) if inspect.ismodule(value) else value
        if name in _USUAL_GLOBALS:
            self.assumed[name] = _USUAL_GLOBALS[name]
            return _Dotted(_USUAL_GLOBALS[name])
        if name in ("True", "False"):  # Python 2 looks these up like any other name.
            return name == "True"
        if name == CLASSIC_DIVIDE:
            return self._classic_divide
        if name == "abs":
            return lambda x: abs(x) if _is_number(x) else self.known.find("tensorflow.abs")(x)
        if name in _BUILT_INS:
            return _BUILT_INS[name]
        raise UnsupportedError(
            f"it uses the global name {name!r}, which is not saved with it. Give that when you "
            f"open the file, as custom_objects={{{name!r}: ...}}"
        )

    def _classic_divide(self, left: Any, right: Any) -> Any:
        """Python 2's `/`, which rounds down if both operands are whole numbers."""
        are_whole = all(
            isinstance(v, int) or "int" in str(getattr(v, "dtype", "")) for v in (left, right)
        )
        return self._operate("floordiv" if are_whole else "truediv", left, right)

    def _operate(self, name: str, *operands: Any) -> Any:
        """Apply an operator. On numbers and lists it is Python's, and on tensors TensorFlow's."""
        if all(map(_is_number, operands)) and name in _ON_NUMBERS:
            return _ON_NUMBERS[name](*operands)
        if name == "add" and all(type(each) in (list, tuple) for each in operands):
            require_small([sum(map(len, operands))])
            left, right = operands
            return [*left, *right]
        if name == "multiply" and (repeated := _repeated(*operands)) is not None:
            return repeated
        if not any(map(_is_like_a_tensor, operands)):
            raise UnsupportedError(f"it applies {name} to values that are not tensors")
        if name in _ON_BITS and not any(map(_is_boolean, operands)):
            name = _ON_BITS[name]
        return self.known.find(f"tensorflow.{name}")(*operands)

    def _attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, for a module's member, or for a tensor's shape or dtype."""
        if isinstance(owner, _Dotted):
            full = f"{owner.name}.{name}"
            return self.known.constants.get(canonical(full), _Dotted(full))
        if is_tensor(owner) and name in ("shape", "dtype"):
            return tuple(owner.shape) if name == "shape" else owner.dtype
        if is_tensor(owner) and name == "get_shape":
            return lambda: tuple(owner.shape)
        if isinstance(owner, tuple) and name == "as_list":
            return lambda: list(owner)
        raise UnsupportedError(f"it uses the attribute {name!r}")

    def value(self, node: Any) -> Any:
        """The value of a node of the expression, which is computed only once. None gives None."""
        if node is None:
            return None
        if node not in self._values:  # A variable's expression is there once for each use.
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _evaluate(self, node: ast.expr) -> Any:
        """The value of one node of the expression.

        Any kind of node that is not listed is refused.
        """
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(ast.Call(ast.Attribute(_, "top_k")) as call, "values" | "indices"):
                return self.value(call)[("values", "indices").index(node.attr)]
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.List(items):
                return list(map(self.value, items))
            case ast.Slice(start, stop, step):
                return slice(*map(self.value, (start, stop, step)))
            case ast.Subscript(owner, index):
                return self.known.find("tensorflow.getitem")(self.value(owner), self.value(index))
            case ast.UnaryOp(kind, operand):
                return self._operate(_OPERATORS[type(kind)], self.value(operand))
            case ast.BinOp(left, kind, right):
                return self._operate(_OPERATORS[type(kind)], self.value(left), self.value(right))
            case ast.Compare(left, [kind], [right]):
                return self._operate(_OPERATORS[type(kind)], self.value(left), self.value(right))
            case ast.Call(callee, arguments, keywords):
                function = self.value(callee)
                if isinstance(function, _Dotted):
                    function = self.known.find(function.name)
                named = {str(each.arg): self.value(each.value) for each in keywords}
                return function(*map(self.value, arguments), **named)
        raise UnsupportedError(f"it uses {ast.unparse(node)}")
