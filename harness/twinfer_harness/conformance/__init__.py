"""ONNX's node tests, and the suite that `pytest --twinfer-backend NAME` runs."""
