"""A model's graph as Keras code."""
