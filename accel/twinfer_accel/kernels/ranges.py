"""The least and the greatest value that a tensor can hold, whatever the inputs are."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.types import DType
from twinfer_accel.kernels.addressing import ADDRESS_MAPS
from twinfer_accel.kernels.scalars import FLOAT, highest, lowest

_DEPTH = 12
"""How many operators back to look. The indices that importers compute are bounded within that."""
_QUANTIZER_DEPTH = 16
"""Likewise, from a quantiser to the integers that it follows from."""
_MODERATE = 2.0**60
"""No float of this size, or of its inverse, is near to overflowing or to being flushed."""
_ARITHMETIC = {Function.ADD: operator.add, Function.SUB: operator.sub, Function.MUL: operator.mul}


class Range(NamedTuple):
    """Both ends are included. A NaN lies in any range."""

    low: float
    high: float

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def range_of(graph: KernelComponentGraph, tensor: int) -> Range:
    """Bounds that follow from types, integer constants, clamps and integer arithmetic."""
    context = graph.context

    @functools.cache
    def find(tensor: int, depth: int) -> Range:
        dtype, constant = context.types[tensor].dtype, context.constants.get(tensor)
        whole = _of_type(dtype)
        if constant is not None and constant.size and dtype.kind != "f":
            return Range(int(constant.min()), int(constant.max()))
        if tensor not in graph.producers or depth == _DEPTH:
            return whole
        producer = graph.producers[tensor]
        op, source = producer.op, context.types[producer.sources[0]]

        def operand(position: int) -> Range:
            return find(producer.sources[position], depth + 1)

        if type(op) in ADDRESS_MAPS:
            return operand(0)
        function = op.function if isinstance(op, ops.Elementwise) else None
        if isinstance(op, ops.Elementwise) and function is Function.CLAMP:
            found = _clamped(operand(0), op.parameters, dtype)
        elif "f" in (dtype.kind, source.dtype.kind):
            return whole
        elif isinstance(op, ops.Cast):
            found = operand(0)
        elif function in _ARITHMETIC:
            corners = [_ARITHMETIC[function](a, b) for a in operand(0) for b in operand(1)]
            found = Range(min(corners), max(corners))
        elif isinstance(op, ops.Reduce) and op.reduction is Reduction.SUM:
            count = math.prod(source.shape[axis] for axis in op.axes)
            found = Range(*(end * count for end in operand(0)))
        else:
            return whole
        # A result that may wrap around can be anything.
        return found if found.is_within(*whole) else whole

    return find(tensor, 0)


def greatest_size(
    context: WorkloadContext, makers: Mapping[int, KernelComponent], tensor: int
) -> float:
    """About the largest magnitude of floats that `makers` compute from integers and constants.

    It is infinite if there may be a NaN.
    """

    @functools.cache
    def find(tensor: int, depth: int) -> float:
        dtype, constant = context.types[tensor].dtype, context.constants.get(tensor)
        if dtype.kind in "iub":
            return float(max(map(abs, _of_type(dtype))))
        if dtype != FLOAT or depth == _QUANTIZER_DEPTH:
            return math.inf
        if constant is not None:
            size = float(np.abs(constant).max(initial=0))
        elif maker := makers.get(tensor):
            size = _size_of_result(context, maker, [find(x, depth + 1) for x in maker.sources])
        else:
            return math.inf
        return size if size < _MODERATE else math.inf

    return find(tensor, 0)


def _size_of_result(context: WorkloadContext, maker: KernelComponent, sizes: list[float]) -> float:
    op = maker.op
    if isinstance(op, ops.Cast) or type(op) in ADDRESS_MAPS:
        return sizes[0]
    match op.function if isinstance(op, ops.Elementwise) else None:
        case Function.ROUND:
            return sizes[0] + 1
        case Function.ADD | Function.SUB:
            return sum(sizes)
        case Function.MUL:
            return math.prod(sizes)
        case Function.DIV if (divisors := context.constants.get(maker.sources[1])) is not None:
            least = float(np.abs(divisors).min(initial=math.inf))
            return sizes[0] / least if least > 1 / _MODERATE else math.inf
    return math.inf


def _clamped(x: Range, ends: tuple[float, ...], dtype: DType) -> Range:
    low, high = ends
    if dtype.kind != "f":
        limits = _of_type(dtype)
        low, high = (int(min(max(end, limits.low), limits.high)) for end in (low, high))
    return Range(*(min(max(end, low), high) for end in x))


def _of_type(dtype: DType) -> Range:
    return Range(0, 1) if dtype.kind == "b" else Range(lowest(dtype), highest(dtype))
