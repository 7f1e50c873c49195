"""Recognises a normalisation that a model spells out node by node."""

import numpy as np

from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.graph.ops import Elementwise, Function, Normalize, Reduce, Reduction


def fuse_normalization(draft: Draft, layer: Layer) -> bool:
    """d / √(mean(d × d) + ε), with d = x − mean(x), where nothing else reads an intermediate."""
    if layer.op != Elementwise(Function.DIV):
        return False
    centred, divisor = layer.inputs
    root = _private(draft, divisor, Function.SQRT)
    shift = root and _private(draft, root.inputs[0], Function.ADD)
    if not root or not shift:
        return False
    spread, constant = shift.inputs
    if spread in draft.constants:
        spread, constant = constant, spread
    epsilon, variance = draft.constants.get(constant), draft.private_producer(spread)
    if epsilon is None or epsilon.size != 1 or not variance:
        return False
    axes, square = _mean_axes(variance), _private(draft, variance.inputs[0], Function.MUL)
    if axes is None or not square or square.inputs != [centred, centred]:
        return False
    difference = draft.producers.get(centred)
    if not difference or difference.op != Elementwise(Function.SUB):
        return False
    x, mean = difference.inputs[0], draft.private_producer(difference.inputs[1])
    if not mean or _mean_axes(mean) != axes or mean.inputs != [x]:
        return False
    declared = draft.types[x]
    if draft.use_count(centred) != 3:  # Twice in the square, and once in the division.
        return False
    if declared.dtype not in (np.float32, np.float64) or draft.types[layer.output] != declared:
        return False

    for absorbed in (mean, difference, square, variance, shift, root):
        layer.origin |= absorbed.origin
    draft.replace(layer, Normalize(axes, epsilon.item()), [x])
    return True


def _private(draft: Draft, tensor: str, function: Function) -> Layer | None:
    """The producer of `tensor`, if that applies `function` and has a sole reader."""
    layer = draft.private_producer(tensor)
    return layer if layer and layer.op == Elementwise(function) else None


def _mean_axes(layer: Layer) -> tuple[int, ...] | None:
    op = layer.op
    if isinstance(op, Reduce) and op.reduction is Reduction.MEAN:
        return tuple(sorted(op.axes))
    return None
