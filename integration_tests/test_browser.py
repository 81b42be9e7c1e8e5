import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import pytest
from models import assert_same_weights, mixed, opened, stack

HOSTILE = "<img src=x onerror=alert(1)>\"'&$x"


def row(page, path):
    return page.locator(f'[data-path="{path}"]')


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, name))


def test_the_report_expands_shows_searches_and_copies(page):
    from playwright.sync_api import expect

    editor = opened(model := mixed())
    editor.resize_weight("head", "kernel", (6, 2))
    editor.compare(model)
    editor.to_html("report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.get_by_role("treeitem")).to_have_count(6)
    expect(row(page, "layers/dense_1")).to_contain_text("error")
    row(page, "layers/dense_1").click()
    row(page, "layers/dense_1/0").click()
    expect(page.locator("canvas")).to_be_visible()
    expect(page.locator(".kfe-detail")).to_contain_text("(5, 2) in the model")
    screenshot(page, "report.png")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("c")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "layers/dense_1/1"
    page.keyboard.press("/")
    page.keyboard.type("recurrent_k")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    background = "getComputedStyle(document.querySelector('.kfe')).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.get_by_role("treeitem").first.click()
    screenshot(page, "dark.png")
    assert len(requests) == 1


def test_names_stay_text(page):
    editor = opened(stack(HOSTILE))
    editor.add_object("</script><!--<script>", {"0": [1]})
    editor.to_html("report.html")
    page.goto(Path("report.html").absolute().as_uri())
    row(page, "layers/dense").click()
    assert HOSTILE in page.locator(".kfe-detail").inner_text()
    assert page.locator("img").count() == 0


@pytest.fixture
def lab():
    """JupyterLab on loopback, in the scratch folder."""
    pytest.importorskip("jupyterlab")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = [
        f"--port={port}",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--no-browser",
    ]
    options += [
        "--allow-root",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--expose-app-in-browser",
    ]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    places = {
        f"JUPYTER_{name}_DIR": str(Path(name).absolute()) for name in ("CONFIG", "DATA", "RUNTIME")
    }
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], env=os.environ | places
    )
    try:
        for _ in range(300):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/edit.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


def test_the_widget_edits_repairs_and_saves_in_jupyterlab(page, lab):
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    editor = opened(old := stack("a", HOSTILE))
    editor.add_object("spare", {"0": [[float(n)] * 300 for n in range(300)]})
    editor.save("m.weights.h5")
    stack(HOSTILE, "a").save("new.keras")
    sources = [
        (
            "from keras_file_editor import KerasFileEditor\neditor = "
            "KerasFileEditor('m.weights.h5', 'new.keras')\neditor.widget()"
        ),
        "editor",
        "editor.summary('a', heatmaps=True)",
    ]
    cells = [
        {"cell_type": "code", "source": s, "metadata": {}, "outputs": [], "execution_count": None}
        for s in sources
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    Path("edit.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})
    )
    page.set_viewport_size({"width": 1400, "height": 2200})
    page.goto(lab)
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.frame_locator("iframe[title=Checkpoint]").get_by_role("treeitem")).to_have_count(4)
    expect(page.locator(".jp-RenderedImage img")).to_be_visible()
    code = page.get_by_label("The same in Python")
    row(page, "spare").click()
    row(page, "spare/0").click()
    for extent in "Rows 113 to 187", "Rows 141 to 159", "Rows 147 to 154":
        page.get_by_role("button", name="Zoom in").click()
        expect(page.locator(".kfe-detail")).to_contain_text(extent)
    page.locator("canvas.kfe-grid").hover(position={"x": 3, "y": 3})
    expect(page.locator(".kfe-detail")).to_contain_text("[147, 147]: 147")
    screenshot(page, "widget.png")
    row(page, "spare").click()
    page.get_by_label("New key").fill("layers")
    page.get_by_role("button", name="Rename", exact=True).click()
    expect(page.locator(".kfe > .kfe-status")).to_contain_text("already exists")
    page.get_by_label("New key").fill("extra")
    page.get_by_role("button", name="Rename", exact=True).click()
    expect(code).to_contain_text("editor.rename_object('spare', 'extra')")
    page.get_by_role("button", name="Add layer").click()
    page.get_by_label("Path", exact=True).fill("layers/more")
    page.get_by_label("Shape").fill("2, 3")
    page.keyboard.press("Enter")
    expect(code).to_contain_text("add_object('layers/more', {'0': np.zeros((2, 3)")
    page.locator(".kfe").get_by_role("button", name="Undo").click()
    expect(code).not_to_contain_text("add_object")
    row(page, "extra").click()
    page.locator(".kfe").get_by_role("button", name="Delete").click()
    expect(code).to_contain_text("delete_object")
    page.get_by_role("button", name="Preview repair").click()
    page.get_by_role("button", name="Apply").click()
    expect(code).to_contain_text("editor.repair()")
    page.get_by_label("New file name").fill("saved.keras")
    page.keyboard.press("Enter")
    expect(page.locator(".kfe > .kfe-status")).to_contain_text("Saved saved.keras")
    assert_same_weights(keras.saving.load_model("saved.keras").layers[1], old.get_layer(HOSTILE))
