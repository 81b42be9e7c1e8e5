"""Files that hold named tensors and no model."""
