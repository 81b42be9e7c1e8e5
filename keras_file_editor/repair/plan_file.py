"""The plan file. docs/formats.md describes it; a released version must stay readable."""

from __future__ import annotations

import base64
import json
import math
from typing import Any

import msgspec
import numpy as np

from .. import config_edits, edits, limits
from ..checkpoint import Layer, Node, Weight, assemble, blob_bytes
from ..errors import KerasFileError
from ..formats.source import verified, windows_of
from ..tensor import ArrayTensor, Tensor, as_dtype, dtype_name
from .fingerprint import Fingerprint
from .plan import Parameters, Plan, Step
from .rebuild import Rebuild

FORMAT, VERSION = "keras-file-editor plan", 1

AnyEdit = (
    edits.AddObject
    | edits.AddWeights
    | edits.Cast
    | edits.CopyObject
    | edits.DeleteObject
    | edits.DeleteWeight
    | edits.ImportObject
    | edits.MoveObject
    | config_edits.RenameLayer
    | edits.RenameObject
    | edits.RenameWeight
    | edits.ReplaceWeight
    | edits.ResizeWeight
    | edits.SetConfig
    | edits.SetMetadata
    | edits.StripOptimizer
    | config_edits.RenameClass
    | config_edits.ReplaceLayer
    | Rebuild
)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    format_version: int
    steps: tuple[Step, ...]
    notes: tuple[str, ...]
    parameters: Parameters
    fits: Fingerprint
    edits: tuple[AnyEdit, ...]


class _Array(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[int, ...]
    data: str | list[str]  # Base64: little-endian bytes, or one item for each string.


class _Object(msgspec.Struct, forbid_unknown_fields=True):
    is_object: bool
    name: str | None
    class_name: str | None
    weights: dict[str, Tensor]
    assets: dict[str, bytes]


def _base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _encode_custom(value: Any) -> Any:
    if isinstance(value, edits.Subtree):
        return {
            path: _Object(
                node.is_object,
                node.name,
                node.layer.class_name if node.layer else None,
                {key: weight.tensor for key, weight in node.weights.items()},
                {name: blob_bytes(blob) for name, blob in node.assets.items()},
            )
            for path, node in value.node.walk()
        }
    with verified(windows_of([value])):
        array = np.asarray(value)
    if dtype_name(array.dtype) == "string":
        return _Array("string", array.shape, [*map(_base64, array.flat)])
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.kind != "V" else array
    return _Array(array.dtype.name, array.shape, _base64(little.tobytes()))


def _decode_custom(kind: type, value: Any) -> Any:
    if kind is edits.Subtree:
        nodes = {}
        for path, held in msgspec.convert(
            value, dict[str, _Object], dec_hook=_decode_custom
        ).items():
            for key in path.split("/") if path else ():
                edits.check_key(key)
            nodes[path] = Node(
                {key: Weight(tensor) for key, tensor in held.weights.items()},
                groups={"vars": {}} if held.is_object else {},
                assets={name: edits.asset(name, data) for name, data in held.assets.items()},
                layer=Layer(held.class_name) if held.class_name else None,
            ).named(held.name)
        return edits.Subtree(assemble(nodes))
    stored = msgspec.convert(value, _Array)
    if isinstance(stored.data, list):
        flat = np.array([base64.b64decode(item) for item in stored.data], object)
    else:
        dtype = as_dtype(stored.dtype)
        dtype = dtype if dtype.kind == "V" else dtype.newbyteorder("<")
        flat = np.frombuffer(base64.b64decode(stored.data, validate=True), dtype)
    if math.prod(stored.shape) != flat.size:
        raise ValueError(f"{flat.size} values do not make the shape {stored.shape}")
    return ArrayTensor(flat.reshape(stored.shape))


def encode(plan: Plan) -> bytes:
    parameters = Parameters(plan.kept, plan.dropped, plan.initialized)
    changes: Any = plan._edits
    content = _File(FORMAT, VERSION, plan.steps, plan.notes, parameters, plan._fits, changes)
    # The standard library writes NaN and Infinity as a config has them; msgspec would write null.
    return (
        json.dumps(msgspec.to_builtins(content, enc_hook=_encode_custom), indent=1).encode() + b"\n"
    )


def decode(data: bytes, label: str) -> Plan:
    value = limits.parse_json(data, label, most_bytes=len(data))  # Its values can be of any size.
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise KerasFileError(f"{label} is not a plan. Expected a file that `Plan.save` wrote.")
    if value.get("format_version") != VERSION:
        raise KerasFileError(
            f"{label} is a plan of format version {value.get('format_version')!r}, and this "
            f"release reads version {VERSION}. Upgrade keras-file-editor."
        )
    try:
        content = msgspec.convert(value, _File, dec_hook=_decode_custom)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise KerasFileError(f"{label} is a damaged plan: {error}. Make it again.") from None
    return Plan(content.fits, content.edits, content.steps, content.parameters, content.notes)
