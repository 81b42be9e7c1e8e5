import numpy as np
import pytest
from models import write_weights

from keras_file_editor import KerasFileEditor, KerasFileError

VALUES = np.arange(7 * 300 * 260, dtype="float32").reshape(7, 300, 260)


@pytest.fixture
def editor():
    return KerasFileEditor(write_weights("m.weights.h5", {"a/0": VALUES, "a/1": 2.5}))


def test_random_slices_match_numpy(editor):
    random = np.random.default_rng(0)

    def index(size):
        if random.random() < 0.3:
            return int(random.integers(-size, size))
        return slice(*random.integers(-size, size + 3, 2), random.choice([1, 1, 2, -1, -7, 200]))

    keys = [tuple(map(index, VALUES.shape[: random.integers(1, 4)])) for _ in range(200)]
    for key in [*keys, ..., (..., 3), [1, 0], None]:
        np.testing.assert_array_equal(editor.weights["a/0"][key], VALUES[key], strict=True)


def test_it_acts_as_an_array_for_reading(editor):
    assert editor.weights["a/1"][()] == 2.5
    assert (editor.weights["a/0"] * 2).max() == 2 * editor.weights["a/0"].max() == 2 * VALUES.max()


def test_it_cannot_be_read_once_closed(editor):
    with editor:
        tensor = editor.weights["a/0"]
    with pytest.raises(KerasFileError, match="closed"):
        tensor[0]
