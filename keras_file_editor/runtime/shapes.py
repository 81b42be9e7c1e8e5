"""Keeping a config's shapes true after a change, by calling each layer on symbolic tensors.

Going layer by layer needs no code for a custom layer whose input has not changed, and it says
which layer a new shape fails at.
"""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import KerasFileError
from ..model import layer_facts
from ..model.config import write_config, write_nested
from ..model.dialects import keras3
from ..model.entries import entries
from ..model.graph import Call, Component, Graph, Value, map_nested
from .computed_indices import ComputedIndices
from .screening import UnbuildableError
from .symbolic import Called, Caller
from .trial_run import why_augmentation_fails, why_layer_fails

Shape = list[int | None]


class Spec(NamedTuple):
    """What is known of one tensor. Without a shape, `has_changed` says whether an edit
    reached it.
    """

    shape: Shape | None
    dtype: str = "float32"
    has_changed: bool = False


def recorded_inputs(model: Component) -> dict[Call, list[Shape | None]]:
    """For each call, the shapes of its inputs as far as the config records them."""
    found = {}
    for layer in model.walk():
        built_for = (layer.fields.get("build_config") or {}).get("input_shape")
        for call in layer.calls:
            shapes = [(value.described or {}).get("shape") or None for value in call.inputs]
            found[call] = [built_for] if shapes == [None] else shapes
    return found


def _require_a_value_for_each_channel(
    layer: Component, called: Called, shape: Shape | None
) -> None:
    """Keras builds a Rescaling with a list of any length, and only a call would fail."""
    if layer.class_name != "Rescaling" or not layer.is_built_in or not shape or not shape[-1]:
        return
    for key in "scale", "offset":
        sizes = np.shape(getattr(called.layer, key))
        if sizes and sizes[-1] not in (1, shape[-1]):
            raise KerasFileError(
                f"{layer.name!r} has {sizes[-1]} values as its `{key}`, and gets {shape[-1]} "
                "channels. Give it one number with `update_layer` until the input has its new "
                "shape."
            )


def _require_augmentation_to_run(
    layer: Component, called: Called, old: Shape | None, new: Shape | None
) -> None:
    """Such a layer does nothing in a prediction, so only `fit` would show that it needs colours."""
    augments = layer_facts.of(layer.class_name).outside_training == "casts its input"
    if not (augments and layer.is_built_in and new):
        return
    axis = 1 if layer.settings.get("data_format") == "channels_first" else -1
    if new[axis] == 3 or (old and old[axis] == new[axis]):
        return
    if reason := why_augmentation_fails(called.layer, new):
        raise KerasFileError(
            f"{layer.name!r} could not augment images with {new[axis]} channels in training: "
            f"{reason}. Take it out with `remove_layer` first."
        )


def _fixed_size_in_the_way(layer: Component, old: Any, new: Any, output: Any) -> str | None:
    """Keras would build these layers for the new shape, and then fail or mix the samples up."""
    if not (old and new and output) or old[1:] == new[1:] or None in old[1:]:
        return None
    if layer.class_name == "Take" and isinstance(axis := layer.settings.get("axis"), int):
        is_fixed = len(layer.calls[0].inputs) == 1 and old[axis] != new[axis]
        return "picks fixed positions" if is_fixed else None
    if layer.class_name != "Reshape" or None in output[1:]:
        return None
    kept_samples_apart = math.prod(old[1:]) == math.prod(output[1:])
    return f"has the fixed sizes {tuple(output[1:])}" if kept_samples_apart else None


