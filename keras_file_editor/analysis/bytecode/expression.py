"""From a function's instructions to the one expression that it returns."""

from __future__ import annotations

import ast
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...base import limits
from .instructions import BACKSLASH, SLASH, instructions, is_from_windows
from .unmarshal import Code, UnreadableError

CLASSIC_DIVIDE = "python2_divide"  # Stands for `/` where whole numbers were rounded down.
_BINARY = {
    **{"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod},
    **{"**": ast.Pow, "@": ast.MatMult, "&": ast.BitAnd, "|": ast.BitOr},
}
_UNARY = {"UNARY_POSITIVE": ast.UAdd, "UNARY_NEGATIVE": ast.USub, "UNARY_INVERT": ast.Invert}
_COMPARISONS = (ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE)
_HAS_STARRED_ARGUMENTS = 0x0C
_COMMON_CONSTANTS: dict[int, Any] = {7: None, 8: "", 9: True, 10: False, 11: -1}  # From 3.15 on.


class Function(NamedTuple):
    """
    Attributes:
        parameters: In order. The last `keyword_only_count` can be given only by name.
        body: Its local variables are replaced by what was assigned to them.
        unpacked: How many items each value that was unpacked must have.
        imports: The modules that it imports itself, under the names that `body` has for them.
    """

    parameters: tuple[str, ...]
    keyword_only_count: int
    free_variables: tuple[str, ...]
    body: ast.expr
    unpacked: list[tuple[ast.expr, int]]
    imports: set[str]

    def __str__(self) -> str:
        return f"lambda {', '.join(self.parameters)}: {ast.unparse(self.body)}"


def _as_typed(value: Any, is_from_windows: bool) -> Any:
    """A number as its author typed it, before Keras changed any backslash byte in it to a slash."""
    if not is_from_windows or type(value) not in (int, float):
        return value
    layout = "<d" if isinstance(value, float) else "<q"
    choices = [
        (byte, BACKSLASH) if byte == SLASH else (byte,) for byte in struct.pack(layout, value)
    ]
    numbers = (struct.unpack(layout, bytes(each))[0] for each in itertools.product(*choices))
    best, *others = sorted(numbers, key=lambda number: len(repr(number)))
    if others and len(repr(others[0])) < len(repr(best)) + 4:
        raise UnreadableError(
            f"it was saved on Windows, where {best} and {others[0]} look the same"
        )
    return best


class _Decompiler:
    def __init__(self, code: Code) -> None:
        self.code, self.is_from_windows = code, is_from_windows(code)
        self.stack: list[Any] = []
        self.variables: dict[str, ast.expr] = {}
        self.imports: set[str] = set()
        self.keywords: tuple[str, ...] = ()
        self.unpacked: list[tuple[ast.expr, int]] = []

    def pop(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError("the stack is empty")
        return [self.stack.pop() for _ in range(count)][::-1]

    def constant(self, value: Any, depth: int = 0) -> ast.expr:
        if isinstance(value, Code) or depth > 4:
            raise UnreadableError("it has a function or a comprehension inside it")
        if isinstance(value, tuple):
            if len(value) > 100:
                raise UnreadableError("it has a very long constant")
            return ast.Tuple([self.constant(item, depth + 2) for item in value])
        if isinstance(value, slice):
            return self.slice(
                *(self.constant(v, depth + 2) for v in (value.start, value.stop, value.step))
            )
        return ast.Constant(_as_typed(value, self.is_from_windows))

    @staticmethod
    def slice(*bounds: Any) -> ast.expr:
        return ast.Slice(
            *(None if isinstance(b, ast.Constant) and b.value is None else b for b in bounds)
        )

    def call(self, count: int, keys: Sequence[str]) -> ast.expr:
        function, *values = self.pop(count + 1)
        split = count - len(keys)
        return ast.Call(function, values[:split], [*map(ast.keyword, keys, values[split:])])

    def value_of(self, name: str, argument: int) -> ast.expr:
        """Carry out an instruction that leaves one value on the stack."""
        code = self.code
        match name:
            case "LOAD_CONST" | "RETURN_CONST":
                return self.constant(code.constants[argument])
            case "LOAD_SMALL_INT":
                return self.constant(argument)
            case "LOAD_COMMON_CONSTANT" if argument in _COMMON_CONSTANTS:
                return ast.Constant(_COMMON_CONSTANTS[argument])
            case "LOAD_FAST":
                return self.variables.get(code.variables[argument]) or ast.Name(
                    code.variables[argument]
                )
            case "LOAD_DEREF":
                return ast.Name(
                    (code.variables if code.layout == (3, 11) else code.free_variables)[argument]
                )
            case "LOAD_GLOBAL":
                return ast.Name(code.names[argument])
            case "LOAD_ATTR":
                return ast.Attribute(self.stack.pop(), code.names[argument])
            case "IMPORT_NAME":  # `import a.b` gives `a`, and `from a.b import c` gives `a.b`.
                is_from = isinstance(self.pop(2)[1], ast.Tuple)
                module = code.names[argument] if is_from else code.names[argument].partition(".")[0]
                self.imports.add(module)
                return ast.Name(module)
            case "IMPORT_FROM":
                return ast.Attribute(self.stack[-1], code.names[argument])
            case "BUILD_TUPLE" | "BUILD_LIST":
                return (ast.Tuple if name == "BUILD_TUPLE" else ast.List)(self.pop(argument))
            case "LIST_EXTEND":
                first, second = self.pop(2)
                return ast.List([*first.elts, *second.elts])
            case "BUILD_SLICE":
                return self.slice(*self.pop(argument))
            case "BINARY_SUBSCR":
                return ast.Subscript(*self.pop(2))
            case "BINARY_SLICE" | "SLICE" | "SLICE_FROM" | "SLICE_TO":
                stop = self.stack.pop() if name in ("BINARY_SLICE", "SLICE_TO") else None
                start = self.stack.pop() if name in ("BINARY_SLICE", "SLICE_FROM") else None
                return ast.Subscript(self.stack.pop(), self.slice(start, stop))
            case "COMPARE_OP" if argument < len(_COMPARISONS):
                left, right = self.pop(2)
                return ast.Compare(left, [_COMPARISONS[argument]()], [right])
            case "CLASSIC_DIVIDE":
                return ast.Call(ast.Name(CLASSIC_DIVIDE), self.pop(2), [])
            case "CALL":
                keys, self.keywords = self.keywords, ()
                return self.call(argument, keys)
            case "CALL_KW":
                return self.call(argument, [key.value for key in self.stack.pop().elts])
            case "CALL_WITH_PAIRS":
                pairs = self.pop(2 * (argument >> 8))
                self.stack += pairs[1::2]
                return self.call(
                    (argument & 255) + (argument >> 8), [key.value for key in pairs[::2]]
                )
        if name in _UNARY:
            return ast.UnaryOp(_UNARY[name](), self.stack.pop())
        if name in _BINARY:
            left, right = self.pop(2)
            return ast.BinOp(left, _BINARY[name](), right)
        raise UnreadableError("it has a branch, a loop, or a statement other than an assignment")

    def run(self) -> ast.expr:
        for name, argument in instructions(self.code):
            match name:
                case "RETURN_VALUE":
                    return self.stack.pop()
                case "RETURN_CONST":
                    return self.value_of(name, argument)
                case "STORE_FAST":
                    self.variables[self.code.variables[argument]] = self.stack.pop()
                case "UNPACK_SEQUENCE" if argument <= 100:
                    self.unpacked.append((whole := self.stack.pop(), argument))
                    self.stack += [ast.Subscript(whole, ast.Constant(i)) for i in range(argument)][
                        ::-1
                    ]
                case "KW_NAMES":
                    self.keywords = self.code.constants[argument]
                case "SWAP" | "ROT_TWO":
                    place = -(argument if name == "SWAP" else 2)
                    self.stack[-1], self.stack[place] = self.stack[place], self.stack[-1]
                case "ROT_THREE":
                    self.stack.insert(-2, self.stack.pop())
                case "POP_TOP" if isinstance(self.stack[-1], ast.Name | ast.Attribute):
                    self.stack.pop()
                case _:
                    self.stack.append(self.value_of(name or "", argument))
        raise UnreadableError("it never returns")


def function_of(code: Code) -> Function:
    if code.flags & _HAS_STARRED_ARGUMENTS:
        raise UnreadableError("it takes `*args` or `**kwargs`")
    decompiler = _Decompiler(code)
    try:
        body = decompiler.run()
        parameters = code.variables[: code.argument_count + code.keyword_only_count]
        function = Function(
            parameters,
            code.keyword_only_count,
            code.free_variables,
            body,
            decompiler.unpacked,
            decompiler.imports,
        )
        # A variable that is used twice doubles the expression, so it can grow very fast.
        if next(itertools.islice(ast.walk(body), limits.EXPRESSION_NODES, None), None):
            raise UnreadableError(f"it is over the limit of {limits.EXPRESSION_NODES:,} terms")
        str(function)
    except UnreadableError:
        raise
    except (IndexError, AttributeError, TypeError, ValueError, RecursionError, struct.error):
        raise UnreadableError("its instructions are not as Python writes them") from None
    return function
