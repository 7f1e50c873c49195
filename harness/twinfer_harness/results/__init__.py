"""Findings and results, as plain values that can leave a process."""
