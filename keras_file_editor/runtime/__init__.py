"""The only code that imports Keras, and so the only user of `keras.src`."""
