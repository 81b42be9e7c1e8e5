import pytest


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the tests marked as sweeps")
    parser.addoption("--refactors", type=int, default=80, help="how many random refactors to try")
    parser.addoption("--fuzz", type=int, default=60, help="how many cases each fuzz test tries")
    parser.addoption("--arguments", type=int, default=60, help="how many layer arguments to change")


def pytest_runtest_setup(item):
    if item.get_closest_marker("sweep") and not item.config.getoption("--sweeps"):
        pytest.skip("This is a long sweep. Pass --sweeps to run it.")
