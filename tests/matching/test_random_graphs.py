"""Random changes to unnamed models that branch. A verdict must hold for the predictions."""

import collections
import warnings

import keras
import numpy as np
import pytest
import random_graphs
from models import opened

from keras_file_editor import RepairError


def outcome(seed, among, name="m.keras"):
    before, after, changes = random_graphs.draw_change(seed, among)
    (old, old_layers), (new, new_layers) = (
        random_graphs.build(before, 0),
        random_graphs.build(after, 1),
    )
    editor, expected = opened(old, name), random_graphs.predictions(old)

    def is_same(model):
        return np.allclose(random_graphs.predictions(model), expected, rtol=1e-3, atol=1e-4)

    fits = editor.compare(new, strict=True).ok
    try:
        with warnings.catch_warnings(action="ignore"):
            plan = editor.repair(new, allow=("drop", "initialize", "resize"))
    except RepairError as error:
        assert not fits and len(error.hints) == 2, (seed, changes)
        for hints in error.hints:  # What it offers must settle it.
            editor.plan_repair(new, hints=hints)
        return "refused"
    if name != "m.keras":  # No config shows the wiring, but each layer must get its own values.
        editor.save("fixed.weights.h5")
        new.load_weights("fixed.weights.h5")
        for tag in old_layers.keys() & new_layers.keys():
            pairs = zip(old_layers[tag].get_weights(), new_layers[tag].get_weights())
            assert all(np.array_equal(*pair) for pair in pairs), (seed, changes, tag)
        return "right"
    if fits:
        new.load_weights(name)
        assert is_same(new), f"it fits, and predicts something else: {seed} {changes}"
    if plan.losses or plan.notes:
        return "lossy" if plan.losses else "noted"
    editor.save("fixed.keras")
    new.load_weights("fixed.keras")
    assert is_same(new) and is_same(keras.saving.load_model("fixed.keras")), (seed, changes)
    return "exact"


def tally(request, among, share=1, name="m.keras"):
    seeds = range(request.config.getoption("--refactors") // share)
    found = collections.Counter(outcome(seed, among, name) for seed in seeds)
    print(f"TALLY {request.node.name}: {dict(found)}")
    return found


@pytest.mark.sweep
def test_a_plan_with_no_loss_and_no_note_predicts_the_same(request):
    found = tally(request, random_graphs.CHANGES)
    assert found["exact"] > found.total() / 4 and found["refused"] < found.total() / 8


@pytest.mark.sweep
def test_what_cannot_change_a_prediction_gets_no_note(request):
    assert tally(request, random_graphs.HARMLESS, share=2).keys() == {"exact"}


@pytest.mark.sweep
def test_a_weights_file_never_loads_a_layer_with_another_s_values(request):
    # If both the lines and Keras's order change, a weights file holds no evidence at all.
    among = {k: v for k, v in random_graphs.CHANGES.items() if k != "line order"}
    found = tally(request, among, share=2, name="m.weights.h5")
    assert found["right"] > found["refused"]
