"""A tile of a contraction on a GPU, and how it lies in local memory."""

import enum
from typing import NamedTuple

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.index import ceil_div

LANES = 4
"""Words in a chunk, the unit in which local memory is written and read."""
FRAGMENT = 16
"""The side of what a warp multiplies at once on tensor cores."""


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
    ending_cost: int = 0
    """Instructions of the epilogue for each result."""
    ending_bytes: int = 0
    """What the epilogue loads and stores for each result."""
    rounds_factors: bool = False
    """Whether float factors may be rounded to TF32."""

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
