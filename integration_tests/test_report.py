"""The HTML report in Chromium, at the size of a laptop's screen."""

import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from models import assert_same_weights, chain, mixed, opened, stack, write_weights

from keras_file_editor.cli import run

expect = pytest.importorskip("playwright.sync_api").expect
HOSTILE = "<img src=x onerror=alert(1)>\"'&$x"


def row(page, path):
    return page.locator(f'[data-path="{path}"]')


def show(page, *words):
    assert run(["report", *words, "-o", "report.html"]) == 0
    page.goto(Path("report.html").absolute().as_uri())


def run_shown(code):
    return run(shlex.split(code.inner_text())[1:])


def test_it_expands_shows_searches_and_copies(page):
    editor = opened(model := mixed())
    editor.resize_weight("head", "kernel", (6, 2))
    editor.compare(model)
    editor.to_html("report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator("pre")).to_contain_text("editor.repair(model, allow=('resize',))")
    expect(page.get_by_role("treeitem")).to_contain_text(
        ["", "shared", "reader", "mixer", "backbone", "head"]
    )
    expect(row(page, "layers/dense_1")).to_contain_text("error")
    page.locator(".kfe-finding").first.click()
    expect(row(page, "layers/dense_1/0")).to_be_focused()
    expect(page.locator("canvas")).to_be_visible()
    expect(page.locator(".kfe-detail")).to_contain_text("(5, 2) in the model")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("c")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "layers/dense_1/1"
    page.keyboard.press("/")
    page.keyboard.type("recurrent_k")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    assert len(requests) == 1


def test_the_first_screen_has_the_verdict_the_plan_and_a_command_that_works(page, screenshot):
    old = stack("encoder", "head")
    old.save("old.keras")
    stack("encoder", "adapter", "head", seed=1).save("new.keras")
    show(page, "old.keras", "--model", "new.keras")
    for words in "It does not fit", "'adapter' was inserted", "old.keras with", "of new.keras":
        expect(page.locator(".kfe-verdict")).to_contain_text(words)
    for part in page.get_by_role("table"), page.locator("pre"):
        expect(part).to_be_in_viewport(ratio=1)
    background = "getComputedStyle(document.querySelector('.kfe')).backgroundColor"
    light = page.evaluate(background)
    screenshot("report.png")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    screenshot("report_dark.png")
    assert run_shown(page.locator("pre")) == 0
    fixed = keras.saving.load_model("old_fixed.keras")
    assert_same_weights(fixed.get_layer("head"), old.get_layer("head"))
    show(page, "old_fixed.keras", "--model", "new.keras")
    expect(page.locator(".kfe-verdict")).to_contain_text("It fits")


def test_a_tie_shows_a_command_for_each_answer(page, screenshot):
    stack(None, None).save_weights("old.weights.h5")
    stack(None).save("new.keras")
    show(page, "old.weights.h5", "--model", "new.keras")
    expect(page.locator("pre")).to_have_count(2)
    screenshot("report_tie.png")
    assert run_shown(page.locator("pre").last) == 0


def test_a_diff_shows_both_tensors_and_rings_a_nan(page, screenshot):
    editor = opened(chain((40,), L.Dense(30, name="head")), "a.keras")
    kernel = np.array(editor.weights["layers/dense/0"])
    kernel[0, 0], kernel[20:] = np.nan, -kernel[20:]
    editor.replace_weight("head", "kernel", kernel)
    editor.save("b.keras")
    show(page, "a.keras", "--diff", "b.keras")
    expect(page.locator(".kfe-verdict")).to_contain_text("a.keras, and the second is b.keras")
    expect(row(page, "layers/dense")).to_contain_text("NaN")
    page.get_by_text("1 NaN at [0, 0] in b.keras").first.click()
    expect(page.locator("canvas")).to_have_count(3)
    green = """canvas => canvas.getContext('2d').getImageData(0, 0, 60, 60).data
        .filter((red, i, all) => i % 4 == 0 && red == 0 && all[i + 1] == 176).length"""
    first, second, _ = (canvas.evaluate(green) for canvas in page.locator("canvas").all())
    cell = 500 / 30 * 400 / 40
    assert first == 0 and second > 1.5 * cell
    screenshot("report_diff.png")
    show(page, "b.keras")
    expect(row(page, "layers/dense")).to_contain_text("NaN")


def test_a_hit_opens_and_stays_in_view(page, screenshot):
    keras.applications.ResNet50(weights=None).save("m.keras")
    show(page, "m.keras")
    page.keyboard.press("/")
    page.keyboard.type("conv3_block2_2_conv")
    hit = page.get_by_role("treeitem").filter(has_text="conv3_block2_2_conv")
    hit.click()
    expect(page.get_by_role("treeitem")).to_have_count(3)
    page.get_by_label("Search").fill("")
    expect(hit).to_be_in_viewport(ratio=1)
    for key, name in ("Enter", "conv4_block1_1_conv"), ("ArrowDown", "conv5_block1_1_conv"):
        page.get_by_label("Search").fill(name)
        page.keyboard.press(key)
        expect(page.get_by_role("treeitem").filter(has_text=name)).to_be_focused()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    page.get_by_label("Search").fill("")
    expect(page.locator("canvas")).to_be_in_viewport()
    screenshot("report_resnet.png")


def test_many_findings_and_long_names_stay_within_reach(page):
    paths = [f"{'long' * 60}{index}/0" for index in range(390)]
    for name, value in ("a.weights.h5", 0), ("b.weights.h5", 1):
        write_weights(name, dict.fromkeys(paths, value))
    show(page, "a.weights.h5", "--diff", "b.weights.h5")
    expect(page.get_by_text("200 of 390 are shown")).to_be_visible()
    page.get_by_role("button", name="Show 190 more").click()
    page.locator(".kfe-finding").last.click()
    for part in ".kfe-badge", ".kfe-size":
        expect(row(page, paths[-1][:-2]).locator(part)).to_be_in_viewport(ratio=1)


def test_names_stay_text(page):
    editor = opened(stack(HOSTILE))
    editor.add_object("</script><!--<script>", {"0": [1]})
    editor.compare(stack("other", HOSTILE))
    editor.to_html("report.html")
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator("img").count() == 0
    row(page, "layers/dense").click()
    assert HOSTILE in page.locator(".kfe-detail").inner_text()
    assert page.locator("img").count() == 0
