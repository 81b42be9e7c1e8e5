"""The result of `diff`, which prints as a report and plots itself."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..analysis.diff import Difference, differences, require_tolerances, subtract
from ..analysis.statistics import not_finite
from ..base import names, text
from ..base.errors import KerasFileError
from ..model import addressing
from ..model.addressing import TensorsByPath
from ..model.checkpoint import Checkpoint, Weight
from ..model.training_state import without_state
from ..tensors.tensor import Tensor, as_dtype, is_number
from . import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CASTS = 10  # More changes of dtype than this are counted, not listed.
_SEEN_AT_A_GLANCE = 20  # In a longer list of changed values, the largest change is named.
_TITLES = {
    "config": "Config",
    "only_first": "Only in the first",
    "only_second": "Only in the second",
    "moved": "Moved, with the same values",
    "shape": "Shape",
    "dtype": "Dtype",
    "values": "Values",
    "asset": "Assets",
}


class Gap(Tensor):
    """The second minus the first."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        super().__init__(first.shape, as_dtype("float64"), (first, second))

    def _read(self, start: int, stop: int) -> Any:
        return subtract(*(side._read(start, stop) for side in reversed(self._inputs)))


def can_subtract(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and is_number(first.dtype) and is_number(second.dtype)


def _describe(found: Difference) -> str:
    if found.kind == "values":
        share = f"{100 * (found.share or 0):.3g}% of elements"
        if found.max_difference is None:
            return share
        size = f"by up to {text.number(found.max_difference)}"
        if math.isfinite(relative := found.relative_difference or 0):
            size += f" ({100 * relative:.3g}% overall)"
        return size if found.share == 1 else f"{size}; {share} differ"
    if found.kind == "config":
        shown = [json.dumps(value, ensure_ascii=False) for value in (found.first, found.second)]
        change = " -> ".join(shown) if max(map(len, shown)) < 60 else "differs"
        return f"{found.setting}: {change}"
    if found.kind == "asset":
        return " -> ".join(
            "absent" if n is None else text.size(n) for n in (found.first, found.second)
        )
    if found.kind.startswith("only"):
        return str(found.first if found.kind == "only_first" else found.second)
    return f"{found.first} -> {found.second}".removeprefix(f"{found.path} ")


def text_for_nan_and_inf(side: Checkpoint, odd: Mapping[str, Mapping[str, str]]) -> str:
    """`odd` has what `not_finite` says of each tensor. Empty if they are all finite."""
    paths = [path for path, kinds in odd.items() if kinds]
    if not paths:
        return ""
    kinds = " and ".join(dict.fromkeys(kind for path in paths for kind in odd[path]))
    name = addressing.layer_name_at(side.root, paths[0])
    where = f"the layer {name!r}" if name else paths[0]
    if len(paths) > 1:
        where = f"{len(paths):,} tensors, such as one of {where}"
    return f"{side.label} has {kinds} in {where}."


class Diff:
    """The differences between two checkpoints. It prints as a report of them.

    Attributes:
        differences: Each `Difference`: tensors by path, then assets, then the config.
    """

    def __init__(self, first: Checkpoint, second: Checkpoint, rtol: float, atol: float) -> None:
        require_tolerances(rtol, atol)
        self._sides = first, second
        total = sum(weight.tensor.nbytes for weight in first.root.all_weights().values())
        with progress.reading("Comparing", total) as advance:
            self.differences = differences(first, second, rtol, atol, advance)
        self._changed = {d.path for d in self.differences if d.kind in ("shape", "dtype", "values")}
        # For each side, the NaN and Inf that explain an infinite difference.
        self._nan_and_inf = {
            d.path: [not_finite(TensorsByPath(side.root)[d.path]) for side in self._sides]
            for d in self.differences
            if d.max_difference == math.inf
        }

    def _describe(self, found: Difference) -> str:
        sides = zip(self._nan_and_inf.get(found.path, ()), self._sides)
        odd = [f"{words} in {side.label}" for kinds, side in sides for words in kinds.values()]
        if found.kind != "values" or not odd:
            return _describe(found)
        share = _describe(dataclasses.replace(found, max_difference=None))
        return f"{', '.join(odd)}; {share} differ"

    def _layer_of(self, found: Difference) -> str | None:
        is_new = found.kind == "only_second" or (found.setting == "class" and not found.first)
        return addressing.layer_name_at(self._sides[1 if is_new else 0].root, found.path)

    def _place_in_model(self, found: Difference) -> list[float]:
        """A key that sorts by the order of the layers, where the first side knows that."""
        nodes = map(self._sides[0].root.get, names.ancestors(found.path))
        positions = [node.layer.position for node in nodes if node and node.layer]
        return [math.inf if position is None else position for position in positions]

    def _split_off_state(self) -> tuple[list[Difference], set[str]]:
        """The model's own differences, and the paths at which only its training state differs.

        An optimizer's slots would fill the report, so they are counted and not listed.
        """
        roots = [side.root for side in self._sides]
        stored = {path for root in roots for path in root.all_weights()}
        of_models = {path for root in roots for path in without_state(root).all_weights()}
        of_training = stored - of_models
        listed = [d for d in self.differences if d.path not in of_training]
        return listed, {d.path for d in self.differences} & of_training

    @property
    def _verdict(self) -> str:
        if self.identical:
            return "Identical."
        sentences = []
        for number, side in enumerate(self._sides):
            odd = {path: both[number] for path, both in self._nan_and_inf.items() if both[number]}
            sentences.append(text_for_nan_and_inf(side, odd))
        listed, of_training = self._split_off_state()
        state = f"{text.count(len(of_training), 'tensor')} of the optimizer and the metrics"
        if not listed:
            sentences.append(f"The model is the same, apart from {state}.")
        else:
            besides = f", besides {state}" if of_training else ""
            sentences.append(f"{text.count(len(listed), 'difference')}{besides}.")
        return " ".join(filter(None, sentences))

    @property
    def identical(self) -> bool:
        """True when nothing differs beyond the tolerances."""
        return not self.differences

    def _label_of(self, found: Difference, weights: Mapping[str, Weight]) -> str:
        """Such as `head/kernel`, as far as the file has those names."""
        role = weights[found.path].role if found.path in weights else None
        return "/".join(filter(None, [self._layer_of(found), role]))

    def __repr__(self) -> str:
        first, second = self._sides
        weights = without_state(second.root).all_weights() | without_state(first.root).all_weights()
        listed = sorted(self._split_off_state()[0], key=self._place_in_model)
        lines = []
        if any(found.kind != "values" for found in listed):  # Those rows speak of either side.
            lines = [f"First:  {first.label}", f"Second: {second.label}", ""]
        for kind, title in _TITLES.items():
            rows = [
                [f"  {d.path or 'the model'}", self._label_of(d, weights), self._describe(d)]
                for d in listed
                if d.kind == kind
            ]
            if kind == "dtype" and len(rows) > _MOST_CASTS:
                counts = Counter(change for *_, change in rows)
                rows = [[f"  {text.count(n, 'tensor')}", change] for change, n in counts.items()]
            lines += [f"{title}:", *text.table(rows), ""] if rows else []
        sized = [d for d in listed if d.relative_difference is not None]
        if len(sized) > _SEEN_AT_A_GLANCE:
            worst = max(sized, key=lambda found: found.relative_difference or 0)
            label = self._label_of(worst, weights)
            where = f"{worst.path} ({label})" if label else worst.path
            lines += [f"Most changed: {where}, {self._describe(worst)}", ""]
        return "\n".join(map(names.printable, [*lines, self._verdict]))

    def plot(self, path: str | None = None) -> Figure:
        """Plot how far each tensor has changed, or one tensor's or layer's change element by
        element.

        Args:
            path: A weight or a layer. The picture shows the second side minus the first.

        Returns:
            A matplotlib `Figure`.
        """
        from . import plots

        if path is None:
            return plots.of_differences(
                [d for d in self.differences if d.kind == "values"], len(self.differences)
            )
        others, gaps = self._sides[1].root.all_weights(), {}
        for place, weight in addressing.find_weights(self._sides[0], path).items():
            if place in others and can_subtract(weight.tensor, other := others[place].tensor):
                gaps[place] = dataclasses.replace(weight, tensor=Gap(weight.tensor, other))
        if not gaps:
            raise KerasFileError(
                f"{path!r} has no numbers of the same shape on both sides to subtract."
            )
        return plots.of_weights(gaps, "second minus first")
