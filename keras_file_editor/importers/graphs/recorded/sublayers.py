"""Getting back the built-in layers inside custom code, from the configs that Keras recorded.

A config says what a layer is, but not what it was called with. So the tensors that enter its region
are tried in each way that its class could take them, and the way that gives the region's own values
is the true one. A region that no way explains is left to be rebuilt from its operations.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....model import layer_facts, owners
from ....model.checkpoint import Checkpoint
from ....model.config import read_config, write_config
from ....model.graph import TF_OP_LAYERS, Component, find_all, map_nested
from ....model.trace import FIXED_DRAWS, Port, Trace, TracedLayer, TracedOp
from ....runtime import built_ins, trial_layer
from ....runtime.screening import supplied_objects, unknown_names
from ....versions import migrate, pass_order, tf_checkpoint_layout
from ....versions.interface import Migration
from ....versions.legacy_layout import LayerTree
from ..closeness import is_close
from ..samples import Samples
from .regions import Region, unconnected_parts
from .replacement import Replacement
from .training_layers import is_in_training, switched_off

_LAST_KERAS_2 = (2, 15)  # It is assumed for a file that does not name its version.
_MOST_WAYS = 100
_TAKE_A_LIST = ("Dot", "Attention", "AdditiveAttention", "HashedCrossing")
_ATTENTION_MASKS = ("query_mask", "value_mask", "key_mask", "attention_mask")
_NEVER_KEPT = (*TF_OP_LAYERS, *layer_facts.MODELS, "Lambda", "InputLayer")


class Way(NamedTuple):
    """One way in which a layer may have been called."""

    args: list[Any]
    kwargs: dict[str, Any]


def _model_around(traced: TracedLayer, given: Port) -> Component:
    """A Keras 2 model that only calls this layer, on an input like `given`."""
    source = {"name": "x", "batch_input_shape": list(given.shape or ()), "dtype": given.dtype}
    # Keras 2 refers to a tensor as [layer, call number, output number], with keywords in a call.
    layers = [
        {"class_name": "InputLayer", "name": "x", "config": source, "inbound_nodes": []},
        {**traced.entry, "name": "it", "inbound_nodes": [[["x", 0, 0, {}]]]},
    ]
    wiring = {"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["it", 0, 0]]}
    entry = {"class_name": "Functional", "config": {"name": "model", **wiring}}
    return read_config(migrate.with_plain_lists(entry))


def upgraded_layer(
    saved: Checkpoint, traced: TracedLayer, given: Port, custom: Mapping[str, Any]
) -> Component | None:
    """The layer for the installed Keras, with its weights. None if the passes cannot make one."""
    class_name = traced.entry["class_name"]
    if class_name in _NEVER_KEPT or given.shape is None or not traced.entry["config"]:
        return None
    model = _model_around(traced, given)  # The passes work on whole models.
    _input_layer, layer = model.layers
    writer = saved.provenance
    migration = Migration(model, replace(writer, version=writer.version or _LAST_KERAS_2), custom)
    try:
        migrate.run(pass_order.BEFORE_ATTACHING, migration)
        tree = LayerTree(saved, None)
        tf_checkpoint_layout.unfold(saved, tree, layer, start=traced.number)
        owners.attach(layer, tree.objects)
        migrate.run(pass_order.PASSES, migration)
    except KerasFileError:
        return None
    if migration.has_refused:
        return None
    after_the_input = model.layers[1:]
    if after_the_input != [layer]:
        # The upgrade has changed the small model's list of layers, so all of it replaces the layer.
        layer.rename(traced.name.replace("/", "_"))
        layer.fields["name"] = layer.name
        layer = model
    layer.rename(traced.name.replace("/", "_"))
    layer.calls = []
    layer.stop_sharing()
    return None if unknown_names(write_config(layer), custom) else layer


def _sources_of(ops: list[TracedOp], region: Region) -> list[Port]:
    """The tensors from outside the region that these of its operations depend on."""
    inside = set(region.ops)
    reached = inputs_first(ops, lambda op: [port.op for port in op.inputs if port.op in inside])
    used = {port for op in reached for port in op.inputs}
    # A "resource" is the handle of a variable or a table, and no argument of the layer.
    ports = [port for port in region.sources if port in used and port.dtype != "resource"]
    # A constant without a scope was captured, as a Normalization's mean is. It is no argument
    # either, unless there is no other.
    return [port for port in ports if port.op.scope or not port.op.constant] or ports


def _attention_ways(region: Region, sources: list[Port]) -> Iterator[Way]:
    """Yields the ways in which an attention layer can take these tensors.

    The projections' own scopes show the query, the key and the value. The other tensors are masks,
    and are tried under each keyword.
    """
    depth, projected = len(region.scope), []
    for name in "query", "value", "key":
        # Those in the scope right below the layer's, such as `model/attention/query`.
        ops = [op for op in region.ops if op.scope[depth : depth + 1] == (name,)]
        inputs = _sources_of(ops, region)
        if len(inputs) != 1:
            return
        projected += inputs
    query, value, key = projected
    args = [query, value] if key == value else [query, value, key]
    masks = [port for port in sources if port not in projected]
    is_causal = any(op.type == "MatrixBandPart" for op in region.ops)  # It makes the triangle.
    for chosen in itertools.product([None, *masks], repeat=len(_ATTENTION_MASKS)):
        kwargs: dict[str, Any] = {k: port for k, port in zip(_ATTENTION_MASKS, chosen) if port}
        if set(kwargs.values()) == set(masks):  # Every mask has a keyword.
            if is_causal:
                kwargs["use_causal_mask"] = True
            yield Way(args, kwargs)


def _list_ways(class_name: str, data: list[Port], masks: list[Port]) -> Iterator[Way]:
    """Yields the ways for a layer that takes a list of tensors, such as an Add or an Attention."""
    facts = layer_facts.of(class_name)
    operands = data if len(data) > 1 else data * 2  # As in `Add()([x, x])`.
    orders = [operands] if facts.is_commutative else itertools.permutations(operands)
    for order in orders:
        if not masks:
            yield Way([list(order)], {})
        elif facts.reads_mask and not facts.is_merge:
            # An Attention takes two masks, for its query and its value.
            for pair in itertools.product(masks, repeat=2):
                if set(pair) == set(masks):
                    yield Way([list(order)], {"mask": list(pair)})


def _plain_ways(class_name: str, data: list[Port], mask: Port | None) -> Iterator[Way]:
    """Yields the ways for any other layer, with each of the tensors as its first argument."""
    facts = layer_facts.of(class_name)
    kwargs: dict[str, Any] = {"mask": mask} if mask else {}
    for first, *others in itertools.permutations(data):
        if not others:
            yield Way([first], kwargs)
        elif facts.is_recurrent or facts.directions:  # Only a Bidirectional has directions.
            yield Way([first], {**kwargs, "initial_state": others})
        elif facts == layer_facts.of(None):  # Nothing is known of it: the user has supplied it.
            yield Way([[first, *others]], kwargs)  # `layer([a, b])`
            yield Way([first, *others], kwargs)  # `layer(a, b)`


def _ways(region: Region, class_name: str, sources: list[Port]) -> Iterator[Way]:
    """Yields each way in which a layer of this class can take the tensors that enter its region."""
    masks = [port for port in sources if port.dtype == "bool"]
    data = [port for port in sources if port not in masks]
    if class_name in layer_facts.ATTENTION:
        yield from _attention_ways(region, sources)
    elif data and (layer_facts.of(class_name).is_merge or class_name in _TAKE_A_LIST):
        yield from _list_ways(class_name, data, masks)
    elif data and len(masks) < 2:
        yield from _plain_ways(class_name, data, masks[0] if masks else None)


class _Call(NamedTuple):
    """A region, the ports by which its values leave it, and how its layer may have been called."""

    region: Region
    layer: Component
    exits: list[Port]
    ways: list[Way]

    @property
    def is_random(self) -> bool:
        return any(op.type in FIXED_DRAWS for op in self.region.ops)

    @property
    def ports(self) -> list[Port]:
        return [*self.exits, *find_all(Port, [[way.args, way.kwargs] for way in self.ways])]


def _leaves_masks_open(call: _Call, values: Mapping[Port, np.ndarray]) -> bool:
    """Whether the drawn values cannot show what the call does with its masks.

    A mask that hides nothing gives the same result as the query's mask and as the value's.
    """
    is_attention = call.layer.class_name in (*layer_facts.ATTENTION, *_TAKE_A_LIST)
    masks = [values[port] for port in call.ports if port.dtype == "bool" and port in values]
    return is_attention and any(mask.all() for mask in masks)


def _fits(tensor: Any, port: Port) -> bool:
    """Whether the two shapes agree as far as both are known."""
    if port.shape is None:
        return True
    if len(port.shape) != len(tensor.shape):
        return False
    return all(a is None or b is None or a == b for a, b in zip(tensor.shape, port.shape))


class Recogniser:
    """Finds the regions of a trace that one call of a recorded layer can replace.

    Args:
        samples: None if the graph may not be run. The first way that fits by shapes is then taken.
        is_careful: Whether to try a call on real values even if there is only one way to make it.
    """

    def __init__(
        self,
        saved: Checkpoint,
        trace: Trace,
        samples: Samples | None,
        custom: Mapping[str, Any],
        is_careful: bool,
    ) -> None:
        self.saved, self.samples, self.is_careful = saved, samples, is_careful
        self.custom, self.supplied = custom, supplied_objects(custom)
        # By a recorded layer's number: its `upgraded_layer`, which all its calls share.
        self.layers: dict[int, Component | None] = {}
        self.switched_off = switched_off(trace)
        # The operations that take each tensor. None stands for the model's outputs.
        self.users: dict[Port, list[TracedOp | None]] = {
            port: [None] for port in trace.output_ports
        }
        for op in trace.ops:
            for port in op.inputs:
                self.users.setdefault(port, []).append(op)

    def _is_known(self, class_name: str) -> bool:
        """Whether the class is built in, supplied by the user, or one that a pass replaces."""
        _, _, without_package = class_name.rpartition(">")  # A registered class is `package>Name`.
        is_supplied = {class_name, without_package} & self.supplied.keys()
        return bool(
            is_supplied or built_ins.module_of(class_name) or class_name == "ThresholdedReLU"
        )

    def _exits(self, region: Region) -> list[Port]:
        """The ports by which values leave the region, but for masks, which operations remake."""
        inside = set(region.ops)
        ports = (Port(op, number) for op in region.ops for number in range(len(op.dtypes)))
        exits = [port for port in ports if not inside.issuperset(self.users.get(port, ()))]
        return [port for port in exits if port.dtype != "bool"]

    def _calls_in(self, region: Region) -> list[_Call | None]:
        """The calls that the region consists of. None stands for one that is of no known layer."""
        if region.layer and self._is_known(region.layer.entry["class_name"]):
            return [self._call(part) for part in unconnected_parts(region)]
        return [None]

    def _call(self, region: Region) -> _Call | None:
        """Describes one call of a recorded layer. None if that layer cannot be used for it."""
        traced, exits = region.layer, self._exits(region)
        assert traced
        sources = _sources_of([port.op for port in exits], region)
        class_name = traced.entry["class_name"]
        ways = list(itertools.islice(_ways(region, class_name, sources), _MOST_WAYS))
        uses_only_its_own_weights = traced.weights >= region.weights
        if not ways or not uses_only_its_own_weights:
            return None
        if traced.number not in self.layers:
            an_input = next(find_all(Port, ways[0].args))
            self.layers[traced.number] = upgraded_layer(self.saved, traced, an_input, self.custom)
        layer = self.layers[traced.number]
        if layer is None:
            return None
        # A call that trains even in a prediction, or that rests even in `fit`, needs the keyword.
        if is_in_training(region):
            ways = [Way(way.args, {**way.kwargs, "training": True}) for way in ways]
        elif traced.number in self.switched_off and layer_facts.acts_in_training(layer):
            ways = [Way(way.args, {**way.kwargs, "training": False}) for way in ways]
        return _Call(region, layer, exits, ways)

    def _needs_values(self, call: _Call) -> bool:
        """Whether to try the call on drawn values. That needs samples, and no random draws.

        Unless `is_careful`, a plain built-in layer that can be called in only one way is trusted.
        """
        if not self.samples or call.is_random:
            return False
        layer = call.layer
        # With states, the layer has several outputs, and a single exit could be any of them.
        gives_states = any(part.settings.get("return_state") for part in layer.walk())
        has_one_reading = len(call.ways) == len(call.exits) == 1 and not gives_states
        is_plain = layer.is_built_in and not layer.graph and not call.ways[0].kwargs
        return self.is_careful or not (has_one_reading and is_plain)

    def _outputs_for(
        self, call: _Call, way: Way, values: Mapping[Port, np.ndarray] | None
    ) -> dict[Port, int] | None:
        """Calls the layer in this way, and gives the number of its output for each exit.

        Outputs are compared by `values`, or without those by shapes. None if an exit fits none.
        """
        if values is None and len(call.ways) == len(call.exits) == 1 and self.samples:
            # There is only one possible answer. If it is wrong, the later comparison of the whole
            # rebuilt model with its trace fails.
            (only_exit,) = call.exits
            return {only_exit: 0}

        def filled(item: Any) -> Any:
            if not isinstance(item, Port):
                return item
            return trial_layer.Described(item.shape, item.dtype) if values is None else values[item]

        args, kwargs = map_nested(filled, [way.args, way.kwargs])
        try:
            results = trial_layer.outputs_of(call.layer, args, kwargs, self.custom)
        except KerasFileError:
            return None
        outputs: dict[Port, int] = {}
        for port in call.exits:
            if values is None:
                fitting = [n for n, y in enumerate(results) if _fits(y, port)]
                # Outputs of one shape, such as an LSTM's states, go to the exits in their order.
                fitting = [n for n in fitting if n not in outputs.values()]
            else:
                fitting = [n for n, y in enumerate(results) if is_close(y, values[port])]
            if not fitting:
                return None
            outputs[port] = fitting[0]
        return outputs

    def _replacement(self, call: _Call, values: Mapping[Port, np.ndarray]) -> Replacement | None:
        """The first of the call's ways that gives what its region does, if one does."""
        if _leaves_masks_open(call, values):
            return None
        compared = values if self._needs_values(call) else None
        for way in call.ways:
            if outputs := self._outputs_for(call, way, compared):
                region = call.region
                weights = region.layer.weights if region.layer else frozenset(region.weights)
                return Replacement(call.layer, way.args, outputs, way.kwargs, weights, region.scope)
        return None

    def replacements(self, regions: list[Region]) -> list[Replacement]:
        """A replacement for each recognised call.

        It works from the outermost regions inwards, and does not look inside a recognised layer.
        """
        recognised: list[Replacement] = []
        while regions:
            calls = [(region, call) for region in regions for call in self._calls_in(region)]
            to_try = (call for _, call in calls if call and self._needs_values(call))
            wanted = {port for call in to_try for port in call.ports}
            values = self.samples.fetch(wanted) if self.samples else {}
            unexplained: dict[Region, None] = {}  # A set that keeps its order.
            for region, call in calls:
                if call and (replacement := self._replacement(call, values)):
                    recognised.append(replacement)
                else:
                    unexplained[region] = None
            regions = [inner for region in unexplained for inner in region.inner]
        return recognised