class Shapes:
    """Follows a model from its inputs on, and writes the shapes that it finds into it.

    Args:
        before: `recorded_inputs` from before the change.
        changed: The layers that are new, or that have other settings.
        frees_axes: Whether a nested model's fixed size gives way to a free one.
        checks: Whether to follow computed indices too, and to try the layers that may now fail.

    Attributes:
        specs: Each tensor.
        built: Keras's own layer for each that could be built. Equal layers share one.
        unchecked: The layers that the change reaches, but that Keras cannot build here.
    """

    def __init__(
        self,
        custom_objects: Mapping[str, Any],
        before: Mapping[Call, list[Shape | None]],
        changed: Collection[Component] = (),
        *,
        frees_axes: bool = False,
        checks: bool = False,
    ) -> None:
        self._caller, self._before, self._changed = Caller(custom_objects), before, changed
        self._frees_axes, self._checks = frees_axes, checks
        self._operations: dict[Component, Any] = {}
        self._tried: set[tuple[Any, ...]] = set()
        self._entered: set[Component] = set()
        self._calls: dict[Component, tuple[Any, Any]] = {}
        self.specs: dict[Value, Spec] = {}
        self.built: dict[Component, Any] = {}
        self.unchecked: list[Component] = []

    def refresh(self, model: Component) -> Shapes:
        """Raises if a layer that the change reaches cannot take its input."""
        assert model.graph
        built_for = (model.fields.get("build_config") or {}).get("input_shape")
        inputs = [self._declared(value, Spec(built_for)) for value in model.graph.input_values]
        self._follow(model, inputs, writes=True)
        return self

    def build_afresh(self, layer: Component, seed: int) -> Any:
        """Keras's layer once more, with initial values that are drawn from the seed."""
        return self._caller.call_afresh(*self._calls[layer], seed).layer

    @staticmethod
    def _declared(value: Value, otherwise: Spec) -> Spec:
        settings = value.layer.settings
        if not isinstance(shape := settings.get("batch_shape"), list):
            return otherwise
        dtype = settings.get("dtype")
        return Spec(shape, dtype if isinstance(dtype, str) else "float32")

    def _follow(self, model: Component, inputs: list[Spec], *, writes: bool) -> list[Spec]:
        graph = model.graph
        assert graph
        specs = dict(zip(graph.input_values, inputs))
        recorded, indices = _recorded_outputs(graph, self._before), ComputedIndices()
        for layer, number in graph.calls_in_order():
            call = layer.calls[number]
            given = [specs.get(value, Spec(None)) for value in call.inputs]
            outputs = self._call(layer, call, given, writes)
            if self._checks and outputs is not None:
                shapes = [spec.shape for spec in given]
                indices.require_in_range(layer, call, shapes)
                indices.follow(layer, number, self._operations.get(layer), shapes)
            if outputs is None:
                has_changed = self._is_reached(layer, call, given)
                for value, spec in recorded.get((layer, number), {}).items():
                    specs[value] = Spec(None, has_changed=True) if has_changed else spec
            else:
                specs |= {Value(layer, number, place): spec for place, spec in enumerate(outputs)}
        if writes:
            self.specs |= specs
            graph.replace_values(lambda value: _described(value, specs.get(value)))
            if graph.is_sequential and inputs[0].shape:
                model.fields["build_config"] = {"input_shape": inputs[0].shape}
        return [specs.get(value, Spec(None)) for value in graph.output_values]

    def _is_reached(self, layer: Component, call: Call, given: list[Spec]) -> bool:
        """Whether the change may have given the layer other settings or other inputs."""
        if any(part in self._changed for part in layer.walk()):
            return True
        before = self._before.get(call, [])
        shapes = ((spec.shape, old) for spec, old in zip(given, before))
        has_other_shape = any(new and old and new[1:] != old[1:] for new, old in shapes)
        return has_other_shape or any(spec.has_changed for spec in given)

    def _call(
        self, layer: Component, call: Call, given: list[Spec], writes: bool
    ) -> list[Spec] | None:
        """The outputs of one call. None if they cannot be worked out."""
        if layer.graph:
            return self._call_model(layer, given[: len(layer.graph.input_values)], writes)
        if layer.innermost.graph and (shape := given[0].shape):
            step = given[0]._replace(shape=[shape[0], *shape[2:]])
            outputs = self._call(layer.settings["layer"], Call([]), [step], writes) or [Spec(None)]
            layer.fields.pop("build_config", None)
            inner = outputs[0].shape
            return [outputs[0]._replace(shape=inner and [*shape[:2], *inner[1:]])]
        is_reached = self._is_reached(layer, call, given)
        called = None
        if all(spec.shape is not None for spec in given):
            called = self._build(layer, call, given, is_reached)
        if writes and (called or is_reached):
            for part in layer.walk():  # A wrapper builds what is inside it.
                part.fields.pop("build_config", None)
        if called is None:
            if is_reached and layer not in self.unchecked:
                self.unchecked.append(layer)
            return None
        if layer.is_operation:
            self._operations[layer] = called.layer
        elif self._checks:
            self._try(layer, called, given)
        if writes and not layer.is_operation:
            self.built.setdefault(layer, called.layer)
            if built_for := called.layer.get_build_config():
                layer.fields["build_config"] = json.loads(json.dumps(built_for))
        outputs = [Spec(list(tensor.shape), tensor.dtype) for tensor in called.outputs]
        old = (self._before.get(call) or [None])[0]
        if given and self._checks:
            _require_augmentation_to_run(layer, called, old, given[0].shape)
            _require_a_value_for_each_channel(layer, called, given[0].shape)
        if given and (why := _fixed_size_in_the_way(layer, old, given[0].shape, outputs[0].shape)):
            raise KerasFileError(
                f"{layer.fields.get('name', layer.name)!r} {why}, so it cannot take the shape "
                f"{tuple(given[0].shape or ())}. Change its settings with `update_layer` first."
            )
        return outputs

    def _try(self, layer: Component, called: Called, given: list[Spec]) -> None:
        """A layer may build, and then fail on its dtype or on that of its input."""
        dtypes = [spec.dtype for spec in given]
        has_unusual_input = any("float" not in dtype for dtype in dtypes[:1])
        has_unusual_input &= not layer_facts.of(layer.class_name).takes_ids
        kind = (layer.class_name, str(called.layer.dtype_policy.name), *dtypes)
        if (layer in self._changed or has_unusual_input) and kind not in self._tried:
            self._tried.add(kind)
            if reason := why_layer_fails(called):
                raise KerasFileError(
                    f"Keras cannot run {layer.name!r} on its {', '.join(dtypes)} input: {reason}"
                )

    def _build(
        self, layer: Component, call: Call, given: list[Spec], is_reached: bool
    ) -> Called | None:
        specs = dict(zip(call.inputs, given))

        def described(item: Any) -> Any:
            return _described(item, specs[item]) if isinstance(item, Value) else item

        node = keras3.write_call(layer, Call(*map_nested(described, [call.args, call.kwargs])))
        entry, node = write_config(layer), write_nested(node)
        for part in entries(entry):
            part.pop("build_config", None)
        self._calls.setdefault(layer, (entry, node))
        try:
            return self._caller.call(entry, node)
        except UnbuildableError as error:
            is_known = bool(self._before.get(call)) and all(self._before[call])
            if error.cause != "config" or (is_known and not is_reached):
                # The edit is not at fault: either the layer needs the user's code, or it already
                # failed in this way before the edit.
                return None
            shapes = ", ".join(str(tuple(spec.shape or ())) for spec in given)
            advice = ""
            if layer.class_name == "Reshape":
                advice = (
                    " A -1 for the size that changes, set with `update_layer`, suits both inputs."
                )
            raise UnbuildableError(f"{error.reason} (Its input is {shapes}.){advice}") from None

    def _call_model(self, model: Component, given: list[Spec], writes: bool) -> list[Spec]:
        assert model.graph
        sources = model.graph.input_values
        if writes:
            for value, spec in zip(sources, given):
                self._adapt_input(value.layer, spec.shape)
        declared = [self._declared(value, spec) for value, spec in zip(sources, given)]
        actual = [spec._replace(dtype=own.dtype) for spec, own in zip(given, declared)]
        if not writes:
            return self._follow(model, actual, writes=False)
        outputs = self._follow(model, declared, writes=True)
        # Keras builds a nested model for the shapes that it declares, and then calls it on others.
        return outputs if actual == declared else self._follow(model, actual, writes=False)

    def _adapt_input(self, source: Component, shape: Shape | None) -> None:
        """Let a nested model's input take `shape`. Where two calls disagree, the axis is freed."""
        declared = source.settings.get("batch_shape")
        if shape is None or not isinstance(declared, list):
            return
        adapted = list(shape)
        for axis, (old, new) in enumerate(
            zip(declared, shape) if len(shape) == len(declared) else ()
        ):
            if old is None or (new is None and not self._frees_axes):
                adapted[axis] = old
            elif old != new and source in self._entered:
                adapted[axis] = None
        source.settings["batch_shape"] = adapted
        self._entered.add(source)


def _described(value: Value, spec: Spec | None) -> Value:
    if spec is None or spec.shape is None:
        return replace(value, described=None) if spec and spec.has_changed else value
    return replace(value, described={"shape": spec.shape, "dtype": spec.dtype})


def _recorded_outputs(
    graph: Graph, before: Mapping[Call, list[Shape | None]]
) -> dict[tuple[Component, int], dict[Value, Spec]]:
    """For each call, what the config says of those of its outputs that are used."""
    found: dict[tuple[Component, int], dict[Value, Spec]] = {}
    for call in (call for layer in graph.layers for call in layer.calls):
        # A Sequential records only what each layer was built for.
        built_for = (before.get(call) or [None])[0] if graph.is_sequential else None
        for value in call.inputs:
            described = value.described or {}
            spec = Spec(described.get("shape") or built_for, described.get("dtype") or "float32")
            found.setdefault((value.layer, value.call_number), {})[value] = spec
    for value in graph.output_values:
        found.setdefault((value.layer, value.call_number), {}).setdefault(value, Spec(None))
    return found
