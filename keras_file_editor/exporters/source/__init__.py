"""A model's graph as Keras code.

1. `from_graph.py` makes a `tree.py` of the program: one function for each model, and one statement
   for each call. `idioms.py` recognises the workarounds of a rebuilt file meanwhile.
2. `folding.py` and `loops.py` fold what repeats. `parameters.py` finds what differs in that, and
   `sizes.py` gives the classes their arguments.
3. `naming.py` joins short expressions, and names the variables and the functions.
4. `expanding.py` checks that the program still makes the same calls.
5. `printing.py` and `layout.py` write it down.
"""
