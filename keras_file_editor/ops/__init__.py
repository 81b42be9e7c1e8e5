"""The functions of TensorFlow and of Keras's old backend, in terms of Keras's operations."""

# Importing a module registers its handlers in `tables.py`.
from . import creating, images, keras_backend, rearranging, tensorflow, windows, with_settings  # noqa: F401
