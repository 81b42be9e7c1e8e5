import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def page():
    """A page in the Chromium on PATH. A dialog, as injected code would open, fails the test."""
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        context = browser.new_context(viewport={"width": 1280, "height": 800}, color_scheme="null")
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        opened, dialogs = context.new_page(), []
        opened.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield opened
        browser.close()
    assert not dialogs


@pytest.fixture
def screenshot(page):
    def take(name):
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, name))

    return take
