"""Core ML models and packages, read with coremltools. Nothing is compiled or run."""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError, missing_extra
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export, Operator, OperatorGraph
from ...model.provenance import Layout
from ...tensors.tensor import ComputedTensor
from .. import detect, exported
from ..interface import Format, Probe
from . import coreml_layers
from .coreml_layers import Contents

MANIFEST = "Manifest.json"


def _import() -> Any:
    logging.disable(max(before := logging.root.manager.disable, logging.WARNING))
    try:  # It warns about each macOS library that it cannot load.
        import coremltools
    except ImportError:
        raise missing_extra("It is a Core ML model. Reading it", "coreml") from None
    finally:
        logging.disable(before)
    return coremltools


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)


def _is_compression(operation: Any) -> bool:
    return operation.op_type.startswith("constexpr_")


def _program(spec: Any, weights_folder: Path, prefix: str) -> Contents:
    from coremltools.converters.mil.frontend.milproto.load import load
    from coremltools.converters.mil.mil import types

    found, program = (
        Contents({}, [], {}),
        load(spec, spec.specificationVersion, str(weights_folder)),
    )
    for name, function in program.functions.items():
        start, stored = prefix + f"{name}/" * (name != "main"), spec.mlProgram.functions[name]
        # Loading makes constants of inline values too; those are no operators of the file.
        own = {
            v.name
            for op in _operations(stored.block_specializations[stored.opset])
            for v in op.outputs
        }
        for op in _operations(function):
            inputs = {
                key: list(v) if isinstance(v, tuple | list) else [v] for key, v in op.inputs.items()
            }
            fed = [
                start + v.name
                for group in inputs.values()
                for v in group
                if v.name in own or v.op is None
            ]
            fixed = {
                key: v.val for key, (v, *more) in inputs.items() if not more and v.val is not None
            }
            attributes = {k: v for k, v in fixed.items() if _is_compression(op) or np.size(v) <= 8}
            for index, output in enumerate(v for v in op.outputs if v.name in own):
                path, kind = start + output.name, types.builtin_to_string(output.dtype)
                attributes["_precision"] = kind
                found.tensors[path] = {
                    "shape": [s if isinstance(s, int) else str(s) for s in output.shape or ()],
                    "dtype": kind,
                }
                users = [user for user in output.child_ops if not _is_compression(user)]
                is_float = output.op.op_type == "const" and output.shape and kind.startswith("fp")
                is_table = output.op.op_type == "const" and np.size(output.val) > 64
                if (_is_compression(op) or is_float or is_table) and (
                    users or not output.child_ops
                ):
                    read = functools.partial(_decoded, op, index)
                    dtype = np.dtype(types.nptype_from_builtin(output.dtype))
                    role = ", ".join(f"{user.op_type} {user.name}" for user in users)
                    method = f" ({op.op_type.removeprefix('constexpr_')})" * _is_compression(op)
                    found.weights[path] = Weight(
                        ComputedTensor(tuple(map(int, output.shape)), dtype, read),
                        role + method or None,
                    )
            if any(v.name in own for v in op.outputs):
                outputs = [start + v.name for v in op.outputs]
                found.operators.append(
                    Operator(start + op.name, op.op_type, fed, outputs, attributes)
                )
    return found


def _decoded(operation: Any, index: int) -> Any:
    with exported.parsing("a Core ML weight"):
        if not _is_compression(operation):
            return operation.outputs[index].val
        values = operation.materialized_val_inference()
        return values[index] if isinstance(values, tuple) else values


def _contents(spec: Any, weights_folder: Path, prefix: str, describes: bool) -> Contents:
    kind = spec.WhichOneof("Type") or ""
    if kind == "mlProgram":
        return _program(spec, weights_folder, prefix)
    if kind.startswith("neuralNetwork"):
        return coreml_layers.contents(getattr(spec, kind), prefix, describes)
    found = Contents({}, [], {})
    if kind.startswith("pipeline"):
        pipeline = spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline
        for index, model in enumerate(pipeline.models):
            inner = _contents(model, weights_folder, f"{prefix}model_{index}/", describes)
            found.weights.update(inner.weights)
            found.operators.extend(inner.operators)
            found.tensors.update(inner.tensors)
    return found


