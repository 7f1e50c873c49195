"""Attention on a CPU as one step: an item keeps the scores of its few queries on its stack.

A vector runs across queries if there are enough, and else along a head's channels. Keys that are
masked out at the end, as the spare room of a cache is, are not visited.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.cpu.loops import between, fitted
from twinfer_accel.kernels.cpu.masks import broadcast_to, filling_mask, wanted_rows
from twinfer_accel.kernels.cpu.tiles import Sums, along_depth, on_stack
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, unflatten
from twinfer_accel.kernels.rows import Combine, across_lanes
from twinfer_accel.kernels.scalars import FLOAT, INT
from twinfer_accel.kernels.target import Target

_WIDEST_HEAD = 512
_QUERY_VECTORS = 2
_TILE_ROWS = 4
"""Keys, or channels of the values. With two vectors of queries, eight sums hide the latency."""
_STAGED_VALUES = 32
_MOST_SUMS = 8


def fits(keys: int, depth: int, columns: int, target: Target) -> bool:
    """Whether one query's scores fit on the stack, beside the channels of some heads."""
    has_room = 0 < keys * FLOAT.itemsize <= target.local_bytes // 2
    return has_room and all(0 < channels <= _WIDEST_HEAD for channels in (depth, columns))


def applies(kernel: Fused) -> bool:
    members = kernel.group.components
    return isinstance(kernel.anchor.op, ops.MatMul) and any(
        isinstance(member.op, ops.Softmax) for member in members
    )


