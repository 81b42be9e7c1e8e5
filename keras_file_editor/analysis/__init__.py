"""Checkpoints in, plain results out."""
