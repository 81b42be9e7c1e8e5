"""Telling what a file is from its first bytes."""

import json
import re

from ..base.errors import KerasFileError
from ..storage.windows import Window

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
READABLE = (
    "`.keras`, `.weights.h5`, `.weights.json`, legacy `.h5`, model folders, TensorFlow "
    "checkpoints and graphs, TFLite and Core ML"
)


def _is_tar(head: bytes) -> bool:
    import tarfile

    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _is_hdf5_after_user_block(window: Window) -> bool:
    return any(window.read(512 << power, len(_HDF5)) == _HDF5 for power in range(12))


def kind_of(window: Window) -> str | None:
    """The container or the format, if we read it. Raises for what is plainly no model."""
    head = window.read(0, 1024)
    if not head:
        raise KerasFileError("It is empty (0 bytes). The save or download that made it failed.")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(_HDF5):
        return "hdf5"
    if _is_tar(head):  # Its first member starts where HDF5 may start too.
        raise unreadable("a tar archive. Unpack it first")
    if _is_hdf5_after_user_block(window):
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
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise unreadable(what)
    if start.startswith("{"):
        return "json"
    if re.match(r"(\s*#.*\n)*\s*(node|versions|library)\s*:?\s*[{<]", start):
        return "pbtxt"
    return _protobuf_kind(head)


def _protobuf_kind(head: bytes) -> str | None:
    """By the first fields: a GraphDef's are a node and its name; Core ML's, a version and more."""
    length = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
    if re.match(rb"\x0a" + length + rb"\x0a", head):
        return "graphdef"
    if head.startswith(b"\x08\x01\x12") and (
        b"serve" in head or b"type\x32" in head or b'"\x01T' in head
    ):
        raise unreadable("a SavedModel's graph without its `variables` folder")
    if re.match(rb"\x08[\x01-\x20]\x12" + length + rb"[\x0a\x52\xa2]", head):
        return "coreml"
    return None


def unreadable(what: str | None = None) -> KerasFileError:
    found = f"It is {what}. That is" if what else "It is"
    return KerasFileError(f"{found} not a format we read. Expected one of: {READABLE}.")


def require_hdf5(window: Window) -> None:
    if kind_of(window) != "hdf5":
        raise KerasFileError("It is not HDF5, so it is damaged or another kind of file.")
