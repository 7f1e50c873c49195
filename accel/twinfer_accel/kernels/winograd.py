"""3×3 convolution by Winograd's F(m×m, 3×3), which takes (m + 2)² products for m² outputs.

Each patch d of the input becomes V = BᵀdB, and each filter g becomes U = GgGᵀ. The sums M of UV
over the channels are one matrix product for each place in a patch, and the outputs are AᵀMA.
"""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.graph import ops
from twinfer.graph.types import Array, DataLayout, DType
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, flatten, unflatten
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import FLOAT, in_registers
from twinfer_accel.kernels.windows import inside, under_tap, with_bias

Matrix = Sequence[Sequence[float]]

INPUT: dict[int, Matrix] = {
    2: ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
    4: (
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
}
FILTER: dict[int, Matrix] = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}
OUTPUT: dict[int, Matrix] = {
    2: ((1, 1, 1, 0), (0, 1, -1, 1)),
    4: ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
}

_FEWEST_CHANNELS = 16

WORTHWHILE = 0.8
"""The share of the plain sum's time that is worth more memory, more code and a wider bound."""


def suitable_weights(conv: KernelComponent, context: WorkloadContext) -> Array | None:
    """None unless the method applies in floats, given that they are finite."""
    weights = square_weights(conv, context)
    return weights if weights is not None and in_registers(weights.dtype) == FLOAT else None


def square_weights(conv: KernelComponent, context: WorkloadContext) -> Array | None:
    """None unless the convolution has the method's form."""
    op = conv.op
    if not isinstance(op, ops.Conv) or op.layout is not DataLayout.NHWC or op.groups > 1:
        return None
    window, weights = op.window, context.constants.get(conv.sources[1])
    if (
        not context.allows_winograd
        or (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1))
        or min(map(min, window.pads)) < 0
        or weights is None
        or min(weights.shape[:2]) < _FEWEST_CHANNELS
        or len(weights) % 4
        or not all(context.infos[conv.destinations[0]].shape)
    ):
        return None
    return weights


def transformed(filters: Array, size: int) -> Array:
    """U as [places, depth, columns], worked out in float64 and rounded once."""
    g, taps = np.array(FILTER[size]), filters.transpose(2, 3, 1, 0).reshape(9, -1)
    with np.errstate(over="ignore"):
        return np.asarray(np.kron(g, g) @ taps, FLOAT).reshape(-1, filters.shape[1], len(filters))


def combined(m: Math, row: Sequence[float], values: Sequence[str]) -> str:
    terms = sorted(((f, x) for f, x in zip(row, values) if f), key=lambda term: term[0] != 1)
    return m.let(" + ".join(x if f == 1 else f"{m.number(f)} * {x}" for f, x in terms))


class Patches:
    """The anchor's result, cut into `count` patches of `size` × `size` pixels."""

    def __init__(self, kernel: Fused, size: int) -> None:
        op, weights = kernel.anchor.op, kernel.constant(kernel.anchor.sources[1])
        assert isinstance(op, ops.Conv)
        assert weights is not None
        self.kernel, self.code, self.size = kernel, kernel.code, size
        self.x, self.window, self.weights = kernel.anchor.sources[0], op.window, weights
        images, *self.extents, self.columns = kernel.shape(kernel.anchor.destinations[0])
        self.grid = (images, *(ceil_div(extent, size) for extent in self.extents))
        self.count, self.depth, self.side = math.prod(self.grid), weights.shape[1], size + 2

    def corner(self, number: Index) -> Coords:
        """A patch's first output."""
        image, row, column = (
            self.code.index("at", at, extent)
            for at, extent in zip(unflatten(number, self.grid), self.grid)
        )
        return image, row * self.size, column * self.size

    def input(self, corner: Coords, tap: Coords, point: Point, dtype: DType = FLOAT) -> str:
        """The channels `point` under a tap, or zero in the padding."""
        kernel, m = self.kernel, Math(self.code, dtype, point.width)
        value, pixel = m.let(m.number(0)), under_tap(self.window, corner[1:], tap)
        with self.code.when(inside(pixel, kernel.shape(self.x)[1:3])):
            loaded = kernel.value(self.x, point.at((corner[0], *pixel, *point.coords)))
            wide, summed = kernel.factor(0, loaded, m.width), kernel.anchor.destinations[0]
            narrow = self.code.convert(wide, kernel.dtype(summed), dtype, m.width)
            self.code.line(f"{value} = {narrow};")
        return value

    def any_not_finite(self, value: str, width: int) -> str:
        """A test for an infinity or NaN. The transforms spread one, so its patch is redone."""
        total = across_lanes(Math(self.code, FLOAT, width), lambda _, a, b: f"{a} + {b}", value)
        return f"{total} - {total} != 0.0f"

    def plain_sum(self, m: Math, corner: Coords, offset: Coords, column: Index) -> str:
        code, total = self.code, m.let(m.number(0))
        table = self.kernel.table("plain", lambda: self.weights.transpose(2, 3, 1, 0).astype(FLOAT))
        with code.loop("term", 9 * self.depth, unroll=1) as term:
            *tap, k = unflatten(term, (3, 3, self.depth))
            x = self.input(corner, tuple(o + t for o, t in zip(offset, tap)), Point((k,)))
            at = table + flatten((term, column), (9 * self.depth, self.columns))
            code.accumulate(total, splat(x, FLOAT, m.width), access.load(code, at, m.width), FLOAT)
        return total

    def finish(self, m: Math, corner: Coords, offset: Coords, lane: Variable, total: str) -> None:
        """Hand an output to the epilogue, unless it lies beyond the image."""
        kernel, pixel = self.kernel, (corner[1] + offset[0], corner[2] + offset[1])
        with self.code.when(inside(pixel, self.extents)):
            point = Point((corner[0], *pixel, Index.of(lane)), lane, m.width)
            kernel.finish(point, with_bias(kernel, m.let(total), Index.of(lane), point, m.dtype))
