"""The bound of each primitive: a rule from its operands' estimates to its result's."""

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.elementwise import COMPARISONS
from twinfer.graph.types import DType
from twinfer.numpy_backend.operators.elementwise import with_stored_parameters
from twinfer_harness.diffs.values.bounds import (
    cases,
    choices,
    discrete,
    elementwise,
    integers,
    linear,
    movement,
    normalization,
    packed,
    pooling,
    reduction,
    resize,
    suppression,
)
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError

RULES: dict[type[ops.Op], Callable[..., Estimate]] = {
    ops.AveragePool: pooling.average_pool,
    ops.BatchNorm: normalization.batch_norm,
    ops.Cast: discrete.cast,
    ops.Conv: linear.convolution,
    ops.ConvTranspose: linear.convolution,
    ops.CumSum: reduction.cumulative_sum,
    ops.Dequantize: packed.dequantize,
    ops.Elementwise: elementwise.elementwise,
    ops.Gather: choices.gather,
    ops.GatherElements: choices.gather,
    ops.MatMul: linear.matmul,
    ops.MaxPool: pooling.max_pool,
    ops.Normalize: normalization.normalize,
    ops.Reduce: reduction.reduce,
    ops.Rescale: lambda op, _, *operands: integers.arithmetic(op, *operands),
    ops.Resize: resize.resize,
    ops.Softmax: normalization.softmax,
    ops.Suppress: suppression.suppress,
    ops.TopIndices: choices.top_indices,
}
"""Arithmetic in float32. Each rule takes the operator, the context and the operands."""

_ANY_TYPE = (ops.Cast, ops.Dequantize, ops.Gather, ops.GatherElements)
_ORDERINGS = COMPARISONS | {ops.Function.WHERE}


def apply(
    op: ops.Op, operands: Sequence[Estimate], dtype: DType, context: Context
) -> Sequence[Estimate]:
    """The estimates of the results. `dtype` is the declared type of the first operand."""
    op = with_stored_parameters(op, dtype)
    if movement.only_moves(op, dtype):
        return movement.move(op, *operands)
    if type(op) not in RULES or (dtype == np.float64 and not isinstance(op, _ANY_TYPE)):
        raise NoBoundError(f"the harness has no bound for {op.label} in {dtype.name}")
    if result := cases.enumerated(op, context, operands):
        return [result]
    if dtype.kind != "f" and _is_arithmetic(op):
        return [integers.arithmetic(op, *operands)]
    return [RULES[type(op)](op, context, *operands)]


def _is_arithmetic(op: ops.Op) -> bool:
    """Whether integers need a rule of their own, rather than that of floats."""
    if isinstance(op, ops.Elementwise):
        return op.function not in _ORDERINGS
    return not isinstance(op, (*_ANY_TYPE, ops.TopIndices))
