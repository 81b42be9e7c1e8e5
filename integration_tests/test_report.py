"""The HTML report in Chromium, at the size of a laptop's screen."""

import os
import shlex
import shutil
import socket
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, assert_same_weights, chain, mixed, opened, stack, write_weights

from keras_file_editor import KerasFileEditor
from keras_file_editor.base.errors import missing_extra
from keras_file_editor.cli import run
from keras_file_editor.model.trace import REBUILT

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
    page.keyboard.press("Enter")
    page.keyboard.press("/")
    page.keyboard.type("head")
    expect(page.get_by_label("Search")).to_have_value("head")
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
    are_whole = "names => names.every(name => name.scrollWidth <= name.clientWidth)"
    assert page.locator(".kfe-name").evaluate_all(are_whole)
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


def residual(epsilon=1e-3):
    image = keras.Input((8, 8, 3), name="image")
    stem = L.Conv2D(4, 3, padding="same", name="stem")(image)
    branch = L.BatchNormalization(epsilon=epsilon, name="norm")(L.Conv2D(4, 1, name="branch")(stem))
    joined = L.Dropout(0.5, name="noise")(branch + stem, training=True)
    return keras.Model(image, L.Dense(2, name="head")(L.GlobalAveragePooling2D()(joined)))


def named(page, name):
    return page.get_by_role("treeitem").filter(has=page.get_by_text(name, exact=True)).first


def test_a_layer_shows_its_settings_shape_and_neighbours(page, screenshot):
    residual().save("m.keras")
    show(page, "m.keras")
    pane = page.locator(".kfe-detail")
    lanes = {"stem": "1", "branch": "2", "norm": "2", "noise": "1"}  # The skip passes two rows.
    for name, number in lanes.items():
        expect(named(page, name).locator("svg")).to_have_attribute("data-lanes", number)
    expect(named(page, "noise")).to_contain_text("training=True")
    named(page, "stem").click()
    for words in "Output shape(None, 8, 8, 4)", "paddingsame", "Fed byimage":
        expect(pane).to_contain_text(words)
    screenshot("report_layer.png")
    page.emulate_media(color_scheme="dark")
    screenshot("report_layer_dark.png")
    pane.locator(".kfe-link").last.click()
    expect(pane).to_contain_text("ClassAdd")
    pane.get_by_role("button", name="norm").click()
    expect(named(page, "norm")).to_be_focused()
    named(page, "head").click()
    expect(pane).to_contain_text("Output shape(None, 2)")
    row(page, "layers/dense/0").click()
    expect(pane).to_contain_text("Layerhead")
    pane.get_by_role("button", name="Copy path").click()
    expect(pane.get_by_role("button", name="Copied")).to_be_visible()


def test_a_changed_setting_leads_and_says_what_to_set_back(page, screenshot):
    residual().save("old.keras")
    residual(epsilon=0.1).save("new.keras")
    show(page, "old.keras", "--model", "new.keras")
    advice = "set epsilon back to 0.001 where your code makes 'norm'"
    expect(page.locator(".kfe-verdict")).to_contain_text(advice)
    expect(page.locator(".kfe-finding strong").first).to_have_text("norm")
    screenshot("report_setting.png")


@pytest.mark.parametrize("name", ["k2.15_tf_op_layers.h5", "k2.13_nested.keras"])
def test_a_file_from_another_keras_gets_its_verdict_and_its_layers_in_order(page, name, screenshot):
    shutil.copy(DATA / name, name)
    show(page, name)
    expect(page.locator(".kfe-verdict")).to_contain_text("It does not load")
    layers = [each["config"]["name"] for each in KerasFileEditor(name).config["config"]["layers"]]
    expect(page.locator(".kfe-name")).to_contain_text(layers)
    page.get_by_role("treeitem").nth(1).click()
    expect(page.locator(".kfe-detail")).to_contain_text("Output shape(None")
    screenshot(f"report_{name}.png")
    page.get_by_role("button", name="Findings").click()
    assert run_shown(page.locator("pre")) == 0
    keras.saving.load_model(f"{name.rpartition('.')[0]}_fixed.keras")


def test_without_a_backend_it_says_that_it_has_not_checked(page, monkeypatch):
    def no_backend():
        raise missing_extra("Working with a model", "jax")

    monkeypatch.setattr("keras_file_editor.views.page.import_keras", no_backend)
    show(page, str(DATA / "k2.2_sequential.h5"))
    expect(page.locator(".kfe-verdict")).to_contain_text("was not checked")


def test_a_rebuilt_layer_is_marked(page):
    editor = opened(stack("own", "head"))
    editor.metadata[REBUILT] = ["own"]
    editor.save("m.keras")
    show(page, "m.keras")
    expect(named(page, "own")).to_contain_text("rebuilt")
    expect(named(page, "head")).not_to_contain_text("rebuilt")


def test_a_diff_leads_with_a_nan_and_shows_what_only_the_second_has(page, screenshot):
    stack("a", "b").save("a.keras")
    editor = opened(stack("a", "b", "extra", seed=1), "b.keras")
    editor.replace_weight("b", "bias", np.full(editor.weights["layers/dense_1/1"].shape, np.nan))
    editor.save("b.keras")
    show(page, "a.keras", "--diff", "b.keras")
    expect(page.locator(".kfe-verdict")).to_contain_text("b.keras has NaN in the layer 'b'")
    expect(page.locator(".kfe-finding").first).to_contain_text("NaN b ")
    screenshot("report_nan.png")
    page.locator(".kfe-finding").filter(has_text="only in second").first.click()
    expect(page.locator(".kfe-detail")).to_contain_text("Only in the second: b.keras")
    expect(page.locator("canvas")).to_be_visible()


def test_a_tie_with_more_answers_lets_the_reader_pair_the_layers(page, screenshot):
    old = stack(None, None, None)
    old.save_weights("model.01-0.93.weights.h5")
    stack(None).save("new.keras")
    show(page, "model.01-0.93.weights.h5", "--model", "new.keras")
    expect(page.locator(".kfe-detail")).to_contain_text("not the only ones")
    for number, menu in enumerate(page.get_by_role("combobox").all()):
        menu.select_option(index=1)
        screenshot("report_pairing.png")
        assert run_shown(page.locator("pre").last) == 0
        fixed = stack(None)
        fixed.load_weights("model.01-0.93_fixed.weights.h5")
        assert_same_weights(fixed.layers[1], old.layers[number + 1])
        menu.select_option(index=0)
    assert number == 2


def test_it_works_in_firefox():
    residual().save("m.keras")
    assert run(["report", "m.keras", "-o", "report.html"]) == 0
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on PATH.")
    marionette = pytest.importorskip("marionette_driver.marionette")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = os.path.realpath(program)  # Its settings lie beside the program, not beside a link.
    browser = marionette.Marionette(bin=program, port=port, headless=True, gecko_log=os.devnull)
    try:
        browser.start_session()
        browser.timeout.implicit = 20
        browser.navigate(Path("report.html").absolute().as_uri())
        for path in "layers/conv2d", "layers/conv2d/0":
            browser.find_element("css selector", f'[data-path="{path}"]').click()
        assert browser.find_element("css selector", "canvas").is_displayed()
        assert "stem" in browser.find_element("css selector", ".kfe-detail").text
        assert browser.find_element("css selector", ".kfe-wiring").rect["height"] == 23
    finally:
        browser.cleanup()
