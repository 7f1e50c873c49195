"""The tiles that warpgroups may take, and how they lie in the ring."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper.instructions import (
    CHUNKS,
    LINE_BYTES,
    MOST_BUFFERS,
    RING_BYTES,
    ROWS,
    WARPGROUP,
)
from twinfer_accel.kernels.gpu.tiles import Problem, Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

WIDTHS = range(32, 256 + 1, 32)
MOST_TERMS = 2**16
"""Keeps a team's wait for its turn far below the point at which it gives up."""

_REGISTERS = 512
"""Of a multiprocessor, for one item of each warpgroup."""
_MOST_REGISTERS, _LOADER_REGISTERS = 248, 56
_SPARE_REGISTERS, _AMPLE_REGISTERS = 32, 72
"""The least that an item needs beside the values that it holds, and what it has a use for."""
_MOST_ROWS = 256
"""The loader has no registers for the addresses of more."""
_PARTS = 24
"""What the parts of a stage's floats take beyond the spare registers."""


class WarpgroupTile(NamedTuple):
    """A team of `down` warpgroups takes a tile, each with `rows` × `width` sums.

    A group has `teams` of them, so that one may store its tile while another multiplies.
    Where tiles are few, the stages of each are dealt to `splits` groups.
    """

    teams: int
    down: int
    rows: int
    width: int
    splits: int = 1

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def warpgroups(self) -> int:
        """With the loader."""
        return self.teams * self.down + 1

    @property
    def sums(self) -> int:
        """Of an item."""
        return self.rows * self.width // WARPGROUP

    @property
    def even_registers(self) -> int:
        """Of every item when the kernel starts. The operands of one instruction must fit them."""
        return min(_REGISTERS // self.warpgroups // 8 * 8, _MOST_REGISTERS)


class RingLayout:
    """A tile applied to a problem, whose factors are halves or else floats."""

    def __init__(self, problem: Problem, tile: WarpgroupTile) -> None:
        self.problem, self.tile = problem, tile
        self.has_floats = problem.unit is Unit.SCALAR
        """Whether the factors are floats."""
        self.parts = 2 if self.has_floats and not problem.rounds_factors else 1
        """Of each weight."""
        self.depth = CHUNKS * problem.chunk
        """The terms of a stage."""
        self.stages = ceil_div(problem.terms, self.depth * tile.splits)
        """Of one split."""
        bands, panels = ceil_div(problem.rows, tile.height), ceil_div(problem.columns, tile.width)
        self.grid = (problem.batches, bands, panels)
        self.tiles = problem.batches * bands * panels
        self.left_bytes = tile.height * LINE_BYTES
        self.right_bytes = tile.width * LINE_BYTES * self.parts
        self.buffer_bytes = self.left_bytes + self.right_bytes
        self.buffers = min(RING_BYTES // self.buffer_bytes, MOST_BUFFERS)
        self.held = tile.sums + (tile.width // 2 + _PARTS if self.has_floats else 0)
        """The values that an item keeps in registers while it multiplies."""
        self.fewest_registers = self.held + _SPARE_REGISTERS

    def registers(self) -> tuple[int, int]:
        """Of an item of the loader, and of any other. They are dealt in eights."""
        warpgroups, even = self.tile.warpgroups, self.tile.even_registers
        total, others = even * warpgroups, warpgroups - 1
        most = min((total - _LOADER_REGISTERS) // others // 8 * 8, _MOST_REGISTERS)
        own = max(min(self.held + _AMPLE_REGISTERS, most), even)
        return total - own * others, own


_ARRANGEMENTS = ((1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (2, 2))
"""Teams, and the warpgroups of each."""
_MOST_SPLIT_SUMS = 48
"""An item needs as many registers again to add another split's."""
_SPLITS, _FEWEST_STAGES = (2, 3, 4, 6, 8), 3


@functools.lru_cache(maxsize=256)
def tiles_for(problem: Problem, target: Target) -> list[WarpgroupTile]:
    """Those that fit the registers and the ring, and do not overhang more than they must."""
    tiles = (
        WarpgroupTile(*arrangement, rows, width)
        for arrangement, rows, width in itertools.product(_ARRANGEMENTS, (ROWS, 2 * ROWS), WIDTHS)
    )

    def fits(tile: WarpgroupTile) -> bool:
        layout = RingLayout(problem, tile)
        return (
            layout.fewest_registers <= layout.registers()[1]
            and tile.width // 2 + _SPARE_REGISTERS <= tile.even_registers
            and layout.buffers >= 3
            # Gathering takes more registers than the loader of a larger group has.
            and (problem.copies_async or tile.warpgroups <= 3)
            # Floats need a second warpgroup to multiply while the first adds.
            and not (layout.has_floats and tile.teams > tile.down)
            and tile.warpgroups * WARPGROUP <= target.max_group
            and tile.height <= _MOST_ROWS
            and tile.height < problem.rows + ROWS
            and tile.width < problem.columns + WIDTHS.step
        )

    def with_splits(tile: WarpgroupTile) -> Iterator[WarpgroupTile]:
        yield tile
        whole = RingLayout(problem, tile)
        can_split = tile.teams == 1 and tile.sums <= _MOST_SPLIT_SUMS
        for splits in _SPLITS if can_split and ptx.FENCE in target.features else ():
            if whole.tiles * splits <= target.units and whole.stages >= _FEWEST_STAGES * splits:
                yield tile._replace(splits=splits)

    return [split for tile in filter(fits, tiles) for split in with_splits(tile)]
