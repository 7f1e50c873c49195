"""Steps that turn a small error into a large one, or into none: quantisers, comparisons, ranks."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer.graph.ops.elementwise import COMPARISONS, STEP_FUNCTIONS
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.roundings import (
    AT_TIES,
    RARE,
    rounds_otherwise,
    under_rule,
)
from twinfer_harness.diffs.values.sampling.machines import Machine

RANKS = (ops.TopIndices, ops.Suppress)
_REACH = 4.0
"""How many deviations from a threshold an operand may be, and still fall on its other side."""
_MOST_DOUBT = 1 / 8
"""In steps of a quantiser. With larger errors, samples cross its thresholds unaided."""
_FUSED_ERROR = 1 / 256
"""In steps, what an integer kernel adds when it rounds a bias or a scale of its own."""


def decides(network: Network, node: Node) -> bool:
    """Whether the node is a step function of floats."""
    types = network.types
    if types[node.inputs[0]].dtype.kind != "f":
        return False
    if isinstance(node.op, ops.Cast):
        return types[node.output].dtype.kind in "iub"
    if isinstance(node.op, ops.Elementwise):
        return node.op.function in STEP_FUNCTIONS
    return isinstance(node.op, RANKS)


def requantizes(piece: Piece, node: Node) -> bool:
    """Whether the node rounds integers, which runtimes do by rules of their own."""
    if isinstance(node.op, ops.Cast):
        return False
    return isinstance(node.op, ops.Rescale) or rounds_otherwise(piece, node)


def doubt(
    op: ops.Op, operands: Sequence[Array], at: int, samples: Sequence[Array], any_rounding: bool
) -> Array:
    """How far to push the operand `at` of a decision, so that each one in doubt goes both ways.

    Left alone, a few samples would miss the one near tie in a million that a real run tips.
    """
    exact = operands[at]
    variance = sum(np.square(finite_part(np.asarray(x - exact))) for x in samples) / len(samples)
    reach = np.asarray(_REACH * np.sqrt(variance))
    function = op.function if isinstance(op, ops.Elementwise) else None
    if isinstance(op, RANKS) or function in COMPARISONS:
        return reach
    if function is Function.FMOD:
        return np.where(_may_wrap(operands, at, reach), reach, 0)
    step = _step(op, exact)
    reach = np.where(reach < _MOST_DOUBT * step, reach, 0)
    if any_rounding and function in (Function.ROUND, Function.FAKE_QUANTIZE):
        return np.asarray(reach + _FUSED_ERROR * step)
    return reach


def _may_wrap(operands: Sequence[Array], at: int, reach: Array) -> Array:
    """Where a remainder may jump. Elsewhere a push would pass through it, and widen the samples."""

    def quotient(push: Array) -> Array:
        dividend, divisor = (x + push if i == at else x for i, x in enumerate(operands))
        return finite_part(np.asarray(np.trunc(dividend / divisor)))

    return np.asarray(quotient(-reach) != quotient(reach))


def _step(op: ops.Op, x: Array) -> Array | float:
    """About how far apart a quantiser's results are."""
    match op:
        case ops.Elementwise(Function.ROUND_FLOAT, (bits, _)):
            return np.asarray(np.abs(x) * 2.0**-bits)
        case ops.Elementwise(Function.FAKE_QUANTIZE, (scale, *_)):
            return scale
    return 1.0


def pushed(
    machine: Machine, op: ops.Op, operands: Sequence[Array], reaches: Mapping[int, Array]
) -> list[Array]:
    """The operands, each moved up or down by its reach, if it has one.

    Equal ones are pushed apart too, since sums in another order need not be equal. And in a test
    for equality, some that are within reach of each other are made equal, as rounding may do.
    """

    def is_up(x: Array) -> Array:
        random = np.random.default_rng(machine.number)
        return np.asarray(random.random(x.shape, np.float32) < machine.lean)

    moved = list(operands)
    for at, reach in reaches.items():
        moved[at] = operands[at] + np.where(is_up(operands[at]), reach, -reach)
    if reaches and op == ops.Elementwise(Function.EQUAL):
        is_near = np.abs(operands[0] - operands[1]) <= sum(reaches.values())
        moved[0] = np.where(is_near & is_up(is_near), moved[1], moved[0])
    return moved


def requantized(machine: Machine, node: Node, operands: Sequence[Array], y: Array) -> Array:
    """The result `y` of a node that `requantizes`, under a rule that `--rounding any` accepts.

    Some elements follow another rule than the machine's own. Two machines would otherwise give
    equal samples, and those would hide how far chance takes a third.
    """
    random, limits = np.random.default_rng(machine.number), np.iinfo(y.dtype)
    if isinstance(node.op, ops.Rescale):
        turns = machine.number, machine.number + 1
        own, other = (under_rule(AT_TIES[n % len(AT_TIES)], node, operands)[0] for n in turns)
        return np.where(random.random(y.shape, np.float32) < RARE, other, own)
    steps = random.choice([-1, 0, 1], y.shape, p=[RARE / 2, 1 - RARE, RARE / 2])
    is_inside = (y > limits.min) & (y < limits.max) & (y != 0)
    return np.asarray(y + (steps * is_inside).astype(y.dtype))
