"""The ways to tile a contraction on a GPU, ranked by an estimate of their time."""

import enum
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

LANES = 4
"""Words in a chunk, the unit in which local memory is written and read."""
FRAGMENT = 16
"""The side of what a warp multiplies at once on tensor cores."""
_MAX_GROUP = 256
_REFINED = 24
"""How many outlines of tiles are worked out in full."""


class Unit(enum.Enum):
    """What multiplies. The value is the number of terms in a word."""

    SCALAR = 1
    TENSOR_CORES = 2
    DOT4 = 4


class Problem(NamedTuple):
    unit: Unit
    batches: int
    rows: int
    columns: int
    terms: int
    itemsize: int
    """Of a sum."""
    left_cost: int
    """Instructions to fetch a chunk of the left factor."""
    copies_async: bool
    """Whether the left factor goes to local memory without passing through registers."""

    @property
    def chunk(self) -> int:
        """Terms in a chunk."""
        return LANES * self.unit.value

    @property
    def step(self) -> int:
        """Terms that a worker multiplies at once."""
        return FRAGMENT if self.unit is Unit.TENSOR_CORES else self.chunk


class Tile(NamedTuple):
    """A group has `down` × `across` workers, each with `rows` × `columns` sums.

    A worker is a work-item, or on tensor cores a warp. A stage brings `depth` terms to one of
    `buffers` places in local memory. The terms of a stage are dealt to `slices` sets of workers,
    and the stages to `splits` groups.
    """

    down: int
    across: int
    rows: int
    columns: int
    depth: int
    buffers: int
    slices: int
    splits: int

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def width(self) -> int:
        return self.across * self.columns


