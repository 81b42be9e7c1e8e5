"""Matching, version rules and the plan: checkpoints in, edits out."""
