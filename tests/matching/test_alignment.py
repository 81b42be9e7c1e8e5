import itertools

import numpy as np
import pytest

from keras_file_editor.matching.alignment import Problem, align, in_line


@pytest.mark.parametrize("seed", range(300))
def test_the_solver_agrees_with_trying_everything(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 5, 2)
    gains = random.choice([0, 0, 1, 3, 3], sizes)
    chains = (random.integers(0, random.integers(1, 4), size) for size in sizes)
    orders = [in_line(len(chain)) & (chain[:, None] == chain) for chain in chains]
    choices = itertools.product(*([None, *np.flatnonzero(row)] for row in gains))
    everything = (frozenset((i, j) for i, j in enumerate(c) if j is not None) for c in choices)
    scores = {p: sum(gains[k] for k in p) for p in everything if Problem(gains, *orders).permits(p)}
    best = {pairs for pairs, score in scores.items() if score == max(scores.values())}
    found = align(gains, *orders)
    assert found.pairs in best
    assert found.rival is None if len(best) == 1 else found.rival in best - {found.pairs}
