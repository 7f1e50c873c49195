"""Weights that a backend has folded and then rounded to half."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values.bounds.movement import Rearrangement, undone
from twinfer_harness.diffs.values.estimate import Error, Estimate, NoBoundError
from twinfer_harness.diffs.values.float32 import U
from twinfer_harness.diffs.values.half import to_half

_NEAR_A_TIE = 4 * U
"""Another way of folding may move a weight this far, relatively, before it is rounded."""


@np.errstate(all="ignore")
def rounded_weights(network: Network, tensor: str) -> tuple[Node, Estimate]:
    """The sum of products behind `tensor`, and the weights that it then has in effect.

    They are the rounded ones with the fold undone, so that the nodes after it still apply.
    """
    node, gain = folded_gain(network, tensor, "with half weights")
    weights = _constant(network, node.inputs[1])
    if weights is None or weights.dtype != np.float32:
        raise NoBoundError(f"{tensor!r} is declared with half weights, but has no float32 weights")
    scale = _per_channel(network, node, gain)
    is_unscaled = (scale == 1).all()
    folded = weights if is_unscaled else weights * scale
    nominal = folded.astype(np.float32, copy=False).astype(np.float16).astype(folded.dtype)
    if (np.isinf(nominal) & np.isfinite(folded)).any():
        return node, Estimate(weights, verbatim=True, constant=True)
    if is_unscaled:
        return node, Estimate(nominal)
    divisor = np.where(scale == 0, 1, scale)
    below, above = (to_half(folded * (1 + by)) for by in (-_NEAR_A_TIE, _NEAR_A_TIE))
    at_a_tie = (below != above) & np.isfinite(above) & (np.abs(scale) != 1)
    if not at_a_tie.any():
        return node, Estimate(nominal / divisor)
    step = np.where(at_a_tie, np.abs((above - below) / divisor), 0)
    centre = np.where(at_a_tie, (above + below) / 2, nominal) / divisor
    # The error is always half a step, not uniform within it, so the variance needs a margin.
    return node, Estimate(centre, Error(step / 2, np.square(step)))


def folded_gain(network: Network, tensor: str, declared: str) -> tuple[Node, Array]:
    """Walk back to a sum of products, collecting the factor on each of its results."""
    name, gain = tensor, np.ones(())
    while node := network.producers.get(name):
        op = node.op
        if isinstance(op, ops.Filter | ops.MatMul):
            return node, gain
        if isinstance(op, Rearrangement):
            gain, name = np.broadcast_to(gain, network.types[name].shape), node.inputs[0]
            gain = undone(op, gain, network.types[name])
        elif step := _factor(network, node):
            name, gain = step[0], gain * step[1]
        else:
            break
    raise NoBoundError(f"{tensor!r} is declared {declared}, but is no foldable sum")


def _factor(network: Network, node: Node) -> tuple[str, Array] | None:
    """The one varying operand of an affine node, and what the node multiplies it by."""
    op, values = node.op, [_constant(network, name) for name in node.inputs]
    constants = [value.astype(np.float64) for value in values if value is not None]
    if len(constants) != len(values) - 1:
        return None
    is_first = values[0] is None
    if isinstance(op, ops.BatchNorm) and is_first:
        gamma, _, _, variance = constants
        trailing = (1,) * (network.types[node.output].rank - op.axis - 1)
        return node.inputs[0], (gamma / np.sqrt(variance + op.epsilon)).reshape(-1, *trailing)
    name = node.inputs[0 if is_first else 1]
    match op.function if isinstance(op, ops.Elementwise) else None:
        case Function.ADD | Function.SUB:
            # Rounding is symmetric, so the sign is of no account.
            return name, np.ones(())
        case Function.MUL:
            return name, constants[0]
        case Function.DIV if is_first:
            return name, 1 / constants[0]
    return None


def _per_channel(network: Network, node: Node, gain: Array) -> Array:
    """`gain` as a factor on the weights of `node`."""
    rank = network.types[node.output].rank
    axis = node.op.layout.channel_axis(rank) if isinstance(node.op, ops.Filter) else rank - 1
    gain = gain.reshape((1,) * (rank - gain.ndim) + gain.shape)
    scale = gain[tuple(slice(None if i == axis else 1) for i in range(gain.ndim))]
    if gain.ndim > rank or not (np.isfinite(scale).all() and (gain == scale).all()):
        raise NoBoundError(f"the factors after {node} cannot be folded into half weights")
    return scale.reshape(-1, *(1,) * (rank - 1 if isinstance(node.op, ops.Filter) else 0))


def _constant(network: Network, name: str) -> Array | None:
    """The value of a constant, or of a rearranged constant."""
    moves = []
    while (node := network.producers.get(name)) and isinstance(node.op, Rearrangement):
        moves.append(node.op)
        name = node.inputs[0]
    if name not in network.constants:
        return None
    value = network.constants[name]
    for move in reversed(moves):
        (value,) = evaluate(move, [value])
    return value
