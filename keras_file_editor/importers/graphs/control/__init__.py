"""Loops and branches, as operations that Keras can save. No module here knows the source.

`loops.py` first lowers a loop's body once, for any step (`one_step.py`). If `cells.py` finds
recurrent cells in that, and all else can be computed for every step at once, the loop becomes
those layers. Otherwise it is unrolled.
"""
