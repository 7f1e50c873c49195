"""The operands for which an operator has no result."""

from collections.abc import Sequence

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array


def require_defined(op: ops.Op, operands: Sequence[Array]) -> None:
    if isinstance(op, ops.Gather | ops.GatherElements):
        x, indices = operands
        extent = x.shape[op.axis]
        for index in int(indices.min()), int(indices.max()):
            if not -extent <= index < extent:
                raise OperandError(f"the index {index} is outside an axis of {extent} elements")
    elif isinstance(op, ops.Elementwise) and op.function in (Function.DIV, Function.FMOD):
        divisor = operands[1]
        if divisor.dtype.kind != "f" and not divisor.all():
            raise OperandError("an integer is divided by zero")
