"""Replacing a folder so that its name always leads to the whole old one or the whole new one."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ..base.blob import Blob
from . import atomic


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


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def _carry(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, True, copy_function=_link_or_copy, dirs_exist_ok=True)
    else:
        _link_or_copy(source, target)


def _refill(old: Path, new: Path) -> None:
    """Give the folder `old`, and the folders in it, the content of `new`."""
    for entry in list(old.iterdir()):
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif not (new / entry.name).is_dir():
            shutil.rmtree(entry)
    for entry in new.iterdir():
        if (old / entry.name).is_dir():
            _refill(old / entry.name, entry)
        else:
            _carry(entry, old / entry.name)
    atomic.sync_folder(old)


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


def write_folder(
    target: Path,
    files: Iterable[tuple[str, Blob]],
    kept: Callable[[], Iterable[str]],
    new_mode: int | None,
) -> None:
    """Swap in a folder of `files`.

    Args:
        kept: Names what carries over from the old folder. It is asked just before the swap.
        new_mode: The mode of a file that replaces none.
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
        if not target.exists():
            os.rename(staged, target)
            return
        is_in_use = _holds_working_folder(target)
        _swap(staged, target)
        if is_in_use:  # A shell stays with the old folder, so that one must come back.
            _refill(staged, target)
            _swap(staged, target)
    finally:
        _remove(staged)
