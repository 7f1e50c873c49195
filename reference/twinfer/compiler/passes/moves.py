"""Reshapes and reorders as values: what they do to arrays and to derivations."""

from typing import TypeAlias

from twinfer.compiler.passes.axes import compose, identity
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Reorder, Reshape, Transpose
from twinfer.graph.types import Array, Shape

Move: TypeAlias = Reshape | Reorder


def canonical(move: Move) -> Reshape | Transpose:
    """One spelling for moves of equal effect."""
    return move if isinstance(move, Reshape) else Transpose(move.sources)


def is_idle(move: Move, shape: Shape) -> bool:
    if isinstance(move, Reshape):
        return move.shape == shape
    return move.sources == identity(len(shape))


def apply(move: Move, array: Array) -> Array:
    if isinstance(move, Reshape):
        return array.reshape(move.shape)
    return array.transpose(move.sources).copy()


def extended(derivation: Derivation, move: Move) -> Derivation:
    """`derivation` and then `move`, which merges with a last move of its own kind."""
    moves, last = list(derivation.moves), canonical(move)
    if moves and type(moves[-1]) is type(last):
        previous = moves.pop()
        if isinstance(previous, Transpose) and isinstance(last, Transpose):
            last = Transpose(compose(previous.perm, last.perm))
    if isinstance(last, Reshape) or last.perm != identity(len(last.perm)):
        moves.append(last)
    return Derivation(derivation.source, tuple(moves))
