"""Edits as values, their history, and the plan that holds them."""
