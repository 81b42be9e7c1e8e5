"""A state dict's tensors, grouped into the modules that they belong to."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...model import layer_facts
from ...model.checkpoint import Checkpoint
from ...model.owned import OwnedWeight
from ...model.owners import saved_weight
from ...tensors import recipes
from ...tensors.tensor import is_float
from . import reparametrized

Weights = dict[str, OwnedWeight]
# A family of modules goes by the Keras class that stands for it. `places.py` lists them all.
LINEAR, CONVOLUTION = "Dense", "Conv2D"
PROJECTIONS = ("query", "key", "value", "output")

_OF_A_RECURRENT_LAYER = re.compile(r"((?:weight|bias)_(?:ih|hh))(?:_l(\d+))?(_reverse)?")
_OLD_ROLES = {"gamma": "weight", "beta": "bias"}  # As the first BERT checkpoints have them.
_ROLES = {"weight", "bias", "running_mean", "running_var"}
_EMBEDDING_NAME = re.compile(r"emb|^w[tp]e$|^shared$", re.IGNORECASE)
# The names that libraries give to attention's Linear modules.
_SEPARATE = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv"),
    ("w_q", "w_k", "w_v"),
    ("W_q", "W_k", "W_v"),
    ("query_proj", "key_proj", "value_proj"),
    ("q_linear", "k_linear", "v_linear"),
)
_FUSED = ("in_proj", "qkv", "c_attn", "qkv_proj", "to_qkv")
_OUTPUTS = "out_proj o_proj out_lin out o proj c_proj to_out to_out.0 wo w_o W_o fc_out output_proj"


@dataclass(eq=False)
class Module:
    """
    Attributes:
        name: As in the state dict. Each layer of a stacked LSTM is a module, as `lstm.l1` is.
        kind: The Keras class that stands for its family. See `places.py`.
        weights: By PyTorch's names for them.
        parts: For a weight that PyTorch computes, what from. See `reparametrized.py`.
    """

    name: str
    kind: str
    weights: Weights = field(default_factory=dict)
    parts: dict[str, Weights] = field(default_factory=dict)

    def folded(self, *, is_transposed: bool) -> Module:
        computed = reparametrized.folded(self.parts, self.name, is_transposed=is_transposed)
        return Module(self.name, self.kind, self.weights | computed)


def is_state_dict(saved: Checkpoint) -> bool:
    endings = (key.rpartition(".")[2] for key in saved.root.weights)
    usual = ("weight", "weight_g", "weight_orig", "original0")
    is_named_so = any(end in usual or _OF_A_RECURRENT_LAYER.fullmatch(end) for end in endings)
    return saved.export.keeps_order or (is_named_so and not saved.export.trace)


def is_bookkeeping(path: str, weight: OwnedWeight) -> bool:
    """A count of batches, a table of positions or a causal mask, which Keras makes by itself."""
    is_mask = path.endswith(("attn.bias", "masked_bias")) and weight.tensor.ndim in (0, 4)
    return is_mask or path.endswith(".inv_freq") or not is_float(weight.tensor.dtype)


def _module_and_role(path: str) -> tuple[str, str]:
    holder, _, role = path.rpartition(".")
    if found := _OF_A_RECURRENT_LAYER.fullmatch(role):
        return ".".join(filter(None, [holder, found[2] and f"l{found[2]}"])), found[1] + (
            found[3] or ""
        )
    if found := re.fullmatch(r"(in_proj|[qkv]_proj)_(weight|bias)", role):
        return f"{holder}.{found[1]}".lstrip("."), found[2]
    role = _OLD_ROLES.get(role, role) if "norm" in holder.lower() else role
    return (holder, role) if role in _ROLES else (path, "value")


def _kind(weights: Weights) -> str:
    shapes = {role: weight.tensor.shape for role, weight in weights.items()}
    if (
        len(recurrent := shapes.get("weight_hh", ())) == 2
        and recurrent[1]
        and "weight_ih" in shapes
    ):
        return layer_facts.cell_with(recurrent[0] // recurrent[1]) or "PReLU"
    if "running_mean" in shapes:
        return "BatchNormalization"
    main = shapes.get("weight")
    if main is None:
        return "PReLU"
    if len(main) == 1 or shapes.get("bias") == main:
        return "LayerNormalization"
    return LINEAR if len(main) == 2 else CONVOLUTION


def _transposed(weight: OwnedWeight) -> OwnedWeight:
    return weight.rewritten(functools.partial(recipes.Transposed, axes=(1, 0)))


def _turn_gpt2_matrices(modules: list[Module]) -> None:
    """GPT-2's `Conv1D` is a Linear that is stored as (in, out). Only its bias can show that."""
    linear = [m for m in modules if m.kind == LINEAR and "bias" in m.weights]
    turned = {
        module.name.rpartition(".")[2]
        for module in linear
        if module.weights["bias"].tensor.shape != module.weights["weight"].tensor.shape[:1]
    }
    for module in linear:
        if module.name.rpartition(".")[2] in turned:
            module.weights["weight"] = _transposed(module.weights["weight"])


