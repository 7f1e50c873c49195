"""Register tiles: their choice, and the sums that they hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from twinfer.graph.types import DType
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, Code, splat
from twinfer_accel.kernels.index import Index, Variable, ceil_div
from twinfer_accel.kernels.scalars import c_type, literal
from twinfer_accel.kernels.target import Target

MAX_ROWS = 8
"""Each row of a tile may need a general register for its pointer."""
_MAX_VECTORS = 8
FMA_LATENCY = 4
LOAD_COST = 1 / 4
"""The cycles by which loading a vector hinders the FMAs."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def fits(self, registers: int) -> bool:
        """The sums, one factor's values, and one of the other's."""
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1 <= registers

    def panel_kinds(self, panel: Index, columns: int) -> Iterator[tuple[int, list[str]]]:
        """The width of full panels and of the last, each with the test that `panel` is one."""
        full, rest = divmod(columns, self.columns)
        if full:
            yield self.columns, panel.within(0, full)
        if rest:
            yield rest, panel.within(full, full + 1)

    def cycles(self, rows: int, columns: int) -> float:
        """For each term of a whole product."""
        full, rest = divmod(ceil_div(columns, self.lanes), self.vectors)
        panels = full * self.panel_cycles(self.vectors)
        if rest:
            panels += self.panel_cycles(rest)
        return ceil_div(rows, self.rows) * panels

    def panel_cycles(self, vectors: int) -> float:
        """Two FMAs or two loads a cycle, and no less than an FMA's latency.

        Loads also hinder a little, a vector's the more, since it comes from further away.
        """
        busy = max(self.rows * vectors / 2, (self.rows + vectors) / 2, FMA_LATENCY)
        return busy + self.rows / 8 + vectors * LOAD_COST


@cache
def choose_tile(rows: int, columns: int, target: Target) -> Tile:
    lanes = min(target.lanes, max(4, 1 << (columns - 1).bit_length()))
    tiles = [
        Tile(height, vectors, lanes)
        for height in range(1, min(rows, MAX_ROWS) + 1)
        for vectors in range(1, min(ceil_div(columns, lanes), _MAX_VECTORS) + 1)
    ]
    fitting = (tile for tile in tiles if tile.fits(target.registers))
    return min(fitting, key=lambda tile: tile.cycles(rows, columns))


class Sums:
    """`rows` of `vectors`, each of which is a first column and a width. They start at zero."""

    def __init__(
        self, code: Code, dtype: DType, rows: int, vectors: Sequence[tuple[int, int]]
    ) -> None:
        self.code, self.dtype, self.rows, self.vectors = code, dtype, rows, vectors
        self.names = [code.name("sum") for _ in vectors]
        for name, (_, width) in zip(self.names, vectors):
            zeros = ", ".join([literal(0, dtype, width)] * rows)
            code.line(f"{c_type(dtype, width)} {name}[{rows}] = {{{zeros}}};")

    def add(
        self, left: Callable[[int], str], right: Callable[[int, int], str], dot: str | None = None
    ) -> None:
        """One term of every sum, or with the function `dot` one word of terms.

        The factor with fewer values is the one held in registers.
        """
        pairs = [(r, v) for r in range(self.rows) for v in range(len(self.vectors))]
        if len(self.vectors) > self.rows:
            pairs.sort(key=lambda pair: pair[1])
        lefts: dict[int, str] = {}
        rights: dict[int, str] = {}
        for r, v in pairs:
            if v not in rights:
                rights[v] = right(*self.vectors[v])
            if r not in lefts:
                lefts[r] = left(r)
            a, total = splat(lefts[r], self.dtype, self.vectors[v][1]), f"{self.names[v]}[{r}]"
            if dot:
                self.code.line(f"{total} = {dot}({total}, {a}, {rights[v]});")
            else:
                self.code.accumulate(total, a, rights[v], self.dtype)

    def store(self, start: Address, stride: int) -> None:
        with self.code.loop("r", self.rows, unroll=self.rows) as r:
            for name, (column, width) in zip(self.names, self.vectors):
                access.store(self.code, start + r * stride + column, width, f"{name}[{r}]")

    def load(self, start: Address, stride: int) -> None:
        with self.code.loop("r", self.rows, unroll=self.rows) as r:
            for name, (column, width) in zip(self.names, self.vectors):
                value = access.load(self.code, start + r * stride + column, width)
                self.code.line(f"{name}[{r}] = {value};")


@contextmanager
def along_depth(code: Code, depth: int) -> Iterator[Index]:
    """The innermost loop. With a 32-bit counter, LLVM works out each address anew."""
    k = code.name("k")
    code.line(f"#pragma unroll {min(depth, 4)}")
    with code.block(f"for (long {k} = 0; {k} < {depth}; {k}++)"):
        yield Index.of(Variable(k, depth))


def on_stack(code: Code, stem: str, dtype: DType, count: int) -> Address:
    """An array of the item's own. A CPU has one address space, so it can pass for a tensor."""
    array, name, scalar = code.name("stack"), code.name(stem), c_type(dtype)
    code.line(f"{scalar} {array}[{count}] __attribute__((aligned(64)));")
    code.line(f"__global {scalar} *{name} = (__global {scalar} *)(ulong){array};")
    return Address(name, Index(), dtype)


def pointer(code: Code, stem: str, address: Address) -> Address:
    name = code.name(stem)
    code.line(f"__global const {c_type(address.dtype)} *{name} = {address};")
    return Address(name, Index(), address.dtype)


def prefetch(code: Code, address: Address) -> None:
    """Into the second-level cache. The address need not be valid."""
    code.line(f"__builtin_prefetch((const void *)(ulong)({address}), 0, 2);")
