"""`verify`: run both sides on the same inputs, and find the first layer where they part."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.diff import require_tolerances
from ..analysis.findings import Finding
from ..analysis.verification import DEFAULT_ATOL, DEFAULT_RTOL, LayerDifference, Verification, gap
from ..base import names, text
from ..base.errors import KerasFileError, RepairError, about_file
from ..edits.config_edits import with_config
from ..formats import arrays
from ..matching import choice, predictions
from ..matching.pairing import Pairing
from ..model import layer_facts, preset
from ..model.checkpoint import Checkpoint
from ..model.live import LiveModel, live
from ..model.training_state import without_state
from ..runtime import run
from ..runtime.keras_internals import as_tensor, graph_of
from ..runtime.original import Original
from ..runtime.reference import Reference
from ..runtime.sample_inputs import sample_inputs
from ..tensors.tensor import is_float
from . import fit, planning, real_side
from .from_trace import MayRun
from .load_into import load_fitting, runnable
from .real_side import RealSide
from .recording import Recording
from .workspace import Workspace, as_path, checkpoint_of, is_saved

_QUANTIZATION_STEPS = 8  # How far an output may be from a quantized one, and count as the same.
# `with side() as model:` gives a model that is ready to run.
Side = Callable[[], contextlib.AbstractContextManager[Reference]]


def _lists_several_arrays(given: Any) -> bool:
    """Whether it is a list of arrays or of their files, and not one array written as a list."""
    if not isinstance(given, list | tuple):
        return False
    if all(hasattr(item, "shape") or isinstance(item, os.PathLike) for item in given):
        return True
    return all(isinstance(item, str) and item.endswith(".npy") for item in given)


def _arrays(given: Any, letter: str) -> Any:
    """`inputs` or `expected` as NumPy arrays, with any files read.

    An `.npz` may hold both, so `letter` says which to take: `x` for `x` or `x0`, `y` for `y` or
    `y0`.
    """
    if isinstance(given, str | os.PathLike):
        stored = arrays.read_arrays(as_path(given))
        if not isinstance(stored, dict):
            return stored
        # `np.savez` calls unnamed arrays `arr_0`, `arr_1` and so on.
        numbered = [key for key in stored if re.fullmatch(rf"({letter}|arr_)\d*", key)]
        if not numbered:  # Then the keys are the names of the inputs or outputs.
            return stored
        return [stored[key] for key in sorted(numbered, key=names.natural)]
    if isinstance(given, Mapping):
        return {key: _arrays(value, letter) for key, value in given.items()}
    if _lists_several_arrays(given):
        return [_arrays(value, letter) for value in given]
    return given if isinstance(given, np.ndarray) else np.asarray(as_tensor(given))


@contextlib.contextmanager
def _own_model(
    saved: Checkpoint, custom_objects: Mapping[str, Any], original: Original | None = None
) -> Iterator[Reference]:
    """The model that the checkpoint's config or trace describes, upgraded and loaded."""
    if saved.config is None and not saved.export.trace:
        raise KerasFileError(
            "it has no config, so there is no model to run it in. Record what the old model "
            "predicts, and pass that as `inputs` and `expected`; or give the model that it fits "
            "when opening it.",
            file=saved.label,
        )
    yield runnable(planning.upgraded(saved, custom_objects, MayRun(original)), custom_objects)


@contextlib.contextmanager
def _as_it_is(model: Reference) -> Iterator[Reference]:
    with run.leaving_unchanged():
        yield model


@contextlib.contextmanager
def _borrowed(saved: Checkpoint, model: Reference) -> Iterator[Reference]:
    """The user's model, with the checkpoint's weights for as long as the block lasts."""
    if saved.provenance.is_old:
        saved = planning.work_out(saved, model, {}, model.custom_objects).plan._applied_to(saved)
    saved = saved.with_root(without_state(saved.root))
    if any(node.assets for _, node in saved.root.walk()) and model.documents:
        # Loading a vocabulary cannot be undone, so a copy of the model takes it.
        yield runnable(with_config(saved, *model.documents), model.custom_objects)
        return
    with run.leaving_unchanged():
        without_assets = saved.root.mapped(lambda _, node: replace(node, assets={}))
        load_fitting(saved.with_root(without_assets), model)
        yield model


