"""Shrinks a failing model to a few small nodes, and writes them out as a test."""
