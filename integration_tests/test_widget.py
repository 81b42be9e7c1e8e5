"""The notebook editor in a real JupyterLab, at the size of a laptop's screen."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from models import assert_same_weights, opened, stack

from keras_file_editor import KerasFileEditor

expect = pytest.importorskip("playwright.sync_api").expect
HOSTILE = "<img src=x onerror=alert(1)>\"'&$x"
OPEN = "from keras_file_editor import KerasFileEditor\neditor = KerasFileEditor({})\n"
KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"


@contextlib.contextmanager
def jupyter(module, route):
    """A Jupyter server on loopback, in the scratch folder."""
    pytest.importorskip(module)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = f"""--port={port} --ip=127.0.0.1 --IdentityProvider.token={token} --no-browser
        --allow-root --LabApp.news_url=None --LabApp.extension_manager=readonly
        --expose-app-in-browser --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"""
    places = {
        f"JUPYTER_{name}_DIR": str(Path(name).absolute()) for name in ("CONFIG", "DATA", "RUNTIME")
    }
    command = [sys.executable, "-m", module, *options.split()]
    server = subprocess.Popen(command, env=os.environ | places)
    try:
        for _ in range(300):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/{route}/edit.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


@pytest.fixture
def lab():
    with jupyter("jupyterlab", "lab/tree") as address:
        yield address


class Notebook:
    def __init__(self, page, address, *sources):
        expect.set_options(timeout=60_000)
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [{**empty, "source": source} for source in sources]
        content = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
        Path("edit.ipynb").write_text(json.dumps(content))
        self.page, self.widget = page, page.locator(".kfe")
        self.status, self.detail = page.locator(".kfe-status"), page.locator(".kfe-detail")
        self.verdict, self.code = (
            page.locator(".kfe-verdict"),
            page.get_by_label("The same in Python"),
        )
        page.goto(address)
        page.wait_for_function(f"window.{KERNEL.replace('.', '?.')}?.status == 'idle'")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(self.widget).to_be_attached()
        self.widget.evaluate("element => element.scrollIntoView()")

    def row(self, path):
        return self.page.locator(f'[data-path="{path}"]')

    def button(self, name):
        return self.widget.get_by_role("button", name=name, exact=True)

    def submit(self, label, value):
        self.page.get_by_label(label, exact=True).fill(value)
        self.page.keyboard.press("Enter")

    def execute(self, code, waits=True):
        """As another cell would."""
        request = f"{KERNEL}.requestExecute({{code}})"
        self.page.evaluate(
            f"async code => {{ {f'await {request}.done' if waits else request} }}", code
        )

    def go_dark(self):
        change = "'apputils:change-theme', {theme: 'JupyterLab Dark'}"
        self.page.evaluate(f"jupyterapp.commands.execute({change})")
        expect(self.page.locator('body[data-jp-theme-light="false"]')).to_be_attached()
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


def test_it_edits_repairs_and_saves_and_its_code_does_the_same(page, lab, screenshot):
    editor = opened(old := stack("a", HOSTILE))
    editor.add_object("spare", {"0": [[float(n)] * 300 for n in range(300)]})
    editor.save("m.weights.h5")
    stack(HOSTILE, "a").save("new.keras")
    book = Notebook(page, lab, OPEN.format("'m.weights.h5', 'new.keras'") + "editor.widget()", "1")
    book.row("spare").click()
    book.row("spare/0").click()
    for extent in "Rows 113 to 187", "Rows 141 to 159", "Rows 147 to 154":
        expect(book.button("Zoom in")).to_be_in_viewport(ratio=1)
        book.button("Zoom in").click()
        expect(book.detail).to_contain_text(extent)
    page.locator("canvas.kfe-grid").hover(position={"x": 3, "y": 3})
    expect(page.get_by_text("[147, 147]: 147")).to_be_in_viewport(ratio=1)
    screenshot("widget.png")

    book.row("spare/0").click()
    for key in "xddm":
        page.keyboard.press(key)
    expect(book.row("spare/0")).to_be_focused()
    expect(page.locator(".jp-CodeCell")).to_have_count(2)

    book.row("spare").click()
    book.submit("Storage key", "layers")
    expect(book.status).to_contain_text("already exists")
    book.submit("Storage key", "extra")
    expect(book.code).to_contain_text("editor.rename_object('/spare', 'extra')")
    book.button("Add layer").click()
    book.button("Add").click()
    page.get_by_label("Path", exact=True).fill("layers/more")
    book.submit("Shape", "2, 3")
    expect(book.row("layers/more")).to_be_visible()
    assert book.code.text_content().count("add_object") == 1
    book.row("layers/more").click()
    book.button("Delete").dblclick()
    expect(book.code).to_contain_text("delete_object('/layers/more')")
    book.button("Undo").dblclick()
    expect(book.row("layers/more")).to_be_visible()
    expect(book.status).to_be_hidden()

    book.button("Preview repair").click()
    expect(book.detail.get_by_role("table")).to_be_visible()
    lines = """cell => { const range = document.createRange(); range.selectNodeContents(cell);
        return range.getClientRects().length }"""
    assert {cell.evaluate(lines) for cell in page.locator(".kfe td:not(.kfe-reason)").all()} <= {
        0,
        1,
    }
    screenshot("widget_plan.png")
    book.button("Apply, accepting: drop").click()
    expect(book.verdict).to_contain_text("It fits")
    book.submit("Save as", "saved.keras")
    expect(book.status).to_contain_text("Saved saved.keras")
    assert_same_weights(keras.saving.load_model("saved.keras").layers[1], old.get_layer(HOSTILE))
    os.rename("saved.keras", "by_clicks.keras")
    exec(book.code.text_content(), {})
    assert KerasFileEditor("saved.keras").diff("by_clicks.keras").identical


def test_it_follows_the_editor_and_refuses_a_stale_request(page, lab, screenshot):
    stack("encoder", "head").save("m.keras")
    stack("encoder", "hidden", "head").save("new.keras")
    first = OPEN.format("'m.keras'") + "editor.widget()"
    book = Notebook(page, lab, first, "editor", "editor.summary('head', heatmaps=True)")
    book.row("layers/dense_1").click()
    screenshot("widget_layer.png")
    book.submit("Storage key", "other")
    expect(book.row("layers/other")).to_be_visible()
    book.submit("Save as", "broken.keras")
    expect(book.status).to_contain_text("Not saved. It does not load")
    assert not Path("broken.keras").exists()
    book.button("Undo").click()

    # The click reaches the kernel after the repair, which puts "hidden" where "head" was.
    book.row("layers/dense_1").click()
    repair = "editor.repair('new.keras', allow='initialize')"
    book.execute(f"import time; time.sleep(6); {repair}", waits=False)
    book.button("Delete").click()
    expect(book.status).to_contain_text("The kernel is busy or gone")
    expect(book.status).to_contain_text("nothing was done")
    expect(book.row("layers/dense_1")).to_contain_text("hidden")
    expect(book.row("layers/dense_2")).to_contain_text("head")
    expect(book.button("Delete")).to_have_count(0)
    book.execute("editor.rename_layer('head', 'top')")
    expect(book.row("layers/dense_2")).to_contain_text("top")
    expect(book.button("Undo")).to_have_attribute(
        "title", "Take back rename_layer('layers/dense_2', 'top')"
    )

    book.go_dark()
    frame = page.frame_locator("iframe[title=Checkpoint]")
    for part in book.widget, frame.locator(".kfe"):
        expect(part).to_have_css("background-color", "rgb(22, 24, 29)")
    book.submit("Save as", "first.weights.h5")
    expect(book.status).to_contain_text("Saved")
    screenshot("widget_dark.png")
    page.evaluate(f"{KERNEL}.restart()")
    book.submit("Save as", "second.weights.h5")
    expect(book.status).to_contain_text("kernel is")
    expect(page.locator(".jp-RenderedImage img")).to_be_attached()
    # Jupyter can hang if it is stopped while a kernel is still restarting.
    page.wait_for_function(f"{KERNEL}.status == 'idle'")


def test_it_uses_the_compared_model_and_a_click_settles_a_tie(page, lab, screenshot):
    old = stack(None, None)
    old.save_weights("m.weights.h5")
    stack(None).save("new.keras")
    load = "import keras; net = keras.saving.load_model('new.keras')\n"
    book = Notebook(page, lab, load + OPEN.format("'m.weights.h5'") + "editor.widget()")
    book.execute("editor.compare(net)")
    expect(book.verdict).to_contain_text("It does not fit")
    book.button("Preview repair").click()
    expect(book.status).to_be_hidden()
    screenshot("widget_tie.png")
    kept = [
        table.get_by_role("row").filter(has_not_text="nothing").last
        for table in page.locator(".kfe table").all()
    ]
    answer = next(n for n, row in enumerate(kept, 1) if "layers/dense_1" in row.inner_text())
    book.button(f"Choose answer {answer}").click()
    book.button("Apply, accepting: drop").click()
    expect(book.verdict).to_contain_text("It fits")
    expect(book.code).to_contain_text("editor.repair(net, allow=('drop',), hints=")
    book.submit("Save as", "saved.keras")
    expect(book.status).to_contain_text("Saved")
    assert_same_weights(keras.saving.load_model("saved.keras").layers[1], old.layers[2])


def test_it_edits_the_model_follows_writes_and_its_code_gives_the_same_file(page, lab, screenshot):
    stack("encoder", "hidden", "head").save("m.keras")
    book = Notebook(page, lab, OPEN.format("'m.keras'") + "editor.widget()")
    book.row("layers/dense_2").click()
    page.get_by_label("Setting", exact=True).fill("units")
    book.submit("Value", "7")
    book.button("Do it, accepting: resize").click()
    expect(book.code).to_contain_text("update_layer('head', {'units': 7}")
    book.row("layers/dense_1").click()
    screenshot("widget_edit.png")
    book.button("Remove layer").click()
    expect(book.row("layers/dense_1")).to_contain_text("head")
    book.row("layers/input_layer").click()
    book.submit("Input shape", "None, 5, 4")
    expect(book.code).to_contain_text("set_input_shape((None, 5, 4)")
    book.row("layers/dense").click()
    book.button("Cut here").click()
    expect(book.row("layers/dense_1")).to_have_count(0)
    book.submit("Save as", "cut.keras")
    expect(book.status).to_contain_text("Saved")
    assert keras.saving.load_model("cut.keras").output_shape == (None, 5, 4)
    os.rename("cut.keras", "by_clicks.keras")
    exec(book.code.text_content(), {})
    assert KerasFileEditor("cut.keras").diff("by_clicks.keras").identical

    book.execute("editor.weights_dict['notes'] = {'0': [1.0]}")
    expect(book.row("notes")).to_be_visible()
    book.execute("editor.config['config']['layers'][1]['config']['activation'] = 'selu'")
    book.row("layers/dense").click()
    expect(book.detail).to_contain_text("activationselu")


def test_its_code_keeps_the_compared_model_and_saving_is_honest(page, lab, screenshot):
    stack("encoder", "hidden", "head").save("m.keras")
    stack("encoder", "hidden").save("new.keras")
    load = "import keras; net = keras.saving.load_model('new.keras')\n"
    book = Notebook(page, lab, load + OPEN.format("'m.keras'") + "editor.widget()")
    book.row("layers/dense_2").click()
    book.button("Delete").click()
    book.submit("Save as", "first.weights.h5")
    expect(book.status).to_contain_text("layer 'head' was deleted")
    page.get_by_label("Save as", exact=True).fill("second.weights.h5")
    book.button("Save anyway").click()
    expect(book.status).to_contain_text("Saved second.weights.h5")
    assert not Path("first.weights.h5").exists()

    book.execute("editor.compare(net); editor.rename_layer('encoder', 'trunk')")
    book.execute(
        "import time; fast = editor.save; editor.save = lambda n: (time.sleep(5), fast(n))"
    )
    expect(book.row("layers/dense")).to_contain_text("trunk")
    book.submit("Save as", "saved.keras")
    expect(book.status).to_contain_text("Still working")
    expect(book.status).to_contain_text("Saved saved.keras")
    expect(book.code).to_contain_text("# This needs these variables: net.")
    os.rename("saved.keras", "by_clicks.keras")
    exec(book.code.text_content(), {"net": keras.saving.load_model("new.keras")})
    assert KerasFileEditor("saved.keras").diff("by_clicks.keras").identical
    assert [each.name for each in keras.saving.load_model("saved.keras").layers[1:]] == [
        "trunk",
        "hidden",
    ]


def test_it_works_in_notebook_7_where_the_user_pairs_the_layers(page, screenshot):
    old = stack(None, None, None)
    old.save_weights("m.weights.h5")
    stack(None).save("new.keras")
    with jupyter("notebook", "notebooks") as address:
        book = Notebook(
            page, address, OPEN.format("'m.weights.h5', 'new.keras'") + "editor.widget()"
        )
        book.widget.get_by_role("combobox").nth(1).select_option(index=1)
        screenshot("widget_notebook_7.png")
        book.button("Use this pairing").click()
        book.button("Apply, accepting: drop").click()
        expect(book.verdict).to_contain_text("It fits")
        book.submit("Save as", "saved.keras")
        expect(book.status).to_contain_text("Saved")
        expect(book.code).to_contain_text("KerasFileEditor('m.weights.h5', 'new.keras')")
    assert_same_weights(keras.saving.load_model("saved.keras").layers[1], old.layers[2])


def test_it_pairs_left_overs_and_its_code_outlives_the_kernel(page, lab, screenshot):
    old = stack("first", "second")
    old.save("m.keras")
    stack("upper", "lower", "more").save("new.keras")
    book = Notebook(page, lab, OPEN.format("'m.keras', 'new.keras'") + "editor.widget()")
    book.button("Preview repair").click()
    expect(book.status).to_be_hidden()
    for number, place in enumerate([2, 1]):
        book.widget.get_by_role("combobox").nth(number).select_option(index=place)
    screenshot("widget_left_overs.png")
    book.button("Use this pairing").click()
    book.button("Apply, accepting: initialize").click()
    expect(book.verdict).to_contain_text("It fits")
    book.execute("editor.add_object('spare', {'0': [1.0, 2.0]})")
    expect(book.code).to_contain_text("editor.apply(")
    with pytest.warns(UserWarning, match="carries values"):
        exec(book.code.text_content(), scope := {})
    assert "spare/0" in scope["editor"].weights
    kernel = scope["editor"].weights["layers/dense_1/0"]
    np.testing.assert_array_equal(kernel, old.get_layer("first").kernel)


def test_it_edits_and_saves_an_old_file(page, lab, screenshot):
    old_keras = pytest.importorskip("tf_keras")
    layers, x = old_keras.layers, old_keras.Input((3, 4))
    twice = layers.Dense(4, name="twice")
    backbone = old_keras.Sequential([layers.Dense(4, name="last")], name="backbone")
    y = layers.MultiHeadAttention(1, 2, name="attention")(twice(twice(backbone(x))), x)
    y = layers.Dense(2, name="final")(layers.Lambda(lambda x: x * 37, name="bend")(y))
    old_keras.Model(x, y).save("m.h5")
    book = Notebook(page, lab, OPEN.format("'m.h5'") + "editor.widget()")
    expect(book.verdict).to_contain_text("It does not load")
    expect(book.detail).to_contain_text("Python bytecode: lambda")
    screenshot("widget_old.png")

    def open_layer(name):
        book.submit("Search", name)

    open_layer("attention")
    expect(book.widget.get_by_role("tree")).to_contain_text("query/kernel")
    open_layer("last")
    book.detail.get_by_role("button", name="last").click()
    expect(book.detail).to_contain_text("the output of backbone")
    open_layer("final")
    expect(book.button("Remove layer")).to_be_in_viewport(ratio=1)
    page.get_by_label("Setting", exact=True).fill("units")
    book.submit("Value", "7")
    expect(book.button("Do it, accepting: resize")).to_be_visible()
    page.get_by_label("Value", exact=True).fill("5")
    screenshot("widget_accept.png")
    book.button("Do it, accepting: initialize").click()
    expect(book.code).to_contain_text("{'units': 5}")
    open_layer("final")
    page.get_by_label("use_bias").click()
    book.button("Do it, accepting: drop").click()
    expect(book.code).to_contain_text("{'use_bias': False}")
    open_layer("twice")
    book.button("Cut at call 2").click()
    expect(book.code).to_contain_text("twice:1")
    book.button("Whole model").click()
    screenshot("widget_whole.png")
    book.submit("Share of the channels", "1.5")
    expect(book.status).to_contain_text("1.5")
    book.submit("Save as", "new.keras")
    expect(book.status).to_contain_text("Saved new.keras")
    assert keras.saving.load_model("new.keras").output_shape == (None, 3, 4)
    os.rename("new.keras", "by_clicks.keras")
    exec(book.code.text_content(), {})
    assert KerasFileEditor("new.keras").diff("by_clicks.keras").identical
