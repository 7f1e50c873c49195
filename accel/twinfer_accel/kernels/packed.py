"""Widens packed weights where a kernel reads them, on any device."""

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Point
from twinfer_accel.kernels.movement import by_lanes
from twinfer_accel.kernels.scalars import INT, UCHAR


def dequantize(kernel: Fused, op: ops.Dequantize, component: KernelComponent, point: Point) -> str:
    (codes, scales, *zeros), (row, column) = component.sources, point.coords
    if point.varies(row):
        return by_lanes(kernel, component, point)
    code, m = kernel.code, kernel.math(scales, point)
    byte, place = divmod(row, op.codes_per_byte)
    in_block = point.at((row // op.block, column))
    wide = code.convert(kernel.value(codes, point.at((byte, column))), UCHAR, INT, m.width)
    steps = code.let(INT, m.width, f"({wide}) >> ({place * op.bits}) & {2**op.bits - 1}")
    zero = m.number(2 ** (op.bits - 1))
    if zeros:
        given = kernel.value(zeros[0], in_block)
        zero = code.convert(given, kernel.dtype(zeros[0]), m.dtype, m.width)
    centred = m.let(f"{code.convert(steps, INT, m.dtype, m.width)} - {zero}")
    return m.let(f"{centred} * {kernel.value(scales, in_block)}")