def side_of(saved: Checkpoint, candidates: Iterable[Any], workspace: Workspace) -> Side:
    """The side of a verification that runs this checkpoint's weights in a model.

    Each candidate is a Keras model, a file, an editor or None. The first that can serve is taken:

    - an architecture file, for old weights that have no config;
    - a Keras model that the weights fit, which borrows them;
    - a file or an editor that they fit, which lends its config and metadata, its `documents`.

    If none can, the checkpoint runs in the model of its own config.
    """
    if preset.is_adapter(saved):
        raise KerasFileError(
            "an adapter is no whole model. Call `load_into` on its backbone, and verify that.",
            file=saved.label,
        )
    custom_objects = workspace.custom_objects
    for given in candidates:
        if given is None:
            continue
        model = planning.reference_for(given, workspace)
        if model.architecture_file and saved.provenance.is_old and not saved.config:
            # Old weights and their `model.json` make one model, which is upgraded as a whole.
            plan = planning.work_out(saved, model, {}, custom_objects).plan
            return functools.partial(_own_model, plan._applied_to(saved), custom_objects)
        if not fit.against_model(saved, model).ok:
            continue
        if not is_saved(given):  # A Keras model can take the weights itself.
            return functools.partial(_borrowed, saved, model)
        # Old weights need their own config, whose upgrade may change them.
        if model.documents and not saved.provenance.is_old:
            return functools.partial(
                _own_model, with_config(saved, *model.documents), custom_objects
            )
    # An `Original` is the old Keras that the user named for the editor's file, and for no other.
    is_own_file = saved.path == workspace.view.path
    original = workspace.original if is_own_file else None
    return functools.partial(_own_model, saved, custom_objects, original)


def _other_side(other: Any, workspace: Workspace) -> tuple[Side, Checkpoint | None]:
    """The side that runs `other`, and its checkpoint, which is None for a Keras model.

    `other` is an editor, a file, a Keras model, or None for this file as it was opened.
    """
    if isinstance(other, Workspace):
        return side_of(other.view, [other.repaired_for, other.model], other), other.view
    if other is not None and not is_saved(other):
        model = Reference.of_model(other, workspace.custom_objects, workspace.view)
        return functools.partial(_as_it_is, model), None
    saved = workspace.opened if other is None else checkpoint_of(other)
    # A file is run in the model that it describes. Only one that describes none borrows ours.
    borrowed = [] if saved.config else [workspace.model, workspace.repaired_for]
    return side_of(saved, borrowed, workspace), saved


def _pair_layers(ours: LiveModel, theirs: Checkpoint) -> tuple[dict[str, str], list[Finding]]:
    """({the path of our layer: that of theirs}, what the two configs differ in)"""
    pairing = Pairing(theirs, ours, (theirs.config, ours.config))
    try:
        effects = predictions.effects(pairing, choice.choose(pairing, {}))
    except RepairError:  # With a tie, only the layers that have kept their names can be paired.
        their_paths = {node.name: path for path, node in theirs.root.walk() if node.name}
        by_name = {
            path: their_paths[node.name]
            for path, node in ours.root.walk()
            if node.name in their_paths
        }
        return by_name, []
    changes = [warning for warning in effects.warnings if warning.kind in ("setting", "graph")]
    return {our: their for their, our in effects.counterparts}, changes


def _layer_gaps(
    ours: Recording, theirs: Recording, rtol: float, atol: float
) -> tuple[list[LayerDifference], list[Finding]]:
    """(how far the paired layers' outputs are apart, what the two configs differ in)"""
    counterparts, changes = _pair_layers(ours.described, theirs.described)
    ran_there = set(theirs.layers)
    gaps = []
    for path in ours.layers:
        if path and counterparts.get(path) in ran_there:  # The path "" is the model itself.
            their_outputs = theirs.outputs_of(counterparts[path])
            largest, ok = gap(ours.outputs_of(path), their_outputs, rtol, atol)
            gaps.append(LayerDifference(ours.described.root[path].name, path, largest, ok))
    return gaps, changes


def _has_nan(arrays: Iterable[np.ndarray]) -> bool:
    return any(is_float(array.dtype) and np.isnan(array).any() for array in arrays)


