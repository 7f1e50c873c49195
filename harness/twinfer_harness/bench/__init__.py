"""Timing of a backend beside the reference and the installed peers."""
