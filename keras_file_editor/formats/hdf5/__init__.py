"""Reading and writing HDF5 itself, whatever a file keeps in it."""
