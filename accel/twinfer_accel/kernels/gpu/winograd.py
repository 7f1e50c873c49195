"""Winograd's F(4×4, 3×3) on a GPU, as three kernels that meet in the workspace.

The first transforms the patches, the second is a batch of 36 matrix products, and the third
transforms their sums into the epilogue. Too many patches for the workspace go in rounds.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.graph.types import Array
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, Kernel
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import gemm, ptx
from twinfer_accel.kernels.gpu.hopper import floats
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUPS
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, flatten, unflatten
from twinfer_accel.kernels.scalars import FLOAT, NARROW, c_type
from twinfer_accel.kernels.target import Target
from twinfer_accel.kernels.winograd import (
    INPUT,
    OUTPUT,
    WORTHWHILE,
    Matrix,
    Patches,
    combined,
    suitable_weights,
    transformed,
)

SIZE = 4
_PLACES = (SIZE + 2) ** 2
_WORKSPACE_BYTES = 128 * 2**20
_GROUP, _LANES = 128, 2

_PRODUCTS, _BYTES = 80, 13
"""What a multiprocessor multiplies in a cycle, and what it moves to or from memory."""
_SPLIT_PRODUCTS = 220
"""What it multiplies on warpgroups."""
_LAUNCH = 5000
"""In cycles."""
_FEWEST_ROWS = 32
"""A product with fewer rows takes as long, since it waits for its weights."""


def applies(conv: KernelComponent, context: WorkloadContext, target: Target) -> bool:
    """Only if this way is clearly the faster. Tensor cores are faster still."""
    weights, x = suitable_weights(conv, context), context.infos[conv.sources[0]]
    if weights is None or (
        x.data_type in NARROW and ptx.multiplies(context.precision, target.features)
    ):
        return False
    if context.precision == "tf32" and WARPGROUPS in target.features:
        return False
    images, height, width, columns = context.infos[conv.destinations[0]].shape
    patches, depth = images * ceil_div(height, SIZE) * ceil_div(width, SIZE), weights.shape[1]
    plain = 9 * images * height * width * depth * columns / _rate(9 * depth, target)
    products = _PLACES * max(patches, _FEWEST_ROWS) * depth * columns / _rate(depth, target)
    plane = 4 * patches * (depth + columns) / _BYTES
    launches = (3 * _rounds(patches, depth + columns) - 1) * _LAUNCH * target.units
    own = max(products, _PLACES * plane) + (_PLACES + SIZE**2) * plane + launches
    return own < WORTHWHILE * plain and bool(np.isfinite(weights).all())


def _rate(terms: int, target: Target) -> int:
    is_split = WARPGROUPS in target.features and terms >= floats.FEWEST_TERMS
    return _SPLIT_PRODUCTS if is_split else _PRODUCTS


def _rounds(patches: int, channels: int) -> int:
    return ceil_div(patches, max(_WORKSPACE_BYTES // (4 * _PLACES * channels), 1))


def generate(blank: Fused, title: str) -> Iterator[tuple[Kernel, Array]]:
    forward, middle, back = (_Stage(blank.scratch()) for _ in range(3))
    forward.transform_inputs()
    gemm.write(_Products(middle))
    back.transform_sums()
    first, product, last = (stage.code.finish(title) for stage in (forward, middle, back))
    for start in range(0, forward.count, forward.rows):
        yield forward.from_patch(start, first[0], forward.depth), first[1]
        yield product
        yield back.from_patch(start, last[0], back.columns), last[1]


class _Stage(Patches):
    """In a round, `inputs` is V [places, rows, depth], and `sums` is M [places, rows, columns]."""

    def __init__(self, kernel: Fused) -> None:
        super().__init__(kernel, SIZE)
        self._group = min(_GROUP, kernel.target.max_group)
        self._width = math.gcd(self.depth, self.columns, _LANES)
        # A round takes whole groups of both transforms.
        step = self._group // math.gcd(
            self._group, math.gcd(self.depth, self.columns) // self._width
        )
        wanted = ceil_div(self.count, _rounds(self.count, self.depth + self.columns))
        self.rows = min(ceil_div(wanted, step) * step, self.count)
        self.inputs, self.sums = (
            self.code.workspace(FLOAT, _PLACES * self.rows * channels)
            for channels in (self.depth, self.columns)
        )
        self.code.may_alias = False

    def from_patch(self, start: int, kernel: Kernel, channels: int) -> Kernel:
        """A transform's launch for the round that begins at `start`."""
        first, most = (patches * channels // self._width for patches in (start, self.rows))
        items = kernel.items - first if start + self.rows >= self.count else most
        return replace(kernel, first_item=first, items=items)

    def _item(self, planes: Address, channels: int) -> tuple[Coords, Variable, list[list[Address]]]:
        """An item takes a vector of one patch's channels, which has a place in each plane."""
        code, shape = self.code, (self.count, channels // self._width)
        patch, vector = unflatten(code.work_item(math.prod(shape), self._group), shape)
        patch = code.index("patch", patch, self.count)
        lane = code.variable("c", vector * self._width, channels)
        start = planes + code.index(
            "start", patch % self.rows * channels + Index.of(lane), self.rows * channels
        )
        sides, plane = range(self.side), self.rows * channels
        places = [[start + (i * self.side + j) * plane for j in sides] for i in sides]
        return self.corner(patch), lane, places

    def transform_inputs(self) -> None:
        m, sides = Math(self.code, FLOAT, self._width), list(map(Index.of, range(self.side)))
        corner, lane, places = self._item(self.inputs, self.depth)
        point = Point((Index.of(lane),), lane, m.width)
        patch = [[self.input(corner, (i, j), point) for j in sides] for i in sides]
        for place, value in zip(itertools.chain(*places), _transform(m, INPUT[SIZE], patch)):
            access.store(self.code, place, m.width, value)

    def transform_sums(self) -> None:
        code, m = self.code, Math(self.code, FLOAT, self._width)
        corner, lane, places = self._item(self.sums, self.columns)
        patch = [[m.let(access.load(code, place, m.width)) for place in line] for line in places]
        values, results = _transform(m, OUTPUT[SIZE], patch), code.name("results")
        code.line(f"{c_type(FLOAT, m.width)} {results}[] = {{{', '.join(values)}}};")
        is_spoilt = self.any_not_finite(m.let(" + ".join(values)), m.width)
        with code.when([is_spoilt]), code.loop("output", SIZE**2, unroll=1) as output:
            offset = unflatten(output, (SIZE, SIZE))
            self.finish(m, corner, offset, lane, self.plain_sum(m, corner, offset, Index.of(lane)))
        with code.block("else"), code.loop("output", SIZE**2, unroll=SIZE**2) as output:
            self.finish(m, corner, unflatten(output, (SIZE, SIZE)), lane, f"{results}[{output}]")


def _transform(m: Math, matrix: Matrix, patch: Sequence[Sequence[str]]) -> list[str]:
    """`matrix` times a patch times its transpose, row by row."""
    half = [[combined(m, row, column) for column in zip(*patch)] for row in matrix]
    return [combined(m, row, line) for line in half for row in matrix]


class _Products(Contraction):
    """A batch is a place, and a row is a patch."""

    method = "winograd"

    def __init__(self, stage: _Stage) -> None:
        super().__init__(stage.kernel)
        self._stage, self.batches, self.rows = stage, _PLACES, stage.rows
        self.columns, self.depth = stage.columns, stage.depth

    @cached_property
    def weights(self) -> Array:
        return transformed(self._stage.weights, SIZE)

    def left(self, batch: Index, row: Index, tap: Coords, k: Index) -> tuple[Coords, list[str]]:
        return (batch, row, k), []

    def left_address(self, coords: Coords) -> Address:
        return self._stage.inputs + flatten(coords, (_PLACES, self.rows, self.depth))

    def right(self, batch: Index, tap: Coords, k: Index, column: Index) -> Coords:
        return batch, k, column

    def matrices(self, weights: Array) -> Array:
        return weights

    def matrix(self, batch: Index) -> Index:
        return batch

    def finish(self, batch: Index, row: Index, column: Variable, width: int, total: str) -> None:
        at = flatten((batch, row, Index.of(column)), (_PLACES, self.rows, self.columns))
        access.store(self.kernel.code, self._stage.sums + at, width, total)
