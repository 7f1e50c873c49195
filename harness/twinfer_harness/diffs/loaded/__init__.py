"""Holds a model from `twinfer.load`, with its cache and its sequences, to runs that were judged."""
