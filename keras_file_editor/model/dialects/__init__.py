"""One reader and one writer for each way in which a config records a model's wiring."""
