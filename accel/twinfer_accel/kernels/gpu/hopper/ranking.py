"""Ranks a product's tiles on Hopper by an estimate of their time, fitted to trials on an H100."""

import functools
import math

from twinfer_accel.kernels.gpu import estimate, tilings
from twinfer_accel.kernels.gpu.hopper.instructions import ROWS
from twinfer_accel.kernels.gpu.hopper.tiles import RingLayout, WarpgroupTile, tiles_for
from twinfer_accel.kernels.gpu.tiles import Layout, Problem, Tile, Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.kernels.target import Target

_STEP = 200
"""The cycles in which the loader hands over a buffer."""
_MEMORY_BYTES = 15
"""What a multiprocessor moves to or from memory in a cycle."""
_CACHE_BYTES = 50
"""What it gets from the shared cache."""
_MEETING = 900
"""The cycles of waiting for each split's sums, and once more for finding the last split."""
_FEW_SPARE_REGISTERS = 48
_SINGLE_WARPS = {Unit.TENSOR_CORES: 1.2, Unit.SCALAR: 0.95}
"""Brings the estimate of the other tiles to the scale of this one."""


def _slowest(*times: float) -> float:
    """The time of things that overlap, though not perfectly."""
    return math.pow(sum(time**4 for time in times), 1 / 4)


def _stage(layout: RingLayout, busy: float) -> float:
    """The cycles of a stage, while that share of the multiprocessors has a tile."""
    tile, strips = layout.tile, layout.tile.height // ROWS
    if layout.has_floats:
        adding = tile.rows // ROWS * (tile.width + 300) / tile.down
        multiplying = (
            strips * (12 if layout.parts > 1 else 4) * max(tile.width / 2, 24) + 0.73 * adding
        )
    else:
        # A narrow product waits for local memory.
        multiplying = 1.03 * strips * 4 * max(tile.width / 2, 16 + tile.width / 4)
    # Rows come chunk by chunk, and weights as one block that many groups read at once.
    copying = busy * (layout.left_bytes / 38 + layout.right_bytes / 1100)
    gathering = 0 if layout.problem.copies_async else 12 * tile.height
    arriving = layout.buffer_bytes / _CACHE_BYTES
    return max(_slowest(multiplying, _STEP + copying + gathering), arriving)


def _ending(layout: RingLayout) -> float:
    """The cycles in which a team finishes a tile."""
    problem, tile = layout.problem, layout.tile
    each = 1.2 * problem.ending_cost + 9.2 * problem.ending_bytes
    is_cramped = layout.registers()[1] - layout.held < _FEW_SPARE_REGISTERS
    return tile.sums * each * (1 + 0.43 * (tile.down - 1)) * (1.1 if is_cramped else 1)


def _meeting(tile: WarpgroupTile) -> float:
    moved = (1 + tile.splits) * tile.height * tile.width * FLOAT.itemsize
    return _MEETING * (1 + tile.splits) + moved / _CACHE_BYTES if tile.splits > 1 else 0


def cycles(layout: RingLayout, target: Target) -> float:
    problem, teams = layout.problem, layout.tile.teams
    tasks = layout.tiles * layout.tile.splits
    turns = ceil_div(tasks, target.units)
    stages = layout.stages * _stage(layout, busy=tasks / turns / target.units)
    ending = _ending(layout) + _meeting(layout.tile)
    # Another team's products hide only a part of an ending.
    later_turn = max((stages + ending) / teams, stages + 0.58 * ending)
    results = problem.batches * problem.rows * problem.columns
    memory = results * problem.ending_bytes / target.units / _MEMORY_BYTES
    return _slowest(stages + ending + (turns - 1) * later_turn, memory)


@functools.lru_cache(maxsize=256)
def ranked(problem: Problem, target: Target) -> list[WarpgroupTile | Tile]:
    """These tiles and those of single warps, which win on small work, the likeliest first."""
    times: dict[WarpgroupTile | Tile, float] = {
        tile: cycles(RingLayout(problem, tile), target) for tile in tiles_for(problem, target)
    }
    for tile in tilings.ranked_tiles(problem, target):
        times[tile] = _SINGLE_WARPS[problem.unit] * estimate.cycles(Layout(problem, tile), target)
    return sorted(times, key=times.__getitem__)


def legal(
    problem: Problem, target: Target, numbers: tuple[int, ...]
) -> WarpgroupTile | Tile | None:
    own = next((tile for tile in tiles_for(problem, target) if tile == numbers), None)
    return own or tilings.legal_tile(problem, target, numbers)
