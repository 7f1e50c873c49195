"""How other runtimes' operators may differ from the definition. A check allows none of it."""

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
_GATE = ops.Elementwise(Function.CLAMP, (0.0, 1.0))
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


def is_hard_swish(network: Network, node: Node) -> bool:
    """Whether `node` is the last product of an operator that the model has as a whole."""
    gate = network.producers.get(node.inputs[-1])
    is_gated = gate is not None and gate.origin == node.origin and gate.op == _GATE
    return is_gated and node.op == ops.Elementwise(Function.MUL)


def in_sixths(y: Estimate) -> Estimate:
    """x × relu6(x + 3) / 6 rounds the product, 1 / 6 and the quotient, even where it is x."""
    unit = U * finite_part(y.reach)
    return y.with_error(Error(3 * unit, 3 * np.square(unit)))


def _of_softmax(p: Array, axis: int) -> Array:
    """Each exp(x − max) has the error. Their sum is 1 / max(p), and has it K times."""
    each = ABSOLUTE_ERROR * p.max(axis, keepdims=True, initial=0)
    total = each * p.shape[axis]
    return np.asarray((each + p * total) / np.maximum(1 - total, 0))
