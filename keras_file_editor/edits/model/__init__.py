"""The edits of the model itself. Each changes a graph whose layers own their weights.

`operations/edit_model.py` reads that graph, calls one of these, mends the shapes, and records it.
"""
