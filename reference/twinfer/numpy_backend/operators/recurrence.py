"""A loop over time."""

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array


def recur(
    op: ops.Recur,
    operands: Sequence[Array],
    evaluate: Callable[[ops.Op, Sequence[Array]], Sequence[Array]],
) -> Array:
    """`evaluate` gives the results of each primitive of the cell, rounded to their types."""
    sequences, (state, *weights) = operands[: op.sequences], operands[op.sequences :]
    states = np.empty((len(sequences[0]), *state.shape), state.dtype)
    for time, present in enumerate(zip(*sequences)):
        state = states[time] = op.trip([*present, state, *weights], evaluate)[-1]
    return states
