"""Saving on file systems that lack something, which is simulated here."""

import errno
import os
from pathlib import Path

import keras
import pytest
from models import assert_same_weights, opened, stack

from keras_file_editor import KerasFileEditor
from keras_file_editor.storage import folder_swap


def refusing(number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture(params=[errno.ENOTSUP, errno.EMFILE])
def gcsfuse(request, monkeypatch):
    rename = os.rename

    def only_files(source, target):
        (refusing(request.param) if os.path.isdir(source) else rename)(source, target)

    monkeypatch.setattr(os, "rename", only_files)
    monkeypatch.setattr(os, "link", refusing(errno.ENOSYS))
    monkeypatch.setattr(folder_swap, "_exchange", lambda *paths: False)


def save_a_folder_twice():
    opened(stack("a")).save("saved", zipped=False)
    Path("saved/notes").mkdir()
    Path("saved/notes/mine.txt").write_text("mine")
    editor = KerasFileEditor("saved")
    editor.rename_layer("a", "b")
    editor.save("saved", zipped=False)
    assert_same_weights(keras.saving.load_model("saved").get_layer("b"), stack("a"))
    assert Path("saved/notes/mine.txt").read_text() == "mine"
    assert sorted(os.listdir()) == ["m.keras", "saved"]


def test_folders_cannot_be_renamed(gcsfuse):
    save_a_folder_twice()


def test_a_failure_halfway_brings_the_old_folder_back(gcsfuse, monkeypatch):
    opened(stack("a"), "old.keras").save("saved", zipped=False)
    replace, failures = os.replace, [refusing(errno.ENOSPC)]
    monkeypatch.setattr(os, "replace", lambda *a: (failures.pop() if failures else replace)(*a))
    with pytest.raises(OSError, match="No space"):
        KerasFileEditor(Path(__file__).parents[1] / "data/k3.16_cnn.keras").save(
            "saved", zipped=False
        )
    assert KerasFileEditor("saved").diff("old.keras").identical
    assert sorted(os.listdir()) == ["old.keras", "saved"]


def test_modes_and_times_cannot_be_set(monkeypatch):
    for name in "chmod", "utime", "link":
        monkeypatch.setattr(os, name, refusing(errno.EPERM))
    save_a_folder_twice()


@pytest.mark.parametrize("has_steady_numbers", [True, False])
def test_the_link_count_is_zero(monkeypatch, has_steady_numbers):
    editor, fstat = opened(stack("a", "b")), os.fstat

    def without_links(descriptor):
        status = fstat(descriptor)
        if not os.readlink(f"/proc/self/fd/{descriptor}").endswith(".lock"):
            return status
        number = status.st_ino if has_steady_numbers else 0
        return os.stat_result((status.st_mode, number, status.st_dev, 0, *status[4:]))

    monkeypatch.setattr(os, "fstat", without_links)
    editor.save("m.weights.json", max_shard_size=8e-8)
    assert not KerasFileEditor("m.weights.json").compare(stack("a", "b")).errors


def test_fsync_is_not_supported_but_a_failed_one_still_counts(monkeypatch):
    editor = opened(stack("a"))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    editor.save("copy.keras")
    assert editor.diff("copy.keras").identical
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        editor.save("lost.keras")
    assert not Path("lost.keras").exists()
