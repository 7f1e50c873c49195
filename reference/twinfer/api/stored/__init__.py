"""Compiled models in the cache, from which a new process runs without importing or compiling."""
