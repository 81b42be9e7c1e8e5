"""A saved Python function as an expression, worked out from its bytecode without running it."""
