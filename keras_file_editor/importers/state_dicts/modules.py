"""A state dict's tensors, grouped into the modules that they belong to."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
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
    """One PyTorch module with its weights, or a single parameter that belongs to none.

    Attributes:
        name: As in the state dict. Each layer of a stacked LSTM is a module, as `lstm.l1` is.
        kind: The Keras class that stands for its family. See `places.py`.
        weights: By PyTorch's names for them.
        parts: For each weight that PyTorch computes, the tensors that it is computed from. See
            `reparametrized.py`.
        is_stored_transposed: Whether the file has its matrix as (in, out), unlike a Linear's.
    """

    name: str
    kind: str
    weights: Weights = field(default_factory=dict)
    parts: dict[str, Weights] = field(default_factory=dict)
    is_stored_transposed: bool = False

    @property
    def holder(self) -> str:
        """The name of the module that it lies in: `blocks.0` for `blocks.0.conv`."""
        return self.name.rpartition(".")[0]

    @property
    def key(self) -> str:
        """The last part of its name: `conv` for `blocks.0.conv`."""
        return self.name.rpartition(".")[2]

    def folded(self, *, is_transposed: bool) -> Module:
        """A copy in which each weight that has `parts` is computed from them."""
        computed = reparametrized.folded(self.parts, self.name, is_transposed=is_transposed)
        return Module(self.name, self.kind, self.weights | computed)


def is_state_dict(saved: Checkpoint) -> bool:
    """Whether the file is PyTorch's own, or has no graph and names its tensors as PyTorch does."""
    roles = (key.rpartition(".")[2] for key in saved.root.weights)  # `weight` for `fc.weight`.
    usual = ("weight", "weight_g", "weight_orig", "original0")
    has_pytorch_names = any(
        role in usual or _OF_A_RECURRENT_LAYER.fullmatch(role) for role in roles
    )
    # Only PyTorch's own format keeps the order of the tensors.
    return saved.export.keeps_order or (has_pytorch_names and not saved.export.trace)


def is_bookkeeping(path: str, weight: OwnedWeight) -> bool:
    """Whether Keras makes this tensor by itself: a batch count, positions or a causal mask."""
    # Under these names, GPT-2 stores its causal mask (four axes) and a hidden score (a scalar).
    is_mask = path.endswith(("attn.bias", "masked_bias")) and weight.tensor.ndim in (0, 4)
    return is_mask or path.endswith(".inv_freq") or not is_float(weight.tensor.dtype)


def _module_and_role(path: str) -> tuple[str, str]:
    """Splits a tensor's name into the name of its module and its role there.

    fc.weight                    ("fc", "weight")
    lstm.bias_ih_l1_reverse      ("lstm.l1", "bias_ih_reverse")
    attention.in_proj_weight     ("attention.in_proj", "weight")
    class_token                  ("class_token", "value")
    """
    holder, _, role = path.rpartition(".")
    if match := _OF_A_RECURRENT_LAYER.fullmatch(role):
        stem, layer_number, direction = match.groups(default="")
        layer_key = f"l{layer_number}" if layer_number else ""
        return ".".join(filter(None, [holder, layer_key])), stem + direction
    if match := re.fullmatch(r"(in_proj|[qkv]_proj)_(weight|bias)", role):
        projection, weight_or_bias = match.groups()
        return f"{holder}.{projection}".lstrip("."), weight_or_bias
    if "norm" in holder.lower():
        role = _OLD_ROLES.get(role, role)
    return (holder, role) if role in _ROLES else (path, "value")


def _kind(weights: Weights) -> str:
    """The family that a module with these weights is of. "PReLU" stands for none of the others."""
    shapes = {role: weight.tensor.shape for role, weight in weights.items()}
    recurrent_shape = shapes.get("weight_hh", ())  # (gates * units, units)
    if len(recurrent_shape) == 2 and recurrent_shape[1] and "weight_ih" in shapes:
        rows, units = recurrent_shape
        gate_count = rows // units
        return layer_facts.cell_with(gate_count) or "PReLU"
    if "running_mean" in shapes:
        return "BatchNormalization"
    weight_shape = shapes.get("weight")
    if weight_shape is None:
        return "PReLU"
    # A LayerNorm over several axes has a weight and a bias of the same shape.
    if len(weight_shape) == 1 or shapes.get("bias") == weight_shape:
        return "LayerNormalization"
    return LINEAR if len(weight_shape) == 2 else CONVOLUTION


def _transposed(weight: OwnedWeight) -> OwnedWeight:
    return weight.rewritten(functools.partial(recipes.Transposed, axes=(1, 0)))


def _transpose_gpt2_matrices(modules: list[Module]) -> None:
    """Transposes, in place, the weights of Linear modules that are stored as (in, out).

    GPT-2's `Conv1D` is stored that way, and only a bias that does not fit can show it. One such
    module settles it for all whose names end alike, such as every `c_proj`.
    """
    linears = [module for module in modules if module.kind == LINEAR and "bias" in module.weights]
    # A Linear's weight is (out, in), and its bias (out,).
    transposed_keys = {
        module.key
        for module in linears
        if module.weights["bias"].tensor.shape != module.weights["weight"].tensor.shape[:1]
    }
    for module in linears:
        if module.key in transposed_keys:
            module.weights["weight"] = _transposed(module.weights["weight"])
            module.is_stored_transposed = True


def _thirds(weight: OwnedWeight) -> list[OwnedWeight]:
    """Cuts the weight into three equal parts along its first axis."""
    size = weight.tensor.shape[0] // 3
    cuts = (
        functools.partial(recipes.Sliced, axis=0, start=n * size, stop=(n + 1) * size)
        for n in range(3)
    )
    return [weight.rewritten(cut) for cut in cuts]


