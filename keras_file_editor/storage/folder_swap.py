"""Replacing a folder so that its name always leads to the whole old one or the whole new one."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ..base.blob import Blob
from . import atomic

# How a file system says that it does not rename this folder. gcsfuse answers EMFILE or ENOTSUP,
# and a folder that is a mount point, such as a container's volume, gives EBUSY.
_CANNOT_RENAME = (
    *(errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMFILE),
    *(errno.EXDEV, errno.EPERM, errno.EBUSY),
)


def previous_name(target: Path) -> Path:
    """Where the old folder waits during a swap that takes two renames."""
    return target.with_name(f"{target.name}.previous")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    if sys.platform != "linux":
        return False
    import ctypes

    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = current_folder, os.fsencode(first), current_folder, os.fsencode(second)
    return rename is not None and rename(*paths, exchange) == 0


def _swap(staged: Path, target: Path) -> None:
    if _exchange(staged, target):
        return
    previous = previous_name(target)
    try:
        os.rename(target, previous)
        os.rename(staged, target)
    finally:
        if previous.exists():
            os.rename(previous, staged if target.exists() else target)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copyfile(source, target, follow_symlinks=False)
        _copy_mode_and_times(source, target)


def _copy_mode_and_times(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # CIFS, and a Windows drive in WSL, permit neither.
        shutil.copystat(source, target, follow_symlinks=False)


def _carry(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            _carry(entry, target / entry.name)
        _copy_mode_and_times(source, target)
    else:
        _link_or_copy(source, target)


def _refill(old: Path, new: Path, entry_files: Collection[str] = ()) -> None:
    """Give the folder `old`, and the folders in it, the content of `new`.

    `entry_files` go first and come last, so that a mixture of the two never opens as a model.
    """
    for entry in sorted(old.iterdir(), key=lambda entry: entry.name not in entry_files):
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif not (new / entry.name).is_dir():
            shutil.rmtree(entry)
    for entry in sorted(new.iterdir(), key=lambda entry: entry.name in entry_files):
        if (old / entry.name).is_dir():
            _refill(old / entry.name, entry)
        elif entry.name in entry_files:
            temporary = atomic.beside(old / entry.name)
            _carry(entry, temporary)
            os.replace(temporary, old / entry.name)
        else:
            _carry(entry, old / entry.name)
    atomic.sync_folder(old)


def _fill_file_by_file(staged: Path, target: Path, entry_files: Collection[str]) -> None:
    """Where folders cannot be renamed. A whole copy of the old one waits until the new is whole."""
    previous, is_new = previous_name(target), not target.exists()
    try:
        if is_new:
            target.mkdir()
        else:
            _carry(target, previous)
    except BaseException:
        shutil.rmtree(target if is_new else previous, ignore_errors=True)
        raise
    try:
        _refill(target, staged, entry_files)
    except BaseException:
        if is_new:
            shutil.rmtree(target, ignore_errors=True)
        else:
            _refill(target, previous, entry_files)
            shutil.rmtree(previous)
        raise
    if not is_new:
        shutil.rmtree(previous)


def _holds_working_folder(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return Path.cwd().is_relative_to(folder)
    return False


def _remove(staged: Path) -> None:
    try:
        atomic.sync_folder(staged.parent)  # The swap must reach the disk before the deletion does.
        shutil.rmtree(staged, ignore_errors=True)
    except BaseException:  # Deleting large files takes long enough for Ctrl-C to land in it.
        shutil.rmtree(staged, ignore_errors=True)
        raise


def _put_in_place(staged: Path, target: Path, entry_files: Collection[str]) -> None:
    is_in_use = _holds_working_folder(target)
    try:
        if target.exists():
            _swap(staged, target)
        else:
            os.rename(staged, target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        _fill_file_by_file(staged, target, entry_files)
        return
    if is_in_use:
        # A shell that was in the target folder is still in the old one after the swap. So we fill
        # the old folder with the new files, and swap it back.
        _refill(staged, target)
        _swap(staged, target)


def write_folder(
    target: Path,
    files: Iterable[tuple[str, Blob]],
    kept: Callable[[], Iterable[str]],
    new_mode: int | None,
    entry_files: Collection[str],
) -> None:
    """Swap in a folder of `files`.

    Args:
        kept: Names what carries over from the old folder. It is asked just before the swap.
        new_mode: The mode of a file that replaces none.
        entry_files: The names of the files without which the folder does not open.
    """
    staged = atomic.beside(target)
    try:
        staged.mkdir(0o700 if target.exists() else 0o777)
        for name, blob in files:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                (staged / name).mkdir(exist_ok=True)
            else:
                atomic.write_new(staged / name, blob, atomic.mode_of(target / name) or new_mode)
        for name in kept():
            _carry(target / name, staged / name)
        for folder, _, _ in os.walk(staged):
            with contextlib.suppress(OSError):
                shutil.copymode(target / Path(folder).relative_to(staged), folder)
            atomic.sync_folder(Path(folder))
        _put_in_place(staged, target, entry_files)
    finally:
        _remove(staged)
