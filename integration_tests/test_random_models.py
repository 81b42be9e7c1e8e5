"""A short run of the random models in benchmarks/, with real Keras 2 as their writer."""

import os
import subprocess
import sys
from pathlib import Path

import check_random_models

GENERATOR = Path(check_random_models.__file__).with_name("random_models.py")
KERAS_2 = {"TF_USE_LEGACY_KERAS": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}


def generate(folder, count, environment):
    command = [sys.executable, GENERATOR, folder, str(count)]
    subprocess.run(command, env={**os.environ, **environment}, check=True, capture_output=True)
    return folder


def test_keras_2_models_are_repaired_to_predict_the_same(tmp_path):
    counts = check_random_models.check(generate(tmp_path, 50, KERAS_2))
    assert not counts["wrong"]
    assert counts["equal"] >= 47
