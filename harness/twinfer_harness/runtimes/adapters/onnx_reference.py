"""The evaluator that comes with the ONNX standard. It breaks ties, and is slow."""

from collections.abc import Mapping

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.runtimes.base import ONNX, Request, Runtime, Session

_FIRST_WITH_DEQUANTIZE = 19
"""The evaluator lacks the earlier versions of that operator."""


class OnnxReference(Runtime):
    formats = (ONNX,)
    keeps_state = False

    def load(self, request: Request) -> Session:
        import onnx
        from onnx.reference import ReferenceEvaluator

        from twinfer.importers.from_onnx.node import STANDARD_DOMAINS

        model = onnx.load(request.path)
        opset = max(
            (x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), default=0
        )
        if opset < _FIRST_WITH_DEQUANTIZE and any(
            x.op_type == "DequantizeLinear" for x in model.graph.node
        ):
            model = onnx.version_converter.convert_version(model, _FIRST_WITH_DEQUANTIZE)
        evaluator = ReferenceEvaluator(model)

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            return list(map(np.asarray, evaluator.run(None, dict(inputs))))

        return Session(run, "NumPy", onnx.__version__)

    @property
    def any_rounding(self) -> bool:
        return True
