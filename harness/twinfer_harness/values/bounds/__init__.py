"""The bound of each primitive: a rule from its operands' estimates to its result's."""

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import DType
from twinfer.numpy_backend.operators.elementwise import with_stored_parameters
from twinfer_harness.values.bounds import (
    discrete,
    elementwise,
    linear,
    movement,
    normalization,
    pooling,
    reduction,
    resize,
)
from twinfer_harness.values.estimate import Context, Estimate, NoBoundError

RULES: dict[type[ops.Op], Callable[..., Estimate]] = {
    ops.AveragePool: pooling.average_pool,
    ops.BatchNorm: normalization.batch_norm,
    ops.Cast: discrete.cast,
    ops.Conv: linear.convolution,
    ops.ConvTranspose: linear.convolution,
    ops.Elementwise: elementwise.elementwise,
    ops.MatMul: linear.matmul,
    ops.MaxPool: pooling.max_pool,
    ops.Reduce: reduction.reduce,
    ops.Resize: resize.resize,
    ops.Softmax: normalization.softmax,
}
"""Arithmetic in float32. Each rule takes the operator, the context and the operands."""


def apply(
    op: ops.Op, operands: Sequence[Estimate], dtype: DType, context: Context
) -> Sequence[Estimate]:
    """The estimates of the results. `dtype` is the declared type of the first operand."""
    op = with_stored_parameters(op, dtype)
    if movement.only_moves(op, dtype):
        return movement.move(op, *operands)
    if type(op) in RULES and (dtype == np.float32 or isinstance(op, ops.Cast)):
        return [RULES[type(op)](op, context, *operands)]
    if type(op) in RULES and dtype.kind != "f":
        return [discrete.integer_arithmetic(op, *operands)]
    raise NoBoundError(f"the harness has no bound for {op.label} in {dtype.name}")
