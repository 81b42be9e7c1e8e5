import inspect
import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from models import DATA, stack

import keras_file_editor
from keras_file_editor import cli
from keras_file_editor.versions.pass_order import PASSES

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
COMMAND = r"(?:^|run: |\| `)keras-file-editor ([^`\n]*)"
SAMPLES = {
    "old.h5": "k2.15_lstm_hard_sigmoid.h5",
    "model.pt": "pytorch/generator.pt",
    "model.tflite": "exports/small.tflite",
}
# The README names these, and the guides run the same commands on files that they make.
NOT_AT_HAND = {"large.keras", "first.keras", "model.onnx", "deployed.tflite"}
NEEDED_MODULES = {"docs/custom-layers.md": ["tf_keras"], "docs/tflite.md": ["ai_edge_litert"]}
MY_MODELS = """import keras
def build():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, name="a")])
"""


def examples(page):
    """Python blocks and commands, in the page's order."""
    # A `console` block has commands that need a Python or a file of the reader's own.
    text = re.sub(r"```console\n.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)
    return re.findall(rf"```python\n(.*?)```|{COMMAND}", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", filter(examples, PAGES))
def test_the_examples_run(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_models.py").write_text(MY_MODELS)
    Path("release").mkdir()
    for name in "m.keras", "release/model.keras":
        stack("a").save(name)
    keras_file_editor.KerasFileEditor("m.keras").save("preset", zipped=False)
    for module in NEEDED_MODULES.get(page, ()):
        pytest.importorskip(module)
    if page == "docs/prune-and-join.md" and keras.__version__.startswith("3.8."):
        pytest.skip("Keras 3.8 cannot fit a model on today's JAX.")
    for name, source in SAMPLES.items():
        shutil.copyfile(DATA / source, name)
    for name, array in np.load(DATA / "pytorch/generator.io.npz").items():
        np.save(name, array)
    names = {"__name__": "example"}
    for code, line in examples(page):
        if code:
            exec(code, names)
        elif page != "README.md" or NOT_AT_HAND.isdisjoint(line.split()):
            assert cli.run(shlex.split(line, comments=True)) == ("Exits with 1" in line), line


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md"])
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [each.replace("`", "").replace(" ", "-") for each in headings], anchor


def test_the_references_leave_nothing_out():
    api, commands, old = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("api", "commands", "old-files")
    )
    methods = [
        name for name, _ in inspect.getmembers(keras_file_editor.KerasFileEditor) if name[0] != "_"
    ]
    assert [name for name in [*methods, *keras_file_editor.__all__] if f"`{name}" not in api] == []
    assert [rule for rule in PASSES if f"`{rule.name}`" not in old] == []
    for name, command in cli.command.commands.items():
        flags = [option.opts[-1] for option in command.params if option.opts[-1].startswith("--")]
        assert (
            f"`{name} " in commands
            and [flag for flag in flags if f"`{flag}`" not in commands] == []
        )
