"""The bytes of a file that we pass on without interpreting them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol


class Blob(Protocol):
    """The bytes of an asset or of a member that we do not interpret."""

    size: int

    def chunks(self) -> Iterator[bytes | memoryview]: ...


class MemoryBlob:
    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    def chunks(self) -> Iterator[bytes]:
        yield self.data


def blob_bytes(blob: Blob) -> bytes:
    return b"".join(bytes(chunk) for chunk in blob.chunks())
