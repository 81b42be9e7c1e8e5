"""The notebook editor."""
