"""What the front end is given: the verdict, the findings, the tree and the layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.compare import CAUTIONS
from ..base import names
from ..base.errors import KerasFileError
from ..model.addressing import TensorsByPath, layer_name_at
from ..model.checkpoint import Checkpoint, Node
from ..tensors.tensor import Tensor
from . import comparison, summary
from .advice import Commands, advice
from .diff import Diff, Gap, can_subtract, text_for_nan_and_inf
from .layers import LayerView, layers_of, with_saved_model_names

if TYPE_CHECKING:
    from ..verbs.compare import Verdict

NanAndInf = Mapping[str, Mapping[str, str]]  # What `not_finite` says of each tensor.


def _mark(path: str, layer: str | None, level: str, message: str) -> dict[str, str | None]:
    return {"path": path, "layer": layer, "level": level, "message": message}


def _of_verdict(saved: Checkpoint, found: Verdict, commands: Commands | None) -> dict[str, Any]:
    result = found.comparison
    warnings = comparison.settings_first(result.warnings)
    groups = {"error": result.errors, "misplaced": result.misplaced, "warning": warnings}
    marks = [
        _mark(
            f.path,
            f.layer or layer_name_at(saved.root, f.path),
            level,
            f.message + (f" Fix: {f.fix}" if comparison.has_own_fix(f, result) else ""),
        )
        for level, findings in groups.items()
        for f in findings
    ]
    is_unsure = any(warning.kind in CAUTIONS for warning in result.warnings)
    verdict = {
        "title": comparison.headline(found),
        "level": "error" if not result.ok else "warning" if is_unsure else "ok",
        "lead": f"Cause: {result.cause}." if result.cause else comparison.changed_setting(result),
        "question": found.question,
    }
    shown: dict[str, Any] = {"verdict": verdict, "marks": marks}
    outcome = found.repair or found.refusal
    if outcome and (not result.ok or (found.refusal and is_unsure)):
        shown["advice"] = advice(saved, outcome, commands)
    return shown


def _of_diff(found: Diff) -> dict[str, Any]:
    first, second = (side.label for side in found._sides)
    level = "ok" if found.identical else "difference"
    verdict = {
        "title": found._verdict,
        "level": "error" if any(map(any, found._nan_and_inf.values())) else level,
        "question": f"The first is {first}, and the second is {second}.",
    }
    marks = [
        _mark(
            d.path,
            found._layer_of(d),
            "difference",
            f"{d.kind.replace('_', ' in ')}: {found._describe(d)}",
        )
        for d in found.differences
    ]
    in_second = {path: both[1] for path, both in found._nan_and_inf.items()}
    return {"verdict": verdict, "marks": [*_nan_and_inf_marks(found._sides[1], in_second), *marks]}


def _nan_and_inf_marks(side: Checkpoint, odd: NanAndInf) -> Iterator[dict[str, str | None]]:
    for path, kinds in odd.items():
        for kind, words in kinds.items():
            yield _mark(path, layer_name_at(side.root, path), kind, f"{words} in {side.label}")


def _with_nan_and_inf(shown: dict[str, Any], saved: Checkpoint, odd: NanAndInf) -> dict[str, Any]:
    """They lead the headline and the findings, since nothing else matters until they are gone."""
    if not (sentence := text_for_nan_and_inf(saved, odd)):
        return shown
    verdict = shown.get("verdict") or {"title": ""}
    if f"{saved.label} has " not in verdict["title"]:
        verdict = verdict | {"title": f"{sentence} {verdict['title']}".strip(), "level": "error"}
    return shown | {"verdict": verdict, "marks": [*_nan_and_inf_marks(saved, odd), *shown["marks"]]}


def only_in_second(checkpoint: Checkpoint, result: Verdict | Diff | None) -> list[str]:
    """The tensors of a diff's second side that get rows of their own."""
    if not isinstance(result, Diff):
        return []
    own = TensorsByPath(checkpoint.root)
    return [d.path for d in result.differences if d.kind == "only_second" and d.path not in own]


def with_second_side(checkpoint: Checkpoint, result: Verdict | Diff | None) -> Checkpoint:
    """The checkpoint to draw. In a diff, it also has the tensors that only the second side has."""
    root = checkpoint.root
    for path in only_in_second(checkpoint, result):
        assert isinstance(result, Diff)
        second, (owner, key) = result._sides[1].root, names.split(path)
        if second.get(owner) is None or key not in second[owner].weights:
            continue
        for place in names.ancestors(owner):
            if root.get(place) is None:
                root = root.with_node(place, replace(second[place], children={}, weights={}))
        node: Node = root[owner]
        weights = {**node.weights, key: second[owner].weights[key]}
        root = root.with_node(owner, replace(node, weights=weights))
    return checkpoint.with_root(root)


