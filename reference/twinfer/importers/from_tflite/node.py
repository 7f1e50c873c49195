"""A TFLite operator as its lowering sees it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph.types import Quantization
from twinfer.importers.value import Value
from twinfer.importers.wiring import SourceNode

_ACTIVATION = tflite.ActivationFunctionType
_ACTIVATION_RANGES = {
    _ACTIVATION.NONE: (-np.inf, np.inf),
    _ACTIVATION.RELU: (0.0, np.inf),
    _ACTIVATION.RELU_N1_TO_1: (-1.0, 1.0),
    _ACTIVATION.RELU6: (0.0, 6.0),
}
_TABLE_OF_DEFAULTS = (b"\x04\x00\x04\x00\x04\x00\x00\x00", 4)
"""A flatbuffer table with no fields, and its position behind its vtable."""


@dataclass(frozen=True)
class TfliteNode(SourceNode):
    operator: Any
    custom_options: memoryview
    result_types: tuple[str, ...]
    """The element type that the file declares for each output."""
    result_quantizations: tuple[Quantization | None, ...]

    def options(self, table: Any) -> Any:
        """The operator's options, as the generated class `table`. A file may leave them out."""
        options, stored = table(), self.operator.BuiltinOptions()
        expected = getattr(tflite.BuiltinOptions, table.__name__)
        if stored is not None and self.operator.BuiltinOptionsType() == expected:
            options.Init(stored.Bytes, stored.Pos)
        else:
            options.Init(*_TABLE_OF_DEFAULTS)
        return options


def activation_range(options: Any) -> tuple[float, float]:
    """The real values that the fused activation in `options` lets through."""
    code = options.FusedActivationFunction()
    if code not in _ACTIVATION_RANGES:
        raise UnsupportedError(f"with fused activation {code}")
    return _ACTIVATION_RANGES[code]


def activated(x: Value, options: Any) -> Value:
    """Apply the fused activation that `options` names."""
    return x.clamp(*activation_range(options))
