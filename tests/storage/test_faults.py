"""Kills, full disks, changed and damaged sources, and files that ask for too much."""

import errno
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from models import assert_same_weights, opened, stack, write_weights

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning
from keras_file_editor.base import limits
from keras_file_editor.storage import atomic

TARGETS = {
    "t.keras": {},
    "t.weights.h5": {},
    "t.weights.json": {"max_shard_size": 8e-8},
    "t": {"zipped": False},
}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")

# Saves again and again, each time killed one step later, and keeps each folder as it was left.
KILLER = """
import itertools, json, os, shutil, signal, sys
from keras_file_editor import KerasFileEditor
from keras_file_editor.storage import atomic, folder_swap

name, options, can_exchange = json.loads(sys.argv[1])
for step in itertools.count():
    shutil.copytree("before", f"after{step}")
    if not os.fork():
        calls = itertools.count()
        def fatal(function):
            def call(*arguments, **keywords):
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **keywords)
            return call
        for call in "fsync", "replace", "rename", "unlink", "rmdir", "mkdir":
            setattr(os, call, fatal(getattr(os, call)))
        atomic._EagerFile.write = fatal(atomic._EagerFile.write)
        exchange = folder_swap._exchange if can_exchange else lambda *paths: False
        folder_swap._exchange = fatal(exchange)
        KerasFileEditor("new.keras").save(f"after{step}/{name}", **options)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@posix
@pytest.mark.parametrize(
    ("name", "can_exchange"), [*((name, True) for name in TARGETS), ("t", False)]
)
def test_a_kill_at_any_step_leaves_the_old_file_or_the_new(name, can_exchange):
    os.mkdir("before")
    opened(stack("a", "b"), "old.keras").save(f"before/{name}", **TARGETS[name])
    opened(stack("a", "b", seed=1), "new.keras")
    subprocess.run(
        [sys.executable, "-c", KILLER, json.dumps([name, TARGETS[name], can_exchange])], check=True
    )
    seen = []
    for folder in Path().glob("after*"):
        if not (folder / name).exists():  # Between the two renames of a folder.
            with pytest.raises(FileNotFoundError, match=r"Rename .*t\.previous back"):
                KerasFileEditor(folder / name)
            assert not can_exchange
            os.rename(folder / "t.previous", folder / name)
        editor = KerasFileEditor(folder / name)
        seen += [age for age in ("old", "new") if editor.diff(f"{age}.keras").identical] or ["torn"]
    assert set(seen) == {"old", "new"} and len(seen) > 4


@pytest.mark.parametrize("name", TARGETS)
def test_a_full_disk_leaves_the_old_file_and_no_litter(name, monkeypatch):
    os.mkdir("out")
    opened(stack("a", "b"), "old.keras").save(f"out/{name}", **TARGETS[name])
    editor, before, write = (
        opened(stack("a", "b", seed=1)),
        everything("out"),
        atomic._EagerFile.write,
    )

    def limited(file, data):
        nonlocal room
        if (room := room - len(data)) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    monkeypatch.setattr(atomic._EagerFile, "write", limited)
    for free in range(0, sum(len(data) for data in before.values() if data) - 500, 1500):
        room = free
        with pytest.raises(OSError, match="No space"):
            editor.save(f"out/{name}", **TARGETS[name])
        assert everything("out") == before


@pytest.mark.parametrize("change", [shutil.copyfile, os.replace])
def test_a_source_that_changed_is_noticed(change):
    editor = opened(stack("a"))
    stack("a", seed=1).save("other.keras")
    change("other.keras", "m.keras")
    with pytest.raises(KerasFileError, match="changed on disk"):
        editor.save("out.keras")
    assert not Path("out.keras").exists()


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_tensor_is_never_passed_on(name):
    (model := stack("a", "b")).save("m.keras")
    data = bytearray(Path("m.keras").read_bytes())
    data[data.index(model.get_weights()[2].tobytes())] ^= 1
    Path("m.keras").write_bytes(data)
    editor, target = KerasFileEditor("m.keras"), stack("a", "b", seed=1)
    for use in (
        lambda: editor.save(name, **TARGETS[name]),
        lambda: editor.load_into(target),
        lambda: editor.export("x.npz"),
    ):
        with pytest.raises(KerasFileError, match="CRC"):
            use()
    assert os.listdir() == ["m.keras"]
    assert_same_weights(target, stack("a", "b", seed=1))


def test_a_failed_save_does_not_switch_the_crc_check_off(monkeypatch):
    editor = KerasFileEditor(
        write_weights("m.weights.h5", {"a/0": np.full(4_000_000, 7, "float32")})
    )
    editor.config = {}
    with pytest.warns(KerasFileWarning, match="does not describe a model"):
        editor.save("m.keras")
    Path("m.keras").write_bytes(
        Path("m.keras").read_bytes().replace(np.float32([7, 7]).tobytes(), bytes(8), 1)
    )
    editor = KerasFileEditor("m.keras")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as kept_alive:
        patch.setattr(atomic._EagerFile, "write", lambda file, data: 1 // 0)
        editor.save("out.weights.h5")
    with pytest.raises(KerasFileError, match="CRC"):
        editor.save("out.weights.h5")
    del kept_alive  # A notebook keeps the last traceback, and with it the unfinished save.


def archive_with(config):
    with zipfile.ZipFile("bad", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_weights("w.h5", {"a/0": 1}), "model.weights.h5")
        with archive.open("config.json", "w") as member:
            member.writelines(config)


def hdf5_with(fill):
    with h5py.File("bad", "w") as file:
        fill(file)


GREEDY = {
    "config nesting": lambda: archive_with([b"[" * 100_000]),
    "config objects": lambda: archive_with([b"[", b"[]," * 5_000_000, b"0]"]),
    "archive expansion": lambda: archive_with([b" " * 2**20] * 300),
    "group nesting": lambda: hdf5_with(lambda file: file.create_group("a/" * 500)),
    "declared size": lambda: hdf5_with(
        lambda file: file.create_dataset("vars/0", (10**7, 10**7), "f")
    ),
}


@posix
@pytest.mark.parametrize("kind", GREEDY)
def test_a_greedy_file_is_refused_under_a_memory_cap(kind):
    GREEDY[kind]()
    script = """if True:
        import resource
        from keras_file_editor.cli import main
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
        main()
    """
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script, "summary", "bad"],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 2 and "over the limit" in done.stderr


def test_a_config_over_the_limit_is_not_called_damaged(monkeypatch):
    monkeypatch.setattr(limits, "JSON_BYTES", 100)
    stack("a").save("m.keras")
    with pytest.raises(KerasFileError, match="over the limit") as refusal:
        KerasFileEditor("m.keras")
    assert "damaged" not in str(refusal.value)


def test_too_many_objects_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 50)
    with pytest.raises(KerasFileError, match="number of HDF5 objects"):
        KerasFileEditor(write_weights("m.weights.h5", {f"a/{i}": np.ones(1) for i in range(60)}))


def test_a_private_keras_name_that_is_gone_is_named_and_files_still_work(monkeypatch):
    editor = opened(model := stack("a"))
    monkeypatch.delattr("keras.src.saving.saving_lib._walk_saveable")
    with pytest.raises(KerasFileError, match=r"no longer has `keras\.src\..*_walk_saveable`"):
        editor.compare(model)
    editor.rename_layer("a", "b")
    editor.save("out.keras")
    assert KerasFileEditor("out.keras").object_metadata["/layers/dense"] == {"name": "b"}
