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
_ZIP, _HDF5 = b"PK\x03\x04", b"\x89HDF"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")  # The opcode PROTO, with a protocol from 2 to 5.
# No loader parses these, and their first bytes could look like a pickle's by chance.
_OF_RAW_TENSORS = re.compile(r"(^|/)(variables\.data-[\w-]+|group\d+-shard\w+(\.bin)?)$")
_OF_PYTORCHS_TENSORS = re.compile(r"(^|/)\.?data/\d+(\.storage)?$")
_OF_A_PROGRAM = (".py", ".so", ".dll")


class CodeScan:
    """Collects what a loader would run, from files and from everything that is packed in them.

    In each method, `where` is the place to report, such as `model.zip/data.pkl`. `outer_sizes` has
    the sizes of the containers that the data came out of, outermost first.

    Attributes:
        findings: (where, a sentence), each once.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self.findings: dict[tuple[str, str], None] = {}

    def _note(self, where: str, inside: str, sentence: str) -> None:
        self.findings[names.join(where, inside), sentence] = None

    def config(self, config: Any, where: str = "") -> None:
        """Scan a model's config. What has been noted for a layer before is not noted again."""
        for layer, sentence in configs.objections(config):
            places = (place for place, noted in self.findings if noted == sentence)
            # The same layer may have been noted as `dense`, or as `model.zip/config.json/dense`.
            is_noted = any(f"/{place}".endswith(f"/{layer}") for place in places)
            if not is_noted:
                self._note(where, layer, sentence)

    def path(self, path: Path, where: str = "", outer_sizes: tuple[int, ...] = ()) -> None:
        """Scan a file, or every file below a folder."""
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            is_in_folder = file != path
            place = names.join(where, file.relative_to(path).as_posix() if is_in_folder else "")
            is_raw_tensors = is_in_folder and _OF_RAW_TENSORS.search(file.as_posix())
            if file.is_file() and not is_raw_tensors:
                self._content(Probe(file, self._files), file.name, place, outer_sizes)

    def _blob(
        self, blob: Blob, outer: Probe, name: str, where: str, outer_sizes: tuple[int, ...]
    ) -> None:
        """Scan a member of the container `outer`."""
        probe = Probe(outer.path, self._files)
        if isinstance(blob, Window):  # It can be read where it lies.
            probe.window = blob
        else:  # A compressed member is first unpacked into a temporary file.
            probe.window = Window(self._files.spool(name, blob.chunks()))
        self._content(probe, name, where, (*outer_sizes, outer.window.size))

    def _zip(self, probe: Probe, where: str, outer_sizes: tuple[int, ...]) -> None:
        members = archive.members_of(probe.window)
        is_from_pytorch = archive.pytorch_pickle_in(members) or archive.is_exported_program(members)
        for name, member in members.items():
            if is_from_pytorch and name.endswith(_OF_A_PROGRAM):
                self._note(where, name, "A program, which PyTorch would run.")
            elif is_from_pytorch and _OF_PYTORCHS_TENSORS.search(name):
                continue
            elif member.size and not _OF_RAW_TENSORS.search(name):
                self._blob(member, probe, name, names.join(where, name), outer_sizes)

    def _pickle(self, probe: Probe, start: int, where: str, outer_sizes: tuple[int, ...]) -> None:
        """Scan the pickle that begins at the offset `start`, and any archive or HDF5 file in it."""

        def scan_data(data: bytes) -> None:
            if data.startswith((_ZIP, _HDF5)) or detect.is_tar(data):
                embedded = Window(self._files.spool(where, iter([data])))
                self._blob(embedded, probe, "", where, outer_sizes)

        stream = io.BufferedReader(probe.window.as_file())
        stream.seek(start)
        for sentence in pickles.objections(stream, scan_data):
            self._note(where, "", sentence)

    def _array(self, probe: Probe, where: str, outer_sizes: tuple[int, ...]) -> None:
        """Scan a `.npy` file. An array of objects is a pickle after its header."""
        stream = probe.window.as_file()
        with contextlib.suppress(ValueError):
            format_version = np.lib.format.read_magic(stream)
            if format_version == (1, 0):
                _, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                _, _, dtype = np.lib.format.read_array_header_2_0(stream)
            if not dtype.hasobject:
                return
        self._pickle(probe, stream.tell(), where, outer_sizes)

    def _hdf5(self, probe: Probe, where: str) -> None:
        """Scan the configs of a legacy `.h5`, and note a link that leads out of the file."""
        try:
            attributes = probe.hdf5.groups.get("", {})  # Those of the root group.
        except LinkError as error:
            self._note(
                where, error.place, f"It is {error.what}, which could read data from elsewhere."
            )
            return
        for config_json in filter(None, map(attributes.get, ("model_config", "training_config"))):
            # A config that is no JSON cannot make a loader run anything.
            with contextlib.suppress(ValueError, TypeError):
                self.config(json.loads(config_json), where)

    def _graph(self, probe: Probe, name: str, where: str) -> None:
        """Scan a TensorFlow, TFLite or ONNX graph. Any other file is left alone.

        Inside a container or a folder, a GraphDef or an ONNX model must also be named like one.
        """
        is_top_level = not where
        if name.startswith("saved_model.pb"):
            objections = graphs.in_tensorflow(probe, "SavedModel")
        elif name.endswith(".meta"):
            objections = graphs.in_tensorflow(probe, "MetaGraphDef")
        elif probe.head[4:8] == b"TFL3":  # A FlatBuffer names its schema in these four bytes.
            objections = graphs.in_tflite(probe)
        elif name in ("keras_metadata.pb", "fingerprint.pb") or name.endswith(".index"):
            return  # These parts of a SavedModel hold no graph.
        elif named("graphdef").recognises(probe) and (
            name.endswith((".pb", ".pbtxt")) or is_top_level
        ):
            objections = graphs.in_tensorflow(probe, "GraphDef")
        elif named("coreml").recognises(probe):
            return  # It is a protobuf too, and must not be taken for ONNX.
        elif named("onnx").recognises(probe) and (name.endswith(".onnx") or is_top_level):
            objections = graphs.in_onnx(probe)
        else:
            return
        for place, sentence in objections:
            self._note(where, place, sentence)

    def _content(self, probe: Probe, name: str, where: str, outer_sizes: tuple[int, ...]) -> None:
        """Scan one file or member, as what its bytes show it to be."""
        # The scan goes deeper than a read, as a model's own zip and a pickle count as levels too.
        limits.check(len(outer_sizes), limits.ARCHIVE_DEPTH + 2, "The nesting of its archives")
        _folder, file_name = names.split(name)
        name = file_name.lower()
        if probe.container == "zip":
            self._zip(probe, where, outer_sizes)
        elif probe.container == "hdf5":
            self._hdf5(probe, where)
        elif probe.container == "json" and probe.window.size <= limits.JSON_BYTES:
            # The config of a `.keras` or of a folder reports its layers by their names alone.
            is_main_config = name == "config.json" and len(outer_sizes) <= 1
            with contextlib.suppress(KerasFileError):  # Opening the file reports that.
                self.config(probe.json, "" if is_main_config else where)
        elif detect.is_safetensors(probe.head) or detect.is_lfs_pointer(probe.head):
            return
        elif packed.is_packed(probe):
            folder = self._files.scratch_folder().path
            sizes = (*outer_sizes, probe.window.size)
            outermost_size = sizes[0]
            packed.unpack(probe, folder, stored_bytes=outermost_size)
            self.path(folder, where, sizes)
        elif probe.head.startswith(_NPY):
            self._array(probe, where, outer_sizes)
        elif _PICKLE.match(probe.head) or name.endswith(PICKLE_SUFFIXES):
            self._pickle(probe, start=0, where=where, outer_sizes=outer_sizes)
        else:
            self._graph(probe, name, where)