def _linear_in(holder: str, key: str, by_name: Mapping[str, Module]) -> Module | None:
    """The module `holder.key`, if there is one and it is a Linear."""
    module = by_name.get(f"{holder}.{key}".lstrip("."))
    return module if module and module.kind == LINEAR else None


def _first_linear_in(
    holder: str, keys: Iterable[str], by_name: Mapping[str, Module]
) -> Module | None:
    for key in keys:
        if module := _linear_in(holder, key, by_name):
            return module
    return None


def _separate_projections(holder: str, by_name: Mapping[str, Module]) -> list[Module]:
    """The Linear modules for the query, the key and the value. Empty unless it has all three."""
    for keys in _SEPARATE:
        linears = [module for key in keys if (module := _linear_in(holder, key, by_name))]
        if len(linears) == len(keys):
            return linears
    return []


def _attention_weights(
    fused: Module | None, separate: list[Module], output: Module
) -> Weights | None:
    """The weights as `query_weight`, `query_bias` and so on. None if `fused` has no thirds."""
    weights: Weights = {}
    if fused:
        for role, weight in fused.weights.items():
            if weight.tensor.shape[0] % 3:
                return None
            for projection, third in zip(("query", "key", "value"), _thirds(weight)):
                weights[f"{projection}_{role}"] = third
    for projection, linear in [*zip(PROJECTIONS, separate), ("output", output)]:
        for role, weight in linear.weights.items():
            weights[f"{projection}_{role}"] = weight
    return weights


def _attention_in(holder: str, by_name: Mapping[str, Module]) -> tuple[Module, list[Module]] | None:
    """Joins the projections that lie in `holder` into one attention module.

    Returns that module and those that it is made of, or None if a projection is missing.
    """
    name = holder
    output = _first_linear_in(holder, _OUTPUTS.split(), by_name)
    if output is None:  # In BERT it lies beside the holder: `attention.self`, `attention.output`.
        name, _, _ = holder.rpartition(".")
        output = _linear_in(name, "output.dense", by_name)
    separate = _separate_projections(holder, by_name)
    fused_linear = _first_linear_in(holder, _FUSED, by_name)
    if output is None or not (separate or fused_linear):
        return None
    # Beside separate projections, `in_proj` may have only their biases, and is then no Linear.
    fused = fused_linear or by_name.get(f"{holder}.in_proj".lstrip("."))
    weights = _attention_weights(fused, separate, output)
    if weights is None:
        return None
    members = [module for module in (*separate, fused, output) if module]
    return Module(name, "EinsumDense", weights), members


def _with_attention(modules: list[Module]) -> Iterator[Module]:
    """Yields the modules, with each attention's projections joined where the first one stood."""
    by_name = {module.name: module for module in modules}
    joined: set[Module] = set()
    for module in modules:
        holder, key = module.holder, module.key
        is_projection = key in _FUSED or any(key in keys for keys in _SEPARATE)
        if is_projection and module not in joined and (result := _attention_in(holder, by_name)):
            attention, members = result
            joined.update(members)
            by_name[module.name] = attention
    for module in modules:
        # The first projection was replaced by its attention above. The others are left out.
        is_replaced = by_name[module.name] is not module
        if is_replaced or module not in joined:
            yield by_name[module.name]


def _grouped(saved: Checkpoint) -> list[Module]:
    """Groups the file's tensors into modules by their names, and works out each one's family."""
    by_name: dict[str, Module] = {}
    for path, stored in saved.root.all_weights().items():
        weight = saved_weight(path, stored)
        if is_bookkeeping(path, weight):
            continue
        if reparametrization := reparametrized.part_of(path):
            name, role, part = reparametrization
            module = by_name.setdefault(name, Module(name, ""))
            module.parts.setdefault(role, {})[part] = weight
        else:
            name, role = _module_and_role(path)
            by_name.setdefault(name, Module(name, "")).weights[role] = weight
    for module in by_name.values():
        for role, parts in module.parts.items():
            # Until it is folded, a part stands in for the weight. Unknown parts raise only then.
            module.weights[role] = reparametrized.stand_in(parts) or next(iter(parts.values()))
        module.kind = _kind(module.weights)
    # Only a convolution may be a transposed one, which has to be known before it can be folded.
    return [
        module if module.kind == CONVOLUTION else module.folded(is_transposed=False)
        for module in by_name.values()
    ]


def _mark_embeddings(modules: list[Module], embedding_count: int) -> None:
    """Changes the kind of the modules that are named as embeddings, if there are just so many.

    Only its name tells an Embedding from a Linear without a bias, so the count must bear that out.
    """
    embeddings = [
        module
        for module in modules
        if module.kind == LINEAR
        and list(module.weights) == ["weight"]
        and _EMBEDDING_NAME.search(module.key)
    ]
    if len(embeddings) == embedding_count:
        for module in embeddings:
            module.kind = "Embedding"


def modules_of(saved: Checkpoint, *, has_attention: bool, embedding_count: int) -> list[Module]:
    """The state dict's modules, in the file's order.

    Args:
        has_attention: Whether the Keras model has attention layers. If not, attention's Linear
            modules stay apart.
        embedding_count: How many Embedding layers the Keras model has.
    """
    modules = _grouped(saved)
    _transpose_gpt2_matrices(modules)
    _mark_embeddings(modules, embedding_count)
    return list(_with_attention(modules)) if has_attention else modules
