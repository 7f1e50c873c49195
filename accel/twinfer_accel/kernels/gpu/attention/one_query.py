"""Attention of a single query, as in generation, split over the keys.

A group takes its share of one head's keys through both products, with the scores in local memory.
The last group of a head to finish weighs the shares. Keys that are masked out at the end, as the
spare room of a cache is, are not visited. A group that has fewer items than a value has vectors
takes only a band of the columns.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels.cpu.masks import broadcast_to, filling_mask
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import folds, ptx
from twinfer_accel.kernels.gpu.attention.blocks import Sizes
from twinfer_accel.kernels.gpu.keys import key_of
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, unflatten
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import FLOAT, INT
from twinfer_accel.kernels.target import Target

_STRETCH = 32
"""The keys are dealt to the groups in stretches this long."""
_PARTS = 4
"""At most this many items share the product with one key."""
_IN_FLIGHT = 4
_TOGETHER = 8
"""The shares that are weighed at once."""
_LARGEST_HEAD = 256
_MEETING = 3
"""Weighing the shares takes as long as this many turns through the keys."""


class Share(NamedTuple):
    """Each of a head's `splits` groups has `threads` items."""

    threads: int
    splits: int


def _own_keys(sizes: Sizes, share: Share) -> int:
    return ceil_div(sizes.keys, share.splits * _STRETCH) * _STRETCH


def ranked_shares(sizes: Sizes, target: Target) -> list[Share]:
    """The likeliest first. There are none if the kernel does not suit."""
    channels = sizes.depth, sizes.columns
    if sizes.queries != 1 or 0 in sizes or any(n % LANES or n > _LARGEST_HEAD for n in channels):
        return []

    def fits(share: Share) -> bool:
        floats = _own_keys(sizes, share) * (_PARTS + 1) + share.threads * (LANES + 9)
        return (
            share.threads <= target.max_group
            and (share.splits - 1) * _STRETCH < sizes.keys
            and (share.splits == 1 or ptx.FENCE in target.features)
            and floats * FLOAT.itemsize + WIDEST * _PARTS <= target.local_bytes
        )

    def cost(share: Share) -> float:
        """In waits for memory. A multiprocessor runs about 512 items at once."""
        vectors = _own_keys(sizes, share) * sum(channels) // LANES
        turns = ceil_div(vectors, share.threads * _IN_FLIGHT) + _MEETING * (share.splits > 1)
        waves = ceil_div(sizes.batches * share.splits * share.threads, target.units * 512)
        return waves * (turns + _MEETING) + share.splits / 8 + share.threads / 1024

    fewest = min(64, max(1 << target.max_group.bit_length() - 1, _PARTS))
    shares = itertools.product((fewest, 128, 256, 512), (2**n for n in range(8)))
    return sorted(filter(fits, itertools.starmap(Share, shares)), key=cost)


def member(kernel: Fused, kind: type[ops.Op]) -> KernelComponent:
    return next(c for c in kernel.group.components if isinstance(c.op, kind))


def sizes_of(kernel: Fused) -> Sizes:
    *leading, queries, columns = kernel.shape(kernel.anchor.destinations[0])
    depth = kernel.shape(member(kernel, ops.MatMul).sources[0])[-1]
    keys = kernel.shape(kernel.anchor.sources[0])[-1]
    return Sizes(math.prod(leading), queries, keys, depth, columns)


def applies(kernel: Fused) -> bool:
    """To a kernel of attention."""
    return bool(ranked_shares(sizes_of(kernel), kernel.target))


def _larger(m: Math, a: str, b: str) -> str:
    """The peak passes over a NaN, which still reaches every result through the total."""
    return f"fmax({a}, {b})"


