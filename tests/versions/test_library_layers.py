import keras
import numpy as np
import pytest
from models import DATA, assert_predicts

from keras_file_editor import KerasFileEditor, RepairError


@pytest.mark.parametrize("name", ["pruned", "clustered", "weight_normalized", "locally_connected"])
def test_a_known_library_s_layer_is_repaired_without_it(name):
    editor = KerasFileEditor(DATA / f"k2.15_{name}.h5")
    editor.repair()
    editor.save("out.keras")
    assert_predicts(keras.saving.load_model("out.keras"), f"k2.15_{name}")


def test_taking_off_quantization_needs_consent_and_changes_little():
    editor = KerasFileEditor(DATA / "k2.15_quantization_aware.h5")
    with pytest.raises(RepairError, match="a little"):
        editor.repair()
    editor.repair(allow="drop")
    editor.save("out.keras")
    recorded = np.load(DATA / "k2.15_quantization_aware.io.npz")
    error = np.abs(keras.saving.load_model("out.keras")(recorded["x"]) - recorded["y"]).max()
    assert 0 < error < 0.1
