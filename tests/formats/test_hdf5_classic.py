"""Our own listing of plain HDF5 must be the library's, or give up."""

import random
from pathlib import Path

import h5py
import numpy as np
import pytest
from models import mixed, opened, with_slots

from keras_file_editor.formats.hdf5.hdf5_classic import NotClassicError
from keras_file_editor.formats.hdf5.hdf5_read import list_by_library, list_classic
from keras_file_editor.storage.files import Files
from keras_file_editor.storage.windows import Window


def listed(lister, path):
    listing = lister(Window(Files().open(Path(path))))
    datasets = [
        (path, w.attributes, w.tensor.shape, w.tensor.dtype, np.asarray(w.tensor).tobytes())
        for path, w in listing.datasets.items()
    ]
    return [(path, [*each.items()]) for path, each in listing.groups.items()], datasets


def write_varied(name, count):
    with h5py.File(name, "w") as file:
        file.attrs.update(b="", a="é" * 3000)
        for index, dtype in zip(range(count), "f2 f4 f8 i1 i8 u1 ? V2".split() * count):
            group = file.create_group(f"layers/dense_{index}/vars")
            group.attrs["name"] = f"layer {index}"
            group["0"] = np.frombuffer(bytes([index % 2]) * 48, dtype).reshape(2, -1)
            group["1"], group["2"] = index, np.ones((0, 3))
    return name


def test_it_lists_what_keras_h5py_and_we_write():
    editor = opened(with_slots(mixed()), "keras.weights.h5")
    editor.cast("bfloat16", "head")
    editor.save("ours.weights.h5")
    for name in "keras.weights.h5", "ours.weights.h5", write_varied("wide.h5", 300):
        assert listed(list_classic, name) == listed(list_by_library, name)


@pytest.mark.parametrize(
    "add",
    [
        lambda file: file.create_dataset("x", data=np.ones(9), compression="gzip"),
        lambda file: file.create_dataset("x", (9,), "f4", fillvalue=1),
        lambda file: file.attrs.create("x", [1, 2]),
        lambda file: file.update(x=h5py.SoftLink("/layers")),
        lambda file: file.update(x=h5py.ExternalLink("other.h5", "/")),
        lambda file: file.update(x=file["layers"]),
    ],
)
def test_it_gives_up_on_anything_else(add):
    with h5py.File(write_varied("m.h5", 2), "a") as file:
        add(file)
    with pytest.raises(NotClassicError):
        listed(list_classic, "m.h5")


def test_it_takes_no_damaged_file_that_the_library_reads_in_another_way(request):
    data, dice = Path(write_varied("m.h5", 3)).read_bytes(), random.Random(0)
    structure = [
        i for i in range(len(data)) if data[i] not in b"\xc3\xa9" and any(data[i - 6 : i + 6])
    ]
    accepted = 0
    for _ in range(request.config.getoption("--fuzz") * 10):
        changed, place = bytearray(data), dice.choice(structure)
        changed[place] ^= 1 << dice.randrange(8)
        Path("changed.h5").write_bytes(changed)
        try:
            ours = listed(list_classic, "changed.h5")
        except NotClassicError:
            continue
        accepted += 1
        assert ours == listed(list_by_library, "changed.h5"), place
    assert accepted