def _is_same_for_every_sample(output: np.ndarray) -> bool:
    has_several_samples = output.ndim > 0 and len(output) > 1
    return has_several_samples and bool((output == output[:1]).all())


def _notes_on_outputs(outputs: list[np.ndarray], wanted: list[np.ndarray]) -> Iterator[str]:
    """Notes on unequal shapes, on NaN, and on outputs that do not depend on the inputs."""
    ours, theirs = [array.shape for array in outputs], [array.shape for array in wanted]
    if ours != theirs:
        yield f"The outputs have the shapes {ours} here, and {theirs} on the other side."
    if _has_nan([*outputs, *wanted]):
        yield "An output has NaN."
    elif all(map(_is_same_for_every_sample, outputs)):
        yield "The outputs were the same for every input, so this shows little. Pass real `inputs`."


def _without_folded_layers(
    layers: list[LayerDifference], ours: Recording, theirs: Recording | None
) -> list[LayerDifference]:
    """The layers, without those that have a kernel if one side has its normalizations folded.

    Such a layer is meant to differ, because on that side it does the normalization's work too.
    """

    def count_normalizations(side: Recording) -> int:
        nodes = side.described.root.walk()
        return sum(live(node).base == "BatchNormalization" for _, node in nodes)

    if theirs is None or count_normalizations(ours) == count_normalizations(theirs):
        return layers

    def can_absorb_a_normalization(layer: LayerDifference) -> bool:
        built_in_class = live(ours.described.root[layer.path]).base
        return layer_facts.of(built_in_class).ends_with_activation  # As Dense and Conv2D do.

    return [layer for layer in layers if not can_absorb_a_normalization(layer)]


def _note_on_hidden_differences(layers: list[LayerDifference]) -> Iterator[str]:
    """A note on the layers that differ although the outputs agree.

    A saturated softmax, for one, hides what happens before it.
    """
    differing = [layer for layer in layers if not layer.ok]
    if not differing:
        return
    first, *later = differing
    verb = "do" if len(later) > 1 else "does"
    more = f", and so {verb} {text.count(len(later), 'later layer')}" if later else ""
    yield (
        f"But the layer {first.layer!r} differs by {first.max_difference:.3g}{more}. Other "
        "inputs may carry that to the outputs."
    )


def _why_undecided(
    ours: Recording, theirs: Recording | None, layers: list[LayerDifference], is_drawn: bool
) -> str | None:
    """Why outputs that disagree need not mean that the two models differ, or None if they do.

    `is_drawn` says that the inputs were drawn at random, and not given by the user.
    """
    finite_differences = [
        layer for layer in layers if not layer.ok and math.isfinite(layer.max_difference)
    ]
    if any(layer.path not in ours.random_layers for layer in finite_differences):
        # The two models differ at a layer whose output is not random, so noise cannot explain the
        # difference.
        return None
    if theirs and [a.shape for a in ours.outputs] != [a.shape for a in theirs.outputs]:
        return None  # Nor can it explain other shapes.
    # `theirs` is None for expected outputs, a graph or an original, which may be random as well.
    if ours.is_random and (theirs is None or theirs.is_random):
        paths = [path for path in ours.layers if path in ours.random_layers]
        where = f", from the layer {ours.described.root[paths[0]].name!r} on" if paths else ""
        return (
            f"the model is random{where}, so two runs on the same inputs differ. Compare the "
            "weights with `diff`, and the settings with `compare`."
        )
    if is_drawn and theirs and _has_nan(ours.outputs) and _has_nan(theirs.outputs):
        return (
            "both sides give NaN for the drawn inputs. Pass real ones as `inputs` (`--inputs` on "
            "the command line), and look for NaN in the weights with `summary(stats=True)`."
        )
    return None


def _in_order(expected: Any, recording: Recording) -> list[np.ndarray]:
    """The expected outputs as a list, in the order of the recording's outputs."""
    if isinstance(expected, dict):
        keys = recording.output_names or sorted(expected)
        if missing := [key for key in keys if key not in expected]:
            raise KerasFileError(f"`expected` has nothing for the output {missing[0]!r}.")
        return [expected[key] for key in keys]
    return expected if isinstance(expected, list) else [expected]


