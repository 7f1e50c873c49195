"""The tiles that warpgroups may take, and an estimate of their time."""

import functools
import itertools
from typing import NamedTuple

from twinfer_accel.kernels.gpu import estimate, tilings
from twinfer_accel.kernels.gpu.hopper.instructions import (
    DEPTH,
    LINE_BYTES,
    MOST_BUFFERS,
    RING_BYTES,
    ROWS,
    WARPGROUP,
)
from twinfer_accel.kernels.gpu.tiles import Layout, Problem, Tile
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

RUN = 32
"""Columns that the four lanes of a row store together, eight each."""
WIDTHS = range(RUN, 256 + 1, RUN)
MOST_TERMS = 2**16
"""Keeps a team's wait for its turn far below the point at which it gives up."""

_REGISTERS = 512
"""Of a multiprocessor, for one item of each warpgroup."""
_LOADER_REGISTERS, _SPARE_REGISTERS = 56, 32
"""The least that the loader needs, and that the others need beside their sums."""


class WarpgroupTile(NamedTuple):
    """A team of `down` warpgroups takes a tile, each with `rows` × `width` sums.

    A group has `teams` of them, so that one may store its tile while another multiplies.
    """

    teams: int
    down: int
    rows: int
    width: int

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
    def buffer_bytes(self) -> int:
        return (self.height + self.width) * LINE_BYTES

    @property
    def buffers(self) -> int:
        return min(RING_BYTES // self.buffer_bytes, MOST_BUFFERS)

    def registers(self) -> tuple[int, int]:
        """Of an item of the loader, and of any other. They are dealt in eights."""
        even = min(_REGISTERS // self.warpgroups // 8 * 8, 248)
        total, others = even * self.warpgroups, self.warpgroups - 1
        most = (total - _LOADER_REGISTERS) // others // 8 * 8
        own = max(min(self.sums + 2 * _SPARE_REGISTERS + 8, most), even)
        return total - own * others, own

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        """How many batches, bands of rows and panels of columns there are."""
        bands, panels = ceil_div(problem.rows, self.height), ceil_div(problem.columns, self.width)
        return problem.batches, bands, panels


_ARRANGEMENTS = ((1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (2, 2))
"""Teams, and the warpgroups of each."""


@functools.lru_cache(maxsize=256)
def tiles_for(problem: Problem, target: Target) -> list[WarpgroupTile]:
    """Those that fit the registers and the ring, and do not overhang more than they must."""
    tiles = (
        WarpgroupTile(*arrangement, rows, width)
        for arrangement, rows, width in itertools.product(_ARRANGEMENTS, (ROWS, 2 * ROWS), WIDTHS)
    )
    return [
        tile
        for tile in tiles
        if tile.sums + _SPARE_REGISTERS <= min(tile.registers()[1], 224)
        and tile.buffers >= 3
        and tile.warpgroups * WARPGROUP <= target.max_group
        and tile.height < problem.rows + ROWS
        and tile.width < problem.columns + RUN
    ]


def cycles(problem: Problem, tile: WarpgroupTile, target: Target) -> float:
    batches, bands, panels = tile.grid(problem)
    turns, stages = ceil_div(batches * bands * panels, target.units), ceil_div(problem.terms, DEPTH)
    products = tile.height // ROWS * 4 * max(tile.width / 2, 16 + tile.width / 4)
    stage = max(products * 1.1, tile.buffer_bytes / 45, 200)
    ending = tile.height * tile.width * (4 + problem.ending_cost) / 128 + 600
    if tile.teams == 1:
        return turns * (stages * stage + ending)
    return turns * max(stages * stage, (stages * stage + ending * 1.3) / tile.teams) + ending


@functools.lru_cache(maxsize=256)
def ranked(problem: Problem, target: Target) -> list[WarpgroupTile | Tile]:
    """These tiles and those of single warps, which win on small work, the likeliest first."""
    times: dict[WarpgroupTile | Tile, float] = {
        tile: cycles(problem, tile, target) for tile in tiles_for(problem, target)
    }
    for tile in tilings.ranked_tiles(problem, target):
        times[tile] = estimate.cycles(Layout(problem, tile), target)
    return sorted(times, key=times.__getitem__)


def legal(
    problem: Problem, target: Target, numbers: tuple[int, ...]
) -> WarpgroupTile | Tile | None:
    own = next((tile for tile in tiles_for(problem, target) if tile == numbers), None)
    return own or tilings.legal_tile(problem, target, numbers)
