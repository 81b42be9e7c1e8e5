import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from models import (
    assert_same_weights,
    changes_the_model,
    contents,
    opened,
    slots_of,
    stack,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, Plan, RepairError
from keras_file_editor.cli import run


def test_a_plan_replays_on_a_run_without_keras_and_refuses_strangers():
    run_of = [with_slots(stack("a", "b", "c", seed=seed)) for seed in range(2)]
    for epoch, model in enumerate(run_of):
        model.save(f"epoch{epoch}.keras")
    stack("b", "a", "c").save("epoch2.keras")
    KerasFileEditor("epoch0.keras").plan_repair(stack("c", "a")).save("plan.json")
    script = """if True:
        import sys
        from keras_file_editor.cli import run
        print(run("apply plan.json epoch*.keras -o fixed/".split()), "keras" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True)
    assert (
        done.stdout.endswith("1 False\n") and "epoch2.keras: the plan does not fit" in done.stderr
    )
    assert not Path("fixed/epoch2.keras").exists()
    loaded = keras.saving.load_model("fixed/epoch1.keras")
    assert_same_weights(loaded.get_layer("c"), run_of[1].get_layer("c"))
    assert slots_of(loaded, loaded.get_layer("c")) == slots_of(run_of[1], run_of[1].get_layer("c"))


def test_a_plan_is_not_applied_twice():
    editor = opened(stack("a", "b"), "m.weights.h5")
    plan = editor.repair(stack("b", "a"))
    with pytest.raises(RepairError, match="repaired already"):
        editor.apply(plan)
    editor.undo()
    editor.apply(plan)


@changes_the_model
def test_history_replays_as_a_plan():
    opened(stack("x", seed=2), "donor.keras")
    editor = opened(stack("a", "b"))
    editor.repair(stack("b", "new", "a", seed=1), allow="initialize")
    editor.copy_object("x", "layers/more", source="donor.keras")
    editor.add_object("words", {"0": ["é", "b"], "1": np.float16(2)})
    editor.resize_weight("a", "1", (6,), fill=float("inf"))
    editor.cast("bfloat16", "b")
    editor.history.save("plan.json")
    other = KerasFileEditor("m.keras")
    with pytest.warns(KerasFileWarning, match="carries values, for 'layers/more' and 1 more"):
        other.apply("plan.json")
    editor.save("first.weights.h5")
    other.save("second.weights.h5")
    assert contents("first.weights.h5") == contents("second.weights.h5")


def test_a_newer_plan_asks_for_an_upgrade():
    Path("plan.json").write_text(
        json.dumps({"format": "keras-file-editor plan", "format_version": 99})
    )
    with pytest.raises(KerasFileError, match="Upgrade"):
        Plan.load("plan.json")


def test_the_command_refuses_in_its_own_flags_and_then_repairs(capsys):
    stack("a", "b").save("m.keras")
    (new := stack("a", "extra", "b", seed=1)).save("new.keras")
    words = ["repair", "m.keras", "--model", "new.keras", "-o", "out.keras"]
    assert run(words) == 1
    assert "pass --allow initialize" in capsys.readouterr().err
    assert run([*words, "--allow", "initialize", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"]["initialized"] == 20
    assert_same_weights(
        keras.saving.load_model("out.keras").get_layer("extra"), new.get_layer("extra")
    )
