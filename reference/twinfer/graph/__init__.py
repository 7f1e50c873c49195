"""The frozen graph of primitives that every model becomes."""
