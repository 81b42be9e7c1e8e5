"""The functions that a Lambda or a TensorFlow op layer may call, as Keras operations."""
