"""Searches that repeat a check: for a failure, a smaller case, a cure or a faster schedule."""
