"""What takes the place of `keras.ops` for a reader that lacks them."""
