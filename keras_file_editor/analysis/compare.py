"""Keras's verdict on loading a checkpoint into a model, and what Keras would let through."""

from __future__ import annotations

from collections.abc import Iterator

from ..base import names
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node, Weight, built_in_kind, chosen_name
from ..model.live import live
from ..model.training_state import training_state
from ..tensors.tensor import casts_exactly, dtype_name, is_float
from .findings import Comparison, Finding
from .loading import Loading, fits

# Warnings that bear on the predictions. `repair` and `load_into` pass them on.
CAUTIONS = {"setting", "graph", "order", "unchecked"}
_WARNINGS = {*CAUTIONS, "dtype", "state_skipped", "packaging_note"}
# Errors that Keras itself does not raise for.
LOADS_SILENTLY = {"role", "class", "quantized", "changed_meaning", "surplus_object"}


class _Judge:
    def __init__(self, saved: Checkpoint, model: Checkpoint, loading: Loading) -> None:
        self.saved, self.model = dict(saved.root.walk()), dict(model.root.walk())
        self.saved_state, self.model_state = training_state(saved.root), training_state(model.root)
        self.pairs = {
            target: source
            for target, source in loading.pairs().items()
            if not self.is_state(target, self.model_state)
        }
        self.optimizers = {t: s for t, s in loading.pairs().items() if t not in self.pairs}
        self.match_count = 0

    @staticmethod
    def is_state(path: str, state: dict) -> bool:
        return bool(state) and any(place in state for place in names.ancestors(path))

    def objects(self) -> Iterator[Finding]:
        """The findings about the model's weights: those that the file lacks, has in another form,
        or has too many of.
        """
        missing: dict[str, None] = {}
        for target, source in self.pairs.items():
            wanted, saved = self.model[target], self.saved.get(source)
            if live(wanted).loads != "mirror":
                if live(wanted).loads == "unknown":
                    message = "its class stores weights in its own way, which cannot be checked."
                    yield Finding("unchecked", source, message, layer=wanted.name)
                elif live(wanted).open_weights and not (saved and saved.weights):
                    missing.setdefault(source.removesuffix("/_lookup_layer"))
            elif saved is not None:
                yield from self.weights(source, saved, target, wanted)
            elif wanted.weights:
                absent = (p for p in names.ancestors(source) if p not in self.saved)
                missing[next(absent)] = None
        holders = {source: self.model[target] for target, source in self.pairs.items()}
        for path in missing:
            node = holders.get(path) or self.model.get(path) or Node()
            shapes = {key: weight.tensor.shape for key, weight in node.weights.items()}
            listed = ", ".join(f"{w.role} {shapes[k]}" for k, w in node.weights.items())
            yield Finding(
                "missing_object",
                path,
                f"the model has it, the file does not{f' ({listed})' if listed else ''}.",
                layer=node.name,
            )
        yield from self.surplus()

    def surplus(self) -> Iterator[Finding]:
        """The outermost saved objects with weights that nothing in the model would load."""
        reached = {place for source in self.pairs.values() for place in names.ancestors(source)}
        read, reported = set(self.pairs.values()), set()
        for path, node in self.saved.items():
            if node.weights and path not in read and not self.is_state(path, self.saved_state):
                top = next((p for p in names.ancestors(path) if p not in reached), path)
                if top not in reported:
                    reported.add(top)
                    yield Finding(
                        "surplus_object",
                        top,
                        "the file has it, and no layer of the model would read it.",
                        layer=self.saved[top].name,
                    )

    def weights(self, source: str, saved: Node, target: str, wanted: Node) -> Iterator[Finding]:
        """What is wrong with loading one saved object's weights into one of the model's."""
        kinds = built_in_kind(source, saved), built_in_kind(target, wanted)
        differ = kinds[0] != kinds[1] and {*kinds} != {"Dense", "EinsumDense"}
        if (
            differ
            and {*kinds} <= layer_facts.WITH_WEIGHTS
            and wanted.weights
            and fits(saved, wanted)
        ):
            message = f"a saved {kinds[0]} would load into a {kinds[1]}."
            yield Finding("class", source, message, layer=wanted.name)
            return
        if saved.weights and not wanted.weights and not live(wanted).is_built:
            message = "the model's layer is not built, so it has no weights yet to load into."
            yield Finding("surplus_weight", source, message, layer=wanted.name)
            return
        for key in sorted({*saved.weights, *wanted.weights}, key=names.natural):
            held, needed = saved.weights.get(key), wanted.weights.get(key)
            problem = _weight_problem(held, needed, wanted)
            self.match_count += problem is None or problem[0] == "dtype"
            if problem:
                yield Finding(
                    problem[0],
                    names.join(source, key),
                    *problem[1:],
                    layer=wanted.name,
                    weight=(needed and needed.role) or (held and held.role) or None,
                    saved_shape=held.tensor.shape if held else None,
                    model_shape=needed.tensor.shape if needed else None,
                )

    def state(self) -> Iterator[Finding]:
        """The optimizer and metric state that Keras would skip, or would raise on."""
        for path, kind in self.saved_state.items():
            if path not in self.optimizers.values() and self.saved[path].holds_data():
                why = (
                    "the model is not compiled with it"
                    if kind == "optimizer"
                    else "Keras 3 keeps none"
                )
                message = f"the {kind} state will be skipped: {why}."
                yield Finding("state_skipped", path, message)
        for target, source in self.optimizers.items():
            wanted, saved = self.model[target], self.saved.get(source) or Node()
            if len(saved.weights) != len(wanted.weights):
                if not any(weight.tensor.shape for weight in saved.weights.values()):
                    continue  # The file has no slots, so nothing is lost.
                message = (
                    f"the optimizer state will be skipped: the file has {len(saved.weights)} "
                    f"variables for it, and the model's optimizer has {len(wanted.weights)}."
                )
                yield Finding("state_skipped", source, message, layer=wanted.name)
            elif not fits(saved, wanted):
                message = "the optimizer state has other shapes than the model's, so Keras raises."
                yield Finding("optimizer", source, message, layer=wanted.name)

    def assets(self) -> Iterator[Finding]:
        """The lookup layers that would be left without a vocabulary."""
        for target, source in self.pairs.items():
            wanted, saved = self.model[target], self.saved.get(source)
            parent = names.split(target)[0]
            inside = parent and live(self.model[parent]).needs_assets
            if live(wanted).needs_assets and not inside and not (saved and saved.assets):
                yield Finding(
                    "missing_assets",
                    source,
                    "its vocabulary is neither in the file nor in the model.",
                    "call `adapt` or `set_vocabulary` on the layer, then save the model as .keras",
                    layer=wanted.name,
                )

    def misplaced(self) -> Iterator[Finding]:
        """Objects that load, although a chosen name puts one of the two somewhere else."""
        present = {t: s for t, s in self.pairs.items() if t and s in self.saved}
        wanted = {p: n for p, node in self.model.items() if p and (n := chosen_name(p, node))}
        held = {p: n for p, node in self.saved.items() if p and (n := chosen_name(p, node))}
        at_home = {t: s for t, s in present.items() if self.saved[s].name == self.model[t].name}
        homes, stayed = set(at_home), set(at_home.values())
        waiting = {n: p for p, n in wanted.items() if p not in homes and self.model[p].holds_data()}
        astray = {n: p for p, n in held.items() if p not in stayed and self.saved[p].holds_data()}
        reported: set[str] = set()
        for target, source in present.items():
            saved, node = self.saved[source], self.model[target]
            if target in at_home or reported.intersection(names.ancestors(source)):
                continue
            if not (saved.holds_data() and node.holds_data() and fits(saved, node)):
                continue
            if (home := waiting.get(held.get(source, ""))) is not None:
                message = f"it would load into {node.name!r}; the model has it at {home!r}."
            elif (stray := astray.get(wanted.get(target, ""))) is not None:
                message = f"it would load into {node.name!r}, which the file has at {stray!r}."
            else:
                continue
            reported.add(source)
            yield Finding("misplaced", source, message, layer=saved.name)


