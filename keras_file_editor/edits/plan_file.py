"""The plan file. docs/formats.md describes it; a released version must stay readable."""

from __future__ import annotations

import base64
import json
import math
from typing import Any

import msgspec
import numpy as np

from ..base import limits
from ..base.blob import blob_bytes
from ..base.errors import KerasFileError
from ..model.checkpoint import Layer, Node, Weight, assemble
from ..storage.windows import verified, windows_of
from ..tensors import recipes
from ..tensors.derived import Pending
from ..tensors.recipes import Recipe
from ..tensors.tensor import ArrayTensor, Tensor, as_dtype, dtype_name
from . import config_edits, graph_edits, old_plans, weight_edits
from .backbone_only import OnBackbone
from .fingerprint import Fingerprint
from .model_edit import EditModel
from .rebuild import Rebuild
from .steps import Parameters, Proof, Step

FORMAT, VERSIONS = "keras-file-editor plan", (1, 2, 3, 4)

AnyEdit = (
    weight_edits.AddObject
    | weight_edits.AddWeights
    | weight_edits.Average
    | weight_edits.Cast
    | weight_edits.CopyObject
    | graph_edits.CutGraph
    | graph_edits.BindInput
    | weight_edits.DeleteObject
    | weight_edits.DeleteWeight
    | weight_edits.ImportObject
    | weight_edits.MoveObject
    | config_edits.RenameLayer
    | weight_edits.RenameObject
    | weight_edits.RenameWeight
    | weight_edits.ReplaceWeight
    | weight_edits.ResizeWeight
    | weight_edits.SetConfig
    | weight_edits.SetMetadata
    | weight_edits.StripOptimizer
    | config_edits.RenameClass
    | config_edits.ReplaceLayer
    | config_edits.UpdateSettings
    | EditModel
    | OnBackbone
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
    proof: Proof = Proof()


class _Array(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[int, ...]
    data: str | list[str]  # Base64: little-endian bytes, or one item for each string.


class _Derived(msgspec.Struct, forbid_unknown_fields=True):
    recipe: Recipe


class _DerivedInSteps(msgspec.Struct, forbid_unknown_fields=True):
    steps: list[Recipe]


class _Object(msgspec.Struct, forbid_unknown_fields=True):
    is_object: bool
    name: str | None
    class_name: str | None
    weights: dict[str, Tensor]
    assets: dict[str, bytes]


def _base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _encode_custom(value: Any) -> Any:
    if isinstance(value, weight_edits.Subtree):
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
    if isinstance(value, Pending):
        if recipes.fits_in_a_tree(value.recipe):
            return _Derived(value.recipe)
        return _DerivedInSteps(recipes.as_steps(value.recipe))
    with verified(windows_of([value])):
        array = np.asarray(value)
    if dtype_name(array.dtype) == "string":
        return _Array("string", array.shape, [*map(_base64, array.flat)])
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.kind != "V" else array
    return _Array(array.dtype.name, array.shape, _base64(little.tobytes()))


def _decode_custom(kind: type, value: Any) -> Any:
    if kind is weight_edits.Subtree:
        nodes = {}
        for path, held in msgspec.convert(
            value, dict[str, _Object], dec_hook=_decode_custom
        ).items():
            for key in path.split("/") if path else ():
                weight_edits.check_key(key)
            nodes[path] = Node(
                {key: Weight(tensor) for key, tensor in held.weights.items()},
                groups={"vars": {}} if held.is_object else {},
                assets={name: weight_edits.asset(name, data) for name, data in held.assets.items()},
                layer=Layer(held.class_name) if held.class_name else None,
            ).named(held.name)
        return weight_edits.Subtree(assemble(nodes))
    if isinstance(value, dict) and "recipe" in value:
        return Pending(msgspec.convert(value, _Derived, dec_hook=_decode_custom).recipe)
    if isinstance(value, dict) and "steps" in value:
        steps = msgspec.convert(value, _DerivedInSteps, dec_hook=_decode_custom).steps
        return Pending(recipes.from_steps(steps))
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


def encode(
    fits: Fingerprint,
    edits: Any,
    steps: tuple[Step, ...],
    parameters: Parameters,
    notes: tuple[str, ...],
    proof: Proof,
) -> bytes:
    content = _File(FORMAT, VERSIONS[-1], steps, notes, parameters, fits, edits, proof)
    # The standard library writes NaN and Infinity as a config has them; msgspec would write null.
    return (
        json.dumps(msgspec.to_builtins(content, enc_hook=_encode_custom), indent=1).encode() + b"\n"
    )


def decode(data: bytes, label: str) -> _File:
    value = limits.parse_json(data, label, most_bytes=len(data))  # Its values can be of any size.
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise KerasFileError(
            "it is not a plan. Expected a file that `Plan.save` wrote.", file=label
        )
    if value.get("format_version") not in VERSIONS:
        raise KerasFileError(
            f"it is a plan of format version {value.get('format_version')!r}, and this "
            f"release reads up to version {VERSIONS[-1]}. Upgrade keras-file-editor.",
            file=label,
        )
    try:
        value = value if value["format_version"] == VERSIONS[-1] else old_plans.upgraded(value)
        return msgspec.convert(value, _File, str_keys=True, dec_hook=_decode_custom)
    except (msgspec.ValidationError, UnicodeError, TypeError, LookupError) as error:
        raise KerasFileError(f"it is a damaged plan: {error}. Make it again.", file=label) from None
