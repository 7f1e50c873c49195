"""A group reads one panel of the weights straight to registers, beside the rows in local memory.

Every group works the rows out for itself. So the norm or the gate before a product may be its
*prologue*, and needs no step of its own.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.contraction import MatrixProduct
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import folds, ptx
from twinfer_accel.kernels.gpu.few_rows.weights import Format, format_of
from twinfer_accel.kernels.gpu.keys import key_of
from twinfer_accel.kernels.gpu.multipliers import WORD
from twinfer_accel.kernels.gpu.sums import each_piece
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Index, Point, ceil_div
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import FLOAT, in_registers
from twinfer_accel.kernels.target import Target

_MOST_ROWS, _FEWEST_TERMS = 4, 64
_SMALLEST_LOCAL_MEMORY = 16 * 1024
_LONGEST_RUN = 32
_IN_FLIGHT = 8
"""The vectors of the rows that an item asks for before it waits."""
_OVERHEAD = 64 * 1024
"""A group's start and end take as long as it takes to read this many bytes."""


def kind_of(graph: KernelComponentGraph, anchor: KernelComponent, target: Target) -> Hashable:
    """What products must have in common to share this kernel, or None if it does not suit."""
    context = graph.context
    if not isinstance(anchor.op, ops.MatMul):
        return None
    (x, w), shape = anchor.sources[:2], context.infos[anchor.destinations[0]].shape
    depth = context.infos[x].shape[-1]
    if not (
        0 < math.prod(shape) <= _MOST_ROWS * shape[-1]
        and len(context.infos[w].shape) == 2
        and depth >= _FEWEST_TERMS
        and depth % LANES == 0
        and all(in_registers(context.types[t].dtype) == FLOAT for t in (x, w))
        and target.local_bytes >= _SMALLEST_LOCAL_MEMORY
    ):
        return None
    if w in context.constants:
        return "floats"
    maker = graph.producers.get(w)
    if not (maker and isinstance(op := maker.op, ops.Dequantize) and len(graph.readers[w]) == 1):
        return None
    has_whole_words = op.block * op.bits % 32 == depth % op.block == 0
    is_constant = all(t in context.constants for t in maker.sources)
    return (op, len(maker.sources)) if has_whole_words and is_constant else None


def applies(kernel: Fused) -> bool:
    anchor = kernel.anchor
    if not kind_of(kernel.group.policy.graph, anchor, kernel.target):
        return False
    weights = anchor.sources[1]
    return kernel.constant(weights) is not None or kernel.maker(weights) is not None


class Panel(NamedTuple):
    """A group has `slices` × `across` items, each with a vector of columns.

    In each round, a slice takes one run of `words`.
    """

    across: int
    slices: int
    words: int


class _Sizes(NamedTuple):
    rows: int
    terms: int
    columns: Sequence[int]
    """Of each sibling."""


class _Layout:
    """The rows pass through local memory in `phases` of `held` rounds each."""

    def __init__(self, sizes: _Sizes, format_: Format, panel: Panel, target: Target) -> None:
        self.threads, self.width = panel.across * panel.slices, panel.across * LANES
        self.run, self.loads = panel.words * format_.per_word, panel.words + format_.factors
        self.counts = [ceil_div(columns, self.width) for columns in sizes.columns]
        needed = ceil_div(sizes.terms, self.run * panel.slices)
        room = target.local_bytes * 3 // 4 // (sizes.rows * self.run * panel.slices * 4)
        self.fits = room > 0
        self.phases = ceil_div(needed, max(room, 1))
        self.held = ceil_div(needed, self.phases)
        self.rounds = self.phases * self.held