def _weight_problem(
    held: Weight | None, needed: Weight | None, wanted: Node
) -> tuple[str, str] | None:
    """(kind, message)"""
    if needed is None:
        assert held
        message = f"the file has it, with shape {held.tensor.shape}; the model does not."
        return "surplus_weight", message
    shape, dtype = needed.tensor.shape, needed.tensor.dtype
    if held is None:
        return "missing_weight", f"the model has it, with shape {shape}; the file does not."
    if held.tensor.shape != shape:
        return "shape", f"shape {held.tensor.shape} in the file, {shape} in the model."
    known = layer_facts.KNOWN_ROLES
    home = next((k for k, w in wanted.weights.items() if w.role and w.role == held.role), None)
    if held.role != needed.role and (home or (held.role in known and needed.role in known)):
        return "role", f"the saved {held.role} would load into {needed.role}."
    stored = held.tensor.dtype
    if stored == dtype or (stored.kind in "iu" and dtype.kind in "iu" and not shape):
        return None  # The backends differ in how wide a counter is.
    change = f"{dtype_name(stored)} in the file, {dtype_name(dtype)} in the model"
    if stored.name in ("int8", "uint8") and is_float(dtype):
        return "quantized", f"{change}: quantized values would load without their scale."
    if is_float(stored) and not is_float(dtype):
        return "quantized", f"{change}: the values would be cut to whole numbers."
    if (stored.kind in "OSU") != (dtype.kind in "OSU") or stored.name.startswith(
        ("void", "float8")
    ):
        return "unreadable", f"{change}, which Keras cannot convert."
    loss = "" if casts_exactly(stored, dtype) else ", losing precision"
    return "dtype", f"{change}: it will be cast{loss}."


def compare(
    saved: Checkpoint,
    model: Checkpoint,
    *,
    strict: bool = False,
    known: list[Finding] | None = None,
) -> Comparison:
    """Judge loading `saved` into `model`. `known` holds findings that were made elsewhere."""
    judge = _Judge(saved, model, Loading(saved, model))
    found = [*(known or ()), *judge.objects(), *judge.assets(), *judge.state(), *judge.misplaced()]
    return sort_findings(saved.label, judge.match_count, found, strict)


def is_error(finding: Finding) -> bool:
    """Whether it makes a comparison fail even without `strict`."""
    return finding.kind not in _WARNINGS


def sort_findings(source: str, match_count: int, found: list[Finding], strict: bool) -> Comparison:
    """Divide findings into errors, misplaced weights and warnings.

    With `strict`, warnings are errors.
    """
    misplaced = [finding for finding in found if finding.kind == "misplaced"]
    mild = set() if strict else _WARNINGS
    warnings = [finding for finding in found if finding.kind in mild]
    errors = [f for f in found if f.kind != "misplaced" and f.kind not in mild]
    return Comparison(source, match_count, errors, misplaced, warnings)
