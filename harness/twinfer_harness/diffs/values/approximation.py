"""How other runtimes' operators may differ from the definition. A check allows none of it."""

from collections.abc import Container, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer_harness.diffs.values import bounds
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import U, finite_part

ABSOLUTE_ERROR = 2.0**-21
"""4 ULP of 1. These functions are polynomials or tables fitted to a result of that size."""

APPROXIMATED = {Function.EXP, Function.EXPM1, Function.SIGMOID, Function.TANH, Function.ERF}
CODES = 255
_GATES = {Function.CLAMP, Function.MIN}
_LARGEST = float(np.finfo(np.float32).max)
_ARITHMETIC = {Function.ADD, Function.SUB, Function.MUL, Function.DIV}


def approximated(op: ops.Op, y: Estimate, context: Context, is_last: bool) -> Estimate:
    """The result `y` of `op`, with the absolute error added if the operator has one.

    A probability below that error is rightly stored as zero. So it is left out, as underflow is,
    when a final sigmoid's bound is weighed against the signal.
    """
    if isinstance(op, ops.Softmax):
        return y.with_error(Error.of(_of_softmax(finite_part(y.value), op.axis)))
    if not isinstance(op, ops.Elementwise) or op.function not in APPROXIMATED:
        return y
    if op.function is Function.SIGMOID and is_last and not context.tiny:
        return y
    return y.with_error(Error.of(np.where(np.isfinite(y.value), ABSOLUTE_ERROR, 0)))


def without_infinities(op: ops.Op, y: Estimate, context: Context) -> Estimate:
    """LiteRT clamps to the finite floats wherever an activation could be fused, even if none is."""
    is_arithmetic = isinstance(op, ops.Elementwise) and op.function in _ARITHMETIC
    if not is_arithmetic and not isinstance(op, ops.Filter | ops.MatMul | ops.Pool):
        return y
    clamp = ops.Elementwise(Function.CLAMP, (-_LARGEST, _LARGEST))
    return bounds.apply(clamp, [y], np.dtype(np.float32), context)[0]


def rewritten(
    network: Network, node: Node, inside: Container[str], operands: Sequence[Estimate], y: Estimate
) -> Estimate:
    """The result `y` of `node`, if a runtime may fuse it into another algebraic form.

    `inside` are the tensors that the piece works out, and that are not its target.
    """
    makers = [network.producers[name].op for name in node.inputs if name in inside]
    values = [x.value for x in operands]
    match _function(node.op):
        case Function.ADD | Function.SUB if node.outputs[0] in inside:
            # (x + 3) / 6 may become x / 6 + 0.5, which rounds before the terms cancel.
            is_offset = any(x.constant and x.value.size == 1 for x in operands)
            if is_offset and not is_whole(y.value):
                return _with_roundings_of(y, np.abs(values[0]) + np.abs(values[1]))
        case Function.MUL if any(_function(op) in _GATES for op in makers):
            return _in_sixths(y)
        case Function.MUL if makers and operands[1].constant and are_codes(values[0]):
            return _with_roundings_of(y, CODES * np.abs(values[1]))
    return y


def is_whole(x: Array) -> bool:
    return bool((x == np.rint(x)).all())


def are_codes(x: Array) -> bool:
    """Whether `x` could be 8-bit codes less their zero point.

    A runtime may dequantise them from the lowest value up, so that even zero is not exact.
    """
    return x.dtype.kind == "f" and is_whole(x) and bool((np.abs(x) <= CODES).all())


def _function(op: ops.Op) -> Function | None:
    return op.function if isinstance(op, ops.Elementwise) else None


def _with_roundings_of(y: Estimate, size: Array) -> Estimate:
    unit = U * finite_part(np.broadcast_to(size, y.value.shape).astype(np.float64))
    return y.with_error(Error(3 * unit, 3 * np.square(unit)))


def _in_sixths(y: Estimate) -> Estimate:
    """x × relu6(x + 3) / 6 rounds the product, 1 / 6 and the quotient, even where it is x."""
    return _with_roundings_of(y, y.reach)


def _of_softmax(p: Array, axis: int) -> Array:
    """Each exp(x − max) has the error. Their sum is 1 / max(p), and has it K times."""
    each = ABSOLUTE_ERROR * p.max(axis, keepdims=True, initial=0)
    total = each * p.shape[axis]
    return np.asarray((each + p * total) / np.maximum(1 - total, 0))
