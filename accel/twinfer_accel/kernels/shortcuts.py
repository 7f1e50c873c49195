"""Cheaper forms of a float division or power whose second operand is one constant number."""

import math
from collections.abc import Callable, Iterable

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.elementwise import STEP_FUNCTIONS
from twinfer_accel.kernels.elementwise import Math


def _root(m: Math, x: str) -> str:
    """As a power, which takes minus infinity to infinity."""
    return m.let(f"sqrt({x} == {m.number(-math.inf)} ? {m.number(math.inf)} : {x})")


_POWERS: dict[float, Callable[[Math, str], str]] = {
    0.5: _root,
    0.75: lambda m, x: f"{(root := _root(m, x))} * sqrt({root})",
    2: lambda m, x: f"{x} * {x}",
    3: lambda m, x: f"{x} * {x} * {x}",
}


def shortcut(
    m: Math, function: Function, x: str, number: float, group: Iterable[KernelComponent]
) -> str | None:
    if function is Function.POW and number in _POWERS:
        return _POWERS[number](m, x)
    if function is Function.DIV and 2**-64 < abs(number) < 2**64 and _rounds_anyway(group):
        return f"{x} * {m.number(1 / number)}"
    return None


def _rounds_anyway(group: Iterable[KernelComponent]) -> bool:
    """Whether a sum of products already leaves the last bit open, and nothing hangs on it."""
    used = [component.op for component in group]
    return any(isinstance(op, ops.Filter | ops.MatMul) for op in used) and not any(
        isinstance(op, ops.Cast)
        or (isinstance(op, ops.Elementwise) and op.function in STEP_FUNCTIONS)
        for op in used
    )
