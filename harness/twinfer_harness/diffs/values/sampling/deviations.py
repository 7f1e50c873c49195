"""The errors that arise inside an operator, before its result is rounded."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.elementwise import TRANSCENDENTALS
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.approximation import ABSOLUTE_ERROR, APPROXIMATED
from twinfer_harness.diffs.values.byte_factors import byte_block, byte_variance
from twinfer_harness.diffs.values.float32 import U, finite_part
from twinfer_harness.diffs.values.sampling.machines import Machine
from twinfer_harness.results.arithmetic import Arithmetic

Disturbance: TypeAlias = Callable[[Machine, Array], Array]
"""Adds an operator's errors to the result that a machine's operands give."""

ROUNDING_RMS = 0.425
"""The RMS relative error of a rounding, in units of the largest."""

_FUNCTION_ERROR = 1.5 * U
"""The RMS relative error of a function that is good to about 2 ULP."""
_FIT_ERROR = ABSOLUTE_ERROR / 8
"""The RMS of an approximated function's scatter, and of its offset."""
_FAST_TANH_ERROR = 2.0**-18
"""The RMS relative error of the tanh in cuDNN's recurrent layers, on an H200."""
_WINOGRAD_GAIN = {2: 2.0, 4: 14.0}
"""How much the transforms magnify a rounding: 1.7 and 10.8 on average, and more at a tile's end."""
_TRANSFORM_ROUNDINGS = 4


def disturbance(
    op: ops.Op, operands: Sequence[Array], y: Array, arithmetic: Arithmetic
) -> Disturbance | None:
    """From the exact operands and result. None if the operator only rounds its result."""
    x, unit, bits = operands[0], ROUNDING_RMS * arithmetic.sums.unit, arithmetic.sums.bits
    match op:
        case ops.Filter() | ops.MatMul():
            is_tiled = arithmetic.winograd and suits_winograd(op)
            return _scattered(_of_products(op, operands, y, arithmetic), bool(is_tiled))
        case ops.Reduce(Reduction.SUM | Reduction.MEAN, axes):
            count = math.prod(x.shape[axis] for axis in axes)
            squares = exact(op, [np.square(x)])[0]
            if op.reduction is Reduction.MEAN:
                squares = squares / max(count, 1)
            return _scattered(unit * _of_sum(y, squares, count, _repeats(x, axes, bits)))
        case ops.AveragePool():
            count, axes = math.prod(op.window.kernel), tuple(op.layout.spatial_axes(x.ndim))
            squares = exact(op, [np.square(x)])[0] / count
            return _scattered(unit * _of_sum(y, squares, count, _repeats(x, axes, bits)))
        case ops.CumSum(axis):
            alike = 1 + x.shape[axis] * _repeats(x, (axis,), bits) / 2
            return _scattered(unit * np.sqrt(alike * np.cumsum(np.square(y), axis)))
        case ops.Reduce(Reduction.PRODUCT, axes):
            return _scattered(unit * math.sqrt(math.prod(x.shape[axis] for axis in axes)) * y)
        case ops.Softmax():
            return _of_softmax(op, x, unit)
        case ops.Normalize():
            return _of_normalization(op, x, unit)
        case ops.Resize():
            return _scattered(_of_resize(op, y))
        case ops.Elementwise(Function.TANH) if arithmetic.fast_tanh:
            return _scattered(_FAST_TANH_ERROR * np.abs(y) + _FIT_ERROR)
        case ops.Elementwise(function) if function in APPROXIMATED and arithmetic.approximates:
            return _approximated
        case ops.Elementwise(function) if function in APPROXIMATED | TRANSCENDENTALS:
            return _scattered(_FUNCTION_ERROR * y)
        case ops.Elementwise(Function.ADD | Function.SUB):
            return _of_offset(operands, y, arithmetic)
    return None


def suits_winograd(op: ops.Op) -> bool:
    if not isinstance(op, ops.Conv):
        return False
    return op.window.kernel == (3, 3) and op.window.strides == op.window.dilations == (1, 1)


def is_tanh(op: ops.Op) -> bool:
    return op == ops.Elementwise(Function.TANH)


def terms_of(op: ops.Op, weights: Shape) -> int:
    """How many products a convolution or a matrix product adds up for each result."""
    return weights[-2] if isinstance(op, ops.MatMul) else math.prod(weights[1:])


def _scattered(deviation: Array, is_tiled: bool = False) -> Disturbance:
    # No result is wider than float32, so its deviation need not be, and takes half the memory.
    largest = np.finfo(np.float32).max / 2
    narrow = np.clip(finite_part(np.asarray(deviation)), -largest, largest).astype(np.float32)
    if is_tiled:
        # Winograd's errors gather at a corner of each tile. These are as uneven, in other places.
        return lambda machine, y: y + narrow * machine.noise(y) * _spikes(machine.noise(y / 3))
    return lambda machine, y: y + narrow * machine.noise(y)


def _spikes(noise: Array) -> Array:
    """With a mean square of 1. One in 16 is large."""
    return np.where(noise > math.sqrt(3) * 7 / 8, np.float32(3), np.float32(math.sqrt(7 / 15)))


def _of_sum(total: Array, squares: Array, count: int, repeats: float) -> Array:
    """In roundings of 1, the deviation of a sum that is taken term by term: the worst usual order.

    Its partial sums are a line from 0 to `total`, plus a random walk that is tied to both ends.
    Equal terms round alike, so their errors add up instead of their variances.
    """
    along_the_line = count / 3 + repeats * count**2 / 5
    return np.asarray(np.sqrt(along_the_line * np.square(total) + (count / 6 + 1) * squares))


