"""Turns model files into networks of primitives. Formats end here.

`from_onnx` and `from_tflite` each hold a reader and tables of lowerings, one module a family.
A lowering computes with `Value`s, and what both formats need lives in `recipes`. To add an
operator, write its lowering and give it a row in its family's `LOWERINGS`.
"""

from twinfer.importers.limits import Limits
from twinfer.importers.sources import ModelSource, model_files, read_model

__all__ = ["Limits", "ModelSource", "model_files", "read_model"]
