"""The passes that only a conversion for another reader runs."""
