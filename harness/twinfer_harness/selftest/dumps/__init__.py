"""Measures `compare` on final outputs, from an imitated runtime in each arithmetic."""
