"""The best pairing of rows with columns that keeps their order, and a rival if one ties."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Pairs = frozenset[tuple[int, int]]
_SEARCH_CELLS = 200_000_000
_CELLS_PER_STEP = 5_000  # What a step costs however small its table is.


class Alignment(NamedTuple):
    score: int
    pairs: Pairs
    rival: Pairs | None = None  # Another answer that is as good, or could not be ruled out.


class Problem(NamedTuple):
    """`gains[i, j]` is 0 where a pair is not allowed. `rows[i, k]` says that i is before k."""

    gains: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    def solve_part(self, rows: np.ndarray) -> Alignment:
        """Solve for some of the rows alone, and number the answer as in the whole problem."""
        rows = rows[self.gains[rows].any(1)]
        columns = np.flatnonzero(self.gains[rows].any(0))
        part = Problem(
            self.gains[np.ix_(rows, columns)],
            self.rows[np.ix_(rows, rows)],
            self.columns[np.ix_(columns, columns)],
        )
        found = _solve(part) if len(rows) else Alignment(0, frozenset())
        return _renumbered(found, lambda i, j: (int(rows[i]), int(columns[j])))

    def permits(self, pairs: Pairs) -> bool:
        """Whether these pairs use each row and column once, and no two of them cross a
        known order.
        """
        rows, columns = (list(side) for side in zip(*pairs)) if pairs else ([], [])
        crossed = self.rows[np.ix_(rows, rows)] & self.columns[np.ix_(columns, columns)].T
        return len({*rows}) == len({*columns}) == len(pairs) and not crossed.any()


def _renumbered(found: Alignment, change: Callable[[int, int], tuple[int, int]]) -> Alignment:
    rival = None if found.rival is None else frozenset(change(*pair) for pair in found.rival)
    return Alignment(found.score, frozenset(change(*pair) for pair in found.pairs), rival)


def _joined(parts: list[Alignment]) -> Alignment:
    """One answer from those of independent parts. It has a rival if any part has one."""
    pairs = frozenset().union(*(part.pairs for part in parts))
    rival = frozenset().union(*(p.pairs if p.rival is None else p.rival for p in parts))
    is_tied = any(part.rival is not None for part in parts)
    return Alignment(sum(part.score for part in parts), pairs, rival if is_tied else None)


def _is_chain(before: np.ndarray) -> bool:
    """Whether the order is known between every two items."""
    return int(before.sum()) == len(before) * (len(before) - 1) // 2


def _prefix_scores(gains: np.ndarray) -> np.ndarray:
    """`[i, j]` is the best score for the first i rows and the first j columns of two chains."""
    table = np.zeros((gains.shape[0] + 1, gains.shape[1] + 1), np.int64)
    for row, values in enumerate(gains):
        table[row + 1, 1:] = np.maximum.accumulate(
            np.maximum(table[row, 1:], table[row, :-1] + values)
        )
    return table


def of_two_chains(gains: np.ndarray) -> Alignment:
    """The best pairs where both sides are fully ordered: a weighted longest common subsequence.

    The table of scores is followed once from each end. If both walks give the same pairs, and no
    other pair lies on a best path, the answer is the only one.
    """
    ahead, behind = _prefix_scores(gains), _prefix_scores(gains[::-1, ::-1])[::-1, ::-1]
    score = int(ahead[-1, -1])

    def back(row: int, column: int) -> Iterator[tuple[int, int]]:
        while ahead[row, column]:
            if ahead[row, column] == ahead[row, column - 1]:
                column -= 1
            elif ahead[row, column] == ahead[row - 1, column]:
                row -= 1
            else:
                row, column = row - 1, column - 1
                yield row, column

    def onward(row: int, column: int) -> Iterator[tuple[int, int]]:
        while behind[row, column]:
            if behind[row, column] == behind[row, column + 1]:
                column += 1
            elif behind[row, column] == behind[row + 1, column]:
                row += 1
            else:
                yield row, column
                row, column = row + 1, column + 1

    # These take the earliest and the latest places, so they agree only if nothing else ties.
    first, last = frozenset(back(*gains.shape)), frozenset(onward(0, 0))
    best = (gains > 0) & (ahead[:-1, :-1] + gains + behind[1:, 1:] == score)
    if first == last and best.sum() > len(first):
        row, column = next((int(i), int(j)) for i, j in np.argwhere(best) if (i, j) not in first)
        last = frozenset([*back(row, column), (row, column), *onward(row + 1, column + 1)])
    return Alignment(score, first, None if first == last else last)


def _independent_rows(problem: Problem) -> list[np.ndarray]:
    """Groups of rows that can be solved apart.

    Two rows are in one group if they compete for a column, or if both they and their columns have a
    known order, so that their pairs could cross.
    """
    allowed, left = problem.gains > 0, np.ones(len(problem.gains), bool)
    groups: list[tuple[np.ndarray, np.ndarray]] = []
    while left.any():
        rows: Any = np.zeros_like(left)
        rows[left.argmax()] = True
        while (grown := allowed[:, allowed[rows].any(0)].any(1)).sum() > rows.sum():
            rows = grown
        left &= ~rows
        columns: Any = allowed[rows].any(0)
        near_rows = problem.rows[rows].any(0) | problem.rows[:, rows].any(1)
        near_columns = problem.columns[columns].any(0) | problem.columns[:, columns].any(1)
        apart = []
        for other in groups:
            if (near_rows & other[0]).any() and (near_columns & other[1]).any():
                rows, columns = rows | other[0], columns | other[1]
            else:
                apart.append(other)
        groups = [*apart, (rows, columns)]
    return [np.flatnonzero(rows) for rows, _ in groups]


def _chains(before: np.ndarray) -> list[np.ndarray]:
    """Divide the items into runs, within each of which the whole order is known."""
    chains: list[list[int]] = []
    for index in range(len(before)):
        if chain := next((chain for chain in chains if before[chain[-1], index]), None):
            chain.append(index)
        else:
            chains.append([index])
    return [np.array(chain) for chain in chains]


def _chain_by_chain(problem: Problem) -> Alignment | None:
    """A shortcut: solve each run of ordered rows alone.

    If those answers do not clash, nothing can do better. None if they do.
    """
    chains = _chains(problem.rows)
    if len(chains) > 1:
        found = _joined([problem.solve_part(chain) for chain in chains])
        if problem.permits(found.pairs) and (found.rival is None or problem.permits(found.rival)):
            return found
    return None


def _search(problem: Problem) -> Alignment:
    """Try every pairing, row by row, and skip those that cannot reach the best score so far.

    If the search is cut short for its cost, the answer gets an empty rival, so that it counts as a
    tie.
    """
    best: list[Pairs] = []
    best_score, spent = -1, 0
    # (the gains of the rows left, the score so far, the pairs so far, the column to take next)
    pending: list[tuple[np.ndarray, int, tuple[tuple[int, int], ...], int | None]] = []
    pending.append((problem.gains, 0, (), None))
    while pending and (spent < _SEARCH_CELLS or not best):
        gains, score, pairs, column = pending.pop()
        spent += gains.size + _CELLS_PER_STEP
        if column is not None:
            row = len(problem.gains) - len(gains)
            score, pairs, gains = (
                score + int(gains[0, column]),
                (*pairs, (row, column)),
                gains[1:].copy(),
            )
            gains[:, column] = 0
            gains[np.ix_(problem.rows[row, row + 1 :], problem.columns[:, column])] = 0
        bound = score + min(gains.max(1, initial=0).sum(), gains.max(0, initial=0).sum())
        if bound < best_score or (bound == best_score and len(best) > 1):
            continue
        if not gains.any():
            best = [*best, frozenset(pairs)] if score == best_score else [frozenset(pairs)]
            best_score = score
            continue
        pending.append((gains[1:], score, pairs, None))
        choices = sorted(np.flatnonzero(gains[0]), key=lambda j: (gains[0, j], -j))
        pending += [(gains, score, pairs, int(choice)) for choice in choices]
    rival = best[1] if len(best) > 1 else frozenset() if pending else None
    return Alignment(best_score, best[0], rival)


def _solve(problem: Problem) -> Alignment:
    """The cheap ways are tried first, and the full search only if none of them applies."""
    if _is_chain(problem.rows) and _is_chain(problem.columns):
        return of_two_chains(problem.gains)
    if len(groups := _independent_rows(problem)) > 1:
        found = _joined([problem.solve_part(rows) for rows in groups])
        if problem.permits(found.pairs):
            return found
    if by_rows := _chain_by_chain(problem):
        return by_rows
    if by_columns := _chain_by_chain(Problem(problem.gains.T, problem.columns, problem.rows)):
        return _renumbered(by_columns, lambda j, i: (i, j))
    return _search(problem)


def align(gains: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Alignment:
    """Maximise the gain. Both orders must be transitive and run from low indices to high."""
    return Problem(gains, rows, columns).solve_part(np.arange(len(gains)))


def in_line(count: int) -> np.ndarray:
    """The order of `count` items that each come before all later ones."""
    return np.triu(np.ones((count, count), bool), 1)
