"""Reading a saved Python function as data. Nothing here runs it."""
