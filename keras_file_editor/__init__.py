"""Inspect, compare, edit and repair saved Keras models.

The names listed here are the public API. Every submodule is private.
"""

from .analysis.diff import Difference
from .analysis.findings import Comparison, Finding
from .editor import KerasFileEditor
from .errors import KerasFileError, KerasFileWarning, RepairError
from .repair.plan import Plan, Step
from .views.diff import Diff

__all__ = [
    "Comparison",
    "Diff",
    "Difference",
    "Finding",
    "KerasFileEditor",
    "KerasFileError",
    "KerasFileWarning",
    "Plan",
    "RepairError",
    "Step",
]
