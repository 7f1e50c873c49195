"""Compositions of primitives that do not depend on a format."""
