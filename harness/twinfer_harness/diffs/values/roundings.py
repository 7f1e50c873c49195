"""The ways in which runtimes round a requantised integer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values.pieces import Piece

Rule = Callable[[Array, Array, Array], Array]
"""Takes the operands of a `Rescale`, with the shift in its range."""

ANOTHER_RULE = "another rounding rule"

_SCALE_ULPS = (0, -1, 1)
"""A runtime that works out its scale in float32 may reach a neighbour of the nearest one."""
_NEAR_A_TIE = 1 / 32
"""In steps of the result."""
RARE = 1 / 8
"""The share of the elements that may be off by one where the unrounded value is not known."""


def _fixed_point(rounding: ops.Rounding, *operands: Array) -> Array:
    return evaluate(ops.Rescale(rounding), operands)[0]


def _twice_half_up(x: Array, multiplier: Array, shift: Array) -> Array:
    high = _fixed_point(ops.Rounding.DOUBLE, x, multiplier, np.maximum(shift, 0))
    divisor = 2 ** np.maximum(-shift, 0).astype(np.int64)
    return _saturated((high + divisor // 2) // divisor)


def _in_float32(ulps: int, x: Array, multiplier: Array, shift: Array) -> Array:
    scale = np.ldexp(multiplier.astype(np.float32), shift - 31)
    return _saturated(np.rint(x.astype(np.float32) * (scale + ulps * np.spacing(scale))))


def _in_256ths(x: Array, multiplier: Array, shift: Array) -> Array:
    """Only an 8-bit operand is scaled so coarsely, which then costs less than half a step."""
    if np.abs(x, dtype=np.int64).max(initial=0) > 255:
        return _fixed_point(ops.Rounding.SINGLE, x, multiplier, shift)
    return _saturated(np.floor((x * np.rint(_scale(multiplier, shift) * 256) + 128) / 256))


def _nudged(by: float, x: Array, multiplier: Array, shift: Array) -> Array:
    return _saturated(np.rint(x * _scale(multiplier, shift) + by))


def _scale(multiplier: Array, shift: Array) -> Array:
    return np.asarray(np.ldexp(multiplier.astype(np.float64), shift - 31))


def _saturated(whole: Array) -> Array:
    return evaluate(ops.Cast(np.dtype(np.int32)), [np.asarray(whole, np.float64)])[0]


_RULES: dict[str, list[Rule]] = {
    "single rounding, half up": [partial(_fixed_point, ops.Rounding.SINGLE)],
    "double rounding, as in gemmlowp": [partial(_fixed_point, ops.Rounding.DOUBLE)],
    "double rounding, both half up": [_twice_half_up],
    "a float32 product rounded half to even, as in XNNPACK": [
        partial(_in_float32, ulps) for ulps in _SCALE_ULPS
    ],
    "a scale rounded to 256ths, as in XNNPACK's conversions": [_in_256ths],
}
AT_TIES: list[Rule] = [
    partial(_nudged, -_NEAR_A_TIE),
    partial(_nudged, _NEAR_A_TIE),
    partial(_fixed_point, ops.Rounding.DOUBLE),
    _twice_half_up,
]


def rounding_nodes(piece: Piece) -> set[tuple[str, ...]]:
    """The origin of each node that rounds to an integer."""
    return {
        node.origin
        for node in piece.nodes
        if isinstance(node.op, ops.Rescale) or rounds_otherwise(piece, node)
    }


def rule_behind(piece: Piece, known: Mapping[str, Array], got: Array) -> str:
    """The name of a rule under which the piece gives every element of `got`, if there is one."""
    if not any(isinstance(node.op, ops.Rescale) for node in piece.nodes):
        return ""
    rules = dict(_RULES)
    if len(rounding_nodes(piece)) == 1:
        rules["either neighbour near a tie"] = AT_TIES
    return next((name for name, ways in rules.items() if _gives(piece, known, ways, got)), "")


def is_rarely_off_by_one(piece: Piece, known: Mapping[str, Array], got: Array) -> bool:
    """For a quantised result of a table or a division, whose distance from a tie is not known.

    The share is of the elements that differ from the commonest value, so that a blank fails.
    """
    is_quantized = got.itemsize == 1 and piece.network.types[piece.target].quantization
    if not (is_quantized and any(rounds_otherwise(piece, node) for node in piece.nodes)):
        return False
    exact = piece.run(known, lambda node, operands: evaluate(node.op, operands))
    steps = np.abs(got.astype(np.int16) - exact)
    varied = exact.size - np.unique(exact, return_counts=True)[1].max()
    return bool(steps.max() <= 1 and steps.sum() <= np.ceil(RARE * varied))


def rounds_otherwise(piece: Piece, node: Node) -> bool:
    """Whether the node reads a function's table, divides integers or makes integers of floats.

    Rows that are gathered, as from an embedding, are only moved.
    """
    op, types = node.op, piece.network.types
    if isinstance(op, ops.Gather):
        is_table = node.inputs[0] in piece.network.constants and types[node.inputs[0]].rank == 1
        return is_table and types[node.inputs[0]].dtype.kind != "f"
    if types[node.outputs[0]].dtype.kind not in "iu":
        return False
    if isinstance(op, ops.Cast):
        return types[node.inputs[0]].dtype.kind == "f"
    return isinstance(op, ops.Elementwise) and op.function is ops.Function.DIV


def _gives(piece: Piece, known: Mapping[str, Array], rules: Iterable[Rule], got: Array) -> bool:
    """Whether each element of `got` is the result under one of `rules`."""
    explained = np.zeros(got.shape, bool)
    for rule in rules:
        explained |= piece.run(known, partial(under_rule, rule)) == got
        if explained.all():
            return True
    return False


def under_rule(rule: Rule, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    if not isinstance(node.op, ops.Rescale):
        return evaluate(node.op, operands)
    x, multiplier, shift = operands
    return [rule(x, multiplier, shift.clip(-31, 30))]
