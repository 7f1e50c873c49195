"""Passes that add, merge and fold reshapes. Two of them serve reorders as well."""

from twinfer.compiler.passes import axes, moves
from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.compiler.passes.moves import Move
from twinfer.graph.ops import Elementwise, Reshape


def fold_constant(draft: Draft, layer: Layer) -> bool:
    """A reshape or reorder of a constant is a constant."""
    if not isinstance(layer.op, Move) or layer.inputs[0] not in draft.constants:
        return False
    draft.freeze(layer, moves.apply(layer.op, draft.constants[layer.inputs[0]]))
    return True


def add_broadcast_reshape(draft: Draft, layer: Layer) -> bool:
    """Prepend unit axes, so that the operands of an elementwise layer have one rank."""
    if not isinstance(layer.op, Elementwise):
        return False
    rank = draft.types[layer.output].rank
    short = [draft.types[name] for name in layer.inputs if draft.types[name].rank < rank]
    if not short or any(map(axes.quantized_per_axis, short)):
        return False
    operands = [
        draft.moved(name, Reshape(axes.lifted(draft.types[name].shape, rank)), layer.origin)
        for name in layer.inputs
    ]
    draft.replace(layer, layer.op, operands)
    return True


def squash_equal_siblings(draft: Draft, layer: Layer) -> bool:
    """Equal reshapes or reorders of one tensor become one."""
    first = isinstance(layer.op, Move) and draft.find_move(layer.inputs[0], layer.op)
    if not first or first is layer:
        return False
    first.origin |= layer.origin
    draft.redirect(layer.output, first.output)
    return True


def merge_consecutive(draft: Draft, layer: Layer) -> bool:
    """Two reshapes become one, or none if they restore the shape."""
    if not isinstance(layer.op, Reshape):
        return False
    first = draft.private_producer(layer.inputs[0])
    if not first or not isinstance(first.op, Reshape):
        return False
    (source,) = first.inputs
    if draft.types[source] == draft.types[layer.output]:
        draft.redirect(layer.output, source)
    else:
        layer.origin |= first.origin
        draft.replace(layer, layer.op, [source])
    return True
