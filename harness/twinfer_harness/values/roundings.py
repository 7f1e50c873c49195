"""The ways in which runtimes round a requantised integer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.values.pieces import Piece

Rule = Callable[[Array, Array, Array], Array]
"""Takes the operands of a `Rescale`."""

_SCALE_ULPS = (0, -1, 1)
"""A runtime that works out its scale in float32 may reach a neighbour of the nearest one."""


def _fixed_point(rounding: ops.Rounding, *operands: Array) -> Array:
    return evaluate(ops.Rescale(rounding), operands)[0]


def _in_float32(ulps: int, x: Array, multiplier: Array, shift: Array) -> Array:
    scale = np.asarray(np.ldexp(multiplier.astype(np.float32), shift.clip(-31, 30) - 31))
    scale = scale + np.float32(ulps) * np.spacing(scale)
    rounded = np.rint(x.astype(np.float32) * scale).astype(np.float64)
    return evaluate(ops.Cast(x.dtype), [rounded])[0]


_RULES: dict[str, list[Rule]] = {
    "single rounding, half up": [partial(_fixed_point, ops.Rounding.SINGLE)],
    "double rounding, as in gemmlowp": [partial(_fixed_point, ops.Rounding.DOUBLE)],
    "a float32 product rounded half to even, as in XNNPACK": [
        partial(_in_float32, ulps) for ulps in _SCALE_ULPS
    ],
}


def rule_behind(piece: Piece, known: Mapping[str, Array], got: Array) -> str:
    """The name of a rule under which the piece gives every element of `got`, if there is one."""
    if not any(isinstance(node.op, ops.Rescale) for node in piece.nodes):
        return ""
    for name, variants in _RULES.items():
        explained = np.zeros(got.shape, bool)
        for rule in variants:
            explained |= piece.run(known, partial(_under, rule)) == got
            if explained.all():
                return name
    return ""


def _under(rule: Rule, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    return [rule(*operands)] if isinstance(node.op, ops.Rescale) else evaluate(node.op, operands)
