"""Passes on reorders. Each takes the `kind` that it acts on: `Permute` or `Transpose`."""

from twinfer.compiler.passes import axes
from twinfer.compiler.passes.axes import Order
from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.graph.ops import (
    BatchToSpace,
    DepthToSpace,
    Elementwise,
    Function,
    Permute,
    Reorder,
    Reshape,
)
from twinfer.graph.ops.movement import inverse
from twinfer.graph.types import DataLayout

_CROSSED = {
    Function.ABS,
    Function.ADD,
    Function.CLAMP,
    Function.COPY,
    Function.COS,
    Function.ERF,
    Function.EXPM1,
    Function.FAKE_QUANTIZE,
    Function.FLOOR,
    Function.LOG,
    Function.LOG1P,
    Function.MUL,
    Function.PRELU,
    Function.ROUND,
    Function.SIGMOID,
    Function.SIN,
    Function.SQRT,
    Function.TANH,
}
"""The functions across which a reorder moves up."""


def cancel_inverse(kind: type[Reorder], draft: Draft, layer: Layer) -> bool:
    """The readers of a reorder that undoes another read the tensor before both."""
    if not isinstance(layer.op, kind):
        return False
    first = draft.producers.get(layer.inputs[0])
    if not first or not isinstance(first.op, Reorder):
        return False
    if first.op.sources != inverse(layer.op.sources):
        return False
    draft.redirect(layer.output, first.inputs[0])
    return True


def as_reshape(kind: type[Reorder], draft: Draft, layer: Layer) -> bool:
    """A reorder that moves only unit axes is a reshape."""
    if not isinstance(layer.op, kind):
        return False
    operand = draft.types[layer.inputs[0]]
    if axes.quantized_per_axis(operand) or not axes.is_reshape(operand.shape, layer.op.sources):
        return False
    draft.replace(layer, Reshape(draft.types[layer.output].shape), layer.inputs)
    return True


def as_depth_to_space(kind: type[Reorder], draft: Draft, layer: Layer) -> bool:
    """Swapping channels into the batch and the batch into space is depth to space."""
    op = layer.op
    if not isinstance(op, BatchToSpace):
        return False
    swap = draft.producers.get(layer.inputs[0])
    if not swap or not isinstance(swap.op, kind) or swap.op.perm != (3, 1, 2, 0):
        return False
    source, middle, result = (draft.types[n] for n in (*swap.inputs, swap.output, layer.output))
    if not (
        op.layout is DataLayout.NHWC
        and op.block[0] == op.block[1]
        and not any(map(any, op.crops))
        and result.shape[0] == result.shape[3] == 1
        and middle.quantization in (source.quantization, result.quantization)
        and not axes.quantized_per_axis(source)
    ):
        return False
    layer.origin |= swap.origin
    draft.replace(layer, DepthToSpace(op.block[0], DataLayout.NHWC), swap.inputs)
    return True


def move_up(kind: type[Reorder], draft: Draft, layer: Layer) -> bool:
    """A reorder that alone reads an elementwise layer moves to each input of that layer.

    It costs nothing on a constant, and merges with the reorders that it meets.
    """
    if not isinstance(layer.op, kind):
        return False
    above = draft.private_producer(layer.inputs[0])
    if not above or not isinstance(above.op, Elementwise) or above.op.function not in _CROSSED:
        return False
    if any(axes.quantized_per_axis(draft.types[name]) for name in above.inputs):
        return False

    order, origin = layer.op.sources, layer.origin
    while (below := draft.sole_reader(layer.output)) and isinstance(below.op, Reorder):
        layer, order = below, axes.compose(order, below.op.sources)
        origin |= below.origin
    operands = [
        _reordered(draft, name, kind, order, origin)
        if draft.types[name].shape == draft.types[above.output].shape
        else draft.rearranged(name, _spelled(kind, order), origin)
        for name in above.inputs
    ]
    layer.origin = above.origin
    draft.replace(layer, above.op, operands)
    return True


def _reordered(
    draft: Draft, tensor: str, kind: type[Reorder], order: Order, origin: set[str]
) -> str:
    producer = draft.producers.get(tensor)
    if producer and isinstance(producer.op, Reorder):
        tensor, origin = producer.inputs[0], origin | producer.origin
        order = axes.compose(producer.op.sources, order)
    return draft.moved(tensor, _spelled(kind, order), origin)


def _spelled(kind: type[Reorder], order: Order) -> Reorder:
    return kind(inverse(order) if kind is Permute else order)
