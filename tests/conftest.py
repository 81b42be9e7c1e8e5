import os

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_addoption(parser):
    parser.addoption("--refactors", type=int, default=80, help="how many random refactors to try")
    parser.addoption("--fuzz", type=int, default=60, help="how many cases each fuzz test tries")
    parser.addoption("--arguments", type=int, default=60, help="how many layer arguments to change")
