"""Bounds on what a file may ask of us. docs/formats.md states them."""

import json
import math
from collections.abc import Iterable
from typing import Any

from .errors import KerasFileError

JSON_BYTES = 8 << 30  # A config can hold a whole embedding matrix, at 22 bytes a number.
JSON_DEPTH = 200
JSON_CONTAINERS = 2_000_000  # And one more for every 16 bytes, as in a matrix with one column.
GROUP_DEPTH = 100
ENTRIES = 2_000_000
BYTECODE_BYTES = 256 << 10
BYTECODE_DEPTH = 30
EXPRESSION_NODES = 2_000
CONSTANT_ELEMENTS = 10_000_000
TENSOR_PARTS = 10_000
PICKLE_BYTES = 256 << 20  # Of the structure of a PyTorch file, without its tensors.
PICKLE_OBJECTS = 5_000_000
TRACED_OPERATIONS = 500_000  # With every call of a function written out.
CALL_DEPTH = 100
TRACED_TENSOR_ELEMENTS = 1 << 30  # Of one sample.
UNROLLED_STEPS = 1_000
TRACE_SECONDS = 600
ARCHIVE_DEPTH = 3  # Of archives inside archives.
EXPANSION_FLOOR = 256 << 20
EXPANSION_RATIO = 200


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise KerasFileError(
            f"{what} is over the limit of {limit:,}. The limit keeps a crafted file from "
            "using up memory. If Keras saved this one, please report it to keras-file-editor."
        )


def check_tensor(shape: Iterable[Any]) -> None:
    """For a tensor that a graph computes. A free size counts as 1."""
    count = math.prod(size for size in shape if isinstance(size, int))
    check(count, TRACED_TENSOR_ELEMENTS, "The size of a tensor in its graph")


def check_expansion(declared: int, stored: int, what: str) -> None:
    if declared > EXPANSION_FLOOR and declared > EXPANSION_RATIO * stored:
        raise KerasFileError(
            f"{what} declares {declared:,} bytes but stores {stored:,}, which is over the limit "
            f"of {EXPANSION_RATIO} to 1. If you trust the file, store it uncompressed first."
        )


def parse_json(data: bytes | str, what: str, most_bytes: int = JSON_BYTES) -> Any:
    """Parse JSON within the limits, in any UTF encoding, with or without a BOM."""
    check(len(data), most_bytes, f"The size of {what} in bytes")
    raw = data.encode(errors="replace") if isinstance(data, str) else data
    containers = raw.count(b"[") + raw.count(b"{")
    check(containers, JSON_CONTAINERS + len(raw) // 16, f"The object count of {what}")
    try:
        value = json.loads(raw)
    except RecursionError:
        check(JSON_DEPTH + 1, JSON_DEPTH, f"The nesting of {what}")
    except ValueError as error:
        raise KerasFileError(
            f"{what} is not valid JSON ({error}). It is truncated or damaged: get a new copy."
        ) from None
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        check(depth, JSON_DEPTH, f"The nesting of {what}")
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return value
