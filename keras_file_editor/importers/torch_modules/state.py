"""Giving a module the weights of a state dict that our own reader has read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...base import text
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint


def _state_dict(saved: Checkpoint) -> dict[str, Any]:
    """The file's weights as PyTorch's tensors, by their stored names."""
    state = {}
    for path, weight in saved.root.all_weights().items():
        array = np.asarray(weight.tensor)
        if array.dtype.name.startswith(("bfloat", "float8")):  # `from_numpy` does not take these.
            array = array.astype("float32")
        state[weight.stored_name or path.replace("/", ".")] = torch.from_numpy(array)
    return state


def _still_lacking(module: Any, state: dict[str, Any], missing: list[str]) -> list[str]:
    """The `missing` keys, without those whose tensor was loaded under another name.

    A safetensors file has a tied weight under only one of its names.
    """
    tensors = {key: value for key, value in module.state_dict().items() if torch.is_tensor(value)}
    # Two names of one tied weight have the same address in memory.
    loaded = {tensors[key].data_ptr() for key in state if key in tensors}
    return [key for key in missing if key not in tensors or tensors[key].data_ptr() not in loaded]


def load_state(module: Any, saved: Checkpoint) -> None:
    """Loads the file's weights into the module. Raises unless each side has all of the other's."""
    if not isinstance(module, torch.nn.Module):
        raise KerasFileError(f"Expected a `torch.nn.Module`. Received: {type(module).__name__}")
    state = _state_dict(saved)
    if state and all(key.startswith("module.") for key in state) and not hasattr(module, "module"):
        # It was saved from a DataParallel around the module.
        state = {key.removeprefix("module."): value for key, value in state.items()}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise KerasFileError(f"it does not fit the module: {str(error)[:400]}") from None
    if lacking := _still_lacking(module, state, missing):
        raise KerasFileError(f"it lacks the module's {text.some_of([*map(repr, lacking)])}.")
    if unexpected:
        raise KerasFileError(
            f"the module has no place for {text.some_of([*map(repr, unexpected)])}."
        )
