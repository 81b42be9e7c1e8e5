"""Telling what a file is from its first bytes."""

import json
import re
from typing import Literal

from ..base.errors import KerasFileError
from ..storage.windows import Window

Container = Literal["zip", "hdf5", "tar", "json"]
HEAD_BYTES = 1024
PROTOBUF_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_HDF5 = b"\x89HDF\r\n\x1a\n"
_FOREIGN = {
    b"\x28\xb5\x2f\xfd": "a Zstandard archive. Unpack it first",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it first",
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
    "checkpoints, SavedModels and graphs, TensorFlow.js, pickled models, Orbax checkpoints, "
    "PyTorch state dicts, safetensors, `.npz`, ONNX, TFLite and Core ML"
)


def is_tar(head: bytes) -> bool:
    import tarfile

    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _is_hdf5_after_user_block(window: Window) -> bool:
    return any(window.read(512 << power, len(_HDF5)) == _HDF5 for power in range(12))


def text_of(head: bytes) -> str:
    """The start of a text file in any UTF encoding, in lower case."""
    text = head.decode(json.detect_encoding(head), errors="ignore")
    return text.lstrip("\ufeff \t\r\n").lower()


def container_of(window: Window) -> Container | None:
    head = window.read(0, HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head.startswith(_HDF5):
        return "hdf5"
    if is_tar(head):
        # In a tar archive, the first file starts at byte 512. The test below also accepts an HDF5
        # header at that byte, so it would take a tar of an .h5 file for the .h5 itself.
        return "tar"
    if _is_hdf5_after_user_block(window):
        return "hdf5"
    return "json" if text_of(head).startswith("{") and not is_safetensors(head) else None


def starts_like_a_model(head: bytes) -> bool:
    """Whether it is HDF5, a zip, a pickle or TFLite. All but the last may also be plain data."""
    is_pickle = re.match(rb"\x80[\x02-\x05]", head) is not None
    return is_pickle or head.startswith((_HDF5, b"PK\x03\x04")) or head[4:8] == b"TFL3"


def is_archive_that_we_cannot_open(head: bytes) -> bool:
    return any(head.startswith(magic) for magic, what in _FOREIGN.items() if "Unpack" in what)


def is_safetensors(head: bytes) -> bool:
    return head[8:10] in (b'{"', b"{}", b"{ ", b"{\n") and head[4:8] == bytes(4)


def is_lfs_pointer(head: bytes) -> bool:
    return text_of(head).startswith("version https://git-lfs")


def why_unreadable(head: bytes) -> KerasFileError:
    """The error for a file that no format recognises, naming what it is if that shows."""
    start = text_of(head)
    if not head:
        return KerasFileError("It is empty (0 bytes). The save or download that made it failed.")
    if _HDF5.startswith(head) or b"PK\x03\x04".startswith(head):
        return KerasFileError("It is truncated after a few bytes. Copy or download it again.")
    if is_lfs_pointer(head):
        return KerasFileError(
            "It is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )
    if start.startswith("<") and any(tag in start for tag in ("html", "<head", "<body", "<?xml")):
        return KerasFileError(
            "It is an HTML page (or XML), such as a sign-in or preview page saved in place of "
            "the model. Download the raw file."
        )
    if is_saved_model_graph(head):
        return unreadable("a SavedModel's graph without its `variables` folder")
    return unreadable(next((w for magic, w in _FOREIGN.items() if head.startswith(magic)), None))


def is_saved_model_graph(head: bytes) -> bool:
    marks = b"serve", b"type\x32", b'"\x01T'
    return head.startswith(b"\x08\x01\x12") and any(mark in head for mark in marks)


def unreadable(what: str | None = None) -> KerasFileError:
    found = f"It is {what}. That is" if what else "It is"
    return KerasFileError(f"{found} not a format we read. Expected one of: {READABLE}.")


def require_hdf5(window: Window) -> None:
    if container_of(window) == "hdf5":
        return
    if container_of(window) is None:
        raise why_unreadable(window.read(0, HEAD_BYTES))
    raise KerasFileError("It is not HDF5, so it is damaged or another kind of file.")
