"""The one list of functions that a saved model may name, by the name that it uses."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..model.provenance import Provenance
from ..runtime.keras_internals import import_keras
from ..tensors.tensor import as_dtype
from . import creating, rearranging
from .batch_axis import BatchAxis
from .operands import fixed, is_tensor
from .sizes import Size, UnsupportedError, shape_of
from .tables import ELEMENTWISE, KERAS_BACKEND, TENSORFLOW

# These compute on their arguments and do nothing else, so `keras.ops` can be asked directly.
_KERAS_OPS = """
    abs absolute add all any argmax argmin cast ceil clip concatenate cos cumsum divide einsum elu
    equal erf exp expand_dims flip floor gelu greater hard_sigmoid leaky_relu less log log1p
    log_softmax logical_and logical_not logical_or logsumexp matmul max maximum mean min minimum
    moveaxis multiply negative norm normalize not_equal one_hot ones_like pad power prod relu relu6
    repeat round rsqrt sigmoid sign silu sin softmax softplus split sqrt square squeeze stack std
    stop_gradient subtract sum swapaxes take tanh tile transpose var where zeros_like
""".split()
# These have no weights, and compute the same in every Keras.
_LAYERS = """
    Add Subtract Multiply Average Maximum Minimum Concatenate add subtract multiply average maximum
    minimum concatenate Cropping1D Cropping2D ZeroPadding1D ZeroPadding2D Reshape Permute
""".split()
_ACTIVATIONS = ("relu", "elu", "sigmoid", "softmax", "softplus", "softsign", "tanh")
_DTYPES = ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
# Keywords of TensorFlow's that are hints, or that only matter for complex numbers.
_CHANGE_NO_VALUE = (
    *("name", "conjugate", "a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "dtype_hint"),
    *("shift", "align", "optimize", "bad_indices_policy"),
)
_DEFAULTS = {"k": 0, "num_rows": -1, "num_cols": -1, "padding_value": 0, "index_type": "int32"}
_CHANGED_IN_TENSORFLOW_2 = {
    "tensorflow.image.resize": "tf.image.resize, which has another grid",
    "tensorflow.dropout": "tf.nn.dropout, whose second argument means something else",
}
_ALIASES = (
    (r"^(tf_keras|keras\.api|keras\.src|tensorflow(\.python|\.compat\.v[12])?\.keras)\b", "keras"),
    (r"^keras\.backend\.(tensorflow|theano)_backend\b", "keras.backend"),
    (r"^tensorflow\.compat\.v1\.", "tensorflow.v1."),
    # TensorFlow 1's `tf.diag` is not `tf.linalg.diag`: it doubles the number of axes.
    (r"^(tensorflow(?:\.v1)?)\.(diag|diag_part)$", r"\1.tensor_\2"),
    (r"^(tensorflow(?:\.v1)?)\.linalg\.transpose$", r"\1.matrix_transpose"),
    (
        r"^(tensorflow(?:\.v1)?)\.(compat\.v2\.)?(math\.|nn\.|linalg\.|dtypes\.|__operators__\.)?",
        r"\1.",
    ),
)


def canonical(name: str) -> str:
    """One name for a function that its library exports under several."""
    for pattern, replacement in _ALIASES:
        name = re.sub(pattern, replacement, name)
    return name


def _keras_op(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Call `keras.ops.<name>` for a Lambda from Keras 3.

    It needs a tensor, and sizes that are fixed.
    """
    flat = import_keras().tree.flatten([arguments, keywords])
    if not any(map(is_tensor, flat)):
        raise UnsupportedError(f"it calls {name} on no tensor")
    for value in (*arguments, *keywords.values()):
        if isinstance(value, Size):
            fixed(value)  # This raises, as the size is free.
    return getattr(import_keras().ops, name)(*arguments, **keywords)


def _layer(name: str, *arguments: Any, **keywords: Any) -> Any:
    return getattr(import_keras().layers, name)(*arguments, **keywords)


