"""From a model's config to its `Dataflow`, call by call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..model import layer_facts, mask_rules
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Checkpoint
from ..model.graph import Call, Component, Graph, Value, find_all, name_in_graph
from ..model.live import ClassSignature, live
from ..model.provenance import Reader, parse_version
from ..runtime import built_ins
from . import automatic_masks, op_kinds
from .automatic_masks import Formula
from .call_arguments import CallArguments, read_arguments
from .dataflow import Dataflow, Op, Port
from .inference_settings import CallContext, compute_dtype, inference_settings, kind_of
from .layer_paths import shared_layers_inside, stored_paths
from .op_list import OpList
from .vocabularies import vocabulary_of

Outputs = Callable[[int], Port]  # Gives the outputs of one call by their number.


class _NoDataflowError(Exception):
    """The config's wiring leads nowhere, or in a circle."""


class _Enclosing(NamedTuple):
    """What the layers around a call mean for it.

    Attributes:
        is_training: Whether one of them is called with `training=True`.
        step_axes: How many of them are TimeDistributed, each of which hides one axis.
        wrapper: The TimeDistributed directly around it, which the call is then known by.
    """

    is_training: bool = False
    step_axes: int = 0
    wrapper: Component | None = None


def _keys(ends: Any) -> list[str] | None:
    is_flat = isinstance(ends, dict) and all(isinstance(end, Value) for end in ends.values())
    return sorted(ends) if is_flat else None


def _plain_call(inputs: list[Port]) -> CallArguments:
    return CallArguments(inputs, {}, {"mask": [port.mask for port in inputs]}, {})