class Layout:
    """A tile applied to a problem. Sizes in local memory are in chunks."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        self.problem, self.tile = problem, tile
        on_cores = problem.unit is Unit.TENSOR_CORES
        self.threads = tile.down * tile.across * tile.slices * (ptx.WARP if on_cores else 1)
        bands, panels = ceil_div(problem.rows, tile.height), ceil_div(problem.columns, tile.width)
        self.grid = (problem.batches, bands, panels)
        self.tiles = problem.batches * bands * panels
        self.stages = ceil_div(problem.terms, tile.depth * tile.splits)
        """Of one group."""
        self.left_chunks = tile.depth // problem.chunk
        # An odd pitch spreads the rows that are read together over all banks.
        self.left_pitch = self.left_chunks | 1
        self.right_lines = tile.depth if on_cores else tile.depth // problem.unit.value
        self.right_chunks = tile.width // (problem.chunk if on_cores else LANES)
        self.right_pitch = self.right_chunks | on_cores
        self.right_start = tile.height * self.left_pitch
        self.buffer = self.right_start + self.right_lines * self.right_pitch
        self.buffers = max(min(tile.buffers, self.stages), 1)
        self.exchanges = on_cores or tile.slices * tile.splits > 1
        """Whether sums pass through local memory on their way out."""
        self.sum_pitch = tile.width // LANES + 2
        self.strips = tile.rows // FRAGMENT if on_cores else tile.rows
        """A strip is a run of the tile's rows in which every worker has an equal share."""
        self.strip = tile.slices * tile.height // self.strips * self.sum_pitch
        self.chunks = max(self.buffers * self.buffer, self.strip * self.exchanges)

    @property
    def local_bytes(self) -> int:
        return self.chunks * LANES * self.problem.itemsize + 16 * (self.tile.splits > 1)

    def features(self, target: Target) -> tuple[float, ...]:
        """Cycles of the busiest multiprocessor, if each resource in turn were the only limit."""
        problem, tile = self.problem, self.tile
        warps = ceil_div(self.threads, ptx.WARP)
        terms = tile.depth // tile.slices
        if problem.unit is Unit.TENSOR_CORES:
            sums = tile.rows * tile.columns // ptx.WARP
            reads = (tile.rows + tile.columns) * terms / FRAGMENT**2
            products, read_cycles = tile.rows * tile.columns * terms / 2048 * 6, 4 * reads
            registers = sums + (tile.rows + tile.columns) // 2
        else:
            sums = tile.rows * tile.columns
            reads = (tile.rows + tile.columns) * terms / problem.chunk
            products, read_cycles = sums * terms / problem.unit.value, 2 * reads
            registers = sums + LANES * tile.rows + tile.columns
        lefts, rights = tile.height * self.left_chunks, self.right_lines * self.right_chunks
        left_rounds, right_rounds = ceil_div(lefts, self.threads), ceil_div(rights, self.threads)
        registers += 32 + 2 * left_rounds
        registers += LANES * (left_rounds + right_rounds) * (not problem.copies_async)
        instructions = products + reads + left_rounds * problem.left_cost + 3 * right_rounds + 12
        ending = sums * (6 / tile.slices + 1.5 * self.exchanges) + 60 + 15 * left_rounds
        groups = ceil_div(self.tiles * tile.splits, target.units)
        room = min(
            65536 // (registers * warps * ptx.WARP), 4.5 * target.local_bytes // self.local_bytes
        )
        waves = ceil_div(groups, int(max(min(room, 64 // warps, 32), 1)))
        ahead = max(tile.buffers - 1, 1) if problem.copies_async else 1
        results = tile.height * tile.width
        return (
            groups * warps * self.stages * instructions / 4,
            groups * warps * ending / 4,
            groups * self.stages * (warps * read_cycles + (lefts + rights) / 8),
            groups * self.stages * (lefts + rights) * 16 / 32,
            waves * (self.stages * instructions + ending),
            waves * self.stages * 500 / ahead,
            waves * 500 * (1 + self.exchanges),
            (tile.splits > 1) * (1500 + results * 4 / 32 * (groups + tile.splits)),
            groups * warps * self.stages * instructions * max(registers - 200, 0) / 100,
            min(instructions, 1500) + ending,
            groups * self.stages * tile.height * max(4 - self.left_chunks, 0),
            groups * self.stages * 40,
            groups * results * self.exchanges * tile.slices / 16,
            self.stages * instructions * groups * ceil_div(warps, 4),
        )

    def cycles(self, target: Target) -> float:
        weights = _WEIGHTS[self.problem.unit is Unit.TENSOR_CORES]
        return sum(weight * cycles for weight, cycles in zip(weights, self.features(target)))


_WEIGHTS = ((0.8, 1, 0.3, 0.3, 0.5, 0.4, 1, 1, 1), (0.7, 1, 0.4, 0.5, 0.5, 0.4, 1, 1, 1))


def _useful(sizes: tuple[int, ...], step: int, needed: int) -> list[int]:
    """The sizes, less those whose `step`s overhang `needed` by a half or more."""
    return [n for n in sizes if n == sizes[0] or n * step < 2 * needed]


def _outlines(problem: Problem, target: Target) -> Iterator[Tile]:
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
            if threads <= largest and (threads >= min(64, largest) or depth >= problem.terms):
                yield Tile(down, across, rows, columns, depth, 2, slices, 1)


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
        splits = min(2 * target.units // layout.tiles, stages // 4, 16) * (
            ptx.FENCE in target.features
        )
        guess = tile._replace(depth=tile.depth * min(max(stages, 1), 2), splits=max(splits, 1))
        return min(Layout(problem, guess).cycles(target), layout.cycles(target))

    outlines = sorted(_layouts(problem, target, _outlines(problem, target)), key=promise)
    tiles = (tile for x in outlines[:_REFINED] for tile in _variants(problem, target, x.tile))
    layouts = sorted(_layouts(problem, target, tiles), key=lambda layout: layout.cycles(target))
    return [layout.tile for layout in layouts] or [Tile(1, 1, 1, LANES, problem.step, 2, 1, 1)]


def legal_tile(problem: Problem, target: Target, numbers: tuple[int, ...]) -> Tile | None:
    if len(numbers) != len(Tile._fields):
        return None
    tile = Tile(*numbers)
    outline = tile._replace(depth=tile.slices * problem.step, buffers=2, splits=1)
    is_known = outline in _outlines(problem, target) and tile in _variants(problem, target, outline)
    return tile if is_known and _layouts(problem, target, [tile]) else None
