"""What a saved model is, in every format: weights, graph and provenance."""
