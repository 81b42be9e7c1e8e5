"""The one route of every edit of the model: read the graph, change it, mend it, and record it."""

from __future__ import annotations

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..base import collector, names
from ..base.errors import KerasFileError, about_file, warn
from ..edits import owned_slots
from ..edits.model import compile_settings, old_numbers
from ..edits.model.new_channels import NewChannels
from ..edits.model.outcome import CHANGED, Outcome
from ..edits.model.weights import WeightFitter
from ..edits.model_edit import EditModel
from ..edits.plan import Plan
from ..edits.rebuild import as_placed
from ..edits.steps import LOSSES, Step
from ..model import layer_facts, owners
from ..model.checkpoint import Checkpoint
from ..model.config import write_config, write_nested
from ..model.graph import Component, Dialect, Value
from ..model.optimizer_facts import slot_starts
from ..model.owners import Objects
from ..runtime.keras_internals import import_keras
from ..runtime.shapes import Shapes, Spec, recorded_inputs
from ..versions import migrate, pass_order
from ..versions.interface import Migration
from ..versions.passes import spreading_training
from ..versions.passes.shared_layers import may_share_between_models
from . import load_check
from .repair import allowed_losses, repair_view
from .workspace import Workspace

_ROUNDS = 3  # An upgrade may need a nested model's new input shape, which only the upgrade shows.
_MOST_CHANGES_SHOWN = 3


def _require_a_graph(saved: Checkpoint) -> None:
    model = saved.architecture
    if model is None or saved.config_source == "outdated":
        raise KerasFileError(
            "it has no config that describes its weights, so there is no model to edit. Call "
            "`repair(model)` with your model, or with its architecture file, first."
        )
    if model.graph is None:
        raise KerasFileError(
            f"it is a model of the class {model.class_name}, whose layers and wiring are in that "
            "class's code and not in the file. Change the code, and call `repair(model)`."
        )


def _no_change() -> Outcome:
    """The outcome of an edit that did nothing, for asking about the model as it is."""
    return Outcome("")


