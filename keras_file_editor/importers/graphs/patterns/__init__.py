"""The rules that recognise a layer among operations. Each file draws its pattern at the top.

A pattern checks one thing after another with `require`, which says why it misses. A miss does no
harm: the operations then stay as they are, and compute the same.
"""
