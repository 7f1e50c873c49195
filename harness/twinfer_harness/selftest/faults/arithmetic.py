"""Kernels that compute the wrong thing, or the right thing too roughly."""

import math

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import DType
from twinfer_accel.kernels import access, elementwise
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_harness.selftest.faults.mutations import change_operators, change_result
from twinfer_harness.selftest.planting import Family, Original, Patches
from twinfer_harness.selftest.sites import Site

family = Family("arithmetic")


def _sums_floats(site: Site) -> bool:
    return site.runs(ops.Filter | ops.MatMul) and site.is_float


def _sums_integers(site: Site) -> bool:
    return site.runs(ops.Rescale)


@family.kernel_fault(lambda site: site.is_float)
def result_rounded_to_half(patches: Patches, group: Group) -> None:
    change_result(patches, lambda m, value: access.round_to_half(m.code, value, m.width))


@family.kernel_fault(_sums_floats)
def factors_rounded_to_half(patches: Patches, group: Group) -> None:
    def factor(original: Original, kernel: Fused, slot: int, value: str, width: int) -> str:
        exact: str = original(kernel, slot, value, width)
        return exact if slot else access.round_to_half(kernel.code, exact, width)

    patches.wrap(Fused, "factor", factor)


@family.kernel_fault(_sums_floats)
def sum_overwritten_by_each_term(patches: Patches, group: Group) -> None:
    def assign(code: Code, total: str, a: str, b: str, dtype: DType) -> None:
        code.line(f"{total} = {a} * {b};")

    patches.set(Code, "accumulate", assign)


@family.kernel_fault(lambda site: site.is_float)
def scale_with_four_digits(patches: Patches, group: Group) -> None:
    change_result(patches, lambda m, value: f"{value} * {m.number(1.0001)}")


@family.kernel_fault(_sums_floats)
def sum_starts_above_zero(patches: Patches, group: Group) -> None:
    change_result(patches, lambda m, value: f"{value} + {m.number(2**-12)}")


@family.kernel_fault(lambda site: site.runs(Function.MUL))
def fused_multiply_taken_for_add(patches: Patches, group: Group) -> None:
    change_operators(patches, group, Function.MUL, lambda op: {"function": Function.ADD})


@family.kernel_fault(lambda site: site.runs(Function.SUB))
def subtraction_reversed(patches: Patches, group: Group) -> None:
    reverse = {Function.SUB: lambda m, a, b: m.arithmetic(b, "-", a)}
    patches.set(elementwise, "FUNCTIONS", elementwise.FUNCTIONS | reverse)


@family.kernel_fault(lambda site: site.runs(Function.CLAMP) and site.is_float)
def activation_dropped(patches: Patches, group: Group) -> None:
    change_operators(patches, group, Function.CLAMP, lambda op: _limits(-math.inf, math.inf))


@family.kernel_fault(lambda site: site.runs(Function.SIGMOID) or site.runs(ops.Softmax))
def exp_from_a_short_series(patches: Patches, group: Group) -> None:
    def exp(m: Math, x: str) -> str:
        small, one = m.let(f"({x}) / {m.number(16)}"), m.number(1)
        power = m.let(f"{one} + {small} * ({one} + {small} * {m.number(0.5)})")
        for _ in range(4):
            power = m.let(f"{power} * {power}")
        return power

    patches.set(Math, "exp", exp)


@family.kernel_fault(lambda site: site.runs(Function.ERF))
def erf_from_tanh(patches: Patches, group: Group) -> None:
    def erf(m: Math, x: str) -> str:
        cubic = m.let(f"{x} * ({m.number(1.128379)} + {m.number(0.100911)} * {x} * {x})")
        return m.call("tanh", cubic)

    patches.set(elementwise, "FUNCTIONS", elementwise.FUNCTIONS | {Function.ERF: erf})


@family.kernel_fault(lambda site: site.runs(ops.Normalize))
def variance_over_one_less(patches: Patches, group: Group) -> None:
    count = group.context.infos[group.outputs[0]].shape[-1]
    change_result(patches, lambda m, value: f"{value} * {m.number(math.sqrt(1 - 1 / count))}")


@family.kernel_fault(lambda site: site.runs(ops.Reduce))
def mean_not_divided(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.Reduce, lambda op: {"reduction": ops.Reduction.SUM})


@family.kernel_fault(lambda site: site.runs(ops.AveragePool))
def average_counts_the_padding(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.AveragePool, lambda op: {"counted": op.window.pads})


@family.kernel_fault(lambda site: isinstance(site.anchor, ops.MaxPool))
def maximum_starts_at_zero(patches: Patches, group: Group) -> None:
    change_result(patches, lambda m, value: m.clamp(value, 0, math.inf))


@family.kernel_fault(_sums_integers)
def other_rounding_rule(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.Rescale, lambda op: {"rounding": ops.Rounding.SINGLE})


@family.kernel_fault(_sums_integers)
def zero_point_ignored(patches: Patches, group: Group) -> None:
    change_operators(patches, group, ops.Conv, lambda op: {"zero_point": 0})


@family.kernel_fault(_sums_integers)
def sum_in_sixteen_bits(patches: Patches, group: Group) -> None:
    change_result(patches, lambda m, value: f"({value} << 16) >> 16")


@family.kernel_fault(_sums_integers)
def narrow_range_saturation(patches: Patches, group: Group) -> None:
    change_operators(patches, group, Function.CLAMP, lambda op: _limits(-127, 127))


def _limits(low: float, high: float) -> dict[str, object]:
    return {"parameters": (low, high)}