def _as_the_handler_takes_them(
    function: Callable[..., Any], name: str, keywords: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of a call of `name` that its handler, `function`, takes.

    TensorFlow saves every keyword, also those that the handlers have no use for. Such a keyword is
    dropped if it changes no value, and is refused otherwise.
    """
    parameters = inspect.signature(function).parameters
    result: dict[str, Any] = {}
    for key, value in keywords.items():
        is_off = value is None or value is False or (key in _DEFAULTS and _DEFAULTS[key] == value)
        if key in parameters:
            result.setdefault(key, value)
        elif key.startswith("adjoint_") and value:  # For real numbers, that is the transpose.
            result[key.replace("adjoint", "transpose")] = True
        elif not is_off and key not in _CHANGE_NO_VALUE:
            raise UnsupportedError(f"it calls {name} with `{key}={value!r}`, which Keras lacks")
    # TensorFlow's `name` only labels the op. A handler's own `name` means something else.
    return {key: value for key, value in result.items() if key != "name"}


def _activations(source: Provenance) -> dict[str, Callable[..., Any]]:
    """The functions of `keras.activations`, as the file's writer defined them."""
    old, new = KERAS_BACKEND, import_keras().activations
    return {
        **{name: old[name] for name in _ACTIVATIONS},
        **{name: getattr(new, name) for name in ("selu", "gelu", "swish", "silu")},
        "mish": ELEMENTWISE["mish"],  # Keras's function takes no symbolic tensor.
        "exponential": old["exp"],
        "linear": old["identity"],
        "hard_sigmoid": old["hard_sigmoid"] if source.is_before(3) else new.hard_sigmoid,
    }


class KnownFunctions:
    """The functions and constants that a Lambda or an op layer may use, by canonical name."""

    def __init__(self, source: Provenance) -> None:
        self._source, self._batch = source, BatchAxis()
        self._functions: dict[str, Callable[..., Any]] = {
            **{f"tensorflow.{name}": each for name, each in TENSORFLOW.items()},
            **{f"keras.backend.{name}": each for name, each in KERAS_BACKEND.items()},
            **{f"keras.activations.{name}": each for name, each in _activations(source).items()},
            **{f"keras.ops.{name}": functools.partial(_keras_op, name) for name in _KERAS_OPS},
            **{f"keras.layers.{name}": functools.partial(_layer, name) for name in _LAYERS},
            "keras.ops.shape": lambda x: tuple(shape_of(x)),
            "keras.ops.reshape": lambda x, newshape: rearranging.reshape(x, newshape),
            "numpy.array": lambda value, dtype=None: np.array(
                fixed(value), dtype and as_dtype(dtype)
            ),
            "numpy.zeros": lambda shape, dtype="float64": creating.fill(fixed(shape), 0, dtype),
            "numpy.ones": lambda shape, dtype="float64": creating.fill(fixed(shape), 1, dtype),
            "keras.random.normal": TENSORFLOW["random.normal"],
            "numpy.prod": lambda values: math.prod(fixed(values)),
            **{
                f"{module}.{name}": getattr(math, name)
                for module in ("numpy", "math")
                for name in ("sqrt", "log", "exp")
            },
        }
        self.constants: dict[str, Any] = {
            **{f"{module}.{name}": name for module in ("tensorflow", "numpy") for name in _DTYPES},
            **{f"{module}.newaxis": None for module in ("tensorflow", "numpy")},
            **{f"{module}.pi": math.pi for module in ("math", "numpy")},
            "tensorflow.image.ResizeMethod.BILINEAR": "bilinear",
            "tensorflow.image.ResizeMethod.NEAREST_NEIGHBOR": "nearest",
        }

    def find(self, name: str) -> Callable[..., Any]:
        """The handler for a function's full name, such as `tensorflow.math.exp`.

        Raises if there is none.
        """
        key = canonical(name)
        if key in _CHANGED_IN_TENSORFLOW_2 and self._source.is_before(2, 3):
            raise UnsupportedError(
                f"it calls {_CHANGED_IN_TENSORFLOW_2[key]} in TensorFlow 1 than in 2, and the file "
                "does not say which it ran on"
            )
        # A TensorFlow 1 function has a `v1.` handler only if it differs from TensorFlow 2's.
        handler = self._functions.get(key) or self._functions.get(key.replace(".v1.", "."))
        if handler is None and "random" in key:
            raise UnsupportedError(f"it draws random numbers with {name}")
        if handler is None:
            raise UnsupportedError(f"it calls {name}, which is not among the known functions")
        if key.startswith(("keras.ops.", "keras.layers.")):  # These get every keyword as it is.
            return lambda *arguments, **keywords: self._batch.call(handler, arguments, keywords)
        return lambda *arguments, **keywords: self._batch.call(
            handler, arguments, _as_the_handler_takes_them(handler, name, keywords)
        )