class DataflowBuilder:
    """Makes the dataflow of a checkpoint's model, and of the models that its layers hold."""

    def __init__(
        self, checkpoint: Checkpoint, model: Component, custom_classes: Mapping[str, ClassSignature]
    ) -> None:
        self._root, self._paths = checkpoint.root, stored_paths(checkpoint, model)
        self._custom_classes = custom_classes
        self._rules = mask_rules.Rules.of(Reader(parse_version(built_ins.version()) or (3,)))
        self._ops = OpList()
        self._results: dict[str, list[Port]] = {}

    def build(self, model: Component, is_training: bool = False) -> Dataflow | None:
        """None where the config holds no graph, as for a subclassed model, or a broken one."""
        if (graph := model.graph) is None:
            return None
        self._ops, self._results = OpList(), {}
        inputs = [self._ops.add_input(value.layer) for value in graph.input_values]
        try:
            outputs = self._follow_model(model, inputs, _Enclosing(is_training))
            outputs = [self._ops.with_transposition_made(port, None) for port in outputs]
        except (_NoDataflowError, IndexError, KeyError, TypeError):
            return None  # A user who edits a config can put anything in it.
        for value, port in zip(graph.output_values, outputs):
            name = value.layer.name
            if (
                name
                and not value.layer.is_operation
                and not is_automatic(name, value.layer.class_name)
            ):
                port.op.output_names.append(name)
        return Dataflow(
            self._ops.leading_to([*inputs, *outputs]),
            [port.op for port in inputs],
            outputs,
            _keys(graph.inputs),
            _keys(graph.outputs),
            {path: ports[0] for path, ports in self._results.items() if len(ports) == 1},
            self.settings_of_model(model, is_training),
        )

    def settings_of_model(self, model: Component, is_training: bool = False) -> dict[str, Any]:
        """What a model of the user's own class saves beside its graph, or in place of one."""
        if model.is_built_in and model.graph:
            return {}
        return inference_settings(model, CallContext(is_training, self._custom_classes))

    def _follow_model(self, model: Component, inputs: list[Port], place: _Enclosing) -> list[Port]:
        """Add the ops of a model that is called on `inputs`. Returns its outputs."""
        graph = model.graph
        assert graph
        if graph.is_sequential:  # Unlike a Functional model, it casts as any layer does.
            inputs = [self._ops.autocast(port, compute_dtype(model), model.name) for port in inputs]
        return self._follow_graph(graph, inputs, place._replace(wrapper=None))

    def _follow_graph(self, graph: Graph, inputs: list[Port], place: _Enclosing) -> list[Port]:
        """Add the ops of each call in the graph, from the inputs on.

        Returns the graph's outputs.
        """
        given = dict(zip(graph.input_values, inputs))
        made: dict[Call | None, Outputs] = {}

        def port(value: Value) -> Port:
            found = given.get(value) or made[value.producer](value.output_number)
            shape = (value.described or {}).get("shape")
            return found._replace(rank=len(shape), shape=tuple(shape)) if shape else found

        for layer, number in graph.calls_in_order():
            call = layer.calls[number]
            training = call.kwargs.get("training")
            here = place._replace(is_training=training) if isinstance(training, bool) else place
            context = CallContext(here.is_training, self._custom_classes)
            arguments = read_arguments(layer, call, port, context, self._ops.spelled_out_masks)
            made[call] = self._follow_call(layer, arguments, here)
        return [port(value) for value in graph.output_values]

    def _follow_call(
        self, layer: Component, arguments: CallArguments, place: _Enclosing
    ) -> Outputs:
        """Add the ops of one call. A nested model, a TimeDistributed and a Pipeline are opened."""
        if not arguments.tensors:
            raise _NoDataflowError
        if layer.graph and len(layer.graph.input_values) == len(arguments.tensors):
            return self._follow_nested_model(layer, arguments, place).__getitem__
        if layer.is_built_in and layer.class_name == "TimeDistributed":
            result = self._follow_time_distributed(layer, arguments, place)
        elif layer.is_built_in and layer.class_name == "Pipeline":
            result = arguments.tensors[0]
            for member in find_all(Component, layer.settings.get("layers")):
                result = self._follow_call(member, _plain_call([result]), place)(0)
        else:
            result = self._follow_layer(layer, arguments, place)
        if not place.step_axes and (path := self._paths.get(layer)):
            # `verify` compares each layer's output with that of its counterpart.
            self._results.setdefault(path, []).append(result)
        return lambda number: result._replace(output=result.output + number)

    def _follow_nested_model(
        self, model: Component, arguments: CallArguments, place: _Enclosing
    ) -> list[Port]:
        """Add a nested model's ops in line.

        If its class or its call has settings, one more op carries those.
        """
        assert model.graph
        passed = arguments.passed_masks.get("mask", [None] * len(arguments.tensors))
        inputs = [
            self._ops.converted(port, value.layer.settings.get("dtype"), model.name)._replace(
                mask=mask or port.mask
            )
            for port, value, mask in zip(arguments.tensors, model.graph.input_values, passed)
        ]
        own = self.settings_of_model(model, place.is_training)
        own |= {k: v for k, v in arguments.settings.items() if not k.startswith("argument")}
        own = {key: own[key] for key in own.keys() - {"dtype", "autocast", "training", "trainable"}}
        outputs = self._follow_model(model, inputs, place)
        if any(value is not None for value in own.values()):
            last = self._ops.apply(Op(kind_of(model), own, outputs, model.name))
            return [last._replace(output=number) for number in range(len(outputs))]
        return outputs

    def _follow_time_distributed(
        self, wrapper: Component, arguments: CallArguments, place: _Enclosing
    ) -> Port:
        """Follow its layer on one step: a tensor like the wrapper's input, without axis 1."""
        whole = self._ops.with_transposition_made(arguments.tensors[0], wrapper.name)
        whole = self._ops.autocast(whole, compute_dtype(wrapper), wrapper.name)
        (mask,) = arguments.masks["mask"]
        step = whole._replace(
            rank=whole.rank and whole.rank - 1,
            shape=whole.shape and (whole.shape[0], *whole.shape[2:]),
            mask=mask,
        )
        inside = _Enclosing(place.is_training, place.step_axes + 1, place.wrapper or wrapper)
        result = self._follow_call(wrapper.settings["layer"], _plain_call([step]), inside)(0)
        return self._ops.with_transposition_made(result, wrapper.name)._replace(
            rank=result.rank and result.rank + 1,
            shape=None,
            mask=self._rules.passed_on("TimeDistributed", wrapper, mask),  # type: ignore[arg-type]
        )

    def _follow_layer(self, layer: Component, arguments: CallArguments, place: _Enclosing) -> Port:
        """Add the ops of a layer or an operation that is not opened."""
        context = CallContext(place.is_training, self._custom_classes)
        kind, settings = op_kinds.usual_form(kind_of(layer), inference_settings(layer, context))
        if layer.is_operation and layer.class_name == "Identity":
            kind = "IdentityMatrix"
        known_as, facts = place.wrapper or layer, layer_facts.of(kind)
        name, path = name_in_graph(known_as), self._paths.get(known_as)
        if place.wrapper and shared_layers_inside(place.wrapper, self._paths):
            path = self._paths.get(layer)  # It is the same layer as one outside the wrapper.
        elif shared := shared_layers_inside(layer, self._paths):
            settings["the shared layer that it holds"] = shared
        node = self._root.get(path) if path else None

        inputs = list(arguments.tensors)
        if node and not place.step_axes and not inputs[0].shape and live(node).input_shape:
            shape = live(node).input_shape or ()
            inputs[0] = inputs[0]._replace(rank=len(shape), shape=shape)
        if facts.is_lookup:
            settings["vocabulary"] = vocabulary_of(settings, node)
        settings |= arguments.settings
        for key, masks in self._masks_read(layer, kind, settings, arguments, context).items():
            settings[key] = ", ".join(str(mask or "none") for mask in masks)
            inputs += [Port(*source) for mask in masks if mask for source in mask.given_tensors()]
            if mask_rules.zeroes_unrolled_steps(layer):  # Each backend has its own way with these.
                settings["unroll"] = True

        if [port.dtype for port in inputs] == ["float32"]:
            kind, settings = op_kinds.as_rescaling(kind, settings) or (kind, settings)
        ends_with = settings["layer"] if kind == "SpectralNormalization" else settings
        is_last = layer_facts.of(ends_with.get("class", kind)).ends_with_activation
        activation = ends_with.pop("activation", None) if is_last else None
        has_weights = bool(node and (node.holds_data() or facts.is_lookup))
        op = Op(kind, settings, inputs, name, path, has_weights, layer=layer)
        if layer.is_operation:
            result = self._ops.apply_operation(op, place.step_axes)
        else:
            result = self._ops.apply_layer(op, place.step_axes)
        if activation:
            kind, settings = op_kinds.activation_form(activation)
            settings |= {"dtype": ends_with["dtype"]} if "dtype" in ends_with else {}
            part = Op(kind, settings, [result], name, path, is_substep=True)
            result = self._ops.apply_layer(part, place.step_axes)
        return result._replace(mask=self._output_mask(layer, op, arguments, context))

    def _masks_read(
        self,
        layer: Component,
        kind: str,
        settings: Mapping[str, Any],
        arguments: CallArguments,
        context: CallContext,
    ) -> dict[str, list[Formula | None]]:
        """Those of a call's masks that its outputs may depend on."""
        masks = {key: found for key, found in arguments.masks.items() if any(found)}
        if not masks or layer.is_operation:
            return {}
        parameters = context.signature(layer).call_parameters
        if layer.is_built_in:
            facts = layer_facts.of(layer.class_name)
            if not facts.reads_mask and not (
                kind == "BatchNormalization" and "training" in settings
            ):
                return {}
            if facts.is_merge:
                # A merge layer has no `mask` argument. It reads the masks of its input tensors.
                return masks
        if not parameters:  # Nothing is known of the class.
            return masks
        return {
            key: masks[key] for key in masks if key in parameters or key in arguments.passed_masks
        }

    def _output_mask(
        self, layer: Component, op: Op, arguments: CallArguments, context: CallContext
    ) -> Formula | None:
        """The formula of the mask that Keras attaches to the layer's output, if it attaches one."""
        if layer.is_operation:
            return None
        first, masks = arguments.tensors[0], [port.mask for port in arguments.tensors]
        mask = first.mask
        if self._rules.passes_given and "mask" in arguments.passed_masks:
            mask = arguments.passed_masks["mask"][0]
        if not layer.is_built_in or (layer.class_name == "Lambda" and "mask" in layer.settings):
            passes = context.signature(layer).passes_mask
            if layer.is_built_in and layer.settings["mask"] is None:
                passes = False
            if passes is None:
                return Formula("own", op)
            return mask if passes else None
        if op.settings.get("mask_zero"):
            return automatic_masks.of_embedding(first)
        if layer.class_name == "Masking":
            return automatic_masks.of_masking(first, op.settings.get("mask_value", 0))
        if layer.class_name == "Concatenate" and op.settings.get("axis") != -1:
            return automatic_masks.one_after_the_other(masks)
        if layer_facts.of(layer.class_name).is_merge:
            return automatic_masks.joined("any", masks)
        return self._rules.passed_on(layer.class_name, layer, mask)  # type: ignore[return-value]
