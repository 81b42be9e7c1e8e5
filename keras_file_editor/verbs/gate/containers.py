"""Every file and member of a model, whatever its name says, down through archives and pickles."""

from __future__ import annotations

import contextlib
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...base import limits, names
from ...base.blob import Blob
from ...base.errors import KerasFileError
from ...formats import detect, named, packed
from ...formats.hdf5.hdf5_read import LinkError
from ...formats.interface import Probe
from ...formats.keras_files import archive
from ...storage.files import Files
from ...storage.windows import Window
from . import configs, graphs, pickles

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".dill", ".pt", ".pth")
_NPY = b"\x93NUMPY"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_OF_RAW_TENSORS = re.compile(
    r"(^|/)(\.?data/\d+(\.storage)?|variables\.data-[\w-]+|group\d+-shard\w+(\.bin)?)$"
)
_OF_A_PROGRAM = (".py", ".so", ".dll")


class CodeScan:
    """
    Attributes:
        found: (where, a sentence), each once.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self.found: dict[tuple[str, str], None] = {}

    def _note(self, where: str, inside: str, sentence: str) -> None:
        self.found[names.join(where, inside), sentence] = None

    def config(self, config: Any, where: str = "") -> None:
        for layer, sentence in configs.objections(config):
            if not any(place.endswith(layer) and said == sentence for place, said in self.found):
                self._note(where, layer, sentence)

    def path(self, path: Path, where: str = "", around: tuple[int, ...] = ()) -> None:
        """`around` has the sizes of the containers that it came out of, outermost first."""
        for each in sorted(path.rglob("*")) if path.is_dir() else [path]:
            place = names.join(where, each.relative_to(path).as_posix() if each != path else "")
            if each.is_file() and not _OF_RAW_TENSORS.search(each.as_posix()):
                self._content(Probe(each, self._files), each.name, place, around)

    def _blob(
        self, blob: Blob, outer: Probe, name: str, where: str, around: tuple[int, ...]
    ) -> None:
        probe = Probe(outer.path, self._files)
        probe.window = (
            blob if isinstance(blob, Window) else Window(self._files.spool(name, blob.chunks()))
        )
        self._content(probe, name, where, (*around, outer.window.size))

    def _zip(self, probe: Probe, where: str, around: tuple[int, ...]) -> None:
        members = archive.members_of(probe.window)
        is_from_pytorch = archive.pytorch_pickle_in(members) or archive.is_exported_program(members)
        for name, member in members.items():
            if is_from_pytorch and name.endswith(_OF_A_PROGRAM):
                self._note(where, name, "A program, which PyTorch would run.")
            elif member.size and not _OF_RAW_TENSORS.search(name):
                self._blob(member, probe, name, names.join(where, name), around)

    def _pickle(self, probe: Probe, start: int, where: str, around: tuple[int, ...]) -> None:
        def scan_data(data: bytes) -> None:
            if data.startswith((b"PK\x03\x04", b"\x89HDF")) or detect.is_tar(data):
                self._blob(Window(self._files.spool(where, iter([data]))), probe, "", where, around)

        stream = io.BufferedReader(probe.window.as_file())
        stream.seek(start)
        for sentence in pickles.objections(stream, scan_data):
            self._note(where, "", sentence)

    def _array(self, probe: Probe, where: str, around: tuple[int, ...]) -> None:
        stream = probe.window.as_file()
        with contextlib.suppress(ValueError):
            version = np.lib.format.read_magic(stream)
            read = (
                np.lib.format.read_array_header_1_0
                if version == (1, 0)
                else np.lib.format.read_array_header_2_0
            )
            if not read(stream)[2].hasobject:
                return
        self._pickle(probe, stream.tell(), where, around)

    def _hdf5(self, probe: Probe, where: str) -> None:
        try:
            top = probe.hdf5.groups.get("", {})
        except LinkError as error:
            self._note(
                where, error.place, f"It is {error.what}, which could read data from elsewhere."
            )
            return
        for saved in filter(None, map(top.get, ("model_config", "training_config"))):
            # A config that is no JSON cannot make a loader run anything.
            with contextlib.suppress(ValueError, TypeError):
                self.config(json.loads(saved), where)

    def _graph(self, probe: Probe, name: str, where: str) -> None:
        if name.startswith("saved_model.pb"):
            found = graphs.in_tensorflow(probe, "SavedModel")
        elif name.endswith(".meta"):
            found = graphs.in_tensorflow(probe, "MetaGraphDef")
        elif probe.head[4:8] == b"TFL3":
            found = graphs.in_tflite(probe)
        elif name in ("keras_metadata.pb", "fingerprint.pb") or name.endswith(".index"):
            return
        elif named("graphdef").recognises(probe) and (
            name.endswith((".pb", ".pbtxt")) or not where
        ):
            found = graphs.in_tensorflow(probe, "GraphDef")
        elif named("coreml").recognises(probe):
            return
        elif named("onnx").recognises(probe) and (name.endswith(".onnx") or not where):
            found = graphs.in_onnx(probe)
        else:
            return
        for place, sentence in found:
            self._note(where, place, sentence)

    def _content(self, probe: Probe, name: str, where: str, around: tuple[int, ...]) -> None:
        limits.check(len(around), limits.ARCHIVE_DEPTH + 2, "The nesting of its archives")
        name = names.split(name)[1].lower()
        if probe.container == "zip":
            self._zip(probe, where, around)
        elif probe.container == "hdf5":
            self._hdf5(probe, where)
        elif probe.container == "json" and probe.window.size <= limits.JSON_BYTES:
            with contextlib.suppress(KerasFileError):  # Opening the file reports that.
                self.config(probe.json, "" if name == "config.json" and not around[1:] else where)
        elif detect.is_safetensors(probe.head) or detect.is_lfs_pointer(probe.head):
            return
        elif packed.is_packed(probe):
            folder, around = self._files.scratch_folder().path, (*around, probe.window.size)
            packed.unpack(probe, folder, stored_bytes=around[0])
            self.path(folder, where, around)
        elif probe.head.startswith(_NPY):
            self._array(probe, where, around)
        elif _PICKLE.match(probe.head) or name.endswith(PICKLE_SUFFIXES):
            self._pickle(probe, 0, where, around)
        else:
            self._graph(probe, name, where)
