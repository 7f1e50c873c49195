"""Attention as one kernel that never stores the scores."""
