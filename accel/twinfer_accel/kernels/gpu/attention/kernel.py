"""The kernel of attention.

A warp takes 16 queries through the keys, a block at a time. It keeps each row's largest score so
far, and rescales its sums when that grows. The model does not round its probabilities to half, so
each is multiplied as the sum of two halves.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.contraction import MatrixProduct
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.attention.blocks import (
    CHUNK,
    FEATURES,
    Block,
    Layout,
    Lines,
    Sizes,
    ranked_blocks,
)
from twinfer_accel.kernels.gpu.attention.products import ByWarpgroups, ByWarps, unrolled
from twinfer_accel.kernels.gpu.hopper import fragments
from twinfer_accel.kernels.gpu.keys import key_of
from twinfer_accel.kernels.gpu.multipliers import WORD
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, unflatten
from twinfer_accel.kernels.scalars import FLOAT, swizzle

_OPERANDS = 3
"""The queries, keys and values."""
_SECTOR = 8
"""The floats that the cache fetches together."""

_HELPERS = """\
// e^(score - peak), times 2^15 so that small weights stay within the range of half.
#define WEIGHT(score, peak) power_of_two(fma((score) - (peak), M_LOG2E_F, 15.0f))

// The bits that a factor holds.
static inline float4 leading(float4 x)
{
    return as_float4(as_uint4(x) & (sizeof(FACTOR) == sizeof("f16") ? 0xFFFFE000 : 0xFFFF0000));
}

