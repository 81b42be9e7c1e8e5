"""What the tensors of a graph are, in a word, and in which order a person would make them."""

from __future__ import annotations

import re
from collections import Counter

from ...base.ordering import inputs_first
from ...model.automatic_names import is_automatic
from ...model.graph import Component, Graph, Value, name_in_graph
from .tree import Variable

CallKey = tuple[Component, int]
_LONGEST_NAME = 24
_MOST_STEPS_BACK_TO_THE_SCORES = 6
_NOUNS = {
    "mask": r"Equal|Less|Greater|Logical|^Any$|^All$",
    "embedded": r"Embedding",
    "normalized": r"Normalization",
    "pooled": r"Pooling",
    "attended": r"Attention",
    "projected": r"Dense",
    "sequence": r"LSTM|GRU|RNN|Bidirectional",
    "weights": r"Softmax|^Exp$",
    "gate": r"Sigmoid",
    "total": r"^Sum$",
    "mean": r"^Mean$",
    "difference": r"Subtract",
    "product": r"Matmul|Einsum|Multiply",
    "joined": r"Concatenate",
}
_KEEP_THE_MEANING = ("Cast", "Reshape", "GetItem", "Permute", "Transpose", "Dropout", "ExpandDims")


def _key(value: Value) -> CallKey:
    return value.layer, value.call_number


def _sources(key: CallKey) -> list[CallKey]:
    """The calls whose outputs this call reads."""
    layer, number = key
    return [_key(value) for value in layer.calls[number].inputs if value.producer]


def in_writing_order(graph: Graph) -> list[CallKey]:
    """The graph's calls in the order in which the code makes them.

    Values that many blocks read, such as a mask, come first, so that all blocks look alike.
    """
    order = graph.calls_in_order()
    depths: dict[CallKey, int] = {}  # How many layers with weights lead up to each call's output.
    reader_depths: dict[CallKey, set[int]] = {}  # The depths at which that output is read.
    for key in order:
        layer, _ = key
        input_depth = max((depths[source] for source in _sources(key)), default=0)
        depths[key] = input_depth + 1 if layer.owns_data else input_depth
        for source in _sources(key):
            reader_depths.setdefault(source, set()).add(input_depth)

    def is_read_by_many_blocks(key: CallKey) -> bool:
        # A shortcut is read at two depths of one block. What no weights lead up to is no shortcut.
        usual_count = 2 if depths[key] else 1
        return len(reader_depths.get(key, ())) > usual_count

    shared = sorted(filter(is_read_by_many_blocks, order), key=lambda key: depths[key])
    ends = [_key(value) for value in graph.output_values if value.producer]
    return inputs_first([*shared, *ends], _sources, key=tuple)


def chosen_name_of(layer: Component) -> str | None:
    """The layer's name, if somebody chose it and it is short enough for a variable."""
    name = name_in_graph(layer)
    if layer.is_operation or is_automatic(name, layer.class_name):
        return None
    if layer.class_name == "Embedding":
        # BERT has three, which only their names tell apart. Those start with their holder's name.
        while len(name) > _LONGEST_NAME and "_" in name:
            _, _, name = name.partition("_")  # Drop the first word.
    return name if 0 < len(name) <= _LONGEST_NAME else None


def _roles_before_the_softmax(value: Value) -> dict[Value, str]:
    """The query, the key, the scores and any mask's penalty, found from a softmax's input.

    It walks back through scaling and masking. Empty unless that leads to a product of two tensors.
    """
    roles: dict[Value, str] = {}
    for _ in range(_MOST_STEPS_BACK_TO_THE_SCORES):
        inputs = value.producer.inputs if value.producer else []
        if value.layer.class_name in ("Matmul", "Einsum") and len(inputs) == 2:
            query, key = inputs
            return roles | {query: "query", key: "key", value: "scores"}
        if not inputs or not value.layer.is_operation:
            break
        if value.layer.class_name == "Add" and len(inputs) > 1:  # `scores + penalty`
            roles[inputs[1]] = "penalty"
        # The scores come first in an operation, but last in `where(is_masked, -1e9, scores)`.
        value = inputs[-1] if value.layer.class_name == "Where" else inputs[0]
    return {}


def _roles_in_attention(graph: Graph) -> dict[Value, str]:
    """The role of each tensor in attention that is written out: `softmax(query @ key) @ value`."""
    roles: dict[Value, str] = {}
    for layer, number in graph.calls_in_order():
        inputs = layer.calls[number].inputs
        if layer.class_name not in ("Matmul", "Einsum") or len(inputs) != 2:
            continue
        weights, values = inputs
        before_dropout = weights
        if weights.layer.class_name == "Dropout" and weights.producer:
            before_dropout = weights.producer.inputs[0]
        if before_dropout.layer.class_name == "Softmax" and before_dropout.producer:
            earlier_roles = _roles_before_the_softmax(before_dropout.producer.inputs[0])
            if earlier_roles:
                roles |= earlier_roles | {weights: "weights", values: "value"}
    return roles


def _variable_for_input(layer: Component) -> Variable:
    is_a_mask = layer.settings.get("dtype") == "bool" or "mask" in (layer.name or "")
    noun = "mask" if is_a_mask else "inputs"
    return Variable(noun, chosen_name=chosen_name_of(layer), is_worth_naming=True)


def _noun_for_output(layer: Component, number: int, variables: dict[Value, Variable]) -> str:
    """What to call the output of that call of the layer. `variables` has the earlier tensors."""
    inputs = layer.calls[number].inputs
    if layer.class_name in _KEEP_THE_MEANING and inputs and inputs[0] in variables:
        # A reshaped mask is still a mask. Only the model's own inputs are called `inputs`.
        return variables[inputs[0]].noun.replace("inputs", "features")
    for noun, class_pattern in _NOUNS.items():
        if re.search(class_pattern, layer.class_name):
            return noun
    return "features"


def variables_for(graph: Graph, output_counts: Counter[Component]) -> dict[Value, Variable]:
    """A variable for each tensor of the graph, with a noun that says what it holds."""
    variables = {value: _variable_for_input(value.layer) for value in graph.input_values}
    for layer, number in graph.calls_in_order():
        noun = _noun_for_output(layer, number, variables)
        chosen_name = chosen_name_of(layer) if len(layer.calls) == 1 else None
        if chosen_name and layer.graph:  # A plain `encoder` would read as the layer itself.
            chosen_name += "_output"
        variables[Value(layer, number)] = Variable(noun, chosen_name=chosen_name)
        noun_of_the_rest = "state" if noun == "sequence" else noun  # An RNN also gives its states.
        for output_number in range(1, output_counts[layer]):
            variables[Value(layer, number, output_number)] = Variable(noun_of_the_rest)
    for value, role in _roles_in_attention(graph).items():
        if value.producer:  # An input of the model keeps its name.
            variables[value] = Variable(role, is_worth_naming=True)
    return variables
