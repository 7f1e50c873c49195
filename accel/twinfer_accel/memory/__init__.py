"""Buffers, map states and queues."""
