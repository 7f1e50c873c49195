"""Folds a scale and a shift for each channel into the convolution before them.

However many layers fold into one convolution, its parameters are rounded once.
"""

import numpy as np

from twinfer.compiler.passes import axes
from twinfer.compiler.passes.draft import Draft, Fold, Layer
from twinfer.graph.ops import BatchNorm, Elementwise, Filter, Function
from twinfer.graph.types import Array

_AFFINE = frozenset({Function.ADD, Function.SUB, Function.MUL, Function.DIV})


def fuse_batch_norm(draft: Draft, layer: Layer) -> bool:
    """Fold a batch norm. With s = γ / √(variance + ε): w′ = w × s and b′ = (b − mean) × s + β."""
    if not isinstance(layer.op, BatchNorm):
        return False
    x, *statistics = layer.inputs
    if _foldable_axis(draft, x) != layer.op.axis or not _are_constant(draft, statistics):
        return False
    gamma, beta, mean, variance = (draft.constants[n].astype(np.float64) for n in statistics)
    conv = draft.producers[x]
    weights, scale, bias = _unrounded(draft, conv)
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(variance + layer.op.epsilon)
        fold = Fold(weights, scale * factor, (bias - mean) * factor + beta)
    return _fuse(draft, conv, layer, fold, may_underflow=True)


def fuse_affine(draft: Draft, layer: Layer) -> bool:
    """Fold an Add, Sub, Mul or Div by a constant scalar, or by one constant for each channel."""
    if not isinstance(layer.op, Elementwise) or layer.op.function not in _AFFINE:
        return False
    function = layer.op.function
    constant_first = layer.inputs[0] in draft.constants
    x, operand = reversed(layer.inputs) if constant_first else layer.inputs
    axis = _foldable_axis(draft, x)
    if axis is None or operand not in draft.constants:
        return False
    result, constant = draft.types[layer.output], draft.constants[operand]
    shape = axes.lifted(constant.shape, result.rank)
    if result != draft.types[x] or any(n != 1 for i, n in enumerate(shape) if i != axis):
        return False
    vector = constant.astype(np.float64).ravel()
    if not np.isfinite(vector).all():
        return False

    conv = draft.producers[x]
    weights, scale, bias = _unrounded(draft, conv)
    with np.errstate(all="ignore"):
        match function, constant_first:
            case Function.ADD, _:
                fold = Fold(weights, scale, bias + vector)
            case Function.SUB, False:
                fold = Fold(weights, scale, bias - vector)
            case Function.SUB, True:
                fold = Fold(weights, -scale, vector - bias)
            case Function.MUL, _ if vector.all():
                fold = Fold(weights, scale * vector, bias * vector)
            case Function.DIV, False if vector.all():
                fold = Fold(weights, scale / vector, bias / vector)
            case _:
                return False
    return _fuse(draft, conv, layer, fold, may_underflow=False)


def _are_constant(draft: Draft, tensors: list[str]) -> bool:
    return all(name in draft.constants for name in tensors)


def _foldable_axis(draft: Draft, tensor: str) -> int | None:
    """The channel axis, if `tensor` is read once and comes from a constant float filter.

    Half is left alone: rounding its folded weights would cost more than the model's own roundings.
    """
    conv, declared = draft.private_producer(tensor), draft.types[tensor]
    if not conv or not isinstance(conv.op, Filter) or not _are_constant(draft, conv.inputs[1:]):
        return None
    if declared.dtype not in (np.float32, np.float64):
        return None
    return conv.op.layout.channel_axis(declared.rank)


def _unrounded(draft: Draft, conv: Layer) -> Fold:
    if conv.fold:
        return conv.fold
    weights, *bias = (draft.constants[name] for name in conv.inputs[1:])
    shifts = bias[0].astype(np.float64) if bias else np.zeros(len(weights))
    return Fold(weights, np.ones(len(weights)), shifts)


def _fuse(draft: Draft, conv: Layer, layer: Layer, fold: Fold, *, may_underflow: bool) -> bool:
    """Turn `layer` into `conv` with the parameters of `fold`, if their type can hold them."""
    x, weights_name = conv.inputs[:2]
    former, before = draft.constants[weights_name], _unrounded(draft, conv)
    rescaled = not np.array_equal(fold.scale, before.scale)
    weights = former
    with np.errstate(all="ignore"):
        bias = fold.bias.astype(former.dtype)
        if rescaled:
            scale = fold.scale.reshape(len(former), *(1,) * (former.ndim - 1))
            weights = np.multiply(fold.weights, scale, out=np.empty(former.shape, former.dtype))
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return False
    if rescaled:
        if not may_underflow and _underflows(former, weights):
            return False
        if not may_underflow and _underflows(before.bias, bias, fold.bias != 0):
            return False
        weights_name = draft.constant(weights_name, weights)
    conv.origin |= layer.origin
    layer.origin, layer.fold = conv.origin, fold
    draft.replace(layer, conv.op, [x, weights_name, draft.constant(f"{layer.output}.bias", bias)])
    return True


def _underflows(before: Array, after: Array, where: Array | bool = True) -> bool:
    """Whether a normal number has become subnormal or zero."""
    least = np.finfo(after.dtype).smallest_normal
    return bool(((np.abs(before) >= least) & (np.abs(after) < least) & where).any())