def _repeats(x: Array, axes: tuple[int, ...], bits: int = 0) -> float:
    """The share of the terms along `axes` that are not zero and equal the one before.

    Terms such as 6, which a sum of so many `bits` takes without rounding, do not count.
    """
    long = [axis for axis in axes if x.shape[axis] > 1]
    if not long or not x.size:
        return 0.0
    terms = np.moveaxis(x, long[-1], 0)
    repeated = terms[1:][(terms[1:] == terms[:-1]) & (terms[1:] != 0)]
    spare = bits - math.prod(x.shape[axis] for axis in axes).bit_length()
    return np.count_nonzero(np.ldexp(np.frexp(repeated)[0], spare) % 1) / terms[1:].size


def _of_products(
    op: ops.Filter | ops.MatMul, operands: Sequence[Array], y: Array, arithmetic: Arithmetic
) -> Array:
    x, weights, *_ = operands
    squares = exact(op, [np.square(operand, dtype=np.float64) for operand in operands])[0]
    if isinstance(op, ops.MatMul):
        repeats = _repeats(x, (-1,)) * _repeats(weights, (-2,))
    else:
        repeats = _repeats(x, (-1,)) * _repeats(weights, tuple(range(1, weights.ndim)))
    unit = ROUNDING_RMS * arithmetic.sums.unit
    deviation = unit * _of_sum(y, squares, terms_of(op, weights.shape), repeats)
    if arithmetic.byte_factors and (block := byte_block(op)):
        of_bytes = byte_variance(x, block) @ np.square(weights, dtype=np.float64)
        return np.asarray(np.sqrt(np.square(deviation) + of_bytes))
    if not (arithmetic.winograd and isinstance(op, ops.Conv) and suits_winograd(op)):
        return deviation
    # A tile shares its errors out, so a quiet pixel gets those of its neighbours.
    squares = (squares + squares.mean(tuple(op.layout.spatial_axes(y.ndim)), keepdims=True)) / 2
    in_sums = (weights.shape[1] / 2 + _TRANSFORM_ROUNDINGS) * unit**2
    in_factors = 2 * (ROUNDING_RMS * arithmetic.factors.unit) ** 2
    magnified = _WINOGRAD_GAIN[arithmetic.winograd] * np.sqrt((in_sums + in_factors) * squares)
    return np.asarray(np.hypot(deviation, magnified))


def _of_softmax(op: ops.Softmax, x: Array, unit: float) -> Disturbance:
    """Each power has an error that grows with its exponent, and a row shares that of its sum."""
    exponents = finite_part(x.max(op.axis, keepdims=True, initial=-np.inf) - x)
    each = _FUNCTION_ERROR + ROUNDING_RMS * U * np.minimum(exponents, -math.log(U**5))
    one = np.ones(())
    shared = unit * _of_sum(one, one, x.shape[op.axis], _repeats(np.exp(-exponents), (op.axis,)))

    def disturbed(machine: Machine, y: Array) -> Array:
        rows = machine.noise(y.max(op.axis, keepdims=True, initial=0) / 3)
        return np.asarray(y * (1 + each * machine.noise(y) + shared * rows))

    return disturbed


def _of_normalization(op: ops.Normalize, x: Array, unit: float) -> Disturbance:
    """The error of the mean shifts a row, and that of the variance scales it."""
    count, repeats = max(math.prod(x.shape[axis] for axis in op.axes), 1), _repeats(x, op.axes)
    mean = x.sum(op.axes, keepdims=True) / count
    variance = np.square(x - mean).sum(op.axes, keepdims=True) / count
    of_mean = unit * _of_sum(mean, (variance + np.square(mean)) / count, count, repeats)
    shift = finite_part(of_mean / np.sqrt(variance + op.epsilon))
    gain = unit * _of_sum(np.ones(()), np.ones(()), count, repeats) / 2 + _FUNCTION_ERROR

    def disturbed(machine: Machine, y: Array) -> Array:
        shifted = y + shift * machine.noise(mean + variance)
        return np.asarray(shifted * (1 + gain * machine.noise(variance / 3)))

    return disturbed


def _of_resize(op: ops.Resize, y: Array) -> Array:
    """A coordinate is a float32, so a tap's weight is less accurate the further out it lies."""
    variance = np.square(_FUNCTION_ERROR * y)
    for axis, sampling in enumerate(op.axes):
        if sampling is None or sampling.size < 2 or sampling.step.denominator.bit_count() == 1:
            continue
        places = np.arange(1, sampling.size + 1).reshape(-1, *(1,) * (y.ndim - axis - 1))
        variance = variance + np.square(U * places * np.gradient(y, axis=axis))
    return np.asarray(np.sqrt(variance))


def _of_offset(operands: Sequence[Array], y: Array, arithmetic: Arithmetic) -> Disturbance | None:
    """A runtime may turn (x + 3) / 6 into x / 6 + 0.5, which rounds before the terms cancel."""
    offsets = [abs(x.item()) for x in operands if x.size == 1 < y.size]
    if not offsets or not math.isfinite(offsets[0]) or (y == np.rint(y)).all():
        return None
    deviation = ROUNDING_RMS * arithmetic.stores.unit * offsets[0]
    return lambda machine, y: np.copysign(y + deviation * (y != 0) * machine.noise(y), y)


def _approximated(machine: Machine, y: Array) -> Array:
    """A fitted polynomial errs the same way for nearby operands. The sign of a result is kept."""
    error = machine.noise(y) + machine.noise(np.ones(()))
    return np.asarray(np.copysign(y + _FIT_ERROR * np.maximum(np.abs(y), 1) * error, y))
