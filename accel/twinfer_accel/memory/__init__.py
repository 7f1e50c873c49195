"""Buffers, map states and transfers."""
