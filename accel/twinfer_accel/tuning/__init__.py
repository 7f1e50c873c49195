"""Measuring kernels, searching for faster schedules, and keeping those that are found."""