def code_findings(opened: Checkpoint) -> list[dict[str, str | None]]:
    """What `check` says of the file's code. A file of weights alone has none."""
    from ..verbs.gate.checking import code_in

    may_have_code = opened.config or opened.export.trace or opened.format == "pytorch"
    if not may_have_code or not isinstance(opened.path, Path) or opened.is_unpacked:
        return []
    paths = {node.name: path for path, node in opened.root.walk()}
    try:
        found = code_in(opened.path, opened)
    except (KerasFileError, OSError):  # It has been moved since it was opened.
        return []
    return [
        _mark(paths.get(each.path, ""), each.path or None, "code", each.message) for each in found
    ]


def _tell_namesakes_apart(entry: dict[str, Any], root: Node) -> None:
    """A legacy file has an attention's four kernels in one layer. They become `query/kernel` and so
    on.
    """
    counts, node = Counter(each["name"] for each in entry["weights"]), root.get(entry["path"])
    for each in (each for each in entry["weights"] if node and counts[each["name"]] > 1):
        weight = node.weights.get(names.split(each["path"])[1]) if node else None
        if weight and weight.stored_name:
            each["name"] = "/".join(weight.stored_name.removesuffix(":0").split("/")[-2:])
    for child in entry["children"]:
        _tell_namesakes_apart(child, root)


def _layer(view: LayerView) -> dict[str, Any]:
    return {
        "path": view.path,
        "holder": view.holder,
        "name": view.name,
        "full_name": view.full_name,
        "class": view.layer.class_name,
        "settings": view.settings,
        "output_shape": view.output_shape,
        "inputs": [source.path for source in view.inputs],
        "consumers": [consumer.path for consumer in view.consumers],
        "is_output": view.is_output,
        "calls": len(view.layer.calls),
        "marks": view.marks,
    }


def state(
    checkpoint: Checkpoint,
    result: Verdict | Diff | KerasFileError | None,
    odd: NanAndInf,
    custom_objects: Mapping[str, Any],
    code: list[dict[str, str | None]],
    commands: Commands | None = None,
) -> dict[str, Any]:
    """`result` is an error where a file should have been checked, and could not be."""
    found = summary.summarize(checkpoint, None, None, folds_state=False)
    facts = [*summary.head(found).items(), *summary.foot(found).items()]
    shown: dict[str, Any] = {"marks": []}
    if isinstance(result, KerasFileError):
        title = "It is from another Keras, and whether it loads was not checked."
        shown["verdict"] = {"title": title, "level": "warning", "lead": result.reason}
    elif isinstance(result, Diff):
        shown = _of_diff(result)
        if only_in_second(checkpoint, result):
            both = with_second_side(checkpoint, result)
            found = summary.summarize(both, None, None, folds_state=False)
    elif result:
        shown = _of_verdict(checkpoint, result, commands)
    elif checkpoint.is_only_a_graph:
        lead = "`repair` rebuilds it as one, and runs that against the graph."
        shown["verdict"] = {
            "title": "It is a graph, and no Keras model.",
            "level": "warning",
            "lead": lead,
        }
    shown["marks"] = [*shown["marks"], *code]
    _tell_namesakes_apart(found["tree"], checkpoint.root)
    layers = layers_of(with_saved_model_names(checkpoint), custom_objects)
    return _with_nan_and_inf(shown, checkpoint, odd) | {
        "facts": [[label, str(value)] for label, value in facts if value],
        "tree": found["tree"],
        "layers": [*map(_layer, layers)],
    }


def within(checkpoint: Checkpoint, most_bytes: float) -> dict[str, Tensor]:
    """As many of its tensors as there is room for."""
    tensors = {}
    for path, weight in checkpoint.root.all_weights().items():
        if weight.tensor.nbytes <= most_bytes:
            tensors[path], most_bytes = weight.tensor, most_bytes - weight.tensor.nbytes
    return tensors


def sides(path: str, tensor: Tensor, result: Verdict | Diff | None) -> list[tuple[str, Tensor]]:
    """What to draw for a tensor, with titles: in a diff, both sides and their difference."""
    if isinstance(result, Diff) and path not in TensorsByPath(result._sides[0].root):
        return [(f"Only in the second: {result._sides[1].label}", tensor)]
    if not isinstance(result, Diff) or path not in result._changed:
        return [("", tensor)]
    first, second = result._sides
    other = TensorsByPath(second.root)[path]
    try:
        other._read(0, min(1, other.size))
    except KerasFileError:
        return [(f"First: {first.label}. The second is no longer as it was.", tensor)]
    gap = [("Second minus first", Gap(tensor, other))] if can_subtract(tensor, other) else []
    return [(f"First: {first.label}", tensor), (f"Second: {second.label}", other), *gap]
