"""A live PyTorch module, which comes in by way of ONNX."""
