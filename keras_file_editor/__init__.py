"""Inspect, compare, edit and repair saved Keras models.

The names listed here are the public API. Every submodule is private.
"""

from .analysis.diff import Difference
from .analysis.findings import Comparison, Finding
from .analysis.verification import LayerDifference, Verification
from .base.errors import KerasFileError, KerasFileWarning, RepairError
from .editor import KerasFileEditor
from .edits.plan import Plan
from .edits.steps import Step
from .runtime.original import Original
from .tensors.derived import Derived
from .views.diff import Diff

__all__ = [
    "Comparison",
    "Derived",
    "Diff",
    "Difference",
    "Finding",
    "KerasFileEditor",
    "KerasFileError",
    "KerasFileWarning",
    "LayerDifference",
    "Original",
    "Plan",
    "RepairError",
    "Step",
    "Verification",
]
