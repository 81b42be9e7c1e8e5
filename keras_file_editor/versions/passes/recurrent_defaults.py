"""Recurrent layers have other defaults for `reset_after` and `recurrent_activation`."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...model.checkpoint import Checkpoint
from ...model.graph import Component
from ...model.live import LiveModel
from ..interface import Migration, Note, Pass
from ..pass_tools import built_in_layers, caution


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Write the old defaults into a recurrent layer whose config leaves them out."""
    if layer.class_name in ("GRU", "GRUCell") and "reset_after" not in layer.settings:
        layer.settings["reset_after"] = False
        yield Note("`reset_after` was False when this was saved; it defaults to True now.")
    gated = (
        layer.class_name.removesuffix("Cell") in ("LSTM", "GRU") or "ConvLSTM" in layer.class_name
    )
    if gated and "recurrent_activation" not in layer.settings and migration.crosses(layer, 2, 3):
        layer.settings["recurrent_activation"] = "hard_sigmoid"
        yield Note(
            "`recurrent_activation` defaulted to hard_sigmoid when this was saved.", "silent"
        )


def _had_hard_gates(saved: Checkpoint, kind: str) -> bool:
    """Whether the gates of the file's layers of this class used hard_sigmoid.

    The file's config says so, or without one the default of the Keras that wrote it.
    """
    if saved.architecture is None:
        # A CuDNN layer, named like `cu_dnnlstm_1`, always had sigmoid gates.
        if any("cudnn" in (node.name or "").replace("_", "") for _, node in saved.root.walk()):
            return False
        # The default changed in 2.3 for an LSTM and a GRU, and only in Keras 3 for a ConvLSTM.
        return "ConvLSTM" in kind or saved.provenance.is_before(2, 3)
    return any(
        "hard_sigmoid" in map(layer.settings.get, ("recurrent_activation", "inner_activation"))
        for layer in saved.architecture.walk()
        if layer.class_name.startswith(kind.removesuffix("Cell"))
    )


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    """Warn where the model's gates use sigmoid, and the weights were trained with hard_sigmoid."""
    if not saved.provenance.is_before(3):
        return
    first_of_kind: dict[str, str] = {}
    for path, kind, layer in built_in_layers(model):
        if layer.options.get("recurrent_activation") == "sigmoid":
            first_of_kind.setdefault(kind, path)
    for kind, path in first_of_kind.items():
        if _had_hard_gates(saved, kind):
            message = "its gates use sigmoid, and the old default was hard_sigmoid."
            fix = "for that, pass recurrent_activation='hard_sigmoid' to it"
            yield caution(model, path, message, fix)


PASS = Pass("changed_default", _rewrite, changed_in=(3,), judge=_judge)
