"""The harness that diffs a backend against the reference, and the command line."""
