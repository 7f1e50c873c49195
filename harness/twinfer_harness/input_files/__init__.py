"""Inputs as people have them: arrays, ONNX test data and images, fitted to a model."""
