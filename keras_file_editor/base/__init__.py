"""Errors, limits, paths and plain text."""
