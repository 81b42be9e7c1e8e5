"""The rules for a model's graph: its inputs, its names, and the form of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..model import config_tree, layer_facts
from ..model.config_tree import Entry, is_tensor_reference
from .context import Context, Note, built_in, refusal

_CONSTANT = "_CONSTANT_VALUE"
_RECURRENT = {*layer_facts.CELLS, "RNN", "Bidirectional"}


def tensor(reference: list[Any]) -> Entry:
    history = {"shape": [], "dtype": "float32", "keras_history": reference[:3]}
    return {"class_name": "__keras_tensor__", "config": history}


def is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.get("class_name") == "__keras_tensor__"


def _first_layer(entry: Entry) -> Entry:
    inner = config_tree.layers_of(entry)
    return _first_layer(inner[0]) if inner and entry["class_name"] == "Sequential" else entry


def sequential_input(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    layers = config_tree.layers_of(entry)
    if entry["class_name"] != "Sequential" or not layers:
        return
    if isinstance(entry["config"], list):
        entry["config"] = options
        options["name"] = entry.get("name", "sequential")
        yield Note("Up to Keras 2.1 a Sequential's config is a bare list.")
    built_for = options.pop("build_input_shape", None)
    if layers[0]["class_name"] == "InputLayer":
        return
    first = config_tree.options_of(_first_layer(entry))
    if config_tree.is_model(inner := _first_layer(entry)):
        first = config_tree.options_of(config_tree.layers_of(inner)[0])
    shape = first.get("batch_input_shape") or first.get("batch_shape") or built_for
    if isinstance(shape, list) and (context.is_before(entry, 3) or built_for):
        dtype = first.get("input_dtype") or first.get("dtype")
        name = f"{config_tree.name_of(layers[0])}_input"
        source = built_in(
            "InputLayer",
            name=name,
            batch_shape=shape,
            dtype=dtype if isinstance(dtype, str) else None,
        )
        options["layers"].insert(0, source)
        if context.is_legacy and "batch_input_shape" in first and "inbound_nodes" not in entry:
            yield Note("Keras 3 takes the first layer's batch size for one more axis.", "silent")


def sequential_build(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Keras 3 builds a Sequential from its `build_config`, which old files lack."""
    layers = config_tree.layers_of(entry)
    shape = config_tree.options_of(layers[0]).get("batch_shape") if layers else None
    if entry["class_name"] == "Sequential" and shape and "inbound_nodes" not in entry:
        entry.setdefault("build_config", {"input_shape": shape})
    return iter(())


def slash_in_name(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    taken = {config_tree.name_of(layer) or "" for layer in config_tree.layers_of(entry)}
    renamed = {}
    for name in sorted(name for name in taken if "/" in name):
        new = name.replace("/", "_")
        while new in taken:
            new += "_"
        renamed[name] = new
        taken.add(new)
    if renamed:
        config_tree.rename_in_graph(entry, renamed)
    if "/" in (name := config_tree.name_of(entry) or ""):
        config_tree.set_name(entry, name.replace("/", "_"))
    if renamed or "/" in name:
        yield Note("Keras 3 does not allow `/` in a layer's name; it becomes `_`.")


def nested_model_index(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Keras 2 counts a nested model's calls from 1. Keras 3 does so only in a list of outputs."""
    if "output_layers" not in options or not context.is_before(entry, 3):
        return
    layers = config_tree.layers_of(entry)
    inner = [
        r for layer in layers for r in config_tree.tensor_references(layer.get("inbound_nodes"))
    ]
    outer = [*config_tree.tensor_references(options["output_layers"])]
    for layer in layers:
        name, calls = config_tree.name_of(layer), len(layer.get("inbound_nodes") or ())
        is_functional = "output_layers" in config_tree.options_of(layer)
        if (
            not is_functional
            and layer["class_name"] != "Sequential"
            and config_tree.REPLACED not in layer
        ):
            continue
        first = min((r[1] for r in (*inner, *outer) if r[0] == name), default=0)
        for references, start in (inner, 0), (outer, int(is_functional)):
            for reference in (r for r in references if r[0] == name):
                reference[1] += start - first
        if first:
            yield Note(
                f"References to the nested model {name!r} are one too high.",
                "silent" if calls > 1 else "loud",
            )


def single_output(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Keras used to treat a list of one as the tensor itself; now it gives a list."""
    for key in ("input_layers", "output_layers"):
        ends = options.get(key)
        if isinstance(ends, list) and len(ends) == 1 and is_tensor_reference(ends[0]):
            options[key] = ends[0]
    return iter(())


def _converted(value: Any, is_known: Callable[[list[Any]], bool], keywords: dict[str, Any]) -> Any:
    """Old references as Keras 3 tensors. The keyword arguments on them go into `keywords`."""
    is_constant = isinstance(value, list) and len(value) in (3, 4) and value[:2] == [_CONSTANT, -1]
    if is_constant or (is_tensor_reference(value) and is_known(value)):
        if len(value) == 4 and isinstance(value[3], dict):
            keywords.update(_converted(value[3], is_known, {}))
        return value[2] if is_constant else tensor(value)
    if isinstance(value, dict):
        return {key: _converted(item, is_known, keywords) for key, item in value.items()}
    return (
        [_converted(item, is_known, keywords) for item in value]
        if isinstance(value, list)
        else value
    )


def list_form_nodes(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    layers = config_tree.layers_of(entry)
    known = {config_tree.name_of(layer) for layer in layers}
    for layer in layers:
        for index, node in enumerate(list(layer.get("inbound_nodes") or ())):
            if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
                continue
            keywords: dict[str, Any] = {}
            first = _converted(node, lambda reference: reference[0] in known, keywords)
            is_op = layer["class_name"] in config_tree.OP_LAYERS
            if isinstance(first, list) and len(first) == 1 and not is_op:
                first = first[0]
            if layer["class_name"] in _RECURRENT and isinstance(first, list):
                first, keywords["initial_state"] = first[0], first[1:]
                yield Note("A recurrent layer's initial state is a keyword argument now.")
            elif not is_op and any(map(is_tensor, keywords.values())):
                yield Note(
                    "Keras 3 does not read keyword tensors, such as attention's `value`, "
                    "in old nodes."
                )
            layer["inbound_nodes"][index] = {"args": [first], "kwargs": keywords}


def call_arguments(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    accepted = context.accepted(entry, "call")
    for node in entry.get("inbound_nodes") or () if accepted is not None else ():
        keywords = node["kwargs"]
        for key in [key for key in keywords if key not in (accepted or ())]:
            if keywords[key] is None or key == "training":
                del keywords[key]
            elif key == "constants":
                yield refusal("Keras 3's recurrent layers take no `constants`.")
