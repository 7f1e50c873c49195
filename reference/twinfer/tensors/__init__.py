"""Tensors, their handles, and the storage interface that each twin implements."""