def _record_other_side(
    side: Side, feeds: list[Any], our_names: list[str], folder: Path
) -> Recording:
    """Run the other side. If its inputs have other names than ours, they are fed by position."""
    with side() as model:
        their_names = {*run.input_names(model.model)}
        first_feed = feeds[0]  # All the feeds have the same keys.
        if isinstance(first_feed, Mapping) and not their_names.issubset(first_feed):
            feeds = [[feed[name] for name in our_names] for feed in feeds]
        return Recording(model, feeds, folder)


def _real_side(
    workspace: Workspace, other: Any, ours: Recording, our_names: list[str], notes: list[str]
) -> RealSide | None:
    """Run the other side's file in its original, or by its own graph. None if it has neither.

    If the graph cannot be run but there is a config to build from, the reason is appended to
    `notes`.
    """
    if other is None:  # The other side is this editor's own file, as it was opened.
        saved = workspace.opened
    elif is_saved(other) and not isinstance(other, Workspace):
        saved = checkpoint_of(other)
    else:  # An editor or a Keras model only runs in the installed Keras.
        return None
    # In `verify new.keras old.h5 --original`, the original is for the other file, as that is old.
    if workspace.original and (other is None or saved.provenance.is_before(3)):
        return real_side.in_original(workspace.original, saved, ours)
    if not saved.export.trace:
        return None
    try:
        with about_file(saved.label):
            return real_side.in_its_graph(saved, saved.export.trace(), ours, our_names)
    except KerasFileError as error:
        if saved.architecture is None or saved.architecture.graph is None:
            raise
        notes.append(f"The other side is built from its config, and not run: {error.reason}")
        return None


def _description(other: Any, saved: Checkpoint | None) -> str:
    """The other side in words, for one that the installed Keras runs."""
    if saved is None:
        return f"the model {other.name!r}"
    return f"{saved.label}{' as it was opened' if other is None else ''}, in the installed Keras"


def _is_more_than_an_upgrade(workspace: Workspace) -> bool:
    """Whether the view can predict something else than the file as it was opened.

    `verify` brings the file up to date just as `repair` does, and runs weights without a config in
    the very model that they were repaired for. Such a run agrees with itself.
    """
    if workspace.opened.config is None:
        return False
    if workspace.repaired_for is not None or workspace.model is not None:
        return True
    _opened, *later_states = workspace.session.states
    # A state that no repair has made comes from an edit.
    return any(state not in workspace.repair_calls for state in later_states)


