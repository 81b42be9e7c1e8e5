"""Giving a module the weights of a state dict that our own reader has read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...base import text
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint


def load_state(module: Any, saved: Checkpoint) -> None:
    if not isinstance(module, torch.nn.Module):
        raise KerasFileError(f"Expected a `torch.nn.Module`. Received: {type(module).__name__}")
    state = {}
    for path, weight in saved.root.all_weights().items():
        array = np.asarray(weight.tensor)
        array = (
            array.astype("float32") if array.dtype.name.startswith(("bfloat", "float8")) else array
        )
        state[weight.stored_name or path.replace("/", ".")] = torch.from_numpy(array)
    if state and all(key.startswith("module.") for key in state) and not hasattr(module, "module"):
        state = {
            key.removeprefix("module."): value for key, value in state.items()
        }  # DataParallel's.
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise KerasFileError(f"it does not fit the module: {str(error)[:400]}") from None
    # A safetensors file has a tied weight under only one of its names.
    own = {key: value for key, value in module.state_dict().items() if torch.is_tensor(value)}
    loaded = {own[key].data_ptr() for key in state if key in own}
    if lacking := [key for key in missing if key not in own or own[key].data_ptr() not in loaded]:
        raise KerasFileError(f"it lacks the module's {text.some_of([*map(repr, lacking)])}.")
    if unexpected:
        raise KerasFileError(
            f"the module has no place for {text.some_of([*map(repr, unexpected)])}."
        )
