"""One module for each change between Keras versions. `migrate.PASSES` gives their order."""
