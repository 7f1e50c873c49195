"""ONNX, from opset 7 on."""
