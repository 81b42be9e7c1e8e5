"""What the checkpoints of one run have in common, so that a plan refuses any other file."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from ..base import names
from ..base.errors import RepairError
from ..model import preset, trace
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Checkpoint, chosen_name
from ..model.entries import entries, is_entry, is_tensor_reference, name_of
from ..model.provenance import Layout
from ..model.training_state import without_state
from ..tensors.tensor import dtype_name

# These differ between the checkpoints of one model, or between two starts of its script.
_INCIDENTAL = ("compile_config", "shared_object_id", "seed")


def config_digest(checkpoint: Checkpoint) -> str | None:
    if checkpoint.config is None:
        return None
    config = checkpoint.config.value
    if checkpoint.provenance.layout is Layout.FLAT or checkpoint.provenance.is_before(3):
        # An upgrade writes the compile settings into the plan, so they must be the same too.
        config = {
            **config,
            "training": [config.get("compile_config"), checkpoint.training_config],
        }
    automatic: dict[str, str] = {}
    for entry in entries(config):
        name = name_of(entry) if is_entry(entry) else None
        if name and is_automatic(name, entry["class_name"]):
            automatic.setdefault(name, f"#{len(automatic)}")

    def plain(value: Any, is_name: bool = False) -> Any:
        if isinstance(value, dict):
            return {k: plain(v, k == "name") for k, v in value.items() if k not in _INCIDENTAL}
        if isinstance(value, list):
            is_reference = is_tensor_reference(value)
            return [plain(item, is_reference and not index) for index, item in enumerate(value)]
        return automatic.get(value, value) if is_name and isinstance(value, str) else value

    import hashlib  # OpenSSL is slow to load, and a summary has no use for it.

    return hashlib.sha256(json.dumps(plain(config), sort_keys=True).encode()).hexdigest()


def _surely_chosen(layer_names: dict[str, str]) -> dict[str, str]:
    """A name that is also the layer's key may be an automatic one."""
    return {path: name for path, name in layer_names.items() if name != names.split(path)[1]}


def graph_digests(checkpoint: Checkpoint, signature: str | None = None) -> tuple[str | None, ...]:
    """Those of its traced graph, and of the subgraphs in that."""
    export = checkpoint.export.for_signature(signature) if signature else checkpoint.export
    if export.trace is None:
        return None, None
    return trace.digest(export.trace()), trace.digest_of_subgraphs(export.trace())


def values_digest(checkpoint: Checkpoint) -> str:
    import hashlib

    hashed = hashlib.sha256()
    for weight in without_state(checkpoint.root).all_weights().values():
        for block in weight.tensor._blocks():
            hashed.update(block.tobytes())
    return hashed.hexdigest()


class Fingerprint(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`graph` is for a plan that was made from a traced graph, and `values` for one that holds some
    of its file's weights. Both are new in plan format 3.
    """

    weights: dict[str, str]  # Such as "float32[4, 6]".
    state: dict[str, str]
    layer_names: dict[str, str]
    config: str | None
    graph: str | None = None
    values: str | None = None
    signature: str | None = None  # The one that `graph` is of, if the user chose it.
    subgraphs: str | None = None  # The loops and branches in `graph`, from plan format 4 on.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Fingerprint:
        root = without_state(checkpoint.root)
        tensors = {path: weight.tensor for path, weight in checkpoint.root.all_weights().items()}
        weights = {
            p: f"{dtype_name(tensors[p].dtype)}{[*tensors[p].shape]}" for p in root.all_weights()
        }
        # Counters are left out: their width depends on the backend.
        state = {p: str([*t.shape]) for p, t in tensors.items() if p not in weights and t.shape}
        named = {p: name for p, node in root.walk() if p and (name := chosen_name(p, node))}
        return cls(weights, state, named, config_digest(checkpoint))

    @property
    def has_task(self) -> bool:
        return any(path.startswith(f"{preset.TASK}/") for path in self.weights)

    def check(self, checkpoint: Checkpoint) -> None:
        found = Fingerprint.of(checkpoint)
        compared = [(self.weights, found.weights)]
        compared += [(self.state, found.state)] if found.state else []
        if self.layer_names and any(node.name for _, node in checkpoint.root.walk()):
            compared.append((_surely_chosen(self.layer_names), _surely_chosen(found.layer_names)))
        problems = [
            f"{path!r} is {held.get(path, 'absent')}, but should be {wanted.get(path, 'absent')}"
            for wanted, held in compared
            for path in wanted | held
            if wanted.get(path) != held.get(path)
        ]
        if self.config and found.config and self.config != found.config:
            problems.append("its config describes another model")
        if not problems and self.graph:
            graph, subgraphs = graph_digests(checkpoint, self.signature)
            if self.graph != graph or self.subgraphs not in (None, subgraphs):
                problems.append("its traced graph, or a constant in that, is another")
        if not problems and self.values and self.values != values_digest(checkpoint):
            problems.append("the plan holds weights of the one file that it was made for")
        if problems:
            raise RepairError(
                f"the plan does not fit this file: {problems[0]}. It may be "
                "repaired already; if not, make a plan for it with `plan_repair`.",
                file=checkpoint.label,
            )
