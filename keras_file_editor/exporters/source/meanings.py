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
    return [_key(value) for value in key[0].calls[key[1]].inputs if value.producer]


def in_writing_order(graph: Graph) -> list[CallKey]:
    """Values that many blocks read, such as a mask, come first, so all blocks look alike."""
    order = graph.calls_in_order()
    depths: dict[CallKey, int] = {}  # How many layers with weights lead up to it.
    readers: dict[CallKey, set[int]] = {}
    for key in order:
        before = max((depths[each] for each in _sources(key)), default=0)
        depths[key] = before + key[0].owns_data
        for each in _sources(key):
            readers.setdefault(each, set()).add(before)
    shared = [key for key in order if len(readers.get(key, ())) > (2 if depths[key] else 1)]
    ends = [_key(value) for value in graph.output_values if value.producer]
    return inputs_first([*sorted(shared, key=depths.__getitem__), *ends], _sources, key=tuple)


def own_name_of(layer: Component) -> str | None:
    """The layer's name, if somebody chose it and it is short enough for a variable."""
    name = name_in_graph(layer)
    if layer.is_operation or is_automatic(name, layer.class_name):
        return None
    if layer.class_name == "Embedding":
        # BERT has three, which only their names tell apart. Those start with their holder's name.
        while len(name) > _LONGEST_NAME and "_" in name:
            name = name.partition("_")[2]
    return name if 0 < len(name) <= _LONGEST_NAME else None


def _roles_before_the_softmax(value: Value) -> dict[Value, str]:
    """Empty unless a product of two tensors lies behind some scaling and masking."""
    roles: dict[Value, str] = {}
    for _ in range(6):
        inputs = value.producer.inputs if value.producer else []
        if value.layer.class_name in ("Matmul", "Einsum") and len(inputs) == 2:
            return roles | {inputs[0]: "query", inputs[1]: "key", value: "scores"}
        if not inputs or not value.layer.is_operation:
            break
        if value.layer.class_name == "Add" and inputs[1:]:
            roles[inputs[1]] = "penalty"
        value = inputs[-1] if value.layer.class_name == "Where" else inputs[0]
    return {}


def _roles_in_attention(graph: Graph) -> dict[Value, str]:
    roles: dict[Value, str] = {}
    for layer, number in graph.calls_in_order():
        inputs = layer.calls[number].inputs
        if layer.class_name not in ("Matmul", "Einsum") or len(inputs) != 2:
            continue
        weights = inputs[0]
        if weights.layer.class_name == "Dropout" and weights.producer:
            weights = weights.producer.inputs[0]
        if weights.layer.class_name == "Softmax" and weights.producer:
            before = _roles_before_the_softmax(weights.producer.inputs[0])
            if before:
                roles |= before | {inputs[0]: "weights", inputs[1]: "value"}
    return roles


def variables_for(graph: Graph, output_counts: Counter[Component]) -> dict[Value, Variable]:
    variables: dict[Value, Variable] = {}
    for value in graph.input_values:
        is_a_mask = value.layer.settings.get("dtype") == "bool" or "mask" in (
            value.layer.name or ""
        )
        noun = "mask" if is_a_mask else "inputs"
        variables[value] = Variable(noun, own_name=own_name_of(value.layer), is_worth_naming=True)
    for layer, number in graph.calls_in_order():
        nouns = (noun for noun, kinds in _NOUNS.items() if re.search(kinds, layer.class_name))
        noun, inputs = next(nouns, "features"), layer.calls[number].inputs
        if layer.class_name in _KEEP_THE_MEANING and inputs and inputs[0] in variables:
            noun = variables[inputs[0]].noun.replace("inputs", "features")
        own_name = own_name_of(layer) if len(layer.calls) == 1 else None
        variables[Value(layer, number)] = Variable(noun, own_name=own_name)
        for more in range(1, output_counts[layer]):
            variables[Value(layer, number, more)] = Variable(
                "state" if noun == "sequence" else noun
            )
    for value, role in _roles_in_attention(graph).items():
        if value.producer:
            variables[value] = Variable(role, is_worth_naming=True)
    return variables
