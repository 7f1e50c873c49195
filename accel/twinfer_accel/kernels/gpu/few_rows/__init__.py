"""Products of a few rows with constant weights, which take as long as reading the weights."""
