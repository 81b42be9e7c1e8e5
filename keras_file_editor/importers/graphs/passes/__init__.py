"""The rules that make a graph simpler, without turning any of it into a layer."""
