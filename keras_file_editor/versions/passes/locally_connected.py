"""LocallyConnected1D and 2D, which Keras 3 has removed.

Such a layer is a convolution with another kernel at each position. So its windows are laid side by
side along the channels, and an EinsumDense has a matrix for each position.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ...model.config import write_nested
from ...model.graph import Component
from ...ops.windows import window_entries
from ...runtime import built_ins
from ...runtime.build import deserialize
from ...runtime.keras_internals import import_keras
from ...runtime.screening import require_safe
from ...tensors import recipes
from ..interface import Migration, Note, Pass
from ..pass_tools import per_axis

_RANKS = {"LocallyConnected1D": 1, "LocallyConnected2D": 2}
_FOR_TRAINING = (
    *("kernel_regularizer", "bias_regularizer", "activity_regularizer"),
    *("kernel_constraint", "bias_constraint"),
)


def _compute(settings: dict[str, Any], rank: int, x: Any) -> Any:
    """Compute a locally connected layer on the symbolic `x`, as an EinsumDense on its windows."""
    keras = import_keras()
    sizes, strides = (per_axis(settings[key], rank) for key in ("kernel_size", "strides"))
    windows = keras.ops.concatenate(window_entries(x, sizes, strides, [1] * rank), -1)
    # In the equation, `a` is the batch, `d` a window's entries and `e` the filters.
    positions = "bc"[:rank]
    for_training = write_nested({key: settings.get(key) for key in _FOR_TRAINING})
    require_safe(for_training, {})
    return keras.layers.EinsumDense(
        f"a{positions}d,{positions}de->a{positions}e",
        (*windows.shape[1:-1], settings["filters"]),
        activation=settings.get("activation"),
        bias_axes=f"{positions}e" if settings.get("use_bias", True) else None,
        trainable=settings.get("trainable", True),
        **deserialize(for_training, {}),
    )(windows)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Note how Keras operations can compute the layer, for the `functions` pass to put in.

    Only the usual form is known. The other two implementations, and channels first, store their
    kernels in other layouts.
    """
    settings, activation = layer.settings, layer.settings.get("activation") or "linear"
    if layer.class_name not in _RANKS or layer.class_name in migration.custom:
        return
    is_usual = (
        settings.get("implementation", 1) == 1
        and settings.get("padding") == "valid"
        and settings.get("data_format") != "channels_first"
    )
    is_built_in = isinstance(activation, str) and built_ins.has_activation(activation)
    means_the_same = is_built_in and "hard_" not in activation  # hard_sigmoid has a new slope.
    if is_usual and means_the_same and not migration.source.is_theano:
        migration.functions[layer] = functools.partial(_compute, settings, _RANKS[layer.class_name])
        yield Note(f"Keras 3 has no {layer.class_name}; an EinsumDense on its windows is the same.")


def _move_weights(layer: Component, migration: Migration) -> Iterator[Note]:
    """Move the layer's weights to the EinsumDense in the nested model that has replaced it."""
    if migration.saved_classes.get(layer) in _RANKS and layer.graph:
        (dense,) = [each for each in layer.layers if each.class_name == "EinsumDense"]
        weights, layer.objects = layer.weights(), {}
        if weights:
            # The kernel's (positions, entries, filters) becomes (rows, columns, entries, filters).
            kernel, *others = weights
            shape = (*dense.settings["output_shape"][:-1], *kernel.tensor.shape[1:])
            reshaped = kernel.rewritten(functools.partial(recipes.Reshaped, shape=shape))
            dense.set_weights([reshaped, *others])
    return iter(())


PASS = Pass("locally_connected", _rewrite, changed_in=(3,))
WEIGHTS = Pass("locally_connected", _move_weights, changed_in=(3,))
