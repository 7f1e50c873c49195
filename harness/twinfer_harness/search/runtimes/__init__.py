"""`check`, `reduce` and `fuzz` for a runtime that gives only the outputs of a model file."""
