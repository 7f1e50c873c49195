"""Left factors that a product rounds to bytes, as `MatMul.byte_block` allows."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import U, finite_part

_STEPS = 127
_ROUNDINGS = 4
"""At most, of a term over its step, and of the step itself."""


def byte_block(op: ops.Op) -> int:
    return op.byte_block if isinstance(op, ops.MatMul) else 0


def steps_of(x: Array, block: int) -> Array:
    """The size of a step, for each element."""
    terms = x.shape[-1]
    peaks = np.maximum.reduceat(np.abs(x, dtype=np.float64), range(0, terms, block), axis=-1)
    return np.asarray(peaks[..., np.arange(terms) // block] / _STEPS)


def in_bytes(x: Estimate, block: int, context: Context) -> Estimate:
    """The rounded factor. It is as sharp as a float, except where a term lies near a tie."""
    x = x.as_operand(context)
    bound = np.broadcast_to(x.bound, x.value.shape)
    step = steps_of(x.value, block)
    slack = steps_of(bound, block) + _ROUNDINGS * U * step
    is_tiny = (step - slack) * _STEPS < ops.SMALLEST_BYTE_BLOCK
    quotient = np.where(is_tiny, 0, x.value / step)
    whole = np.rint(quotient)
    doubt = (bound + np.abs(quotient) * slack) / (step - slack)
    tipped = np.floor(np.abs(quotient - whole) + doubt + 0.5)
    allowance = tipped * (step + slack) + np.abs(whole) * slack
    allowance = np.where(is_tiny, 2 * x.reach, allowance)
    return Estimate(whole * step, Error.of(np.where(np.isfinite(step), allowance, 0)))


def byte_variance(x: Array, block: int) -> Array:
    """Of the rounding of each element, which is even within a step. Zero stays zero."""
    return np.asarray(np.minimum(np.square(finite_part(steps_of(x, block))) / 12, np.square(x)))
