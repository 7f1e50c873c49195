"""The tiles that a contraction may have on a device, ranked by an estimate of their time."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.estimate import cycles
from twinfer_accel.kernels.gpu.hopper.chain import granule
from twinfer_accel.kernels.gpu.tiles import LANES, Layout, Problem, Tile, Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

_FULL_GROUP, _MAX_GROUP = 64, 256
_REFINED = 24
"""How many outlines of tiles are worked out in full."""


def _useful(sizes: tuple[int, ...], step: int, needed: int) -> list[int]:
    """The sizes, less those whose `step`s overhang `needed` by a half or more."""
    return [n for n in sizes if n == sizes[0] or n * step < 2 * needed]


def _outlines(problem: Problem, target: Target, fewest: int) -> Iterator[Tile]:
    """Each arrangement of workers, with a guess at the rest."""
    on_cores = problem.unit is Unit.TENSOR_CORES
    heights, widths = ((16, 32, 64), (16, 32, 48, 64)) if on_cores else ((1, 2, 4, 8), (4, 8))
    downs, acrosses = ((1, 2, 4), (1, 2, 4)) if on_cores else ((1, 4, 8, 16, 32), (2, 4, 6, 8, 16))
    team, largest = ptx.WARP if on_cores else 1, min(target.max_group, _MAX_GROUP)
    for rows, columns in itertools.product(
        _useful(heights, 1, problem.rows), _useful(widths, 1, problem.columns)
    ):
        for down, across, slices in itertools.product(
            _useful(downs, rows, problem.rows),
            _useful(acrosses, columns, problem.columns),
            _useful((1, 2, 4, 8, 16, 32), problem.step, problem.terms),
        ):
            threads, depth = down * across * slices * team, slices * problem.step
            if threads <= largest and (threads >= fewest or depth >= problem.terms):
                yield Tile(down, across, rows, columns, depth, 2, slices, 1)


@functools.lru_cache(maxsize=256)
def _fitting_outlines(problem: Problem, target: Target) -> dict[Tile, Layout]:
    """Groups are small only where the device's limits leave no choice."""
    for fewest in _FULL_GROUP, min(target.max_group, _FULL_GROUP) // 4:
        if layouts := _layouts(problem, target, _outlines(problem, target, fewest)):
            return {layout.tile: layout for layout in layouts}
    smallest = Tile(1, 1, 1, LANES, problem.step, 2, 1, 1)
    return {smallest: Layout(problem, smallest)}


def _variants(problem: Problem, target: Target, outline: Tile) -> Iterator[Tile]:
    """An outline's ways to go through the terms."""
    tiles = Layout(problem, outline).tiles
    can_split = ptx.FENCE in target.features and problem.itemsize == 4
    for steps in _useful((1, 2, 4, 8), outline.depth, problem.terms):
        stages = ceil_div(problem.terms, steps * outline.depth)
        for splits in (1, 2, 3, 4, 6, 8, 12, 16) if can_split else (1,):
            own = ceil_div(stages, splits)
            if splits == 1 or (own * (splits - 1) < stages and tiles * splits <= 8 * target.units):
                for buffers in range(2, max(min(own + 1, 4) * problem.copies_async, 2) + 1):
                    depth = steps * outline.depth
                    yield outline._replace(depth=depth, buffers=buffers, splits=splits)


def _layouts(problem: Problem, target: Target, tiles: Iterable[Tile]) -> list[Layout]:
    layouts = (Layout(problem, tile) for tile in tiles)
    return [layout for layout in layouts if layout.local_bytes < target.local_bytes]


@functools.lru_cache(maxsize=256)
def ranked_tiles(problem: Problem, target: Target) -> list[Tile]:
    """Tiles within the device's limits, the likeliest first."""

    def promise(layout: Layout) -> float:
        """With two steps a stage, and as many splits as fill the device."""
        tile, stages = layout.tile, layout.stages
        can_split = ptx.FENCE in target.features
        splits = min(2 * target.units // layout.tiles, stages // 4, 16) * can_split
        guess = tile._replace(depth=tile.depth * min(max(stages, 1), 2), splits=max(splits, 1))
        return min(cycles(Layout(problem, guess), target), cycles(layout, target))

    fitting = _fitting_outlines(problem, target).values()
    outlines = sorted(
        [x for x in fitting if x.threads % granule(target) == 0] or fitting, key=promise
    )
    tiles = (tile for x in outlines[:_REFINED] for tile in _variants(problem, target, x.tile))
    layouts = sorted(_layouts(problem, target, tiles), key=lambda layout: cycles(layout, target))
    return [layout.tile for layout in layouts]


def legal_tile(problem: Problem, target: Target, numbers: tuple[int, ...]) -> Tile | None:
    if len(numbers) != len(Tile._fields):
        return None
    tile = Tile(*numbers)
    outline = tile._replace(depth=tile.slices * problem.step, buffers=2, splits=1)
    is_known = outline in _fitting_outlines(problem, target) and tile in _variants(
        problem, target, outline
    )
    return tile if is_known and _layouts(problem, target, [tile]) else None
