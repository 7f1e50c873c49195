"""Placement of tensors in memory, from sizes and lifetimes alone."""
