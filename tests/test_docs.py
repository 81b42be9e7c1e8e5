import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from models import DATA, stack

import keras_file_editor
from keras_file_editor import cli
from keras_file_editor.migration.migrate import PASSES

ROOT = Path(__file__).parents[1]


def run_examples(page, names):
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for line in re.findall(r"^keras-file-editor (.*)", code, re.MULTILINE):
            assert cli.run(shlex.split(line, comments=True)) == line.startswith("diff"), line
    assert blocks


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/verdicts.md", "docs/old-files.md"]
)
def test_the_examples_run(page):
    stack("a").save("m.keras")
    shutil.copyfile(DATA / "k2.15_attention.h5", "old.h5")
    run_examples(page, {"model": stack("new", "a")})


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
