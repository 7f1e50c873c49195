"""The evaluator that comes with the ONNX standard. It breaks ties, and is slow."""

from collections.abc import Mapping

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.runtimes.base import ONNX, Request, Runtime, Session


class OnnxReference(Runtime):
    formats = (ONNX,)
    keeps_state = False

    def load(self, request: Request) -> Session:
        import onnx
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(onnx.load(request.path))

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            return list(map(np.asarray, evaluator.run(None, dict(inputs))))

        return Session(run, "NumPy", onnx.__version__)

    @property
    def any_rounding(self) -> bool:
        return True
