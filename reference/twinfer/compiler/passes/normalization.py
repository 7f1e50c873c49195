"""Recognises a normalisation that a model spells out node by node."""

import numpy as np

from twinfer.compiler.passes.draft import Draft, Layer
from twinfer.graph.ops import Elementwise, Function, Normalize, Reduce, Reduction


def fuse_normalization(draft: Draft, layer: Layer) -> bool:
    """d / √(mean(d × d) + ε), with d = x − mean(x), where nothing else reads an intermediate."""
    if not _applies(layer, Function.DIV):
        return False
    centred, divisor = layer.inputs
    root = draft.private_producer(divisor)
    if not root or not _applies(root, Function.SQRT):
        return False
    shift = draft.private_producer(root.inputs[0])
    if not shift or not _applies(shift, Function.ADD):
        return False
    spread, constant = sorted(shift.inputs, key=draft.constants.__contains__)
    epsilon, variance = draft.constants.get(constant), draft.private_producer(spread)
    if (
        epsilon is None
        or epsilon.size != 1
        or not variance
        or (axes := _mean_axes(variance)) is None
    ):
        return False
    square = draft.private_producer(variance.inputs[0])
    if not square or not _applies(square, Function.MUL) or square.inputs != [centred, centred]:
        return False
    difference = draft.producers.get(centred)
    if not difference or not _applies(difference, Function.SUB) or draft.use_count(centred) != 3:
        return False
    x, mean = difference.inputs[0], draft.private_producer(difference.inputs[1])
    if not mean or _mean_axes(mean) != axes or mean.inputs != [x]:
        return False
    declared = draft.types[x]
    if declared.dtype not in (np.float32, np.float64) or draft.types[layer.output] != declared:
        return False

    for absorbed in (mean, difference, square, variance, shift, root):
        layer.origin |= absorbed.origin
    draft.replace(layer, Normalize(axes, epsilon.item()), [x])
    return True


def _applies(layer: Layer, function: Function) -> bool:
    return isinstance(layer.op, Elementwise) and layer.op.function is function


def _mean_axes(layer: Layer) -> tuple[int, ...] | None:
    op = layer.op
    if isinstance(op, Reduce) and op.reduction is Reduction.MEAN:
        return tuple(sorted(op.axes))
    return None
