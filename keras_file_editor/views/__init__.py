"""Results in, something to look at out."""
