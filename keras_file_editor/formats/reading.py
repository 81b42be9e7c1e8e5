"""Opening a checkpoint by its content, also where it lies inside a folder or an archive."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from dataclasses import replace
from pathlib import Path

from ..base import collector, limits
from ..base.errors import KerasFileError, about_file, warn
from ..base.url import Url
from ..model.checkpoint import Checkpoint
from ..model.old_keys import OLD_LAYER_LIST
from ..model.provenance import Layout, Provenance
from ..storage import folder_swap
from ..storage.files import Files
from . import detect, packed, partners, search
from .interface import Format, Probe, RemoteProbe
from .keras_files import bundle
from .registry import for_file_name, format_of

_MOST_MODELS_LISTED = 1000  # The search stops here, in case it was given a whole disk.


class SeveralModelsError(KerasFileError):
    """Nothing is wrong with the folder or the archive, but it is not one model."""


def _unrecognised(probe: Probe) -> Exception:
    if isinstance(probe, RemoteProbe):
        reason = detect.why_unreadable(probe.head) if probe.is_file else "It is no model folder."
        return KerasFileError(
            f"{reason} TensorFlow checkpoints, SavedModels, Orbax and Core ML open only after a "
            "download."
        )
    path = probe.path
    if path.is_file():
        return detect.why_unreadable(probe.head)
    if path.exists():
        return KerasFileError("It is a pipe or a device. Save it to a file first.")
    message = "No such file or folder"
    if path.name and folder_swap.previous_name(path).is_dir():
        message = f"A save was interrupted. Rename {folder_swap.previous_name(path)} back to"
    return FileNotFoundError(errno.ENOENT, message, str(path))


def _provenance(checkpoint: Checkpoint, found: Format) -> Provenance:
    provenance = checkpoint.provenance
    if found.layout is not Layout.KERAS3:
        provenance = replace(provenance, layout=found.layout)
    nodes = dict(checkpoint.root.walk())
    opaque = (
        w for node in nodes.values() for w in node.weights.values() if w.tensor.dtype.kind == "V"
    )
    if not provenance.is_read_only and any(
        w.tensor.dtype.name == "bfloat16" and "dtype" not in w.attributes for w in opaque
    ):
        provenance = replace(provenance, hides_bfloat16=True)
    if provenance.layout is Layout.KERAS3:
        provenance = replace(provenance, stores_names=any(node.name for node in nodes.values()))
        if any(OLD_LAYER_LIST in path for path in nodes):
            provenance = replace(provenance, layout=Layout.OLD_KEYS, version=(2, 13))
        elif any("\\" in path for path in nodes):
            provenance = replace(provenance, layout=Layout.OLD_KEYS)
    return provenance.with_metadata(checkpoint.metadata.value if checkpoint.metadata else {})


def _the_one_model(
    folder: Path, label: Path | Url, kind: str, around: tuple[int, ...]
) -> search.FoundModel:
    """`kind` is "folder" or "archive", and `label` is what the user calls it."""
    found = [*itertools.islice(search.models_below(folder, around=around), _MOST_MODELS_LISTED)]
    found = [each for each in found if not each.is_export] or found
    if not found:
        lack = (
            f"It is a folder without {bundle.WEIGHTS}" if kind == "folder" else "It is an archive"
        )
        raise KerasFileError(f"{lack}, and nothing in it is a model: not a format we read.")
    if len(found) == 1:
        return found[0]
    places = [each.path.relative_to(folder).as_posix() for each in found]
    if latest := search.latest_version(found):
        warn(
            f"{label} holds {len(found)} numbered versions of a model. The latest, "
            f"{latest.path.name}, is opened."
        )
        return latest
    advice = "Open one" if kind == "folder" else "Unpack it and open one"
    raise SeveralModelsError(
        f"It holds several models. {advice}, such as {places[0]!r} or {places[1]!r}. The commands "
        "`repair` and `compare` also take a whole folder."
    )


def _read_inside(folder: Path, outer: Probe, kind: str, around: tuple[int, ...]) -> Checkpoint:
    """Read the one model below `folder`, which is `outer` itself or what was unpacked from it."""
    found = _the_one_model(folder, outer.place, kind, around)
    place = found.path.relative_to(folder).as_posix()
    try:
        inner = _read(Probe(found.path, outer.files), as_model=False, around=around)
    except KerasFileError as error:
        reason = error.reason.replace(f"{folder}{os.sep}", "") if around else error.reason
        raise KerasFileError(reason if place == "." else f"In {place!r}: {reason}") from None
    packaging = (f"the model is inside the {kind}" + ("" if place == "." else f", as {place!r}"),)
    return replace(inner, packaging=packaging, architecture_file=found.architecture)


def _read_archive(probe: Probe, around: tuple[int, ...]) -> Checkpoint:
    limits.check(len(around) + 1, limits.ARCHIVE_DEPTH, "The nesting of its archives")
    around = (*around, probe.window.size)
    scratch = probe.files.scratch_folder()
    # The limit on expansion goes by the outermost archive, or it would multiply at each level.
    packed.unpack(probe, scratch.path, stored_bytes=around[0])
    if only_file := packed.decompressed_file(probe, scratch.path):
        checkpoint = _read(Probe(only_file, probe.files), as_model=False, around=around)
        checkpoint = replace(checkpoint, packaging=("it is compressed",))
    else:
        checkpoint = _read_inside(scratch.path, probe, "archive", around)
        checkpoint = replace(checkpoint, is_unpacked=True)
    scratch.keep_for(weight.tensor for weight in checkpoint.root.all_weights().values())
    return checkpoint


def _read(probe: Probe, *, as_model: bool, around: tuple[int, ...] = ()) -> Checkpoint:
    """`around` has the sizes of the archives that the file came out of, outermost first."""
    if packed.is_packed(probe):
        return _read_archive(probe, around)
    found = format_of(probe)
    if found is None and not isinstance(probe, RemoteProbe) and probe.path.is_dir():
        if probe.path.name and (previous := folder_swap.previous_name(probe.path)).is_dir():
            raise KerasFileError(f"A save was interrupted. Delete it, and rename {previous} back.")
        return _read_inside(probe.path, probe, "folder", around)
    if found is None:
        raise _unrecognised(probe)
    if not found.holds_weights and not as_model:
        raise KerasFileError(
            "It is a model's config without its weights. "
            + partners.advice_for_architecture(probe.place)
        )
    checkpoint = found.read(probe)
    packaging = checkpoint.packaging
    if found.suffixes and probe.is_file and for_file_name(probe.place.name) is not found:
        packaging += (f"its content needs a name that ends in {found.suffixes[0]}",)
    provenance = _provenance(checkpoint, found)
    return replace(checkpoint, format=found.name, provenance=provenance, packaging=packaging)


@collector.paused()
def read(path: Path | Url, files: Files, *, as_model: bool = False) -> Checkpoint:
    """Open a checkpoint, reading only its structure. `files` keeps what stays open.

    With `as_model`, an architecture without weights will do.
    """
    try:
        with about_file(path):
            probe = RemoteProbe(path, files) if isinstance(path, Url) else Probe(path, files)
            checkpoint = _read(probe, as_model=as_model)
            files.finish_opening()
    except BaseException as error:
        with contextlib.closing(files):
            if isinstance(error, KerasFileError):
                files.finish_opening()  # A file that changed on its server only seems damaged.
        raise
    return replace(checkpoint, path=path).rebased()
