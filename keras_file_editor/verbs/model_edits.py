"""From the arguments of each of the editor's model edits to the change that it makes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..edits.config_edits import UpdateSettings
from ..edits.graph_edits import BindInput, CutGraph
from ..edits.model import (
    binding,
    channels,
    dtype_policy,
    extract,
    folding,
    inline,
    input_shape,
    layers,
    pruning,
    sequential,
    settings,
)
from ..edits.model.outcome import Outcome
from ..edits.steps import Step
from ..model import layer_facts, owners
from ..model.config import read_config
from ..model.graph import TF_OP_LAYERS, Component
from ..model.live import live
from ..model.owned import OwnedWeight
from ..model.training_state import without_state
from ..runtime import built_ins
from ..runtime.build import custom_classes_of
from ..runtime.record import describe
from ..tensors import recipes
from ..versions.passes import spreading_training
from .edit_model import Editing, edit_current_model, edit_model
from .repair import allowed_losses, as_fill
from .workspace import Workspace

Allow = str | Iterable[str]


def _call(method: str, *arguments: Any, **keywords: Any) -> str:
    """The call as Python. A keyword that is None or empty is left out."""
    named = [f"{key}={value!r}" for key, value in keywords.items() if value]
    return f"{method}({', '.join([*map(repr, arguments), *named])})"


def _listed(words: Any, argument: str) -> list[str]:
    """One name, several or None as a list. `argument` is the parameter to name in an error."""
    listed = [words] if isinstance(words, str) else words or []
    if not isinstance(listed, list | tuple | set) or not all(isinstance(w, str) for w in listed):
        raise KerasFileError(
            f"Expected a name or a list of names as `{argument}`. Received: {words!r}"
        )
    return list(listed)


def set_input_shape(
    workspace: Workspace, shape: Any, name: str | None, allow: Allow, fill: float | None
) -> Step:
    """`shape` is that of the input `name`, or a dict with a shape for each of several inputs.

    If that changes weights, `allow` must permit it. A kernel's new entries get the value `fill`.
    """
    if isinstance(shape, Mapping) and shape:
        shapes = {key: input_shape.as_shape(sizes) for key, sizes in shape.items()}
        shown: object = {key: tuple(sizes) for key, sizes in shapes.items()}
    else:
        shapes = {name: input_shape.as_shape(shape)}
        shown = tuple(shapes[name])
    call = _call("set_input_shape", shown, input_name=name, allow=allow)
    if fill is not None:  # `_call` would leave out a `fill` of 0.
        call = f"{call.removesuffix(')')}, fill={as_fill(fill)})"

    def change(editing: Editing) -> Outcome:
        before = editing.shapes_if_known()  # To name any number that came from an old size.
        outcome = input_shape.set_input_shapes(
            editing.model, shapes, "resize" in allowed_losses(allow)
        )
        return replace(outcome, shapes_before=before, fill=as_fill(fill))

    if _has_op_layers_and_nested_models(workspace.view.architecture):
        # Upgrading an op layer builds the nested model before it, which still has its old input
        # shape and would fail. So an old file is repaired before the edit.
        return edit_current_model(workspace, call, change, allow)
    return edit_model(workspace, call, change, allow)


def _has_op_layers_and_nested_models(model: Component | None) -> bool:
    inside = [layer for layer in model.walk() if layer is not model] if model else []
    has_op_layers = any(layer.class_name in (*TF_OP_LAYERS, "Lambda") for layer in inside)
    return has_op_layers and any(layer.graph for layer in inside)


def _is_built_by_keras_hub(model: Component | None) -> bool:
    """Whether the config has no graph, only the settings from which KerasHub's code makes one."""
    if not model or model.graph is not None:
        return False
    return str(model.fields.get("module")).startswith(("keras_hub", "keras_nlp"))


