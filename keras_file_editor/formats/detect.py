"""Telling what a file is from its first bytes."""

import json

from ..errors import KerasFileError
from .source import Window

_HDF5 = b"\x89HDF\r\n\x1a\n"
_FOREIGN = {
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"BZh": "a bzip2 archive. Unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it first",
    b"Rar!": "a RAR archive. Unpack it first",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"%PDF": "a PDF document",
    b"\x89PNG": "a PNG image",
    **{bytes([0x80, protocol]): "a Python pickle, which is never run" for protocol in range(2, 6)},
}
READABLE = "`.keras`, `.weights.h5`, `.weights.json`, legacy `.h5` and model folders"


def _is_hdf5(window: Window) -> bool:
    """The signature is at the start, or after a user block of 512 bytes times a power of two."""
    offsets = (0, *(512 << power for power in range(12)))
    return any(window.read(offset, len(_HDF5)) == _HDF5 for offset in offsets)


def kind_of(window: Window) -> str | None:
    """`zip`, `hdf5`, `json` or None. Raises for what is plainly no model."""
    head = window.read(0, 1024)
    if not head:
        raise KerasFileError("It is empty (0 bytes). The save or download that made it failed.")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if _is_hdf5(window):
        return "hdf5"
    if _HDF5.startswith(head) or b"PK\x03\x04".startswith(head):
        raise KerasFileError("It is truncated after a few bytes. Copy or download it again.")
    start = head.decode(json.detect_encoding(head), errors="ignore").lstrip("\ufeff \t\r\n").lower()
    if start.startswith("version https://git-lfs"):
        raise KerasFileError(
            "It is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )
    if start.startswith("<") and any(tag in start for tag in ("html", "<head", "<body", "<?xml")):
        raise KerasFileError(
            "It is an HTML page (or XML), such as a sign-in or preview page saved in place of "
            "the model. Download the raw file."
        )
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        raise unreadable("a safetensors file")
    if head[257:262] == b"ustar":
        raise unreadable("a tar archive. Unpack it first")
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise unreadable(what)
    return "json" if start.startswith("{") else None


def unreadable(what: str | None = None) -> KerasFileError:
    found = f"It is {what}. That is" if what else "It is"
    return KerasFileError(f"{found} not a format we read. Expected one of: {READABLE}.")


def require_hdf5(window: Window) -> None:
    if kind_of(window) != "hdf5":
        raise KerasFileError("It is not HDF5, so it is damaged or another kind of file.")
