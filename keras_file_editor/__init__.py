"""Inspect, compare, edit and repair saved Keras models.

The names listed here are the public API. Every submodule is private.
"""

from .analysis.findings import Comparison, Finding
from .editor import KerasFileEditor
from .errors import KerasFileError, KerasFileWarning, RepairError
from .repair.plan import Plan, Step

__all__ = [
    "Comparison",
    "Finding",
    "KerasFileEditor",
    "KerasFileError",
    "KerasFileWarning",
    "Plan",
    "RepairError",
    "Step",
]
