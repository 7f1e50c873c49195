"""Attention on tensor cores, as one kernel that never stores the scores."""
