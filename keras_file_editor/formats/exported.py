"""What the adapters for exported models share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..base import names
from ..base.errors import KerasFileError, missing_extra
from ..model.checkpoint import Node, Weight, assemble
from . import detect

_DEEPEST = 50
MOST_BYTES_IN_MEMORY = 1024  # A larger tensor of a protobuf is read from its file when needed.


class Places:
    """Finds where a parser took bytes from, which it does not say. Any equal bytes will do."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def of(self, content: bytes) -> int:
        offset = self._data.find(content, self._position)
        offset = offset if offset >= 0 else self._data.index(content)
        self._position = offset + len(content)
        return offset


def tree_of(weights: Mapping[str, Weight]) -> Node:
    """A tree in which each weight's path is its name, as far as a path can be."""
    owners: dict[str, dict[str, Weight]] = {}
    for name, weight in weights.items():
        first, *fused = name.partition(";")  # TFLite joins the names of what it has fused.
        *above, key = [key for key in first.split("/", _DEEPEST) if key] or ["unnamed"]
        held, key = owners.setdefault("/".join(above), {}), key + "".join(fused)
        held[key if key not in held else f"{key}#{len(held)}"] = weight
    ordered = sorted(owners, key=names.natural)
    return assemble({path: Node(owners[path], groups={"vars": {}}) for path in ordered})


def unpack_bits(data: Any, width: int, count: int) -> np.ndarray:
    """`count` numbers of `width` bits each, most significant bit first."""
    packed = np.frombuffer(data, np.uint8)
    if not 1 <= width <= 8 or not 0 <= count * width <= 8 * len(packed):
        raise KerasFileError(
            f"{len(packed)} bytes cannot hold {count} indices of {width} bits, so it is damaged."
        )
    bits = np.unpackbits(packed, count=count * width).reshape(count, width)
    return np.packbits(bits, axis=1)[:, 0] >> (8 - width)


def require_utf8_path(path: str, library: str) -> None:
    if path.encode(errors="replace").decode() != path:
        raise KerasFileError(
            f"{names.printable(path)}: {library} cannot open a path that is not UTF-8. Rename it."
        )


def require_no_lfs_pointer(path: Path, name: str) -> None:
    """`name` is what the message calls the file, which is one of several in a folder."""
    with path.open("rb") as file:
        if detect.is_lfs_pointer(file.read(detect.HEAD_BYTES)):
            raise KerasFileError(
                f"Its {name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "repository."
            )


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Other libraries' parsers raise whatever a damaged file leads them to."""
    try:
        yield
    except KerasFileError:
        raise
    except Exception as error:
        raise KerasFileError(
            f"It cannot be read as {what} ({type(error).__name__}: {str(error)[:200]}), so it is "
            "truncated, damaged or not a format we read."
        ) from None


def message_as_dict(message: Any) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(message, preserving_proto_field_name=True)


def import_tensorflow(purpose: str) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow
    except ImportError:
        raise missing_extra(purpose, "tensorflow") from None
    return tensorflow


def paths_in(root: Node) -> dict[int, str]:
    """The path that `tree_of` has given each weight, by the weight's `id`."""
    return {id(weight): path for path, weight in root.all_weights().items()}