class Editing:
    """A file's model while one edit is being made to it.

    Attributes:
        model: The graph, whose layers own their weights.
        dialect: How a graph that the edit makes is to be written down.
        spells_masks_out: Whether the file's writer saved automatic masks as arguments of calls.
        imposed_modes: The layers that got an earlier call's `training=`, before the edit.
        seed: What new weights are drawn from. It is the same for the same edit of the same file.
    """

    def __init__(self, workspace: Workspace, call: str) -> None:
        self.seed = zlib.crc32(f"{len(workspace.session.history())} {call}".encode())
        self.saved, self.custom_objects = workspace.view, workspace.custom_objects
        _require_a_graph(self.saved)
        import_keras()
        self._reading = migrate.read_model(self.saved, self.custom_objects)
        if self._reading.attached.failure:  # The weights could not be attached to their layers.
            raise self._reading.attached.failure
        self.model, writer = self._reading.model, self.saved.provenance
        self.dialect = Dialect.KERAS2 if writer.is_before(3) else Dialect.KERAS3
        self.spells_masks_out = writer.is_at_least(3) and writer.is_before(3, 16)
        self._inputs_before = recorded_inputs(self.model)
        self._outputs_before = compile_settings.outputs_of(self.model)
        self._compiled_before = write_nested(self.model.fields.get("compile_config") or {})
        self.imposed_modes = {} if writer.is_old else spreading_training.imposed_modes(self.model)
        self._trained_before = self._what_trains(owners.place(self.model))

    def _what_trains(self, objects: Objects) -> list[Any]:
        """A summary of the weights, which of them train, and the LoRA ranks.

        It is equal for two states of the model that one optimizer's variables would both fit.
        """
        trained = set(owned_slots.trained_weights(self.model, objects))
        weights = [
            (weight.recipe, names.join(path, key) in trained)
            for path, owned in objects.items()
            if not owned.is_training_state
            for key, weight in owned.weights.items()
        ]
        ranks = [layer.settings.get("lora_rank") for layer in self.model.walk() if layer.weights()]
        return [weights, ranks]

    def _upgraded_shapes(
        self, model: Component, outcome: Outcome, checks: bool
    ) -> tuple[Shapes, dict[Component, Component]]:
        """(the shapes of an upgraded copy, {each layer of `model`: its copy})

        Keras cannot build an old layer or a Lambda as it is, but it can once the passes have run.
        """
        for _ in range(_ROUNDS):
            upgraded = copy.deepcopy(model)
            copies = dict(zip(model.walk(), upgraded.walk()))
            migration = Migration(upgraded, self.saved.provenance, self.custom_objects)
            migration.is_for_users_model = True  # Its weights are of no interest.
            migrate.run(pass_order.PASSES, migration)
            if migration.has_refused:
                refusal = next(
                    c for c in migration.changes if c.effect in ("refused", "unknown class")
                )
                raise KerasFileError(refusal.message)
            changed: set[Component] = set()
            for layer in outcome.changed & copies.keys():
                changed.update(copies[layer].walk())
            shapes = Shapes(
                self.custom_objects, {}, changed, frees_axes=outcome.frees_axes, checks=checks
            )
            shapes.refresh(upgraded)
            has_new_input_shapes = _take_input_shapes(copies)
            if not has_new_input_shapes:
                break
        return shapes, copies

    def _could_be_built_before(self) -> bool:
        """Whether Keras could build the model without this edit. If so, an error is the edit's."""
        try:
            self._upgraded_shapes(migrate.read_model(self.saved).model, _no_change(), checks=True)
        except KerasFileError:
            return False
        return True

    def shapes(
        self, outcome: Outcome, checks: bool = False
    ) -> tuple[Shapes | None, dict[Component, Component]]:
        """Work out the model's shapes anew, and mend what it records of them.

        An old model, or one with a Lambda, is built as an upgraded copy. With `checks`, this also
        raises for a model that can be built but would not run.

        Returns:
            The shapes, and {each layer: the one that they know it as, which is itself or its copy}.
            The shapes are None for an old file that cannot be built yet, edited or not.
        """
        themselves = {layer: layer for layer in self.model.walk()}
        if self.saved.provenance.is_old:
            shapes = None
            # The edit may have outdated a `build_config`, and a repair writes new ones.
            for layer in self.model.walk():
                layer.fields.pop("build_config", None)
        else:
            shapes = Shapes(
                self.custom_objects,
                self._inputs_before,
                outcome.changed,
                frees_axes=outcome.frees_axes,
                checks=checks,
            ).refresh(self.model)
            if not any(layer.class_name == "Lambda" for layer in shapes.unchecked):
                return shapes, themselves
        try:
            return self._upgraded_shapes(self.model, outcome, checks)
        except KerasFileError:
            if self._could_be_built_before():
                raise
            return shapes, themselves

    def shapes_if_known(self) -> Shapes | None:
        """The shapes, or None if the model cannot be built yet, which the edit may be meant to
        mend.
        """
        try:
            shapes, _copies = self.shapes(_no_change())
        except KerasFileError:
            return None
        return shapes

    def specs(self) -> dict[Value, Spec]:
        """What is known of each tensor of the model as it is now."""
        shapes, copies = self.shapes(_no_change())
        if not shapes:
            return {}
        originals = {copied: layer for layer, copied in copies.items()}
        return {
            replace(value, layer=originals[value.layer]): spec
            for value, spec in shapes.specs.items()
            if value.layer in originals
        }

    def _checked_shapes(self, outcome: Outcome) -> tuple[Shapes | None, dict[Component, Component]]:
        """As `shapes`, but raises if the edited model would not run while the file's own would."""
        try:
            return self.shapes(outcome, checks=True)
        except KerasFileError:
            if self._could_be_built_before():
                raise
        return self.shapes(outcome)

    def _fit_weights(self, outcome: Outcome, allowed: set[str]) -> WeightFitter:
        """Give each layer the weights that it needs after the edit, and add notes to `outcome`.

        Raises if that takes a kind of loss that is not `allowed`. The fitter lists what has
        changed.
        """
        starts = slot_starts(*owned_slots.optimizer_settings(self.model))
        fitter = WeightFitter(outcome, allowed, starts)
        shapes, copies = self._checked_shapes(outcome)
        if shapes is None:
            if any(layer.class_name in layer_facts.WITH_WEIGHTS for layer in outcome.new):
                raise KerasFileError(
                    "the new layer's shapes are not known yet. Repair the file first."
                )
            return fitter
        if changed_inputs := outcome.grown_inputs | outcome.greyed_inputs:
            # An old model's channels are followed through its upgraded copy.
            fitter.follow(NewChannels(copies[self.model], changed_inputs), copies)
        layers = [layer for model in self.model.walk() for layer in model.layers]
        for seed, layer in enumerate(layers, self.seed):  # No two layers draw the same numbers.
            # A pass may have put a layer inside a nested model, beside one that pads its input.
            built = [part for part in copies[layer].walk() if part in shapes.built]
            with_weights = [part for part in built if shapes.built[part].weights]
            is_a_nested_model = bool(layer.innermost.graph)  # Its layers get their own turns.
            if built and not is_a_nested_model:
                counterpart = with_weights[0] if with_weights else built[0]
                build_afresh = functools.partial(shapes.build_afresh, counterpart, seed)
                fitter.fit(layer, shapes.built[counterpart], build_afresh)
        fitter.require_consent()
        if outcome.shapes_before:
            suspects = old_numbers.suspects(outcome.shapes_before.specs, shapes.specs)
            outcome.notes += suspects.notes()
            if suspects.hiding:
                outcome.effect = "the weights stay, but the predictions may change"
                fitter.first_to_read_across = fitter.first_to_read_across or suspects.hiding[0]
        # `unchecked` lists the layers that could not be built, in order.
        if shapes.unchecked and not outcome.keeps_shapes and not self.saved.provenance.is_old:
            outcome.notes.append(
                f"Keras cannot build {shapes.unchecked[0].name!r} without its code, so it and the "
                "layers after it were not checked against the change. To check them, give its "
                "class in `custom_objects` (`--import`)."
            )
        return fitter

    def _add_optimizer(self, objects: Objects, notes: list[str]) -> tuple[str, ...] | None:
        """Add the optimizer to `objects`. Returns the weights that its slots are for.

        If the edit has changed what trains, any slots whose owners are not known are deleted from
        `objects`, and `notes` gets a note on that.
        """
        weights = {path: owned for path, owned in objects.items() if not owned.is_training_state}
        if self._what_trains(weights) != self._trained_before:
            for path, owned in list(objects.items()):
                # A slot is an array. A scalar, such as the step count, belongs to no weight.
                has_slots = any(weight.tensor.shape for weight in owned.weights.values())
                if owned.is_training_state and has_slots:
                    del objects[path]
                    notes.append(
                        "The optimizer's state is left out, because the file does not show which "
                        "slots belong to which weight."
                    )
        if self.model.optimizer is None:
            return None
        trained = owned_slots.trained_weights(self.model, weights)
        objects |= owned_slots.lay_out(self.model, weights, trained)
        return tuple(trained)

    def _follow_outputs(self, outcome: Outcome) -> None:
        """Make the compile settings follow the outputs, and note what training loses."""
        outputs = self._outputs_before
        if outcome.keeps_activations:
            # Mark the old activations as unknown, so that each loss keeps its `from_logits`.
            outputs = outputs._replace(activations=[None] * len(outputs.names))
        outcome.notes += compile_settings.follow_outputs(self.model, outputs, outcome.outputs_kept)
        for step in self._reading.attached.steps:
            is_about_the_optimizer = step.source == owned_slots.PATH
            if step.action == "leave out" and is_about_the_optimizer:
                outcome.notes.append(f"The {step.reason}.")

    def _step(self, call: str, outcome: Outcome, fitter: WeightFitter) -> Step:
        """The row that explains the edit. Of several kinds of loss, it has the last in `LOSSES`."""
        effect = _effect(outcome, fitter)
        losses = {outcome.loss, *(change.loss for change in fitter.changes)}
        shown_loss = next((loss for loss in reversed(LOSSES) if loss in losses), None)
        seeded = f" with the seed {self.seed}" if fitter.has_drawn else ""
        reason = " ".join([f"{call}{seeded}: {effect}.", *dict.fromkeys(outcome.notes)])
        method, _, _arguments = call.partition("(")
        return Step(method, None, None, reason, shown_loss)

    def finish(self, call: str, outcome: Outcome, allowed: set[str]) -> EditModel:
        """Mend the changed model's weights, losses and optimizer, and return it as an edit.

        What the user should know of that is added to `outcome.notes`.
        """
        fitter = self._fit_weights(outcome, allowed)
        self._follow_outputs(outcome)
        outcome.notes += spreading_training.notes_on_release(self.model, self.imposed_modes)
        objects = owners.place(self.model)
        trained = self._add_optimizer(objects, outcome.notes)
        step = self._step(call, outcome, fitter)
        config = write_config(self.model)
        compiled = config.pop("compile_config", None) or {}
        if not self.saved.provenance.is_old:  # Only the settings that have changed are recorded.
            compiled = {k: v for k, v in compiled.items() if v != self._compiled_before.get(k)}
        return EditModel(call, step, as_placed(objects), config, compiled, trained)


