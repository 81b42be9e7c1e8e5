"""What the user's own model may compute otherwise than the old Keras did, with the same weights."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.findings import Finding
from ..model import config_tree
from ..model.checkpoint import Checkpoint, Layer
from . import meanings
from .writer import version_of, writer_of

_EXACT_SLOPE = "use the activation lambda x: keras.ops.hard_sigmoid(1.2 * x)"


def layers_of(model: Checkpoint) -> Iterator[tuple[str, str, Layer]]:
    """(path, built-in class, layer). A recurrent layer's cell speaks for it."""
    for path, node in model.root.walk():
        if node.layer and node.layer.base and "cell" not in node.children:
            yield path, node.layer.base, node.layer


def slopes_of(model: Checkpoint) -> dict[str, tuple[float, ...]]:
    """By path, the factors that fit Keras 2's weights to the model's hard_sigmoid."""
    return {
        path: factors
        for path, kind, layer in layers_of(model)
        if meanings.uses_hard_sigmoid(layer.options)
        and (factors := meanings.slope_factors(kind, layer.options))
    }


def _had_hard_gates(saved: Checkpoint, version: tuple[int, ...], kind: str) -> bool:
    if saved.config is None:
        if any("cudnn" in (n.name or "").replace("_", "") for _, n in saved.root.walk()):
            return False
        return version < ((3,) if "ConvLSTM" in kind else (2, 3))
    entries = filter(config_tree.is_entry, config_tree.entries(saved.config.value))
    return any(
        "hard_sigmoid"
        in map(config_tree.options_of(e).get, ("recurrent_activation", "inner_activation"))
        for e in entries
        if e["class_name"].startswith(kind.removesuffix("Cell"))
    )


def _reasons(saved: Checkpoint, model: Checkpoint) -> Iterator[tuple[str, str, str]]:
    """(path, message, way out)"""
    version, writer, scalable = version_of(saved), writer_of(saved), slopes_of(model)
    if version is None:
        # Keras has stored layer names since 3.6.
        if scalable and not any(node.name for _, node in saved.root.walk()):
            message = "it uses hard_sigmoid, which had another slope if Keras 2 wrote the file."
            yield next(iter(scalable)), message, f"if so, {_EXACT_SLOPE}"
        return
    had_hard_gates: dict[str, bool] = {}
    for path, kind, layer in layers_of(model) if version < (3,) else ():
        if meanings.uses_hard_sigmoid(layer.options) and path not in scalable:
            yield path, "its hard_sigmoid had the slope 0.2 and has 1/6 now.", _EXACT_SLOPE
        if layer.options.get("recurrent_activation") == "sigmoid":
            if kind not in had_hard_gates:
                had_hard_gates[kind] = _had_hard_gates(saved, version, kind)
            if had_hard_gates[kind]:
                message = "its gates use sigmoid, and the old default was hard_sigmoid."
                yield path, message, "for that, pass recurrent_activation='hard_sigmoid' to it"
        if writer.is_theano and meanings.theano_pads_otherwise(kind, layer.options):
            message = 'Theano padded otherwise for "same".'
            yield path, message, "pad half a window in front with a ZeroPadding layer"
        if writer.is_standalone and meanings.is_bilinear(kind, layer.options):
            message = "bilinear upsampling used another grid in standalone Keras 2."
            yield path, message, 'double with UpSampling2D(2), AveragePooling2D(2, 1, "same")'


def doubts(saved: Checkpoint, model: Checkpoint) -> list[Finding]:
    """One warning for each reason, at the first layer that it is about."""
    found: dict[str, Finding] = {}
    for path, message, fix in _reasons(saved, model):
        place = path.removesuffix("/cell")
        found.setdefault(message, Finding("unchecked", place, message, fix, model.root[place].name))
    return list(found.values())
