"""The only code that imports Keras, and so the only user of `keras.src`."""

from .build import UnbuildableError, build_model, custom_classes_of
from .described import Reference
from .internals import import_keras, to_numpy
from .load import load_into
from .record import describe, serialize

__all__ = [
    "Reference",
    "UnbuildableError",
    "build_model",
    "custom_classes_of",
    "describe",
    "import_keras",
    "load_into",
    "serialize",
    "to_numpy",
]