def _effect(outcome: Outcome, fitter: WeightFitter) -> str:
    """What the edit does to the predictions, given what had to be done to the weights."""
    changes, name = fitter.changes, fitter.first_to_read_across
    if not changes:
        # A larger image has no new channels, only more of the same pixels.
        has_new_channels = any(each.axis == -1 for each in outcome.grown_inputs.values())
        if has_new_channels and outcome.only_adds_channels and name:
            return f"{outcome.effect}, but {name!r} mixes the new entries with the old ones"
        return outcome.effect
    has_only_summed_colours = fitter.summed_count == len(changes)  # As from RGB to grey.
    if has_only_summed_colours and not outcome.loss:
        if name:
            return (
                f"{CHANGED}: the kernels are summed, but {name!r} reads across the channels first"
            )
        return "a grey image gives what the same image in three channels gave"
    if fitter.has_only_added_zeros:
        if name:
            return f"{CHANGED}: the kernels get zeros, but {name!r} reads the new entries first"
        return "the kernels get zeros for the new entries, so those add nothing to their results"
    shown, others = changes[:_MOST_CHANGES_SHOWN], changes[_MOST_CHANGES_SHOWN:]
    more = f"; and {len(others)} more" if others else ""
    are_all_new = all(change.loss == "initialize" for change in changes)
    afresh = ". All their values are new" if are_all_new else ""
    return f"{CHANGED}: {'; '.join(change.words for change in shown)}{more}{afresh}"