def update_layer(workspace: Workspace, pattern: str, given: Any, remove: Any, allow: Allow) -> Step:
    removed = _listed(remove, "remove")
    if not isinstance(given or {}, Mapping) or not (given or removed):
        raise KerasFileError(
            "Expected `settings` as a dict, such as {'activation': None}, or `remove` as a list. "
            f"Received: {given!r}"
        )
    values = {str(key): built_ins.setting_entry(value) for key, value in (given or {}).items()}
    arguments = [pattern, values] if values else [pattern]
    call = _call("update_layer", *arguments, remove=removed, allow=allow)

    if _is_built_by_keras_hub(workspace.view.architecture):
        workspace.session.record(UpdateSettings(pattern, values, tuple(removed)))
        effect = "the weights stay as they are. `compare` says whether they still fit."
        return Step("update_layer", None, None, f"{call}: {effect}")

    def change(editing: Editing) -> Outcome:
        custom, dialect = editing.custom_objects, editing.dialect
        outcome = settings.update_layer(editing.model, pattern, values, removed, custom, dialect)
        # Keep `training=` from reaching later layers. For an old file, its repair does that.
        if "training" in values and not editing.saved.provenance.is_old:
            outcome.notes += spreading_training.contain(editing.model)
        return outcome

    return edit_model(workspace, call, change, allow)


def remove_layer(workspace: Workspace, pattern: str, allow: Allow) -> Step:
    call = _call("remove_layer", pattern, allow=allow)
    return edit_model(
        workspace, call, lambda e: layers.remove_layer(e.model, pattern, e.specs), allow
    )


def _with_its_weights(layer: Any, is_for_an_old_file: bool) -> Component:
    """A Keras layer as a component, with copies of its weights and vocabulary if it has any."""
    component = read_config(built_ins.layer_entry(layer))
    component.stop_sharing()
    if is_for_an_old_file:
        component.mark_as_written_for_keras_3()
    # A lookup layer can have a vocabulary before it is built.
    if not layer.built and not hasattr(layer, "get_vocabulary"):
        return component
    built = describe(layer, must_be_built=False)
    objects = owners.objects_of(without_state(built.root))
    for path, owned in objects.items():
        tensors = {key: weight.tensor for key, weight in owned.weights.items()}
        tensors |= live(built.root[path]).open_weights  # Those of a layer that loads any size.
        roles = {key: weight.role for key, weight in owned.weights.items()}
        weights = {
            key: OwnedWeight.new(recipes.Value(recipes.Snapshot(tensor)), roles.get(key))
            for key, tensor in tensors.items()
        }
        objects[path] = replace(owned, source=None, weights=weights)
    owners.attach(component, objects)
    return component


def insert_layer(workspace: Workspace, layer: Any, after: str, allow: Allow) -> Step:
    new = _with_its_weights(layer, workspace.view.provenance.is_old)
    workspace.custom_objects |= custom_classes_of(layer)
    rest_of_call = _call("insert_layer", after=after, allow=allow).removeprefix("insert_layer(")
    call = f"insert_layer({new.class_name}(...), {rest_of_call}"

    def change(editing: Editing) -> Outcome:
        outcome = layers.insert_layer(editing.model, new, after)
        # Keep an earlier layer's `training=` from reaching it. For an old file, its repair does.
        if layer_facts.acts_in_training(new) and not editing.saved.provenance.is_old:
            outcome.notes += spreading_training.contain(editing.model)
        return outcome

    return edit_model(workspace, call, change, allow)


def extract_part(workspace: Workspace, outputs: Any, inputs: Any) -> Step:
    ends, starts = _listed(outputs, "outputs"), _listed(inputs, "inputs")
    if not ends and not starts:
        raise KerasFileError("Name the layers to cut at, as `outputs`, as `inputs` or as both.")
    call = _call("extract", outputs=outputs, inputs=inputs)

    if workspace.view.has_a_graph_to_cut:
        workspace.session.record(CutGraph(tuple(ends), tuple(starts)))
        return Step(
            "extract", None, None, f"{call}: the graph is cut, and `repair` rebuilds that part."
        )

    def change(editing: Editing) -> Outcome:
        return extract.extract(
            editing.model, ends, starts, editing.specs, editing.dialect, editing.spells_masks_out
        )

    return edit_model(workspace, call, change)