def write(kernel: Fused) -> None:
    *_, rows, keys = kernel.shape(kernel.anchor.sources[0])
    lanes = kernel.target.lanes
    height = min(_QUERY_VECTORS, rows // lanes) * lanes
    if height and keys * height * FLOAT.itemsize <= kernel.target.local_bytes // 2:
        _AcrossQueries(kernel, height).write()
    else:
        _OneQuery(kernel, 1).write()


def _larger(m: Math, a: str, b: str) -> str:
    """The peak may pass over a NaN, which still reaches every result through the sum."""
    return f"{b} > {a} ? {b} : {a}"


def _sum(m: Math, a: str, b: str) -> str:
    return f"{a} + {b}"


class _Writer(ABC):
    """An item takes `height` queries of one head. The last of a head move back to fit."""

    width: int
    """Of a vector of scores."""

    def __init__(self, kernel: Fused, height: int) -> None:
        self.kernel, self.code, self.height = kernel, kernel.code, height
        self.first = self._member(ops.MatMul)
        self.softmax = self._member(ops.Softmax)
        self.queries, self.keys = self.first.sources
        self.weights, self.values = kernel.anchor.sources
        *leading, rows, self.key_count = kernel.shape(self.weights)
        self.depth, self.columns = kernel.shape(self.queries)[-1], kernel.shape(self.values)[-1]
        items = math.prod(leading), ceil_div(rows, height)
        head, tile = unflatten(self.code.work_item(math.prod(items)), items)
        self.head = self.code.index("head", head, items[0])
        self.row = self.code.variable("row", fitted(tile * height, rows - height), rows)
        self.rows = [Index.of(self.row) + r for r in range(height)]
        self.scores = on_stack(self.code, "scores", FLOAT, (self.key_count + _TILE_ROWS) * height)
        self.results = on_stack(self.code, "results", FLOAT, self.columns * height)
        self.live = Index.of(self.key_count)

    def write(self) -> None:
        code, (result,) = self.code, self.kernel.anchor.destinations
        with code.loop("i", self.columns * self.height) as i:
            access.store(code, self.results + i, 1, "0.0f")
        with code.when(
            wanted_rows(self.kernel, [self.at(result, row, Index())[:-1] for row in self.rows])
        ):
            self._find_live_keys()
            self.score()
            self._take_softmax()
            self.weigh()
        width = math.gcd(self.columns, self.kernel.target.lanes)
        with (
            code.loop("r", self.height, unroll=1) as r,
            code.loop("vector", self.columns // width, unroll=1) as vector,
        ):
            column = code.variable("column", vector * width, self.columns)
            row = code.index("row", Index.of(self.row) + r, self.row.extent)
            point = Point(self.at(result, row, Index.of(column)), column, width)
            place = self.results + Index.of(column) * self.height + r
            self.kernel.finish(point, self.kernel.load(place, point))

    @abstractmethod
    def score(self) -> None:
        """Fill `scores`, which is [keys, queries], with the first product."""

    @abstractmethod
    def each_vector(self, visit: Callable[[int, Address, Index, Index, Variable], None]) -> None:
        """Visit the scores: a vector's number among the queries, its place, row, key and lane."""

    @abstractmethod
    def folded(self, combine: Combine, vectors: list[str]) -> list[str]:
        """For each vector of queries, what `combine` makes of all of each query's keys."""

    @abstractmethod
    def weigh(self) -> None:
        """Add the second product to `results`, which is [channels, queries]."""

    def at(self, tensor: int, row: Index, column: Index) -> Coords:
        """An element of this item's matrix in a tensor that has one for each head."""
        return (*unflatten(self.head, self.kernel.shape(tensor)[:-2]), row, column)

    def factor_at(self, product: KernelComponent, slot: int, row: Index, column: Index) -> Coords:
        """The same in a factor, which may broadcast."""
        coords = self.at(product.destinations[0], row, column)
        return broadcast_to(self.kernel, product.sources[slot], coords)

    def along_channels(self, count: int) -> tuple[int, int]:
        """The width and the number of the vectors that cover `count` channels."""
        width = math.gcd(count, self.kernel.target.lanes)
        return width, count // width

    def key(self, key: Index, first: Index, width: int) -> str:
        lane = self.code.variable("channel", first, self.depth)
        coords = self.factor_at(self.first, 1, Index.of(lane), key)
        return self.kernel.value(self.keys, Point(coords, lane, width))

    def value(self, key: Index, first: Index, width: int) -> str:
        lane = self.code.variable("channel", first, self.columns)
        coords = self.factor_at(self.kernel.anchor, 1, key, Index.of(lane))
        held = self.kernel.value(self.values, Point(coords, lane, width))
        return self.kernel.factor(1, held, width)

    def stacked_queries(self) -> Address:
        """This item's queries as [channels, queries]."""
        code = self.code
        stack = on_stack(code, "queries", FLOAT, self.depth * self.height)
        with code.loop("r", self.height, unroll=1) as r, code.loop("k", self.depth) as k:
            row = code.index("row", Index.of(self.row) + r, self.row.extent)
            value = self.kernel.value(self.queries, Point(self.factor_at(self.first, 0, row, k)))
            access.store(code, stack + k * self.height + r, 1, value)
        return stack

    def _member(self, kind: type[ops.Op]) -> KernelComponent:
        return next(c for c in self.kernel.group.components if isinstance(c.op, kind))

    def _find_live_keys(self) -> None:
        """A key counts for nothing if its score is −∞, and its weight and its value are 0."""
        kernel, code = self.kernel, self.code
        last = Variable(code.name("last"), self.key_count)
        row, column = Variable("row", self.row.extent), Variable("column", self.columns)
        fillings = [(self.softmax.sources[0], -math.inf)]
        if not self._is_reshaped_softmax(self.weights):
            fillings.append((self.weights, 0))
        places = [(x, self.at(x, Index.of(row), Index.of(last)), fill) for x, fill in fillings]
        value = self.factor_at(kernel.anchor, 1, Index.of(last), Index.of(column))
        masks = [
            filling_mask(kernel, *x, (row, column)) for x in (*places, (self.values, value, 0))
        ]
        if not all(masks):
            return
        code.line(f"int {last} = {last.high};")
        with code.block(f"for (; {last} >= 0; {last}--)"):
            tests = [kernel.value(mask, Point(at)) for mask, at in filter(None, masks)]
            code.line(f"if ({' | '.join(tests)}) break;")
        # A row of nothing but −∞ has weights that are NaN, which one key is enough to pass on.
        live = code.let(INT, 1, f"{last} < 0 ? 1 : {last} + 1")
        self.live = Index.of(Variable(live, self.key_count + 1))

    def _is_reshaped_softmax(self, tensor: int) -> bool:
        while (maker := self.kernel.maker(tensor)) and isinstance(maker.op, ops.Reshape):
            tensor = maker.sources[0]
        return maker is self.softmax

    def _take_softmax(self) -> None:
        """Take the scores through all that lies between the two products."""
        kernel, code, m = self.kernel, self.code, Math(self.code, FLOAT, self.width)
        vectors = range(ceil_div(self.height, self.width))

        def mapped(source: int, value: str, tensor: int, *where: Index, lane: Variable) -> str:
            point = Point(self.at(tensor, *where), lane, m.width)
            return kernel.knowing(source, m.let(value)).value(tensor, point)

        def bias(v: int, place: Address, row: Index, key: Index, lane: Variable) -> None:
            product, logits = self.first.destinations[0], self.softmax.sources[0]
            score = mapped(product, access.load(code, place, m.width), logits, row, key, lane=lane)
            code.line(f"{peaks[v]} = {_larger(m, peaks[v], score)};")
            access.store(code, place, m.width, score)

        def power(v: int, place: Address, row: Index, key: Index, lane: Variable) -> None:
            value = m.let(m.exp(m.let(f"{access.load(code, place, m.width)} - {peaks[v]}")))
            code.line(f"{totals[v]} += {value};")
            access.store(code, place, m.width, value)

        def share(v: int, place: Address, row: Index, key: Index, lane: Variable) -> None:
            value, (source,) = (
                f"{access.load(code, place, m.width)} * {gains[v]}",
                self.softmax.destinations,
            )
            weight = mapped(source, value, self.weights, row, key, lane=lane)
            access.store(code, place, m.width, kernel.factor(0, weight, m.width))

        peaks = [m.let(m.number(-math.inf)) for _ in vectors]
        self.each_vector(bias)
        peaks, totals = self.folded(_larger, peaks), [m.let(m.number(0)) for _ in vectors]
        self.each_vector(power)
        gains = [m.let(f"{m.number(1)} / {total}") for total in self.folded(_sum, totals)]
        self.each_vector(share)


class _OneQuery(_Writer):
    """As in generation. A vector of scores has neighbouring keys."""

    def score(self) -> None:
        code, self.width = self.code, math.gcd(self.key_count, self.kernel.target.lanes)
        whole_vectors = (self.live + (self.width - 1)) // self.width * self.width
        self.live = code.index("live", whole_vectors, self.key_count + 1)
        query, (width, count) = self.stacked_queries(), self.along_channels(self.depth)
        m = Math(code, FLOAT, width)
        with between(code, "key", Index(), self.live, self.key_count) as key:
            total = m.let(m.number(0))
            with code.loop("vector", count, unroll=_MOST_SUMS) as vector:
                left = m.let(access.load(code, query + vector * width, width))
                code.accumulate(total, left, self.key(key, vector * width, width), FLOAT)
            access.store(code, self.scores + key, 1, across_lanes(m, _sum, total))

    def each_vector(self, visit: Callable[[int, Address, Index, Index, Variable], None]) -> None:
        code, most = self.code, self.key_count // self.width
        with between(code, "vector", Index(), self.live // self.width, most) as vector:
            key = code.variable("key", vector * self.width, self.key_count)
            visit(0, self.scores + Index.of(key), self.rows[0], Index.of(key), key)

    def folded(self, combine: Combine, vectors: list[str]) -> list[str]:
        m = Math(self.code, FLOAT, self.width)
        return [m.let(splat(across_lanes(m, combine, x), FLOAT, m.width)) for x in vectors]

    def weigh(self) -> None:
        code, (width, count) = self.code, self.along_channels(self.columns)
        held = max(n for n in range(1, _MOST_SUMS + 1) if count % n == 0)
        with code.loop("part", count // held, unroll=1) as part:
            first = part * (held * width)
            sums = Sums(code, FLOAT, 1, [(n * width, width) for n in range(held)])
            with between(code, "key", Index(), self.live, self.key_count) as key:
                sums.add(
                    lambda _: code.let(FLOAT, 1, access.load(code, self.scores + key, 1)),
                    lambda start, _: self.value(key, first + start, width),
                )
            sums.store(self.results + first, 0)


class _AcrossQueries(_Writer):
    """As for a prompt. Both products are register tiles, and no sum crosses a vector's lanes."""

    def score(self) -> None:
        code, self.width = self.code, self.kernel.target.lanes
        queries, staged = self.stacked_queries(), self._stage(_TILE_ROWS, self.depth)
        tiles = (self.live + (_TILE_ROWS - 1)) // _TILE_ROWS
        with between(code, "tile", Index(), tiles, tiles.high) as tile:
            with code.loop("r", _TILE_ROWS, unroll=1) as r:
                at = fitted(tile * _TILE_ROWS + r, self.key_count - 1)
                key = code.index("key", at, self.key_count)
                self._copy(self.key, key, staged + r * self.depth, self.depth)
            sums = self._sums(_TILE_ROWS)
            with along_depth(code, self.depth) as k:
                self._add(sums, staged + k, self.depth, queries + k * self.height)
            sums.store(self.scores + tile * (_TILE_ROWS * self.height), self.height)

    def each_vector(self, visit: Callable[[int, Address, Index, Index, Variable], None]) -> None:
        with between(self.code, "key", Index(), self.live, self.key_count) as key:
            for v, start in enumerate(range(0, self.height, self.width)):
                row = self.code.variable("row", self.rows[start], self.row.extent)
                visit(v, self.scores + key * self.height + start, Index.of(row), key, row)

    def folded(self, combine: Combine, vectors: list[str]) -> list[str]:
        return vectors

    def weigh(self) -> None:
        code, columns, size = self.code, self.columns, _STAGED_VALUES
        staged, held = self._stage(size, columns), math.gcd(columns, _TILE_ROWS)
        blocks = (self.live + (size - 1)) // size
        with between(code, "block", Index(), blocks, blocks.high) as block:
            left = self.live - block * size
            count = code.index("count", f"{left} < {size} ? {left} : {size}", size + 1)
            with between(code, "r", Index(), count, size) as r:
                key = code.index("key", block * size + r, self.key_count)
                self._copy(self.value, key, staged + r * columns, columns)
            with code.loop("part", columns // held, unroll=1) as part:
                sums, place = self._sums(held), self.results + part * (held * self.height)
                sums.load(place, self.height)
                with between(code, "r", Index(), count, size) as r:
                    weights = self.scores + (block * size + r) * self.height
                    self._add(sums, staged + r * columns + part * held, 1, weights)
                sums.store(place, self.height)

    def _stage(self, keys: int, channels: int) -> Address:
        return on_stack(self.code, "staged", FLOAT, keys * channels)

    def _copy(
        self, read: Callable[[Index, Index, int], str], key: Index, place: Address, channels: int
    ) -> None:
        width, count = self.along_channels(channels)
        with self.code.loop("vector", count, unroll=_MOST_SUMS) as vector:
            access.store(self.code, place + vector * width, width, read(key, vector * width, width))

    def _sums(self, rows: int) -> Sums:
        starts = range(0, self.height, self.width)
        return Sums(self.code, FLOAT, rows, [(start, self.width) for start in starts])

    def _add(self, sums: Sums, scalars: Address, stride: int, vectors: Address) -> None:
        code = self.code
        sums.add(
            lambda r: code.let(FLOAT, 1, access.load(code, scalars + r * stride, 1)),
            lambda start, width: code.let(FLOAT, width, access.load(code, vectors + start, width)),
        )
