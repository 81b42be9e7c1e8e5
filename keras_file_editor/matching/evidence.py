"""The kinds of evidence on which two layers are paired."""

from enum import StrEnum


class Evidence(StrEnum):
    """Each member's value is how a plan words it."""

    NONE = ""  # For the two whole models, and for a pair that is only being tried out.
    HINT = "hinted"
    LAYER_NAME = "same layer name"
    STORED_NAME = "the name that is stored with its weights"
    PAIRED_MEMBERS = "same layers inside"
    WIRING = "same place in the graph"
    ATTRIBUTE_NAME = "same attribute name"
    CREATION_ORDER = "the order in which they were made"
    SEARCH = "class, shapes and order"
    KERAS_LOADER = "Keras's older layout"  # Keras itself would load the one into the other.

    @property
    def extends_to_sublayers(self) -> bool:
        """Whether a plan also gives it as the reason for the attributes inside the two layers."""
        return self in (Evidence.HINT, Evidence.LAYER_NAME, Evidence.PAIRED_MEMBERS)
