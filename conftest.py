import pytest

# These run or train the models that they make, so a backend's own faults show in them.
RUN_MODELS = (
    "tests/importers/",
    "tests/verbs/",
    "tests/edits/test_channels.py",
    "tests/formats/test_orbax.py",
    "tests/test_docs.py",
    "tests/versions/test_training_as_before.py",
    "integration_tests/test_keras_2_files.py",
)


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the tests marked as sweeps")
    parser.addoption("--refactors", type=int, default=80, help="how many random refactors to try")
    parser.addoption("--fuzz", type=int, default=60, help="how many cases each fuzz test tries")
    parser.addoption("--arguments", type=int, default=60, help="how many layer arguments to change")


def pytest_runtest_setup(item):
    if item.get_closest_marker("sweep") and not item.config.getoption("--sweeps"):
        pytest.skip("This is a long sweep. Pass --sweeps to run it.")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        runs_models = item.nodeid.startswith(RUN_MODELS) and not item.get_closest_marker("sweep")
        if runs_models or item.get_closest_marker("beyond_numpy"):
            item.add_marker("on_jax")
