"""Generates OpenCL C that is specialised to the shapes and strides of one fused group."""
