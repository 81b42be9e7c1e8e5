"""How each paired weight gets into the model: unchanged, cast, dequantized or resized."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ..analysis.feature_order import Reordering
from ..base import names
from ..base.errors import RepairError
from ..edits.steps import Loss, Step
from ..model import layer_facts
from ..model.addressing import TensorsByPath, layer_name_at
from ..model.automatic_names import class_behind
from ..model.checkpoint import Node, Weight, gate_count
from ..model.int8_scales import scale_layout
from ..model.live import live
from ..tensors import recipes
from ..tensors.surgery import only_regroups
from ..tensors.tensor import Tensor, casts_exactly, dtype_name, is_float
from . import fusion
from .evidence import Evidence
from .layer_inputs import packed_layers
from .pairing import Match, Pairing
from .routes import Route

# {path of the model's layer: what changes one of its weights, given the recipe and the role}
Rewrites = Mapping[str, Callable[[recipes.Recipe, str | None], recipes.Recipe]]


@dataclass
class Transfer:
    """The recipes by model path, with the steps that they amount to."""

    made: dict[str, recipes.Recipe] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # The saved weight behind each.
    steps: list[Step] = field(default_factory=list)
    why_not: dict[str, str] = field(default_factory=dict)  # By saved path and by model path.
    kept: int = 0
    used_up: int = 0  # Parameters of scales that went into dequantized weights.
    is_rewritten: bool = False  # Whether a weight has other values, for a change in Keras.


def _with_sources_changed(
    recipe: recipes.Recipe, change: Callable[..., recipes.Recipe], role: str | None
) -> recipes.Recipe:
    return recipe.mapped(lambda step: change(step, role) if type(step) is recipes.Saved else step)


class _Transferrer:
    def __init__(self, pairing: Pairing, reorderings: Mapping[str, Reordering]) -> None:
        self.reorderings = reorderings
        self.pairing = pairing
        self.saved, self.model, self.fill = pairing.saved, pairing.model, pairing.fill
        self.result = Transfer()

    @functools.cached_property
    def packed(self) -> list[dict[str, bool]]:
        return [packed_layers(flow) if flow else {} for flow in self.pairing.flows]

    def is_packed(self, match: Match) -> bool:
        """Whether the layer's input comes from a Flatten or the like, on either side."""
        verdicts = []
        for packed, side, path in zip(self.packed, (self.saved, self.model), match[:2]):
            if known := [place for place in names.ancestors(str(path)) if place in packed]:
                verdicts.append(packed[known[-1]])
            elif side is self.model or not self._packers(self.model.root) >= self._packers(
                side.root
            ):
                verdicts.append("Flatten" in self._packers(side.root))
        return any(verdicts)

    @staticmethod
    def _packers(root: Node) -> set[str]:
        """The classes in a tree that lay features side by side, such as Flatten and Concatenate."""
        found = (
            class_behind(n.layer.class_name if n.layer else names.split(p)[1])
            for p, n in root.walk()
        )
        return {kind for kind in found if kind and layer_facts.of(kind).packs_features}

    def why_not_resize(self, match: Match, held: Weight, needed: Weight) -> str | None:
        """Why keeping the overlap of the two shapes would make no sense. None if it does."""
        old, new = held.tensor.shape, needed.tensor.shape
        kind = live(self.model.root[match.target]).base or ""
        if len(old) != len(new) or not is_float(needed.tensor.dtype):
            return f"{old} cannot be resized to {new}"
        if "Conv" in kind and old[:-2] != new[:-2]:
            return f"a {old[:-2]} window has no overlap with a {new[:-2]} one"
        known = {weight.role: weight.input_axis for weight in layer_facts.of(kind).weights}
        axis = known.get(needed.role or "", None if needed.role == "bias" else 0)
        if kind == "EinsumDense" and needed.role == "kernel":
            axis = 0
        if axis is not None and old[axis] != new[axis] and self.is_packed(match):
            return "its input is flattened or concatenated, so the overlap would mean nothing"
        return None

    def dequantized(self, match: Match, key: str, wanted: Node) -> recipes.Recipe:
        """The recipe that turns a saved int8 weight back into floats, by its scale."""
        saved = self.saved.root[match.source]
        roles = {match.roles.get(k) or weight.role: k for k, weight in saved.weights.items()}
        role = match.roles.get(key) or saved.weights[key].role
        scale = roles.get(f"{role}_scale")
        mode = layer_facts.quantization_mode(saved.layer.options) if saved.layer else None
        shapes = [saved.weights[k].tensor.shape for k in (key, scale) if k]
        layout = (
            scale_layout(shapes[0], shapes[1], live(wanted).base, live(wanted).options, role)
            if scale and len(shapes[0]) > 1
            else None
        )
        # Without a config, only the shape tells int8 from int4, which packs two values a byte.
        is_int8 = mode == "int8" or (
            mode is None and any(w.tensor.shape == shapes[0] for w in wanted.weights.values())
        )
        if not scale or layout is None or not is_int8:
            raise RepairError(
                f"{match.source!r} is quantized in a way that cannot be "
                "undone here. Quantize the model the same way with `model.quantize(...)`.",
                file=self.saved.label,
                path=match.source,
            )
        self.result.used_up += saved.weights[scale].tensor.size
        paths = (names.join(match.source, k) for k in (key, scale))
        values, factors = map(recipes.Saved, paths)
        return recipes.Dequantized(values, factors, *layout)

    def weight(self, match: Match, key: str, other: str) -> Iterator[Step]:
        """Make the recipe for one of the model's weights from a saved one, and yield the steps that
        it takes.

        The weight is dequantized, reshaped, cast, and then resized or reordered, each only if
        needed. One that cannot be resized gets no recipe, and `why_not` gets the reason.
        """
        wanted = self.model.root[match.target]
        held, needed = self.saved.root[match.source].weights[key], wanted.weights[other]
        source, target = names.join(match.source, key), names.join(match.target, other)
        old, new = held.tensor, needed.tensor
        if is_float(old.dtype) and new.dtype.name in ("int8", "uint8"):
            raise RepairError(
                f"{source!r} is float, and the model's is quantized. "
                "Repair into the float model, then call `model.quantize(...)` on it.",
                file=self.saved.label,
                path=source,
            )
        recipe: recipes.Recipe = recipes.Saved(source)
        dtype, steps = old.dtype, []
        if old.dtype.name in ("int8", "uint8") and is_float(new.dtype):
            recipe, dtype = self.dequantized(match, key, wanted), new.dtype
            recipe = recipes.Converted(recipe, dtype.name)
            steps.append(Step("dequantize", source, target, "int8 into a float weight", "cast"))
        if (
            match.reason is Evidence.HINT
            and old.shape != new.shape
            and only_regroups(old.shape, new.shape)
        ):
            recipe = recipes.Reshaped(recipe, new.shape)
            steps.append(Step("reshape", source, target, f"{old.shape} to {new.shape}"))
            old = Tensor(new.shape, old.dtype)
        why_not = self.why_not_resize(match, held, needed) if old.shape != new.shape else None
        if (dtype_name(dtype) == "string") != (dtype_name(new.dtype) == "string"):
            why_not = "one is text and the other is not"
        if why_not:
            self.result.why_not |= {source: why_not, target: why_not}
            return
        is_counter = dtype.kind in "iu" and new.dtype.kind in "iu" and not new.shape
        if dtype_name(dtype) != dtype_name(new.dtype) and not is_counter:
            loss: Loss | None = None if casts_exactly(dtype, new.dtype) else "cast"
            recipe = recipes.Converted(recipe, new.dtype.name)
            steps.append(Step("cast", source, target, f"{dtype.name} to {new.dtype.name}", loss))
        if old.shape != new.shape:
            gates = gate_count(self.model.root, match.target)
            how = f"{old.shape} to {new.shape}" + (", gate by gate" if gates > 1 else "")
            layer_name = layer_name_at(self.model.root, match.target)
            if layer_name and needed.role:
                how = f"the {needed.role} of {layer_name!r}, from {how}"
            rest: recipes.Recipe = recipes.Value(recipes.Snapshot(new))
            if self.fill is not None:
                rest = recipes.Filled(new.shape, new.dtype.name, self.fill)
                how += f", filled with {self.fill:g}"
            recipe = recipes.Resized(recipe, rest, gates)
            steps.append(Step("resize", source, target, how, "resize"))
        elif target in self.reorderings:
            axis, shuffle = self.reorderings[target]
            recipe = recipes.Reordered(recipe, axis, tuple(shuffle.order.tolist()))
            steps.append(Step("reorder", source, target, shuffle.cause))
        if key != other:
            steps.append(Step("move", source, target, f"it is the layer's {needed.role}"))
        self.result.made[target] = recipe
        if old is held.tensor:  # The optimizer's slots are not reshaped, and start afresh.
            self.result.sources[target] = source
        self.result.kept += math.prod(map(min, old.shape, new.shape))
        yield from steps

    def rewrite(self, rewrites: Rewrites) -> None:
        """Change the saved values that go into these layers, but not what a resize adds to them."""
        for target, recipe in self.result.made.items():
            path, key = names.split(target)
            if path in rewrites:
                role = self.model.root[path].weights[key].role
                self.result.made[target] = _with_sources_changed(recipe, rewrites[path], role)
                self.result.is_rewritten = True

    def route(self, route: Route) -> Iterator[Step]:
        """Make the recipes for a hinted split, fusion or move of weights, and yield their steps."""
        held, needed = (
            {path: TensorsByPath(side.root)[path] for path in paths}
            for side, paths in zip((self.saved, self.model), route)
        )
        (source, old), (target, new) = next(iter(held.items())), next(iter(needed.items()))
        made: list[recipes.Recipe] = [recipes.Saved(source)]
        action, reason = "move", "hinted"
        if len(needed) > 1:
            made = [*fusion.split(source, old.shape, [each.shape for each in needed.values()])]
            action, reason = "split", f"one of {len(needed)} parts of {old.shape}"
        elif len(held) > 1:
            made = [fusion.fused(target, new.shape, {p: each.shape for p, each in held.items()})]
            action, reason = "fuse", f"{len(held)} parts make {new.shape}"
        elif old.shape != new.shape:
            if not only_regroups(old.shape, new.shape):
                raise RepairError(
                    f"the hint sends {source!r} {old.shape} to {target!r} {new.shape}. For a "
                    "transpose or another size, use `derive` or `resize_weight`.",
                    file=self.saved.label,
                )
            made = [recipes.Reshaped(made[0], new.shape)]
            action, reason = "reshape", f"{old.shape} to {new.shape}"
        for recipe, (target, new) in zip(made, needed.items()):
            yield Step(action, ", ".join(held), target, reason)
            dtypes = {each.dtype for each in held.values()}
            if any(is_float(dtype) != is_float(new.dtype) for dtype in dtypes):
                raise RepairError(
                    f"only one of {source!r} and {target!r} holds floats, and a hint does not "
                    "quantize or dequantize.",
                    file=self.saved.label,
                )
            if dtypes != {new.dtype}:
                is_exact = all(casts_exactly(dtype, new.dtype) for dtype in dtypes)
                recipe, how = recipes.Converted(recipe, new.dtype.name), f"to {new.dtype.name}"
                yield Step("cast", source, target, how, None if is_exact else "cast")
            self.result.made[target] = recipe
            self.result.kept += new.size
            if action == "move":
                self.result.sources[target] = source


def transfer(
    pairing: Pairing,
    matches: list[Match],
    reorderings: Mapping[str, Reordering],
    rewrites: Rewrites,
) -> Transfer:
    """The recipes that fill the model's weights from the matched and the hinted ones."""
    transferrer = _Transferrer(pairing, reorderings)
    for match in matches:
        for key, other in match.keys:
            transferrer.result.steps += transferrer.weight(match, key, other)
    for route in pairing.hinted.routes:
        transferrer.result.steps += transferrer.route(route)
    transferrer.rewrite(rewrites)
    return transferrer.result
