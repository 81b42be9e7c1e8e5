"""Masks: how each Keras passes them on, and how one Keras's are written out for another."""
