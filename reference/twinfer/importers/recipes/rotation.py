"""PyTorch's spelling of a rotary embedding's quarter turn, as views that fuse with their reader."""

from collections.abc import Sequence

from twinfer.graph import ops
from twinfer.graph.lengths import is_length, is_same
from twinfer.graph.ops import Function
from twinfer.importers.recipes.movement import flip
from twinfer.importers.value import Value


def quarter_turn(parts: Sequence[Value], axis: int) -> Value | None:
    """If these are −x[..., n:] and x[..., :n], the same as joining them along the last axis."""
    if len(parts) != 2 or parts[0].axis(axis) != parts[0].rank - 1 or parts[0].dtype.kind != "f":
        return None
    op, operands = parts[0].producer or (None, [])
    # Where every tensor is judged, each must be computed from the one before it.
    if op != ops.Elementwise(Function.NEG) or parts[0].builder.keeps_inexact:
        return None
    x, other = _source_of_half(operands[0], 1), _source_of_half(parts[1], 0)
    if x is None or other is None or x.name != other.name:
        return None
    halves = x.reshape((*x.shape[:-1], 2, x.shape[-1] // 2))
    return (flip(halves, x.rank - 1) * x.constant([[-1], [1]])).reshape(x.shape)


def _source_of_half(part: Value, number: int) -> Value | None:
    """The tensor of which `part` is the first or the second half along the last axis."""
    op, operands = part.producer or (None, [])
    if not isinstance(op, ops.Slice):
        return None
    (x,), half = operands, op.sizes[-1]
    if is_length(half) or not half:
        return None
    starts = (*[0] * (x.rank - 1), number * half)
    is_half = is_same(op.starts, starts) and is_same((*op.sizes[:-1], 2 * half), x.shape)
    return x if is_half and is_same(op.steps, [1] * x.rank) else None
