"""The conformance suite that `pytest --twinfer-backend NAME` runs."""
