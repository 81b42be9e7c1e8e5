"""What a module does in `train()` mode that it does not do in `eval()` mode.

An export records one call in `eval()` mode. So the module is called once in each mode, and the
functions that each of its parts calls are compared.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .calling import FlatModule, evaluating, without_fast_path
from .edge_cases import Arrays, with_free_sizes

_WITH_A_RATE = {"dropout", "scaled_dot_product_attention"}
# These get other arguments in training, and their Keras layers switch in the same way.
_FOLLOW_THE_MODE = {*_WITH_A_RATE, "batch_norm"}
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_|__i(add|sub|mul|truediv)__|__setitem__")
_HAVE_TWO_MODES = re.compile(r"BatchNorm|Dropout")


def _trains_only_its_scale(weight: Any = None, training: bool = False, **others: Any) -> bool:
    """Whether a call of `batch_norm` uses its stored statistics, and has a scale that trains.

    A Keras layer cannot do that: it either is frozen, or takes each batch's statistics.
    """
    return not training and weight is not None and weight.requires_grad


class _Recorder(TorchFunctionMode):
    """Lists the functions that each part of a module calls itself, and the numbers it passes."""

    def __init__(self, module: FlatModule) -> None:
        super().__init__()
        self.calls: dict[Any, list[str]] = defaultdict(list)
        self.numbers: dict[Any, list[float]] = defaultdict(list)
        self.skipping_padding: set[Any] = set()
        self.with_a_padding_row: set[Any] = set()
        self.changing_weights: set[Any] = set()
        self.with_stored_statistics: set[Any] = set()
        self.packs_sequences = False
        self._running = [module.module]  # The innermost part is the last.
        self._weight_addresses = {weight.data_ptr() for weight in module.parameters()}

    def enter(self, part: Any, args: Any, kwargs: Any) -> None:
        self._running.append(part)
        if isinstance(part, torch.nn.TransformerEncoder) and part.use_nested_tensor:
            names = "src", "mask", "src_key_padding_mask"
            given = dict(zip(names, args)) | kwargs
            if given.get("src_key_padding_mask") is not None and given.get("mask") is None:
                self.skipping_padding.add(part)

    def leave(self, part: Any, inputs: Any, outputs: Any) -> None:
        self._running.pop()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, part = getattr(function, "__name__", ""), self._running[-1]
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and name != "__get__":  # Reading `x.shape` computes nothing.
            self.calls[part].append(name)
        # Both modes may call the same functions with other numbers, as in
        # `noise * (0.5 if self.training else 0)`. So the numbers are recorded too.
        if name not in _FOLLOW_THE_MODE:
            given = (*args, *(kwargs or {}).values())
            self.numbers[part] += [n for n in given if isinstance(n, int | float)]
        if name == "embedding" and (kwargs or {}).get("padding_idx") is not None:
            self.with_a_padding_row.add(part)
        self.packs_sequences |= name == "_pack_padded_sequence"
        if function is torch.nn.functional.batch_norm and _trains_only_its_scale(**(kwargs or {})):
            self.with_stored_statistics.add(part)
        is_in_place = _IN_PLACE.fullmatch(name) and args and torch.is_tensor(args[0])
        is_assigned = name == "__set__" and getattr(function, "__self__", None) is torch.Tensor.data
        if is_assigned and isinstance(args[0], torch.nn.Parameter):  # As in `weight.data = ...`.
            self.changing_weights.add(part)
        if is_in_place and args[0].data_ptr() in self._weight_addresses:
            self.changing_weights.add(part)
        return result


def _record(module: FlatModule, inputs: Arrays) -> _Recorder:
    """Calls the module, in the modes that its parts have now."""
    recorder = _Recorder(module)
    with contextlib.ExitStack() as stack:
        for part in module.module.modules():
            stack.enter_context(part.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(recorder.leave))
        with torch.no_grad(), without_fast_path(), recorder:
            module(*module.tensors_for(inputs))
    return recorder


class Modes(NamedTuple):
    """The parts of a module that stand out, each as a set of modules.

    Attributes:
        with_other_code: They call other functions in training, as under `if self.training:`.
        with_only_dropout: They call the same ones, among them one whose rate may go by the mode.
        held_in_eval: Normalizations and dropouts that the module's own `train()` switches off.
        changing_weights: They change a weight in place, as in `self.weight.data *= self.mask`.
        shared_normalizations: Those that keep moving statistics, and are called several times.
        skipping_padding: Encoders that give zeros for padded steps on PyTorch's fast path.
        with_a_padding_row: They call `embedding` with a `padding_idx`.
        depending_on_the_batch: Normalizations that run only for some batch sizes.
        packs_sequences: Whether any part calls `pack_padded_sequence`.
        shows_every_dropout: Whether `with_only_dropout` has each of the user's parts with one.
    """

    with_other_code: frozenset[Any] = frozenset()
    with_only_dropout: frozenset[Any] = frozenset()
    held_in_eval: frozenset[Any] = frozenset()
    changing_weights: frozenset[Any] = frozenset()
    shared_normalizations: frozenset[Any] = frozenset()
    skipping_padding: frozenset[Any] = frozenset()
    with_a_padding_row: frozenset[Any] = frozenset()
    depending_on_the_batch: frozenset[Any] = frozenset()
    packs_sequences: bool = False
    shows_every_dropout: bool = False


def _is_pytorchs_own(part: Any) -> bool:
    return type(part).__module__.startswith("torch.")


def _depending_on_the_batch(module: FlatModule, on_example: _Recorder) -> set[Any]:
    """The normalizations that are skipped for one sample, as in `bn(x) if len(x) > 1 else x`.

    An untrained one changes so little that no comparison of outputs would show that.
    """
    parts = [part for part in module.module.modules() if "Norm" in type(part).__name__]
    if not parts:
        return set()
    is_one = module.example[0].shape[:1] == (1,)
    try:
        on_other = _record(module, with_free_sizes(module, batch=2 if is_one else 1))
    except Exception:  # It is the user's code, which need not take that batch.
        return set()
    return {part for part in parts if (part in on_example.calls) != (part in on_other.calls)}


def of(module: FlatModule) -> Modes:
    """Nothing stands out in a scripted module or an exported program, whose calls are not seen."""
    parts = list(module.module.modules())
    if any(isinstance(part, torch.jit.ScriptModule | torch.fx.GraphModule) for part in parts):
        return Modes()
    with evaluating(module):
        in_eval = _record(module, module.example)
        depending_on_the_batch = _depending_on_the_batch(module, in_eval)
        module.module.train()
        with_two_modes = (part for part in parts if _HAVE_TWO_MODES.search(type(part).__name__))
        held_in_eval = frozenset(part for part in with_two_modes if not part.training)
        for part in filter(_is_pytorchs_own, parts):
            part.training = False  # We know what those do, and a BatchNorm would refuse one sample.
        try:
            with _restoring(parts):
                in_training = _record(module, module.example)
        except Exception:  # It is the user's code, which may need targets in training.
            in_training = _Recorder(module)
            in_training.calls = {**in_eval.calls, module.module: ["it failed"]}
            in_training.numbers = in_eval.numbers
    # A part that runs in only one mode, as an auxiliary head does, is named too.
    differing = {p for p in parts if in_eval.calls.get(p, []) != in_training.calls.get(p, [])}
    # The numbers are compared as text, because a NaN would never equal itself.
    differing |= {p for p in parts if str(in_eval.numbers[p]) != str(in_training.numbers[p])}
    own_calls = {part: names for part, names in in_eval.calls.items() if not _is_pytorchs_own(part)}
    with_dropout = {part for part, names in own_calls.items() if _WITH_A_RATE & set(names)}
    # A normalization would take the example's statistics in training mode.
    with_only_dropout = {p for p in with_dropout - differing if "batch_norm" not in own_calls[p]}
    return Modes(
        with_other_code=frozenset(differing),
        with_only_dropout=frozenset(with_only_dropout),
        held_in_eval=held_in_eval | (in_training.with_stored_statistics & own_calls.keys()),
        changing_weights=frozenset(in_eval.changing_weights | in_training.changing_weights),
        shared_normalizations=frozenset(
            part
            for part, names in in_eval.calls.items()
            if names.count("batch_norm") > 1 and getattr(part, "track_running_stats", False)
        ),
        skipping_padding=frozenset(in_eval.skipping_padding),
        with_a_padding_row=frozenset(in_eval.with_a_padding_row),
        depending_on_the_batch=frozenset(depending_on_the_batch),
        packs_sequences=in_eval.packs_sequences,
        shows_every_dropout=with_dropout == with_only_dropout,
    )


@contextlib.contextmanager
def _restoring(parts: list[Any]) -> Iterator[None]:
    """Takes back what a call in training mode does to the parts, beside changing a buffer in place.

    A codebook updates its own weights. Other code has `self.steps += 1`, or `self.mean = ...`.
    """
    holders = (p for p in parts if not _is_pytorchs_own(p) or isinstance(p, torch.nn.Embedding))
    weights = [
        (weight, weight.detach().clone())
        for part in holders
        for weight in part.parameters(recurse=False)
    ]
    tables = [(table, dict(table)) for part in parts for table in (vars(part), part._buffers)]
    try:
        yield
    finally:
        for weight, values in weights:
            weight.data.copy_(values)
        for table, entries in tables:
            table.clear()
            table.update(entries)