def _features(features: Any) -> str:
    def one(feature: Any) -> str:
        kind = feature.type.WhichOneof("Type")
        held = exported.message_as_dict(getattr(feature.type, kind)) if kind else {}
        if kind == "multiArrayType":
            return (
                f"{feature.name} {tuple(map(int, held.get('shape', ())))} "
                f"{held.get('dataType', '').lower()}"
            )
        return f"{feature.name} {kind} {held or ''}".strip()

    return "; ".join(map(one, features))


def _package(folder: Path) -> tuple[Path, Path, dict[str, Any]]:
    """(the specification, the weights' folder, the manifest)"""
    manifest = limits.parse_json((folder / MANIFEST).read_bytes(), MANIFEST)
    paths = {}
    for key, item in manifest["itemInfoEntries"].items():
        path = Path(item["path"].replace("\\", "/"))
        if path.anchor or ".." in path.parts:
            raise KerasFileError(
                f"Its manifest names {item['path']!r}, which points outside the package."
            )
        paths[key] = paths[item["name"]] = folder / "Data" / path
    spec = paths[manifest["rootModelIdentifier"]]
    return spec, paths.get("weights", spec.parent / "weights"), manifest


def read(path: Path) -> Checkpoint:
    coremltools = _import()
    if path.is_dir():
        exported.require_utf8_path(str(path), "coremltools")
    with exported.parsing("Core ML"):
        source, folder, manifest = (
            _package(path) if path.is_dir() else (path, path.parent / "weights", {})
        )
        spec = coremltools.proto.Model_pb2.Model.FromString(source.read_bytes())
        if not (kind := spec.WhichOneof("Type")):
            raise KerasFileError(
                "It holds no Core ML model, so it is truncated or not a format we read."
            )
        found, about = _contents(spec, folder, "", False), spec.description.metadata
        used = Counter(operator.type for operator in found.operators)
        sizes = (
            {file.name: file.stat().st_size for file in folder.glob("*")}
            if kind == "mlProgram"
            else {}
        )
        items = [item["path"] for item in manifest.get("itemInfoEntries", {}).values()]
        facts = {
            "Kind": f"{kind}, specification {spec.specificationVersion}",
            "Opset": ", ".join(function.opset for function in spec.mlProgram.functions.values()),
            "Description": about.shortDescription,
            "Author": about.author,
            "Licence": about.license,
            "Version": about.versionString,
            "Inputs": _features(spec.description.input),
            "Outputs": _features(spec.description.output),
            "Layer types": ", ".join(f"{name} {count}" for name, count in used.items()),
            "Manifest": f"version {manifest.get('fileFormatVersion')}: {', '.join(items)}"
            * bool(manifest),
            "Weight files": ", ".join(f"{name} {size:,} bytes" for name, size in sizes.items()),
        }

    def graph() -> OperatorGraph:
        with exported.parsing("Core ML"):
            described = _contents(spec, folder, "", True) if kind != "mlProgram" else found

        def whole() -> dict[str, Any]:
            values = {name: np.asarray(weight.tensor) for name, weight in found.weights.items()}
            tables = {
                op.name: op.attributes
                for op in described.operators
                if op.type.startswith("constexpr_")
            }
            return {
                **exported.message_as_dict(spec),
                "_manifest": manifest,
                "_compression": tables,
                "_weights": values,
            }

        return OperatorGraph(described.operators, described.tensors, whole)

    export = Export(facts, functools.cache(graph), kernels_start_with_outputs=True)
    return Checkpoint(exported.tree_of(found.weights), export=export)


def _recognises(probe: Probe) -> bool:
    """A package, or a protobuf that starts with a version and a description."""
    start = rb"\x08[\x01-\x20]\x12" + detect.PROTOBUF_LENGTH + rb"[\x0a\x52\xa2]"
    is_model = re.match(start, probe.head) and not detect.is_saved_model_graph(probe.head)
    return bool(is_model) or (probe.path / MANIFEST).is_file()


FORMAT = Format(
    "coreml", "Core ML", _recognises, lambda probe: read(probe.path), Layout.EXPORT, is_local=True
)
