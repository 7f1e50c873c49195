"""The reference's operators. Floats are computed in float64 and rounded once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.numpy_backend.operators import (
    domains,
    elementwise,
    linear,
    movement,
    packed,
    pooling,
    recurrence,
    reduction,
    resize,
    suppression,
)

OPERATORS: dict[type[ops.Op], Callable[..., Any]] = {
    ops.AveragePool: pooling.average_pool,
    ops.BatchNorm: elementwise.batch_norm,
    ops.BatchToSpace: movement.batch_to_space,
    ops.Broadcast: movement.broadcast,
    ops.Cast: elementwise.cast,
    ops.Concat: movement.concat,
    ops.Conv: linear.conv,
    ops.ConvTranspose: linear.conv_transpose,
    ops.CumSum: reduction.cumulative_sum,
    ops.DepthToSpace: movement.depth_to_space,
    ops.Dequantize: packed.dequantize,
    ops.Elementwise: elementwise.elementwise,
    ops.Gather: movement.gather,
    ops.GatherElements: movement.gather_elements,
    ops.MatMul: linear.matmul,
    ops.MaxPool: pooling.max_pool,
    ops.Normalize: reduction.normalize,
    ops.Pad: movement.pad,
    ops.Permute: movement.reorder,
    ops.Recur: lambda op, *operands: recurrence.recur(op, operands, evaluate),
    ops.Reduce: reduction.reduce,
    ops.Rescale: elementwise.rescale,
    ops.Reshape: movement.reshape,
    ops.Resize: resize.resize,
    ops.Slice: movement.slice_,
    ops.Softmax: reduction.softmax,
    ops.Split: movement.split,
    ops.Suppress: suppression.suppress,
    ops.TopIndices: reduction.top_indices,
    ops.Transpose: movement.reorder,
}


def exact(op: ops.Op, operands: Sequence[Array]) -> tuple[Array, ...]:
    """The results before their one rounding: floats go in as any width, and come out float64.

    It never raises, so that a bound can try the ends of an uncertain operand: an index is
    clamped to its axis, and an integer divided by zero gives 0.
    """
    if isinstance(op, ops.Recur):
        return (OPERATORS[ops.Recur](op, *operands),)
    op = elementwise.with_stored_parameters(op, operands[0].dtype)
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x for x in operands]
        results = OPERATORS[type(op)](op, *wide)
    return tuple(map(np.asarray, results if isinstance(results, list) else [results]))


def evaluate(op: ops.Op, operands: Sequence[Array]) -> tuple[Array, ...]:
    """The results, rounded to their types. They may be views of the operands.

    Raises `OperandError` if an element has no result.
    """
    types = op.result_types([TensorType(x.shape, x.dtype) for x in operands])
    if types[0].size:
        domains.require_defined(op, operands)
    with np.errstate(all="ignore"):
        return tuple(y.astype(t.dtype, copy=False) for y, t in zip(exact(op, operands), types))


def evaluate_network(network: Network, inputs: dict[str, Array]) -> dict[str, Array]:
    """Every tensor of `network`, node by node, with no pass, fusion or plan in the way."""
    values = {**network.constants, **inputs}
    for node in network.nodes:
        try:
            results = evaluate(node.op, [values[x] for x in node.inputs])
        except OperandError as error:
            raise error.at(node.origin) from None
        values.update(zip(node.outputs, results))
    return values