@dataclass
class _OtherRun:
    """What our outputs are compared with, and what was learnt in getting it.

    Attributes:
        atol: The absolute tolerance, which is wider than the default for a quantized side.
        layers: How far each of our layers is from its counterpart.
        recording: The other side's run, if the installed Keras made it.
        config_changes: What the two sides' configs differ in.
        is_independent: Whether this side could refute ours.
        is_obvious: Whether it is a current file or a model that the user has named.
    """

    outputs: list[np.ndarray]
    description: str
    atol: float
    layers: list[LayerDifference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recording: Recording | None = None
    config_changes: list[Finding] = field(default_factory=list)
    is_independent: bool = True
    is_obvious: bool = False


def _run_of_real_side(real: RealSide, ours: Recording, rtol: float, atol: float) -> _OtherRun:
    """Compare our layers with those of an original's or a graph's run.

    A quantized graph gets a wider tolerance, unless the user has chosen one.
    """
    notes = []
    if real.quantization_step and atol == DEFAULT_ATOL:
        atol = _QUANTIZATION_STEPS * real.quantization_step
        notes.append(
            f"The other side is quantized, in steps of {real.quantization_step:.3g}, and "
            f"{_QUANTIZATION_STEPS} of those count as the same. Inputs unlike those that "
            "it was calibrated on give more, so pass real ones."
        )
    layers = list(real_side.layer_gaps(ours, real, rtol, atol))
    if real.is_converted and gap(ours.outputs, real.outputs, rtol, atol).ok:
        # The outputs agree, so a layer that differs is one that the converter has fused.
        layers = [layer for layer in layers if layer.ok]
    return _OtherRun(real.outputs, real.description, atol, layers, notes)


def _run_in_installed_keras(
    workspace: Workspace,
    other: Any,
    record: Callable[[Side], Recording],
    ours: Recording,
    rtol: float,
    atol: float,
) -> _OtherRun:
    """Run `other` in the installed Keras. `record` runs a side on the inputs that ours had."""
    side, saved = _other_side(other, workspace)
    description = _description(other, saved)
    theirs = record(side)
    layers, config_changes = _layer_gaps(ours, theirs, rtol, atol)
    notes = []
    if saved and saved.provenance.is_old and workspace.opened.provenance.is_old:
        notes.append(
            "Both sides went through the same version rules, so this cannot show that they "
            "match the old Keras. For that, give an `Original`, or a recording as `inputs` and "
            "`expected`."
        )
    is_independent = other is not None or _is_more_than_an_upgrade(workspace)
    run = _OtherRun(
        theirs.outputs, description, atol, layers, notes, theirs, config_changes, is_independent
    )
    run.is_obvious = other is not None and not (saved and saved.provenance.is_old)
    return run


def _verification(
    ours: Recording, other_run: _OtherRun, rtol: float, run_notes: list[str], *, is_drawn: bool
) -> Verification:
    """Compare our outputs with the other side's, and put the report together."""
    layers = other_run.layers
    largest, ok = gap(ours.outputs, other_run.outputs, rtol, other_run.atol)
    notes = [*_notes_on_outputs(ours.outputs, other_run.outputs), *run_notes, *other_run.notes]
    if ok:
        if other_run.config_changes:
            change = other_run.config_changes[0]
            notes.append(f"But the configs differ, which other inputs may show. {change}")
        unfolded = _without_folded_layers(layers, ours, other_run.recording)
        return Verification(
            ok=True,
            max_difference=largest,
            layers=tuple(layers),
            notes=(*_note_on_hidden_differences(unfolded), *notes),
            other_side=other_run.description,
            is_independent=other_run.is_independent,
            _is_other_side_obvious=other_run.is_obvious,
        )
    undecided = _why_undecided(ours, other_run.recording, layers, is_drawn)
    first_difference = next((layer for layer in layers if not layer.ok), None)
    return Verification(
        ok=False,
        max_difference=largest,
        layers=tuple(layers),
        first_difference=None if undecided else first_difference,
        notes=tuple(notes),
        undecided=undecided,
        other_side=other_run.description,
        _is_other_side_obvious=other_run.is_obvious,
    )


def verify(
    workspace: Workspace,
    other: Any,
    inputs: Any,
    expected: Any,
    rtol: float = DEFAULT_RTOL,
    atol: float = DEFAULT_ATOL,
    our_side: Side | None = None,
) -> Verification:
    """Run our side, and compare its outputs with `expected`, or else with those of `other`.

    `our_side` is by default the editor's view. A repair that has not been applied yet passes its
    result instead.
    """
    require_tolerances(rtol, atol)
    if expected is not None and (inputs is None or other is not None):
        raise KerasFileError("`expected` takes the place of the other side, and needs `inputs`.")
    feed = None if inputs is None else _arrays(inputs, "x")
    if isinstance(feed, list) and len(feed) == 1:
        (feed,) = feed
    if our_side is None:
        our_side = side_of(workspace.view, [workspace.repaired_for, workspace.model], workspace)
    with tempfile.TemporaryDirectory() as folder:
        with our_side() as model:
            feeds, notes = sample_inputs(model.model) if feed is None else ([feed], [])
            ours = Recording(model, feeds, Path(folder))
            # A Keras model is fed by the keys of its inputs, and a graph by its tensors' names.
            input_names = run.input_names(model.model)
            tensor_names = [x.name for x in getattr(graph_of(model.model), "inputs", ())]
        del model  # The two models need not fit into memory together.
        if expected is not None:
            wanted = _in_order(_arrays(expected, "y"), ours)
            other_run = _OtherRun(wanted, "the expected outputs", atol)
        elif real := _real_side(workspace, other, ours, tensor_names, notes):
            other_run = _run_of_real_side(real, ours, rtol, atol)
        else:
            record = functools.partial(
                _record_other_side, feeds=feeds, our_names=input_names, folder=Path(folder)
            )
            other_run = _run_in_installed_keras(workspace, other, record, ours, rtol, atol)
    return _verification(ours, other_run, rtol, notes, is_drawn=feed is None)