def _ranked(sizes: _Sizes, format_: Format, target: Target) -> list[Panel]:
    def cost(panel: Panel) -> float:
        """In bytes that the busiest multiprocessor might have read meanwhile."""
        layout = _Layout(sizes, format_, panel, target)
        vectors = layout.rounds * layout.loads
        starving = 1 + 256 / (layout.loads * layout.threads) + 32 / layout.threads
        group = vectors * layout.threads * WIDEST * starving + _OVERHEAD * layout.phases
        return ceil_div(sum(layout.counts), target.units) * (group + 8 * layout.threads)

    fewest = min(64, 1 << target.max_group.bit_length() - 1)
    panels = [
        Panel(across, threads // across, words)
        for threads, across, words in itertools.product(
            (fewest, 128, 256, 512), (1, 2, 4, 8, 16, 32, 64), (4, 8, 2, 1)
        )
        if across <= threads <= target.max_group
        and format_.has_runs_of(words)
        and words * format_.per_word <= _LONGEST_RUN
    ]
    return sorted((x for x in panels if _Layout(sizes, format_, x, target).fits), key=cost)


class FewRows:
    """`kernel` has all components, and each of `siblings` those of one product."""

    def __init__(self, kernel: Fused, siblings: Sequence[Fused]) -> None:
        self._kernel, self._code = kernel, kernel.code
        self._members = [MatrixProduct(sibling) for sibling in siblings]
        first, self._format = self._members[0], format_of(self._members)
        self._sizes = _Sizes(first.rows, first.depth, [x.columns for x in self._members])
        panels = _ranked(self._sizes, self._format, kernel.target)
        legal: dict[tuple[int, ...], Panel] = {panel: panel for panel in panels}
        key = key_of(kernel, f"few_rows {self._format.name}")
        self._panel = self._code.choose(key, lambda: panels, legal.get)
        self._layout = _Layout(self._sizes, self._format, self._panel, kernel.target)

    def write(self) -> None:
        code, layout, rows = self._code, self._layout, range(self._sizes.rows)
        code.may_alias = False
        self._group, self._thread = code.work_group(sum(layout.counts), layout.threads)
        self._runs = layout.held * self._panel.slices
        self._vectors = self._runs * layout.run // LANES
        """Of one row, in local memory."""
        size = max(len(rows) * self._vectors, layout.threads)
        self._shared = code.local_array(FLOAT, size, LANES)
        self._table = code.constant(self._packed())
        self._ahead = [code.let(WORD, LANES, load, "ahead") for load in self._loads(Index())]
        sources = [self._after_reduction(row) for row in rows]
        sums = [code.let(FLOAT, LANES, "0.0f", "sums") for _ in rows]
        with code.block(), code.loop("phase", layout.phases, unroll=1) as phase:
            for row, source in enumerate(sources):
                self._stage(source, row, phase)
            code.barrier()
            with code.loop("round", layout.held, unroll=1) as own:
                self._multiply(sums, phase, own)
            code.barrier()
        for row, own_sums in enumerate(sums):
            if row:
                code.barrier()
            across = self._panel.across
            self._finish(
                row, folds.sum_of_slices(code, self._shared, own_sums, self._thread, across)
            )

    def _packed(self) -> Array:
        """In the order of reading: [panels, rounds, loads, slices, columns]."""
        layout, slices = self._layout, self._panel.slices
        shape = (layout.rounds, layout.loads, slices, layout.width)
        packed, first = np.empty((sum(layout.counts), *shape), WORD), 0
        for member, count in enumerate(layout.counts):
            runs = self._format.runs(member, self._panel.words)
            missing = layout.rounds * slices - len(runs), 0, count * layout.width - runs.shape[2]
            if any(missing):
                runs = np.pad(runs, [(0, n) for n in missing])
            dealt = runs.reshape(layout.rounds, slices, layout.loads, count, layout.width)
            packed[first : first + count] = dealt.transpose(3, 0, 2, 1, 4)
            first += count
        return packed

    def _element(self, row: int, first: Index, length: int, width: int) -> Point:
        lane = self._code.variable("k", first, length)
        coords, _ = self._members[0].left(Index(), Index.of(row), (), Index.of(lane))
        return Point(coords, lane, width)

    def _after_reduction(self, row: int) -> Fused:
        """The kernel, with this row's sum or mean known if its prologue has one."""
        kernel, code, threads = self._kernel, self._code, self._layout.threads
        reduction = next((c for c in kernel.group.components if isinstance(c.op, ops.Reduce)), None)
        if reduction is None:
            return kernel
        (x,), terms = reduction.sources, self._sizes.terms
        m, wide = Math(code, FLOAT, 1), Math(code, FLOAT, LANES)
        own = wide.let("0.0f")
        with code.block(), code.loop("turn", ceil_div(terms, threads * LANES), _IN_FLIGHT) as turn:
            first = (turn * threads + self._thread) * LANES
            with code.when(first.within(0, terms)):
                code.line(f"{own} += {kernel.value(x, self._element(row, first, terms, LANES))};")
        own = across_lanes(wide, folds.plus, own)
        total = folds.folded(m, folds.plus, own, self._thread, threads)
        assert isinstance(reduction.op, ops.Reduce)
        if reduction.op.reduction is ops.Reduction.MEAN:
            total = m.let(f"{total} / {m.number(terms)}")
        return kernel.knowing(reduction.destinations[0], wide.let(splat(total, FLOAT, LANES)))

    def _stage(self, source: Fused, row: int, phase: Index) -> None:
        """The first vectors of all runs come first, so that neighbours read neighbours."""
        code, layout, terms = self._code, self._layout, self._sizes.terms
        turns = ceil_div(self._vectors, layout.threads)
        with code.block(), code.loop("turn", turns, _IN_FLIGHT) as turn:
            job = turn * layout.threads + self._thread
            with code.when(job.within(0, self._vectors)):
                own = code.index("job", job, self._vectors)
                first, value = (phase * self._vectors + own) * LANES, code.let(FLOAT, LANES, "0.0f")
                with code.when(first.within(0, terms)):
                    point = self._element(row, first, terms, LANES)
                    code.line(f"{value} = {source.value(self._members[0].x, point)};")
                run, vector = divmod(own, layout.run // LANES)
                code.line(f"{self._left(row, run, vector)} = {value};")

    def _left(self, row: int, run: Index, vector: Index | int) -> str:
        return f"{self._shared}[{run + vector * self._runs + row * self._vectors}]"

    def _loads(self, round_: Index) -> list[str]:
        """An expression for each vector of this item's run."""
        code, layout = self._code, self._layout
        first = (self._group * layout.rounds + round_) * layout.loads
        places = ((first + n) * layout.threads + self._thread for n in range(layout.loads))
        addresses = [self._table + place * LANES for place in places]
        if ptx.STREAMING not in code.target.features:
            return [access.load(code, address, LANES) for address in addresses]
        code.helper(ptx.DEFINITIONS[ptx.STREAMING])
        return [f"load_once((__global const uint4 *)({address}))" for address in addresses]

    def _multiply(self, sums: Sequence[str], phase: Index, own: Index) -> None:
        """The next run is on its way meanwhile. A longer body would wait for its instructions."""
        code, layout, panel = self._code, self._layout, self._panel
        loaded = [code.let(WORD, LANES, ahead) for ahead in self._ahead]
        following = phase * layout.held + own + 1
        if layout.rounds > 1:
            with code.when(following.within(0, layout.rounds)):
                for ahead, load in zip(self._ahead, self._loads(following)):
                    code.line(f"{ahead} = {load};")
        words, factors = loaded[: panel.words], loaded[panel.words :]
        run = own * panel.slices + self._thread // panel.across
        terms = (weights for word in words for weights in self._format.terms(code, word, factors))
        for term, expression in enumerate(terms):
            vector, lane = divmod(term, LANES)
            if lane == 0:
                lefts = [
                    code.let(FLOAT, LANES, self._left(r, run, vector)) for r in range(len(sums))
                ]
            weights = code.let(FLOAT, LANES, expression)
            for total, left in zip(sums, lefts):
                code.accumulate(total, splat(f"{left}.s{lane}", FLOAT, LANES), weights, FLOAT)

    def _finish(self, row: int, total: str) -> None:
        code, counts, across = self._code, self._layout.counts, self._panel.across
        for member, count, first in zip(self._members, counts, itertools.accumulate([0, *counts])):
            with code.when(
                self._thread.within(0, across) + self._group.within(first, first + count)
            ):
                panel = code.index("panel", self._group - first, count)
                start = (panel * across + code.index("own", self._thread, across)) * LANES
                for column, width, part in each_piece(member, start, total):
                    member.finish(Index(), Index.of(row), column, width, part)
