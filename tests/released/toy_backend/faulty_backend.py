"""A backend with a planted fault, on which to try `twinfer check`, `reduce` and `fuzz`."""

from collections.abc import Sequence
from typing import Any

import twinfer
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload

VECTOR = 32


class FaultyWorkload(NumpyWorkload):
    def evaluate(self, op: twinfer.ops.Op, operands: Sequence[Any]) -> Sequence[Any]:
        """A depthwise convolution loses its last tap in the channels after the last vector."""
        if isinstance(op, twinfer.ops.Conv) and op.groups > VECTOR:
            x, weights, *bias = operands
            taps = weights.reshape(len(weights), -1).copy()
            taps[len(taps) // VECTOR * VECTOR :, -1] = 0
            operands = [x, taps.reshape(weights.shape), *bias]
        return super().evaluate(op, operands)


class FaultyBackend(NumpyBackend):
    name = "faulty"
    is_exact = False

    def create_workloads(
        self, groups: Sequence[twinfer.KernelComponentGroup]
    ) -> list[twinfer.Workload]:
        return [FaultyWorkload(group, group.inputs) for group in groups]
