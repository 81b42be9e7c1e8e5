"""What a saved Python function computes, apart from the file and the line that it was typed on."""

from __future__ import annotations

import ast
import contextlib
import copy
import hashlib
from typing import Any

from .expression import function_of
from .unmarshal import Code, UnreadableError, read_code

_FIRST_PARAMETER = "_"  # Keras passes it by position, so its name says nothing.


def _without_its_place(value: Any) -> Any:
    if isinstance(value, Code):
        return value._replace(file_name="", constants=_without_its_place(value.constants))
    if isinstance(value, tuple):
        return tuple(map(_without_its_place, value))
    return value


def _as_source(code: Code) -> str:
    function = function_of(code)
    body = copy.deepcopy(function.body)
    for node in ast.walk(body):
        if isinstance(node, ast.Name) and node.id in function.parameters[:1]:
            node.id = _FIRST_PARAMETER
    return str(
        function._replace(parameters=(_FIRST_PARAMETER, *function.parameters[1:]), body=body)
    )


def identity_of(saved: str) -> str:
    """Text that is equal for two functions only if their code is.

    Where the function is one expression, this is its source, such as `lambda _: _ * 2`, which is
    the same on every Python. For any other it is a digest of the instructions.
    """
    content: object = saved
    with contextlib.suppress(UnreadableError):
        code = read_code(saved)
        content = _without_its_place(code)
        return _as_source(code)
    return f"a function with the digest {hashlib.sha256(ascii(content).encode()).hexdigest()[:16]}"


def source_of(saved: str) -> str:
    """As `identity_of`, with the parameter's own name, such as `lambda x: x * 2`."""
    with contextlib.suppress(UnreadableError):
        return str(function_of(read_code(saved)))
    return identity_of(saved)
