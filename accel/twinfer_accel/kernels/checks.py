"""Run-time checks, which set a flag in the stream's status and let the kernel go on.

A check is left out where the range of the tensor shows that it cannot fail.
"""

import functools

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.errors import HalfOverflowError, OperandError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer_accel.kernels.code import Code, lanes_of
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.ranges import range_of
from twinfer_accel.kernels.scalars import FLOAT, HALF

_LARGEST_HALF = 65504.0
_HALF_OVERFLOW = 65520.0
"""The smallest magnitude that rounds to infinity."""


def may_fail(graph: KernelComponentGraph, component: KernelComponent) -> bool:
    """Whether some input could give it an index out of range, or an integer zero to divide by."""
    op, context = component.op, graph.context
    if isinstance(op, ops.Gather | ops.GatherElements):
        x, indices = component.sources
        extent = context.types[x].shape[op.axis]
        return not range_of(graph, indices).is_within(-extent, extent - 1)
    if isinstance(op, ops.Elementwise) and op.function in (Function.DIV, Function.FMOD):
        divisor = component.sources[1]
        if context.types[divisor].dtype.kind == "f":
            return False
        if divisor in context.constants:
            return not context.constants[divisor].all()
        low, high = range_of(graph, divisor)
        return low <= 0 <= high
    return False


def may_overflow(graph: KernelComponentGraph, tensor: int) -> bool:
    """Whether a float32 tensor is stored as half, and could be too large for that."""
    context = graph.context
    if context.infos[tensor].data_type != HALF or context.types[tensor].dtype == HALF:
        return False
    return not range_of(graph, tensor).is_within(-_LARGEST_HALF, _LARGEST_HALF)


def check_index(code: Code, component: KernelComponent, index: str, extent: int) -> None:
    error = OperandError(f"an index is outside an axis of {extent} elements")
    flag = code.flag(error.at(component.origin))
    code.line(f"if ({index} < {-extent} || {index} >= {extent}) {flag} = 1;")


def check_divisor(m: Math, component: KernelComponent, divisor: str) -> None:
    flag = m.code.flag(OperandError("an integer is divided by zero").at(component.origin))
    is_zero = " | ".join(f"({lane} == 0)" for lane in lanes_of(divisor, m.width))
    m.code.line(f"if ({is_zero}) {flag} = 1;")


def check_half(code: Code, error: HalfOverflowError, value: str, width: int) -> None:
    """Keep the largest finite magnitude in a register, and test it once, as the kernel ends.

    That costs two instructions for each element, and puts no branch between the stores.
    """
    flag = code.flag(error)
    # A GPU's vector would take a register for each lane.
    m = Math(code, FLOAT, width if code.target.is_cpu else 1)

    def test(peak: str) -> str:
        tests = (f"({lane} >= {_HALF_OVERFLOW}f)" for lane in lanes_of(peak, m.width))
        return f"if ({' | '.join(tests)}) {flag} = 1;"

    peak, zero = code.accumulator(flag, FLOAT, m.width, test), m.number(0)
    # An infinity is no overflow. Here it turns into a NaN, which the maximum passes over.
    if code.target.is_cpu:
        size = m.let(m.absolute(m.let(f"({value}) * {zero} + ({value})")))
        code.line(f"{peak} = {size} > {peak} ? {size} : {peak};")
    else:
        sizes = (f"fabs(fma({x}, {zero}, {x}))" for x in lanes_of(f"({value})", width))
        largest = functools.reduce("fmax({}, {})".format, sizes)
        code.line(f"{peak} = fmax({peak}, {largest});")
