"""Lazy tensors, and the recipes that derive one from others."""
