"""Making a Keras model of built-in layers and operations from a traced graph.

`rebuild.py` has the steps in their order.
"""
