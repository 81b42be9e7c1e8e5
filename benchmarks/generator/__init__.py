"""Seeded random models. It runs under Keras 2 and under Keras 3, without this project."""