class OneQuery:
    """The anchor is the product with the values."""

    def __init__(self, kernel: Fused) -> None:
        self._kernel, self._code, self._sizes = kernel, kernel.code, sizes_of(kernel)
        self._first = member(kernel, ops.MatMul)
        self._logits = member(kernel, ops.Softmax).sources[0]
        shares = ranked_shares(self._sizes, kernel.target)
        legal: dict[tuple[int, ...], Share] = {share: share for share in shares}
        self._share = self._code.choose(key_of(kernel, "one_query"), lambda: shares, legal.get)
        self._room = _own_keys(self._sizes, self._share)
        self._scalar, self._vector = Math(self._code, FLOAT, 1), Math(self._code, FLOAT, LANES)

    def write(self) -> None:
        code, (threads, splits) = self._code, self._share
        code.may_alias = False
        vectors = self._sizes.columns // LANES
        bands = ceil_div(vectors, threads)
        across = ceil_div(vectors, bands)
        self._bands = self._sizes.batches * bands
        """Of all heads."""
        grid = self._bands, splits
        self._group, self._thread = code.work_group(math.prod(grid), threads)
        self._band, self._split = (
            code.index("at", *pair) for pair in zip(unflatten(self._group, grid), grid)
        )
        self._head, band = divmod(self._band, bands)
        self._first_vector = band * across
        self._live = self._live_keys()
        self._weights = code.local_array(FLOAT, self._room)
        peak, total = self._softmax(*self._products())
        shared = code.local_array(FLOAT, threads, LANES)
        own = self._weighted(total, across)
        sums = folds.sum_of_slices(code, shared, own, self._thread, across)
        if splits == 1:
            with code.when(self._thread.within(0, across)):
                self._finish(sums, total, across)
        else:
            self._meet(sums, peak, total, across)

    def _at(self, tensor: int, row: Index, column: Index) -> Coords:
        """An element of this head's matrix in a tensor that has one for each head."""
        return (*unflatten(self._head, self._kernel.shape(tensor)[:-2]), row, column)

    def _factor_at(self, product: KernelComponent, slot: int, row: Index, column: Index) -> Coords:
        coords = self._at(product.destinations[0], row, column)
        return broadcast_to(self._kernel, product.sources[slot], coords)

    def _position(self, own: Index) -> Index:
        """Of one of this group's keys, among all."""
        stretch, within = divmod(own, _STRETCH)
        return (stretch * self._share.splits + self._split) * _STRETCH + within

    def _key(self, own: Index) -> Index:
        """That position, for a key that exists."""
        return self._code.index("key", self._position(own), self._sizes.keys)

    def _column(self, vector: Index) -> Variable:
        """Name the first of a vector of this group's band. One past the last repeats that."""
        columns, first = self._sizes.columns, (self._first_vector + vector) * LANES
        if first.high < columns:
            return self._code.variable("column", first, columns)
        return self._code.variable("column", f"min({first}, {columns - LANES})", columns)

    def _live_keys(self) -> str:
        """Name how many of its keys this group must visit.

        A key counts for nothing if its score is −∞ and its value is 0.
        """
        kernel, code, m, threads = self._kernel, self._code, self._scalar, self._share.threads
        column, count = Variable("column", self._sizes.columns), m.let("0.0f")
        with code.block(), code.loop("turn", ceil_div(self._room, threads), _IN_FLIGHT) as turn:
            own = turn * threads + self._thread
            with code.when(
                own.within(0, self._room) + self._position(own).within(0, self._sizes.keys)
            ):
                key = self._key(own)
                value = self._factor_at(kernel.anchor, 1, key, Index.of(column))
                score = self._at(self._logits, Index(), key)
                masks = [
                    filling_mask(kernel, self._logits, score, -math.inf, []),
                    filling_mask(kernel, kernel.anchor.sources[1], value, 0, [column]),
                ]
                tests = [kernel.value(mask, Point(at)) for mask, at in filter(None, masks)]
                is_live = " | ".join(tests) if all(masks) else "true"
                code.line(f"{count} = ({is_live}) ? {own + 1} : {count};")
        return code.let(INT, 1, folds.folded(m, _larger, count, self._thread, threads), "live")

    @contextmanager
    def _while_live(self, step: int) -> Iterator[Index]:
        """A loop over the first of each `step` of the live keys."""
        code, first = self._code, Variable(self._code.name("first"), self._room)
        code.line("#pragma unroll 1")
        with code.block(f"for (int {first} = 0; {first} < {self._live}; {first} += {step})"):
            yield Index.of(first)

    @contextmanager
    def _each_live(self, step: int, offset: Index) -> Iterator[Index]:
        with self._while_live(step) as first, self._code.when([f"{first + offset} < {self._live}"]):
            yield self._code.index("own", first + offset, self._room)

    def _products(self) -> tuple[str, int]:
        """Name the array in which each key has a number of partial products with the query."""
        kernel, code, depth, m = self._kernel, self._code, self._sizes.depth, self._vector
        parts = math.gcd(depth // LANES, _PARTS)
        partial = code.local_array(FLOAT, self._room * parts)
        line, part = divmod(self._thread, parts)
        with self._each_live(self._share.threads // parts, line) as own:
            key, total = self._key(own), m.let("0.0f")
            with code.loop("vector", depth // LANES // parts, 2 * _IN_FLIGHT) as vector:
                lane = code.variable("k", (vector * parts + part) * LANES, depth)
                places = (0, Index(), Index.of(lane)), (1, Index.of(lane), key)
                points = (Point(self._factor_at(self._first, *x), lane, LANES) for x in places)
                left, right = map(kernel.value, self._first.sources, points)
                code.accumulate(total, left, right, FLOAT)
            code.line(f"{partial}[{own * parts + part}] = {across_lanes(m, folds.plus, total)};")
        code.barrier()
        return partial, parts

    def _softmax(self, partial: str, parts: int) -> tuple[str, str]:
        """Leave each key's weight in local memory, and name their peak and their total."""
        code, m, thread, threads = self._code, self._scalar, self._thread, self._share.threads
        peak, total = m.let("-MAXFLOAT"), m.let("0.0f")
        with self._each_live(threads, thread) as own:
            product = m.let(" + ".join(f"{partial}[{own * parts + n}]" for n in range(parts)))
            informed = self._kernel.knowing(self._first.destinations[0], product)
            point = Point(self._at(self._logits, Index(), self._key(own)))
            logit = informed.value(self._logits, point)
            code.line(f"{self._weights}[{own}] = {logit};")
            code.line(f"{peak} = {_larger(m, peak, logit)};")
        peak = folds.folded(m, _larger, peak, thread, threads)
        with self._each_live(threads, thread) as own:
            weight = m.let(f"exp({self._weights}[{own}] - {peak})")
            code.line(f"{self._weights}[{own}] = {weight};")
            code.line(f"{total} += {weight};")
        return peak, folds.folded(m, folds.plus, total, thread, threads)

    def _weighted(self, total: str, across: int) -> str:
        """Name an item's sum over some values. With no branch, several loads are under way."""
        kernel, code, m = self._kernel, self._code, self._vector
        slices, (own_slice, vector) = self._share.threads // across, divmod(self._thread, across)
        gain, sums = self._gain(total), m.let("0.0f")
        column = self._column(vector)
        with (
            self._while_live(slices * _IN_FLIGHT) as first,
            code.loop("turn", _IN_FLIGHT, _IN_FLIGHT) as turn,
        ):
            wanted = first + turn * slices + own_slice
            own = code.index("own", f"min({wanted}, {self._live} - 1)", self._room)
            coords = self._factor_at(kernel.anchor, 1, self._key(own), Index.of(column))
            value = kernel.value(kernel.anchor.sources[1], Point(coords, column, LANES))
            weight = m.let(f"{self._weights}[{own}] * {gain}")
            code.line(
                f"{sums} = {wanted} < {self._live} ? fma({weight}, {value}, {sums}) : {sums};"
            )
        return sums

    def _meet(self, sums: str, peak: str, total: str, across: int) -> None:
        """Each group publishes its sums, and after them a vector with its peak and its total."""
        code, m, thread, splits = self._code, self._scalar, self._thread, self._share.splits
        pitch, bands = across + 1, self._bands
        shares = (
            f"(__global uint4 *){code.workspace(FLOAT, bands * splits * pitch * LANES).pointer}"
        )
        with code.when(thread.within(0, across)):
            code.line(f"({shares})[{self._group * pitch + thread}] = as_uint4({sums});")
        with code.when(thread.within(0, 1)):
            ending = f"as_uint4((float4)({peak}, {total}, 0, 0))"
            code.line(f"({shares})[{self._group * pitch + across}] = {ending};")
        arrivals = f"{code.scratch(bands)} + ({self._band})"
        is_last = folds.is_last_to_arrive(code, thread, arrivals, splits)

        def published(split: Index, vector: Index | int) -> str:
            at = (self._band * splits + split) * pitch + vector
            return self._vector.let(f"as_float4(load_published({shares} + ({at})))")

        with code.when([is_last, *thread.within(0, across)]):
            highest, whole, result = m.let("-MAXFLOAT"), m.let("0.0f"), self._vector.let("0.0f")
            with code.loop("some", ceil_div(splits, _TOGETHER), unroll=1) as some:
                own = [some * _TOGETHER + n for n in range(min(splits, _TOGETHER))]
                endings = [published(split, across) for split in own]
                parts = [published(split, thread) for split in own]
                # All that came before is one more share.
                endings.append(self._vector.let(f"(float4)({highest}, {whole}, 0, 0)"))
                parts.append(self._vector.let(result))
                for ending in endings:
                    code.line(f"{highest} = fmax({highest}, {ending}.s0);")
                weights = [m.let(f"{x}.s1 * exp({x}.s0 - {highest})") for x in endings]
                code.line(f"{whole} = {' + '.join(weights)};")
                gain = self._gain(whole)
                terms = (f"{weight} * {gain} * {part}" for weight, part in zip(weights, parts))
                code.line(f"{result} = {' + '.join(terms)};")
            self._finish(result, whole, across)

    def _gain(self, total: str) -> str:
        """A share may have no key that counts."""
        return self._scalar.let(f"{total} == 0 ? 0 : 1 / {total}")

    def _finish(self, result: str, total: str, across: int) -> None:
        """In the first `across` items. If no key counts, the softmax is NaN."""
        kernel, code, columns = self._kernel, self._code, self._sizes.columns
        first = (self._first_vector + self._thread) * LANES
        is_ragged = columns // LANES % across > 0
        with code.when(first.within(0, columns) if is_ragged else []):
            column = code.variable("column", first, columns)
            coords = self._at(kernel.anchor.destinations[0], Index(), Index.of(column))
            value = self._vector.let(f"{result} * ({total} / {total})")
            kernel.finish(Point(coords, column, LANES), value)
