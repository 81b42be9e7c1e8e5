"""Paths such as `layers/dense_2/0`, and the keys that they are made of."""

import functools
import re
from collections.abc import Mapping
from typing import Any

_COUNTER = re.compile(r"(.*?)(?:_(\d{1,9}))?", re.DOTALL)
_DIGITS = re.compile(r"([0-9]{1,18})")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def split(path: str) -> tuple[str, str]:
    """(parent path, key)"""
    parent, _, key = path.rpartition("/")
    return parent, key


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + "/")


def ancestors(path: str) -> list[str]:
    """From the top-level object down to `path` itself."""
    keys = path.split("/") if path else []
    return ["/".join(keys[: count + 1]) for count in range(len(keys))]


def natural(text: str) -> list[str | int]:
    """A sort key under which `dense_2` comes before `dense_10`."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts


def printable(text: object) -> str:
    """Text from a file, with whatever could steer a terminal spelled out."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


@functools.cache
def class_key(class_name: str) -> str:
    """The key under which Keras stores the first list member of a class."""
    letters = re.sub(r"\W", "", class_name.rpartition(">")[2])
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", letters).lower()


def numbered(stem: str, count: int) -> str:
    return f"{stem}_{count}" if count else stem


def split_counter(key: str) -> tuple[str, int]:
    """`dense_2` is ("dense", 2), and `dense` is ("dense", 0)."""
    found = _COUNTER.fullmatch(key)
    assert found
    return found[1], int(found[2] or 0)


def moved(path: str, moves: Mapping[str, str]) -> str:
    """Where a path is once the nearest object at or above it has moved."""
    nearest = next((place for place in reversed(ancestors(path)) if place in moves), None)
    return path if nearest is None else moves[nearest] + path[len(nearest) :]


def for_a_layer(name: str) -> str:
    """TensorFlow refuses a name such as `Identity:0`, and PyTorch one with a dot."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
