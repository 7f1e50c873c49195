"""Shrinks a failing model in its own operators, and writes it out for a bug report."""