def bind_input(workspace: Workspace, name: str, value: Any) -> Step:
    plain = np.asarray(value).tolist()
    call = _call("bind_input", name, plain)
    if workspace.view.has_a_graph_to_cut:
        workspace.session.record(BindInput(name, plain))
        return Step(
            "bind_input", None, None, f"{call}: `repair` rebuilds the graph with that constant."
        )
    return edit_current_model(workspace, call, lambda e: binding.bind_input(e.model, name, plain))


def inline_models(workspace: Workspace) -> Step:
    def change(editing: Editing) -> Outcome:
        return inline.inline_models(editing.model, editing.dialect, editing.spells_masks_out)

    return edit_model(workspace, _call("inline_models"), change)


def _nested_channels_first(model: Component) -> list[Component]:
    """The layers with channels first that lie inside a nested model or a wrapper."""
    inner = (part for layer in model.layers for part in layer.walk() if part is not layer)
    return [part for part in inner if channels.has_channels_first(part)]


def to_channels_last(workspace: Workspace) -> Step:
    def change(editing: Editing) -> Outcome:
        model = editing.model
        assert model.graph
        was_sequential, notes = model.graph.is_sequential, []
        if _nested_channels_first(model) and any(map(inline.can_be_inlined, model.layers)):
            notes = inline.inline_models(model, editing.dialect, editing.spells_masks_out).notes
        if hidden := _nested_channels_first(model):
            raise KerasFileError(f"{hidden[0].name!r} lies inside a wrapper, which we cannot turn.")
        sequential.as_functional(model)
        outcome = channels.to_channels_last(model, editing.specs())
        if was_sequential:
            sequential.as_sequential_if_possible(model)
        return replace(outcome, notes=notes + outcome.notes)

    return edit_current_model(workspace, _call("to_channels_last"), change)


def set_dtype_policy(workspace: Workspace, policy: Any, pattern: str | None) -> Step:
    name = getattr(policy, "name", policy)  # It is a `DTypePolicy`, or the name of one.
    call = _call("set_dtype_policy", name, pattern=pattern)
    return edit_model(
        workspace, call, lambda e: dtype_policy.set_dtype_policy(e.model, name, pattern)
    )


def merge_lora(workspace: Workspace) -> Step:
    return edit_model(workspace, _call("merge_lora"), lambda e: settings.merge_lora(e.model))


def delete_channels(workspace: Workspace, layer: str, given: Any) -> Step:
    # `np.ravel({0, 3})` gives one element, the set itself. So a set or a generator is listed first.
    needs_a_list = np.ndim(given) == 0 and isinstance(given, Iterable)
    listed = np.ravel(list(given) if needs_a_list else given)
    are_integers = listed.dtype.kind in "iu"  # Signed or unsigned.
    if not are_integers or not listed.size:
        raise KerasFileError(
            f"Expected the channels as whole numbers, such as [0, 3]. Received: {given!r}"
        )
    numbers = listed.tolist()
    call = _call("delete_channels", layer, numbers)
    return edit_current_model(
        workspace, call, lambda e: pruning.delete_channels(e.model, layer, numbers, e.specs)
    )


def prune(workspace: Workspace, fraction: Any, pattern: str | None) -> Step:
    if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
        raise KerasFileError(
            f"Expected a share between 0 and 1, such as 0.3. Received: {fraction!r}"
        )
    call = _call("prune", float(fraction), pattern=pattern)
    return edit_current_model(
        workspace, call, lambda e: pruning.prune(e.model, float(fraction), pattern, e.specs)
    )


def fold_batch_norm(workspace: Workspace, pattern: str | None) -> Step:
    def change(editing: Editing) -> Outcome:
        before = pruning.parameters_in(editing.model)
        outcome = folding.fold_batch_norm(
            editing.model, pattern, editing.specs(), editing.imposed_modes
        )
        outcome.effect += (
            f". {pruning.parameters_in(editing.model):,} of {before:,} parameters are left"
        )
        return outcome

    return edit_current_model(workspace, _call("fold_batch_norm", pattern=pattern), change)
