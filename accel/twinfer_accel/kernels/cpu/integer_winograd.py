"""Winograd's convolution of bytes, which is exact.

Each row of G is scaled to whole numbers, and each column of A by what that row lacks of one common
scale. Patches and filters then fit 16 bits. The sums may wrap around, as long as the result, times
the even part of that scale's square, fits 32.
"""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.cpu import winograd, x86
from twinfer_accel.kernels.cpu.winograd import Schedule
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point
from twinfer_accel.kernels.scalars import CHAR, INT, SHORT, UCHAR
from twinfer_accel.kernels.winograd import FILTER, INPUT, OUTPUT, Matrix, square_weights

_SHORTS = 16
_MOST_STEPS = 255
_SLOWNESS = 1.4
"""The time of a multiplication and an addition of words, over that of an FMA."""


class _Whole(NamedTuple):
    filter: Matrix
    output: Matrix
    scale: int
    """How many times too large the outputs are."""

    @property
    def shift(self) -> int:
        return (self.scale & -self.scale).bit_length() - 1


@cache
def _whole(size: int) -> _Whole:
    rows = [[Fraction(x).limit_denominator() for x in row] for row in FILTER[size]]
    scales = [math.lcm(*(x.denominator for x in row)) for row in rows]
    common = math.lcm(*scales)
    return _Whole(
        [[int(x * scale) for x in row] for row, scale in zip(rows, scales)],
        [[x * common // scale for x, scale in zip(row, scales)] for row in OUTPUT[size]],
        common**2,
    )


def schedule(kernel: Fused) -> Schedule | None:
    """None unless it is exact and clearly the faster, which it never is beside VNNI."""
    conv, target = kernel.anchor, kernel.target
    weights = square_weights(conv, kernel.group.context)
    if weights is None or not x86.is_available(target) or x86.has_vnni(target):
        return None
    assert isinstance(conv.op, ops.Conv)
    dtype, depth = kernel.dtype(conv.sources[0]), weights.shape[1]
    if dtype not in (CHAR, UCHAR) or depth % _SHORTS:
        return None
    if not np.iinfo(dtype).min <= conv.op.zero_point <= np.iinfo(dtype).max:
        return None
    sizes = np.abs(weights, dtype=np.int64)
    exact = tuple(
        size
        for size in INPUT
        if sizes.max() * max(sum(map(abs, row)) for row in _whole(size).filter) ** 2 < 2**15
        and int(sizes.sum(axis=(1, 2, 3)).max()) * _MOST_STEPS << _whole(size).shift < 2**31
    )
    # The instruction needs a register for its product.
    fewer = replace(target, registers=target.registers - 1)
    shape = kernel.shape(conv.destinations[0])
    return winograd.fastest(shape, depth // 2, fewer, exact, _SLOWNESS)


class Writer(winograd.Writer):
    dtype, terms_of_word = INT, 2

    def _transform_input(self, corner: Coords, start: Address) -> None:
        code, m = self.code, Math(self.code, SHORT, _SHORTS)
        with code.loop("vector", self.depth // _SHORTS, unroll=1) as vector:
            channel = code.variable("c", vector * _SHORTS, self.depth)
            point, first = Point((Index.of(channel),), channel, _SHORTS), start + vector * 8
            self._transform(
                m,
                INPUT[self.size],
                lambda i, j: self.input(corner, (Index.of(i), j), point, SHORT),
                lambda i, j, v: access.store(
                    code, first + (i * self.side + j) * self.input_plane, 8, f"as_int8({v})"
                ),
            )

    def _transformed(self, filters: Array) -> Array:
        g, taps = np.array(_whole(self.size).filter, float), filters.transpose(2, 3, 1, 0)
        whole = (np.kron(g, g) @ taps.reshape(9, -1)).astype(SHORT)
        pairs = whole.reshape(-1, self.words, 2, len(filters)).transpose(0, 1, 3, 2)
        return np.ascontiguousarray(pairs).view(INT)[..., 0]

    def _dot(self) -> str | None:
        return x86.dot_pairs(self.code, self.tile.lanes)

    def _transform_sums(
        self, m: Math, corner: Coords, column: Index, sums: Address, results: Address
    ) -> None:
        whole = _whole(self.size)
        inverse = (pow(whole.scale >> whole.shift, -1, 2**32) + 2**31) % 2**32 - 2**31

        def write(i: Index, j: int, value: str) -> None:
            exact = m.let(f"({value} * {m.number(inverse)}) >> {whole.shift}")
            access.store(self.code, results + (i * self.size + j) * m.width, m.width, exact)

        self._transform(m, whole.output, self._reader(m, sums), write)
