"""The OpenCL twin."""
