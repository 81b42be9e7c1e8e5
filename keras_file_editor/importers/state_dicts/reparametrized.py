"""Modules whose weight PyTorch computes in each call, from tensors that it stores in its place.

    weight normalization     weight_g * weight_v / norm(weight_v)
    spectral normalization   weight_orig / (weight_u @ matrix(weight_orig) @ weight_v)
    pruning                  weight_orig * weight_mask

`torch.nn.utils.parametrizations` stores the first two under `parametrizations.weight`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from ...base.errors import RepairError
from ...model.owned import OwnedWeight
from ...tensors import recipes

Weights = dict[str, OwnedWeight]
_NEWER_NAMES = {"original0": "g", "original1": "v", "original": "orig", "0._u": "u", "0._v": "v"}
_NEWER = re.compile(r"(.*?)\.?parametrizations\.(\w+)\.(original[01]?|0\._[uv])")
_OLDER = re.compile(r"(.*?)\.?\b(weight|bias)_(g|v|u|orig|mask)")


def part_of(path: str) -> tuple[str, str, str] | None:
    """Splits `conv.weight_g` into (module, weight, part): `("conv", "weight", "g")`.

    Returns None for a plain weight.
    """
    if match := _NEWER.fullmatch(path):
        module, weight, newer_part = match.groups()
        return module, weight, _NEWER_NAMES[newer_part]
    if match := _OLDER.fullmatch(path):
        module, weight, part = match.groups()
        return module, weight, part
    return None


def stand_in(parts: Weights) -> OwnedWeight | None:
    """The part that has the computed weight's shape, so that the module can be paired by it."""
    if "orig" in parts:  # Spectral normalization or pruning. Weight normalization has "g" and "v".
        return parts["orig"]
    return parts.get("v") if "g" in parts else None


def _computed_weight(parts: Weights, name: str, is_transposed: bool) -> OwnedWeight:
    if parts.keys() == {"g", "v"}:
        return parts["v"].rewritten(recipes.WeightNormalized, parts["g"])
    if parts.keys() == {"orig", "u", "v"}:
        # PyTorch takes the matrix's rows from the outputs, which a transposed kernel has second.
        output_axis = 1 if is_transposed else 0
        make = functools.partial(recipes.SpectrallyNormalized, axis=output_axis)
        return parts["orig"].rewritten(make, parts["u"], parts["v"])
    if parts.keys() == {"orig", "mask"}:
        return parts["orig"].rewritten(functools.partial(recipes.Calculated, "*"), parts["mask"])
    raise RepairError(
        f"the weight of {name!r} is computed by code that the file does not have. In PyTorch, call "
        "`torch.nn.utils.parametrize.remove_parametrizations` on that module, and save again."
    )


def folded(parts: Mapping[str, Weights], name: str, *, is_transposed: bool) -> Weights:
    """The weights that the module `name` computes with in `eval` mode."""
    return {
        role: _computed_weight(its_parts, name, is_transposed) for role, its_parts in parts.items()
    }