def _take_input_shapes(copies: dict[Component, Component]) -> bool:
    """Give each input layer the shape that its upgraded copy got. Returns whether one changed."""
    has_changed = False
    for layer, copied in copies.items():
        # The layer may still have Keras 2's name for the setting. Its copy has Keras 3's.
        key = "batch_input_shape" if "batch_input_shape" in layer.settings else "batch_shape"
        shape = copied.settings.get("batch_shape")
        if layer.class_name == "InputLayer" and shape and shape != layer.settings.get(key):
            layer.settings[key] = shape
            has_changed = True
    return has_changed


@collector.paused()
def edit_model(
    workspace: Workspace,
    call: str,
    change: Callable[[Editing], Outcome],
    allow: str | Iterable[str] = (),
) -> Step:
    """Make one edit and record it. `call` is how it prints. If it raises, nothing has changed."""
    if workspace.view.is_only_a_graph:  # It has no layers to edit before its repair.
        return edit_current_model(workspace, call, change, allow)
    allowed = allowed_losses(allow)
    with about_file(workspace.view.label):
        editing = Editing(workspace, call)
        outcome = change(editing)
        edit = editing.finish(call, outcome, allowed)
    workspace.session.record(edit)
    for note in dict.fromkeys(outcome.notes):
        warn(f"{workspace.view.label}: {note}")
    return edit.step


def needs_a_repair_first(view: Checkpoint, custom_objects: Mapping[str, Any]) -> bool:
    if view.is_only_a_graph or (view.config and view.provenance.is_old):
        return True
    # Keras saves a layer that two models share, but often cannot load that again.
    if view.architecture and may_share_between_models(view.architecture):
        return load_check.why_unloadable(view, custom_objects) is not None
    return False


def remark_on_a_repair(label: str, plan: Plan) -> str | None:
    """What the plan of a repair that came before an edit says. The user will not see that plan."""
    left_out = [step.reason for step in plan.steps if step.action == "leave out"]
    sentences = [f"{reason[:1].upper()}{reason[1:]}." for reason in left_out]
    # The advice to call `to_channels_last` is no loss, and that may be the very edit being made.
    sentences += [note for note in plan._remarks if "`to_channels_last`" not in note]
    return f"{label}: It was repaired first. {' '.join(sentences)}" if sentences else None


def repair_first(workspace: Workspace) -> str | None:
    """Repair the view, and return the remark on that, if there is one."""
    label = workspace.view.label
    return remark_on_a_repair(label, repair_view(workspace, given=None, allow=(), hints=None))


@contextlib.contextmanager
def as_the_current_keras_has_it(workspace: Workspace) -> Iterator[None]:
    """Repairs an old file or a graph first. If the block then fails, that is taken back."""
    view, session = workspace.view, workspace.session
    states_before, remark = len(session.states), None
    try:
        if needs_a_repair_first(view, workspace.custom_objects):
            remark = repair_first(workspace)
        yield
    except KerasFileError:
        while len(session.states) > states_before:
            session.undo()
        raise
    if remark:
        warn(remark)


def edit_current_model(
    workspace: Workspace,
    call: str,
    change: Callable[[Editing], Outcome],
    allow: str | Iterable[str] = (),
) -> Step:
    """As `edit_model`, for an edit that needs the layers as Keras 3 has them."""
    with as_the_current_keras_has_it(workspace):
        return edit_model(workspace, call, change, allow)