// The left factor of a product, from four terms of each of a lane's two rows.
static inline uint4 as_fragments(float4 upper, float4 lower)
{
    return (uint4)(halves(upper.lo), halves(lower.lo), halves(upper.hi), halves(lower.hi));
}"""


def applies(kernel: Fused) -> bool:
    has_softmax = any(isinstance(c.op, ops.Softmax) for c in kernel.group.components)
    return has_softmax and isinstance(kernel.anchor.op, ops.MatMul)


class _Batched(MatrixProduct):
    """A product whose leading axes are a batch even if the right factor has none."""

    def __init__(self, kernel: Fused) -> None:
        super().__init__(kernel)
        self._outer, self._inner = self._leading, kernel.shape(self.y)[-2:-1]
        self.batches, self.rows = math.prod(self._outer), math.prod(self._inner)

    def result(self, batch: Index, row: Index, column: Index) -> Coords:
        return (*self.row_coords(batch, row), column)


class Attention:
    """The anchor is the product with the values."""

    def __init__(self, kernel: Fused) -> None:
        self._kernel, self._code = kernel, kernel.code
        components = kernel.group.components
        softmax = next(c for c in components if isinstance(c.op, ops.Softmax))
        self._scoring, self._logits = copy.copy(kernel), softmax.sources[0]
        self._scoring.group = copy.copy(kernel.group)
        self._scoring.group.components = components[: components.index(softmax)]
        self._scoring.anchor = next(c for c in components if isinstance(c.op, ops.MatMul))
        self._first, self._second = first, second = _Batched(self._scoring), _Batched(kernel)
        self._sizes = Sizes(second.batches, second.rows, second.depth, first.depth, second.columns)

        blocks = ranked_blocks(self._sizes, kernel.target)
        legal: dict[tuple[int, ...], Block] = {block: block for block in blocks}
        self._block = self._code.choose(key_of(kernel, "attention"), lambda: blocks, legal.get)
        self._layout = Layout(self._sizes, self._block)

    def write(self) -> None:
        code, sizes, layout = self._code, self._sizes, self._layout
        for feature in sorted(FEATURES):
            code.helper(ptx.DEFINITIONS[feature])
        code.helper(_HELPERS)
        code.may_alias = False
        grid = (sizes.batches, ceil_div(sizes.queries, layout.height))
        group, self._thread = code.work_group(math.prod(grid), self._block.warps * ptx.WARP)
        self._batch, band = (code.index("at", *pair) for pair in zip(unflatten(group, grid), grid))
        self._first_row = band * layout.height
        self._warp = code.index("warp", self._thread // ptx.WARP, self._block.warps)
        self._lane = code.index("lane", self._thread % ptx.WARP, ptx.WARP)
        self._pool = code.local_array(WORD, layout.chunks, LANES, alignment=fragments.ALIGNMENT)
        products = ByWarpgroups if self._block.together > 1 else ByWarps
        self._products = products(code, self._pool, self._lane)

        self._start()
        whole, rest = divmod(sizes.keys, self._block.keys)
        if whole:
            with code.block(), code.loop("stage", whole, unroll=1) as stage:
                self._attend(stage, self._block.keys // FRAGMENT)
        if rest:
            with code.block():
                self._attend(Index.of(whole), ceil_div(rest, FRAGMENT))
        self._exchange()
        self._store()

    def _row(self, line: Index) -> Index:
        """A row past the last repeats it, and is not stored."""
        row, last = self._first_row + line, self._sizes.queries - 1
        return self._code.index("row", f"min({row}, {last})" if row.high > last else row, last + 1)

    def _start(self) -> None:
        """The queries pass through the second buffer to registers."""
        code, layout, first = self._code, self._layout, self._first

        def query(line: Index, k: Index) -> tuple[Coords, list[str]]:
            return first.left(self._batch, self._row(line), (), k)

        self._copy(first.x, layout.queries, query)
        self._fetch(Index())
        self._touch_masks()
        code.line("AWAIT_ALL_BATCHES_BUT(0);")
        code.barrier()
        code.line(f"uint4 queries[{layout.queries.steps}];")
        with unrolled(code, "step", layout.queries.steps) as step:
            half, line = divmod(self._lane, FRAGMENT)
            at = layout.queries.at(self._warp * FRAGMENT + line, step * 2 + half)
            code.line(f"queries[{step}] = left_fragments({self._pool} + ({at}));")
        code.line(f"float4 sums[{2 * layout.pairs}];")
        with unrolled(code, "i", 2 * layout.pairs) as i:
            code.line(f"sums[{i}] = 0.0f;")
        code.line("float2 peaks = -MAXFLOAT, totals = 0.0f;")

    def _touch_masks(self) -> None:
        """While the copies are under way, bring what the first query's scores meet to the cache.

        Otherwise each block would wait for its part of a mask.
        """
        code, kernel, keys = self._code, self._kernel, self._sizes.keys
        if sum(kernel.constant(x) is None for x in kernel.group.inputs) <= _OPERANDS:
            return
        unused = f"((volatile __local float *){code.local_array(FLOAT, code.group_size)})"
        key = code.variable("key", f"min({self._thread * _SECTOR}, {keys - 1})", keys)
        logit = self._logit(self._row(Index()), key, 1, code.let(FLOAT, 1, "0.0f"))
        code.line(f"{unused}[{self._thread}] = {logit};")

    def _fetch(self, stage: Index) -> None:
        """A lane has two keys of every eight. They are so dealt that its four are neighbours."""
        code, first, second, keys = self._code, self._first, self._second, self._block.keys

        def key_at(line: Index) -> tuple[Index, list[str]]:
            group, pair, lane, single = unflatten(line, (keys // FRAGMENT, 2, 4, 2))
            key = stage * keys + group * FRAGMENT + lane * 4 + pair * 2 + single
            return code.index("key", key, second.depth), key.within(0, second.depth)

        def key(line: Index, k: Index) -> tuple[Coords, list[str]]:
            at, guards = key_at(line)
            return first.right(self._batch, (), k, at), guards

        def value(line: Index, column: Index) -> tuple[Coords, list[str]]:
            at, guards = key_at(line)
            return second.right(self._batch, (), at, column), guards

        self._copy(first.w, self._layout.keys(stage), key)
        self._copy(second.w, self._layout.values(stage), value)
        code.line("END_BATCH();")

    def _copy(
        self, tensor: int, lines: Lines, source: Callable[[Index, Index], tuple[Coords, list[str]]]
    ) -> None:
        """Start bringing lines to local memory."""
        code, length, count = self._code, lines.length, lines.line_count
        with self._dealt(count, 2 * lines.steps, unroll=count) as (line, chunk):
            lane = code.variable("k", chunk * CHUNK, length)
            coords, guards = source(line, Index.of(lane))
            guards += (chunk * CHUNK).within(0, length)
            place = f"{self._pool} + ({lines.at(line, chunk)})"
            address = self._kernel.address(tensor, coords)
            assert address is not None
            point = Point(coords, lane, CHUNK)
            if code.is_contiguous(address, point) and code.alignment(address) == WIDEST:
                wanted = " & ".join(f"({test})" for test in guards) or "true"
                code.line(f"start_copy({place}, {address}, {wanted});")
            else:
                bits = code.let(WORD, LANES, "0", "bits")
                with code.when(guards):
                    halves = self._kernel.load(address, point)
                    code.line(f"{bits} = {access.narrowed(code, halves, self._kernel.narrow)};")
                code.line(f"*({place}) = {bits};")

    def _attend(self, stage: Index, groups: int) -> None:
        """Take in `groups` of 16 keys, while the next block is on its way."""
        code, stages = self._code, ceil_div(self._sizes.keys, self._block.keys)
        code.line("AWAIT_ALL_BATCHES_BUT(0);")
        self._products.barrier()
        if stage.low + 1 < stages:
            with code.when((stage + 1).within(0, stages)):
                self._fetch(code.index("next", stage + 1, stages))
        code.line(f"float4 products[{2 * groups}], scores[2][{groups}];")
        with unrolled(code, "i", 2 * groups) as i:
            code.line(f"products[{i}] = 0.0f;")
        self._products.with_keys(self._layout.keys(stage), groups)
        with unrolled(code, "group", groups) as group:
            self._score(stage, group)
        for row, part in enumerate(("lo", "hi")):
            with code.block():
                self._weigh(row, part, groups)
        code.line(f"uint4 highs[{groups}], lows[{groups}];")
        with unrolled(code, "group", groups) as group:
            code.line(f"const float4 upper = scores[0][{group}], lower = scores[1][{group}];")
            code.line(f"highs[{group}] = as_fragments(leading(upper), leading(lower));")
            rests = "upper - leading(upper), lower - leading(lower)"
            code.line(f"lows[{group}] = as_fragments({rests});")
        self._products.with_values(self._layout.values(stage), groups)

    def _score(self, stage: Index, group: Index) -> None:
        code, keys = self._code, self._sizes.keys
        code.line(f"const float4 early = products[{group * 2}], late = products[{group * 2 + 1}];")
        line, lane = divmod(self._lane, 4)
        width = math.gcd(keys, LANES)
        for lower, part in enumerate(("lo", "hi")):
            row = self._row(self._warp * FRAGMENT + line + 8 * lower)
            sums = code.let(FLOAT, LANES, f"(float4)(early.{part}, late.{part})")
            code.line(f"scores[{lower}][{group}] = -INFINITY;")
            for first in range(0, LANES, width):
                key = stage * self._block.keys + group * FRAGMENT + lane * LANES + first
                with code.when(key.within(0, keys)):
                    total = code.let(FLOAT, width, sums + swizzle(first, width))
                    logits = self._logit(row, code.variable("key", key, keys), width, total)
                    code.line(f"scores[{lower}][{group}]{swizzle(first, width)} = {logits};")

    def _logit(self, row: Index, key: Variable, width: int, total: str) -> str:
        """What the softmax reads, from the product of a query and some keys."""
        point = Point(self._first.result(self._batch, row, Index.of(key)), key, width)
        return self._scoring.result(self._logits, point, total)

    def _weigh(self, row: int, part: str, groups: int) -> None:
        """Turn a row's scores into weights. The peak passes over a NaN, but the total does not."""
        code = self._code
        code.line(f"float peak = peaks.s{row};")
        with unrolled(code, "group", groups) as group:
            code.line(f"const float4 own = scores[{row}][{group}];")
            code.line("peak = fmax(peak, fmax(fmax(own.s0, own.s1), fmax(own.s2, own.s3)));")
        for distance in 1, 2:
            code.line(f"peak = fmax(peak, from_lane(peak, {distance}));")
        code.line(f"const float decay = power_of_two((peaks.s{row} - peak) * M_LOG2E_F);")
        code.line(f"peaks.s{row} = peak;")
        code.line(f"totals.s{row} *= decay;")
        with unrolled(code, "i", 2 * self._layout.pairs) as i:
            code.line(f"sums[{i}].{part} *= decay;")
        with unrolled(code, "group", groups) as group:
            own = f"scores[{row}][{group}]"
            code.line(
                f"{own} = (float4)({', '.join(f'WEIGHT({own}.s{i}, peak)' for i in range(4))});"
            )
            code.line(f"totals.s{row} += ({own}.s0 + {own}.s1) + ({own}.s2 + {own}.s3);")

    def _exchange(self) -> None:
        """Lay the results out in local memory, so that an item can store eight neighbours."""
        code, layout = self._code, self._layout
        for row, distance in itertools.product(range(2), (1, 2)):
            code.line(f"totals.s{row} += from_lane(totals.s{row}, {distance});")
        code.barrier()
        code.line(f"__local float2 *results = (__local float2 *){self._pool};")
        line, lane = divmod(self._lane, 4)
        for row, part in enumerate(("lo", "hi")):
            start = (self._warp * FRAGMENT + line + 8 * row) * 2 * layout.sum_pitch + lane
            share = code.let(FLOAT, 1, f"1.0f / totals.s{row}")
            with unrolled(code, "i", 2 * layout.pairs) as i:
                code.line(f"results[{start + i * 4}] = sums[{i}].{part} * {share};")
            code.line(f"results[{start + layout.pairs * 8}] = (float2)(peaks.s{row}, {share});")
        code.barrier()

    def _store(self) -> None:
        code, layout, sizes = self._code, self._layout, self._sizes
        with self._dealt(layout.height, sizes.columns // CHUNK, unroll=1) as (line, chunk):
            start, wanted = line * 2 * layout.sum_pitch, self._first_row + line
            with code.when(wanted.within(0, sizes.queries)):
                row = code.index("row", wanted, sizes.queries)
                column = code.variable("column", chunk * CHUNK, sizes.columns)
                code.line(
                    f"__local float4 *own = (__local float4 *)(results + {start + chunk * 4});"
                )
                total = code.let(FLOAT, CHUNK, "(float8)(own[0], own[1])")
                ending = code.let(FLOAT, 2, f"results[{start + layout.pairs * 8}]")
                with code.when([f"any(isnan({total}))", f"isfinite({ending}.s1)"]):
                    self._plain_sum(total, row, column, peak=f"{ending}.s0")
                self._second.finish(self._batch, row, column, CHUNK, total)

    def _plain_sum(self, total: str, row: Index, column: Variable, peak: str) -> None:
        """An infinite value times a half of a weight that is zero gave NaN, so sum it again."""
        kernel, code, first, second = self._kernel, self._code, self._first, self._second
        code.line(f"{total} = 0.0f;")
        code.line("float weights = 0.0f;")
        with code.loop("key", second.depth, unroll=1) as key:
            score = code.let(FLOAT, 1, "0.0f")
            with code.loop("k", first.depth, unroll=1) as k:
                left = kernel.value(first.x, Point(first.left(self._batch, row, (), k)[0]))
                right = kernel.value(first.w, Point(first.right(self._batch, (), k, key)))
                code.accumulate(score, left, right, FLOAT)
            logit = self._logit(row, code.variable("key", key, second.depth), 1, score)
            weight = code.let(FLOAT, 1, f"exp({logit} - {peak})")
            point = Point(second.right(self._batch, (), key, Index.of(column)), column, CHUNK)
            code.line(f"{total} += {weight} * {kernel.value(second.w, point)};")
            code.line(f"weights += {weight};")
        code.line(f"{total} /= weights;")

    @contextmanager
    def _dealt(self, lines: int, chunks: int, unroll: int) -> Iterator[tuple[Index, Index]]:
        """Deal the chunks of some lines out to the group's items."""
        code, threads = self._code, self._code.group_size
        with code.block(), code.loop("round", ceil_div(lines * chunks, threads), unroll) as number:
            job = number * threads + self._thread
            with code.when(job.within(0, lines * chunks)):
                yield divmod(code.index("job", job, lines * chunks), chunks)
