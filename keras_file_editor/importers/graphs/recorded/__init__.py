"""What Keras 2 recorded beside a SavedModel's graph: its layers, and how they train."""
