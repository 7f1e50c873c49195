"""Seeded ONNX models made of the patterns that optimisers fuse, and of their near misses."""
