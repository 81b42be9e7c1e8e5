"""The passes' rules for weights that go into a model from the user's own code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from ..base.errors import warn
from ..edits.steps import Step
from ..model.checkpoint import Checkpoint
from ..model.live import LiveModel
from ..model.provenance import Provenance, Reader, Version
from .interface import WeightRewrite, WeightRule
from .pass_order import PASSES
from .pass_tools import built_in_layers

Rewrites = dict[str, WeightRewrite]  # By the path of the model's layer.


def _rules() -> Iterator[tuple[str, Version, WeightRule]]:
    """(name, version that brought the change, rule) for each pass that has a rule for weights."""
    for version_pass in PASSES:
        if version_pass.for_weights and version_pass.changed_in:
            yield version_pass.name, version_pass.changed_in, version_pass.for_weights


def for_model(
    upgraded: Checkpoint,
    writer: Provenance,
    model: LiveModel,
    sources: Mapping[str, str],
    *,
    is_own: bool,
) -> tuple[Rewrites, list[Step]]:
    """How old weights must change for the model's layers, and what a plan says of that.

    Args:
        sources: For each layer of the model, the path of the saved one that it is paired with.
        is_own: Whether the model was built from the file's config. The passes have then dealt with
            the layers that the config describes, which leaves those inside custom layers.
    """
    rewrites: Rewrites = {}
    steps = []
    for name, version, rule in _rules():
        if not writer.is_before(*version):
            continue
        count_before = len(rewrites)
        for path, kind, layer in built_in_layers(model):
            if path not in sources:
                continue
            old = upgraded.root[sources[path]].layer
            # A layer has a `config_path` only if the file's config describes it.
            old_settings = old.options if old and old.config_path is not None else None
            is_done = is_own and old_settings is not None
            if not is_done and (rewrite := rule.up(kind, layer.options, old_settings)):
                rewrites[path] = rewrite
        if len(rewrites) > count_before:
            steps.append(Step("upgrade", None, None, f"{name}: {rule.reason}"))
    return rewrites, steps


def for_reader(model: LiveModel, reader: Reader) -> Rewrites:
    """How the model's weights must change for the same code under an older Keras."""
    rewrites: Rewrites = {}
    for _, version, rule in _rules():
        if reader.is_before(*version):
            rewrites |= rule.down(model)
    return rewrites


def warn_if_version_is_lost(saved: Checkpoint, target: Path) -> None:
    """Warn if old weights still need a rule, and `target` will not record how old they are.

    Call this before a save to a format that stores neither config nor version.
    """
    for name, version, rule in _rules():
        if saved.provenance.is_before(*version) and rule.concerns(saved):
            warn(
                f"{target} will not record that its weights are for Keras 2's {name}. "
                "Call `repair()` first."
            )
