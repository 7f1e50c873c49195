"""A model's inputs, generated or read from the files that people have."""
