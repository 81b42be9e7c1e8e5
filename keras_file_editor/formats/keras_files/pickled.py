"""A pickled model. Its bytes are cut out of the pickle, and nothing in that is run.

Keras 2.13 and later embed a `.keras` archive, and earlier ones a tar of a SavedModel. These are
found by their first bytes, and not by reading the opcodes, because joblib writes its arrays raw
between the opcodes, and because a file can hold several pickles in a row.
"""

from __future__ import annotations

import contextlib
import pickle
import pickletools
import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...base.errors import KerasFileError, warn
from ...model.checkpoint import Checkpoint
from ...storage.files import Files
from ...storage.windows import Window
from .. import detect, exported
from ..interface import Format, Probe
from ..tensorflow import tf_checkpoint
from . import archive

_MEMBER = re.compile(r"(?:^|/)(saved_model\.pb|keras_metadata\.pb|variables/variables\.[\w-]+)$")
_SAVER = re.compile(r"(tf_)?keras\.[\w.]*(pickle_utils|keras_saveable|models\.model)|(__)?builtin")
_LOADER = re.compile(rb"keras\.[\w.]*(pickle_utils|keras_saveable|models\.model)|_unpickle_model")
_SIGNATURE = re.compile(rb"PK\x03\x04|ustar")
_TAR_SIGNATURE_OFFSET = 257
# {an opcode that comes before a run of bytes: how many bytes then give its length}
_LENGTH_BYTES = {
    pickle.BINBYTES8: 8,
    pickle.BYTEARRAY8: 8,
    pickle.BINBYTES: 4,
    pickle.BINUNICODE: 4,
}


def _truncated() -> KerasFileError:
    return KerasFileError("It is a Python pickle that is truncated. Copy or download it again.")


def _end_of_raw_tar(whole: Window, start: int) -> int:
    rest = Window(whole.file, start, whole.size - start)
    with exported.parsing("a pickled SavedModel"), tarfile.open(None, "r:", rest.as_file()) as held:
        held.getmembers()
        return start + held.offset


def _archive_at(start: int, data: Any, probe: Probe, is_tar: bool) -> tuple[Window, int] | None:
    """(the archive that starts here, where it ends in the pickle). None for a chance likeness."""
    whole = probe.window
    for opcode, size in _LENGTH_BYTES.items():
        if start <= size or data[start - size - 1 : start - size] != opcode:
            continue
        end = start + int.from_bytes(data[start - size : start], "little")
        if end > whole.size:
            raise _truncated()
        if opcode != pickle.BINUNICODE:
            return Window(whole.file, start, end - start), end
        # Protocol 2 has no type for bytes, so it stores them as text with one character for each.
        with exported.parsing("a pickle"):
            decoded = str(data[start:end], "utf-8").encode("latin-1")
        return Window(probe.files.spool(str(probe.place), iter([decoded]))), end
    if is_tar:  # Keras wrapped it in an array, which joblib stores with no length in front.
        end = _end_of_raw_tar(whole, start)
        return Window(whole.file, start, end - start), end
    return None


def _archives(probe: Probe) -> Iterator[Window]:
    data, position = probe.window.file.whole(), 0
    while found := _SIGNATURE.search(data, position):
        position, is_tar = found.end(), found[0] == b"ustar"
        start = found.start() - _TAR_SIGNATURE_OFFSET if is_tar else found.start()
        if is_tar and (start < 0 or not detect.is_tar(data[start : start + tarfile.BLOCKSIZE])):
            continue
        if embedded := _archive_at(start, data, probe, is_tar):
            position = max(position, embedded[1])
            yield embedded[0]


def _saved_model(tar: Window, files: Files) -> Checkpoint:
    """TensorFlow reads only from files."""
    scratch = files.scratch_folder()
    (scratch.path / "variables").mkdir()
    with exported.parsing("a pickled SavedModel"), tarfile.open(None, "r:", tar.as_file()) as held:
        for member in held:
            known = _MEMBER.search(member.name.replace("\\", "/"))
            if known and member.isfile() and not member.issparse():
                (scratch.path / known[1]).write_bytes(tar.read(member.offset_data, member.size))
    checkpoint = tf_checkpoint.read(str(scratch.path / "variables" / "variables"), files)
    scratch.keep_for(weight.tensor for weight in checkpoint.root.all_weights().values())
    return checkpoint


def _is_only_a_model(head: bytes) -> bool:
    """A model's own pickle starts with the name of the function that Keras loads it with."""
    with contextlib.suppress(ValueError):
        for _, value, _ in pickletools.genops(head):
            if isinstance(value, str):
                return bool(_SAVER.match(value))
    return False


def may_hold_a_model(probe: Probe) -> bool:
    return FORMAT.recognises(probe) and bool(_LOADER.search(probe.window.file.whole()))


def read(probe: Probe) -> Checkpoint:
    if probe.window.read(probe.window.size - 1, 1) != pickle.STOP:
        raise _truncated()
    models = [*_archives(probe)]
    if not models:
        raise detect.unreadable(
            "a Python pickle, which is never run, and no Keras model shows in it"
        )
    if len(models) > 1:
        raise KerasFileError(f"It is a pickle of {len(models)} models. Save each to its own file.")
    if not _is_only_a_model(probe.head):
        warn(
            f"{probe.place} is a pickle of something that holds a Keras model, such as a pipeline. "
            "Only the model is read, without any steps before or after it."
        )
    if models[0].read(0, 2) != b"PK":
        return _saved_model(models[0], probe.files)
    return replace(
        archive.read(models[0], probe.files), packaging=("the model is inside a pickle",)
    )


FORMAT = Format(
    "pickle",
    "pickled model",
    recognises=lambda probe: (
        probe.container is None and re.match(rb"\x80[\x02-\x05]", probe.head) is not None
    ),
    read=read,
)
