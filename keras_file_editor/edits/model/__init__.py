"""The edits of the model itself. Each changes a graph whose layers own their weights.

`verbs/edit_model.py` reads that graph, calls one of these, mends the shapes, and records it.
"""
