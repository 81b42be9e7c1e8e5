"""From what another framework or runtime saved to Keras layers that own their weights."""