def _thirds(weight: OwnedWeight) -> list[OwnedWeight]:
    size = weight.tensor.shape[0] // 3
    cuts = (
        functools.partial(recipes.Sliced, axis=0, start=n * size, stop=(n + 1) * size)
        for n in range(3)
    )
    return [weight.rewritten(cut) for cut in cuts]


def _attention_in(holder: str, named: Mapping[str, Module]) -> tuple[Module, list[Module]] | None:
    """(the attention module, the Linear modules that it is made of), if `holder` has those."""

    def linear(name: str, inside: str = holder) -> Module | None:
        found = named.get(f"{inside}.{name}".lstrip("."))
        return found if found and found.kind == LINEAR else None

    # In BERT, the output's Linear lies beside the holder: `attention.self` and `attention.output`.
    outputs = [*map(linear, _OUTPUTS.split()), linear("output.dense", holder.rpartition(".")[0])]
    output = next(filter(None, outputs), None)
    parts = next((found for each in _SEPARATE if all(found := [*map(linear, each)])), [])
    fused = next(filter(None, map(linear, _FUSED)), named.get(f"{holder}.in_proj".lstrip(".")))
    if output is None or not (parts or (fused and fused.kind == LINEAR)):
        return None
    weights: Weights = {}
    for role, weight in fused.weights.items() if fused else ():
        if weight.tensor.shape[0] % 3:
            return None
        weights |= {f"{name}_{role}": third for name, third in zip(PROJECTIONS, _thirds(weight))}
    for name, part in [*zip(PROJECTIONS, parts), ("output", output)]:
        weights |= {f"{name}_{role}": each for role, each in (part.weights if part else {}).items()}
    name = holder.rpartition(".")[0] if output is outputs[-1] else holder
    return Module(name, "EinsumDense", weights), [*filter(None, [*parts, fused, output])]


def _with_attention(modules: list[Module]) -> Iterator[Module]:
    named, used = {module.name: module for module in modules}, set[Module]()
    for module in modules:
        holder, _, last = module.name.rpartition(".")
        is_part = last in _FUSED or any(last in each for each in _SEPARATE)
        if module not in used and is_part and (found := _attention_in(holder, named)):
            used.update(found[1])
            named[module.name] = found[0]
    for module in modules:
        if module not in used or named[module.name] is not module:
            yield named[module.name]


def _grouped(saved: Checkpoint) -> list[Module]:
    named: dict[str, Module] = {}
    for path, stored in saved.root.all_weights().items():
        weight = saved_weight(path, stored)
        if is_bookkeeping(path, weight):
            continue
        if found := reparametrized.part_of(path):
            name, role, part = found
            module = named.setdefault(name, Module(name, ""))
            module.parts.setdefault(role, {})[part] = weight
        else:
            name, role = _module_and_role(path)
            named.setdefault(name, Module(name, "")).weights[role] = weight
    for module in named.values():
        for role, parts in module.parts.items():
            module.weights[role] = reparametrized.stand_in(parts) or next(iter(parts.values()))
        module.kind = _kind(module.weights)
    # Only a convolution may be a transposed one, which has to be known before it can be folded.
    return [
        module if module.kind == CONVOLUTION else module.folded(is_transposed=False)
        for module in named.values()
    ]


def modules_of(saved: Checkpoint, *, has_attention: bool, embedding_count: int) -> list[Module]:
    """In the file's order. The arguments describe the model that they are to go into.

    Attention's Linear modules stay apart for a model without attention layers. And only names tell
    an Embedding from a Linear without a bias, so they count only if they find as many as
    the model has.
    """
    modules = _grouped(saved)
    _turn_gpt2_matrices(modules)
    tables = [m for m in modules if m.kind == LINEAR and [*m.weights] == ["weight"]]
    tables = [m for m in tables if _EMBEDDING_NAME.search(m.name.rpartition(".")[2])]
    for module in tables if len(tables) == embedding_count else ():
        module.kind = "Embedding"
    return list(_with_attention(modules)) if has_attention else modules
