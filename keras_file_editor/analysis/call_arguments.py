"""The arguments of one call of a layer: its tensors, its masks, and the rest as settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..model import layer_facts
from ..model.graph import Call, Component, Value, find_all, map_nested
from . import automatic_masks, op_kinds
from .automatic_masks import Formula, SpelledOutMasks
from .dataflow import Port
from .inference_settings import CallContext, comparable

_TENSOR = "<tensor>"


class CallArguments(NamedTuple):
    """
    Attributes:
        tensors: Without the masks.
        settings: The other arguments, and which of the tensors is passed as what.
        masks: By parameter, the masks that the layer gets, whether they are passed or attached.
        passed_masks: Those of them that the call passes, and that Keras would not have attached.
    """

    tensors: list[Port]
    settings: dict[str, Any]
    masks: dict[str, list[Formula | None]]
    passed_masks: dict[str, list[Formula | None]]


def _by_name(layer: Component, call: Call, context: CallContext) -> dict[str, Any]:
    """Each argument under one name, whether it is passed by position or by keyword.

    An argument that is at its default is left out.
    """
    signature = context.signature(layer)
    parameters = ("inputs",) if layer.graph else signature.call_parameters
    is_attention = layer.is_built_in and layer_facts.of(layer.class_name).projections
    named: dict[Any, Any] = {}
    for key, value in (*enumerate(call.args), *call.kwargs.items()):
        if isinstance(key, int) and key < len(parameters):
            key = parameters[key]
        default = signature.call_defaults.get(str(key), None if layer.is_built_in else ...)
        if key == "training" or (type(value) is type(default) and value == default):
            continue
        is_operand = key in parameters and key not in signature.call_defaults and not is_attention
        if is_operand or isinstance(key, int):
            key = f"argument {key if isinstance(key, int) else parameters.index(key)}"
        named[key] = value
    if is_attention and "value" in named:
        named.setdefault("key", named["value"])
    is_number_first = isinstance(named.get("argument 0"), int | float)
    if layer.is_operation and op_kinds.is_commutative(layer.class_name) and is_number_first:
        named["argument 0"], named["argument 1"] = named["argument 1"], named["argument 0"]
    return named


def _attached_masks(tensors: dict[str, list[Port]]) -> dict[str, list[Formula | None]]:
    """As in Keras: one tensor argument's mask goes to `mask`, and several go to `<name>_mask`."""
    masks = {name: [port.mask for port in ports] for name, ports in tensors.items()}
    if len(masks) == 1:
        return {"mask": masks.popitem()[1]}
    return {f"{name}_mask": found for name, found in masks.items()}


def _is_mask_argument(key: str, value: Any) -> bool:
    """A constant mask is compared as a setting, and so is attention's `attention_mask`."""
    items = value if isinstance(value, list) else [value]
    is_tensors = all(item is None or isinstance(item, Value) for item in items)
    return is_tensors and key in ("mask", "query_mask", "value_mask", "key_mask")


def read_arguments(
    layer: Component,
    call: Call,
    port: Callable[[Value], Port],
    context: CallContext,
    spelled_out: SpelledOutMasks,
) -> CallArguments:
    """Sort a call's arguments into tensors, masks and settings.

    `port` gives the port for each tensor.
    """
    named = _by_name(layer, call, context)
    mask_arguments = {key: named.pop(key) for key in [*named] if _is_mask_argument(key, named[key])}
    tensors, settings = {}, {}
    for key in sorted(named):
        if ports := [port(value) for value in find_all(Value, named[key])]:
            tensors[key] = ports
        marked = map_nested(lambda item: _TENSOR if isinstance(item, Value) else item, named[key])
        shown = comparable(marked, context)
        is_only_tensors = shown in (_TENSOR, [_TENSOR] * len(ports))
        if not (is_only_tensors and key.startswith("argument")):
            settings[key] = shown

    masks = _attached_masks(tensors)
    passed: dict[str, list[Formula | None]] = {}
    for key, argument in mask_arguments.items():
        values = argument if isinstance(argument, list) else [argument]
        given = [port(value) if value else None for value in values]
        formulas = [spelled_out.formula_of(each) if each else None for each in given]
        if any(given) and formulas != masks.get(key):
            passed[key] = [automatic_masks.given(each) if each else None for each in given]
    all_tensors = [each for ports in tensors.values() for each in ports]
    return CallArguments(all_tensors, settings, masks | passed, passed)
