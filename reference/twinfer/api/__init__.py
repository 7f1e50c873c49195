"""What a user calls: `load`, the model, resident runs, and the checks on their arrays."""
