"""Weights that are kept as a few bits each."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.numpy_backend.operators.packed import unpacked
from twinfer_harness.diffs.values.bounds import movement
from twinfer_harness.diffs.values.bounds.functions import continuous
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError


def dequantize(
    op: ops.Dequantize, context: Context, codes: Estimate, scales: Estimate, *zeros: Estimate
) -> Estimate:
    """A difference, which is exact for a whole zero point, and one product."""
    if any(x.bound.any() for x in (codes, *zeros) if x.value.dtype.kind != "f"):
        raise NoBoundError("the harness has no bound for Dequantize of codes that are in doubt")
    blocks = Estimate(np.arange(op.depth) // op.block, verbatim=True)

    def spread(x: Estimate) -> Estimate:
        return movement.move(ops.Gather(0), x, blocks)[0]

    steps = unpacked(op, codes.value).astype(np.float64)
    if zeros and zeros[0].value.dtype.kind == "f":
        subtract = ops.Elementwise(Function.SUB)
        centred = continuous(subtract, context, Estimate(steps), spread(zeros[0]))
    else:
        centred = Estimate(steps - (spread(zeros[0]).value if zeros else 2 ** (op.bits - 1)))
    return continuous(ops.Elementwise(Function.MUL), context, centred, spread(scales))
