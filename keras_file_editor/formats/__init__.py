"""Bytes to checkpoints and back. Reading goes by content, writing by the target's name."""

from .reading import read
from .registry import for_file_name, named
from .writing import default_output, format_for_reader, is_for_javascript, target_format, write

__all__ = [
    "default_output",
    "for_file_name",
    "format_for_reader",
    "is_for_javascript",
    "named",
    "read",
    "target_format",
    "write",
]
