"""The blocks in which attention may go through its keys, and how they lie in local memory."""

import itertools
from typing import NamedTuple

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import fragments
from twinfer_accel.kernels.gpu.hopper.instructions import CHUNKS
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Index, ceil_div
from twinfer_accel.kernels.scalars import HALF
from twinfer_accel.kernels.target import Target

FEATURES = frozenset({ptx.TENSOR_CORES, ptx.ASYNC_COPY, ptx.SHUFFLE})
CHUNK = WIDEST // HALF.itemsize

_WARPS, _KEYS = (1, 2, 4, 8), (16, 32, 48, 64)
_LARGEST_HEAD = 128
_FEW_KEYS = 512
"""One warp gets through this many in the time of the launches that it saves."""


class Sizes(NamedTuple):
    batches: int
    queries: int
    keys: int
    depth: int
    """Of a query and a key."""
    columns: int
    """Of a value."""


class Block(NamedTuple):
    """A group has `warps`, and brings `keys` keys and their values to local memory at a time.

    The warps multiply alone, or four `together` as a warpgroup.
    """

    warps: int
    keys: int
    together: int


class Lines(NamedTuple):
    """Lines of halves in local memory, as warpgroups read them. Places and sizes are in chunks.

    A plane has eight chunks of each line. Chunk c of line n lies at c ^ n % 8, which spreads
    the lines that are read together over all banks.
    """

    start: Index
    line_count: int
    length: int

    @property
    def steps(self) -> int:
        """The fragments of a line, which zeros fill up."""
        return ceil_div(self.length, FRAGMENT)

    @property
    def plane(self) -> int:
        return self.line_count * CHUNKS

    @property
    def size(self) -> int:
        return ceil_div(2 * self.steps, CHUNKS) * self.plane

    def at(self, line: Index, chunk: Index) -> str:
        first = self.start + chunk // CHUNKS * self.plane + line * CHUNKS
        return f"{first} + (({chunk % CHUNKS}) ^ ({line % 8}))"


class Layout:
    """Two buffers of keys and values. The queries pass through the second."""

    def __init__(self, sizes: Sizes, block: Block) -> None:
        self.height = block.warps * FRAGMENT
        self._keys = Lines(Index(), block.keys, sizes.depth)
        self._values = Lines(Index.of(self._keys.size), block.keys, sizes.columns)
        self._buffer = self._keys.size + self._values.size
        self.queries = Lines(Index.of(self._buffer), self.height, sizes.depth)
        self.pairs = self._values.steps
        self.sum_pitch = self.pairs * FRAGMENT // LANES + 2
        """A row's results, followed by its peak and its total."""
        factors = self._buffer + max(self._buffer, self.queries.size)
        self.chunks = max(factors, self.height * self.sum_pitch)

    def keys(self, stage: Index) -> Lines:
        return self._keys._replace(start=stage % 2 * self._buffer)

    def values(self, stage: Index) -> Lines:
        return self._values._replace(start=stage % 2 * self._buffer + self._keys.size)


def ranked_blocks(sizes: Sizes, target: Target) -> list[Block]:
    """The likeliest first. There are none where three kernels would be the faster."""
    strips = ceil_div(sizes.queries, FRAGMENT)
    if (
        not target.features >= FEATURES
        or min(sizes) == 0
        or sizes.depth % CHUNK
        or sizes.columns % CHUNK
        or max(sizes.depth, sizes.columns) > _LARGEST_HEAD
        or (sizes.keys > _FEW_KEYS and sizes.batches * strips < target.units)
    ):
        return []

    def cost(block: Block) -> float:
        """Each group copies all keys, and each block ends in a barrier and a rescaling."""
        groups = ceil_div(sizes.batches * ceil_div(strips, block.warps), target.units)
        group = 0.8 * block.warps if block.together > 1 else max(block.warps, 4) + 1
        return groups * group * (1 + 16 / block.keys)

    teams = (1, 4) if fragments.FEATURE in target.features else (1,)
    blocks = [
        block
        for block in itertools.starmap(Block, itertools.product(_WARPS, _KEYS, teams))
        if block.warps <= min(max(strips, 4), target.max_group // ptx.WARP)
        and block.warps % block.together == 0
        and block.keys < sizes.keys + FRAGMENT
        and Layout(sizes, block).chunks * WIDEST + 4 * block.warps * ptx.WARP < target.local_bytes
    ]
    return sorted(blocks, key=lambda block: (cost(block), -block.warps))
