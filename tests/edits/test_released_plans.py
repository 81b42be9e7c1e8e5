"""Plans that a release wrote apply as they did then. Never regenerate data/plans_v*."""

import hashlib
import json
import typing

import msgspec
import numpy as np
import pytest
from models import DATA, assert_same_weights, opened, stack

from keras_file_editor import KerasFileEditor
from keras_file_editor.edits import old_plans, plan_file
from keras_file_editor.tensors import recipes
from keras_file_editor.tensors.tensor import ArrayTensor

FORMATS = {
    folder: json.loads((folder / "expected.json").read_text())
    for folder in (DATA / "plans_v1", DATA / "plans_v2")
}
PLANS = [(folder, name) for folder, released in FORMATS.items() for name in released["plans"]]


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:.*The plan carries values")
@pytest.mark.parametrize(("folder", "name"), PLANS)
def test_a_released_plan_gives_the_same_tensors_and_config(folder, name):
    source, expected = FORMATS[folder]["plans"][name]
    editor = KerasFileEditor(DATA / source)
    editor.apply(folder / f"{name}.json")
    tensors = {
        path: [list(tensor.shape), str(tensor.dtype), digest(np.asarray(tensor).tobytes())]
        for path, tensor in editor.weights.items()
        if not path.startswith("task/")
    }
    assert tensors == expected["tensors"]
    assert digest(json.dumps(editor.config, sort_keys=True).encode()) == expected["config"]


def test_a_released_plan_loads_in_keras():
    editor = opened(old := stack("a", "b"), "m.weights.h5")
    editor.apply(DATA / "plan_v1.json")
    editor.load_into(new := stack("b", "new", "a", seed=5))
    assert_same_weights(new.get_layer("a"), old.get_layer("a"))
    assert_same_weights(new.get_layer("new"), stack("b", "new", "a", seed=1).get_layer("new"))


@pytest.mark.parametrize(("folder", "count"), zip(FORMATS, (19 + 10, 2 + 8)))
def test_the_plans_use_every_released_edit_and_recipe(folder, count):
    released = FORMATS[folder]
    text = "".join((folder / f"{name}.json").read_text() for name in released["plans"])
    tags = [tag for tag in released["fields"] if f'"{tag}"' in text]
    assert len(tags) == len(released["fields"]) == count


def test_optional_fields_keep_their_names_too():
    kinds = typing.get_args(plan_file.AnyEdit) + typing.get_args(recipes.Recipe)
    now = {kind.__struct_config__.tag: msgspec.structs.fields(kind) for kind in kinds}
    for released in FORMATS.values():
        for tag, fields in released["fields"].items():
            if tag in ("joined", "rearranged"):  # The next test has these.
                continue
            assert {*fields} <= {field.encode_name for field in now[tag]}
            assert {field.encode_name for field in now[tag] if field.required} <= {*fields}


def test_the_recipes_that_are_gone_still_give_their_values():
    weights = {"w": ArrayTensor(np.arange(6.0).reshape(2, 3))}
    saved = {"make": "saved", "path": "w"}
    joined = {"make": "joined", "parts": [saved, saved]}
    old = {"make": "rearranged", "of": joined, "axes": [1, 0], "shape": [3, 4], "mirrored": [1]}
    recipe = msgspec.convert(old_plans.upgraded(old), recipes.Recipe)
    wanted = np.tile(np.arange(6.0).reshape(2, 3), 2).T.reshape(3, 4)[:, ::-1]
    np.testing.assert_array_equal(recipe.build(weights), wanted)
