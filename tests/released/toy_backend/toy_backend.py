"""A small backend: the reference's storage, with matrix products of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import twinfer
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload


class ToyWorkload(NumpyWorkload):
    def evaluate(self, op: twinfer.ops.Op, operands: Sequence[Any]) -> Sequence[Any]:
        if isinstance(op, twinfer.ops.MatMul) and operands[0].dtype == np.float32:
            return [operands[0] @ operands[1]]
        return super().evaluate(op, operands)


class ToyBackend(NumpyBackend):
    name = "toy"
    is_exact = False

    def create_workloads(
        self, groups: Sequence[twinfer.KernelComponentGroup]
    ) -> list[twinfer.Workload]:
        return [ToyWorkload(group, group.inputs) for group in groups]
