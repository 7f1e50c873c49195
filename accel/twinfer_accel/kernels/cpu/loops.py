"""Pointwise kernels and rows on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, Code
from twinfer_accel.kernels.cpu.masks import any_row, fill, last_mask
from twinfer_accel.kernels.cpu.tiles import on_stack
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import (
    Index,
    Point,
    Variable,
    ceil_div,
    flatten,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.pointwise import Body, Space
from twinfer_accel.kernels.rows import (
    Combine,
    Rows,
    SerialSweep,
    Sweep,
    Term,
    across_lanes,
    write_row,
)

ITEMS_PER_CORE = 16
"""Enough that a worker which falls behind can be helped."""
_MIN_ELEMENTS = 512
"""Less work than this is not worth an item."""
_LONGEST_KEPT = 4096
_FEW_CHANNELS = 4


def fitted(start: Index, last: int) -> str:
    """`start`, moved back to `last` if it lies beyond."""
    return f"{start} < {last} ? {start} : {last}" if start.high > last else str(start)


def run_of(code: Code, part: Index, parts: int, count: int) -> tuple[Index, Index]:
    """The start and stop of one of `parts` nearly equal runs in range(`count`)."""
    first, stop = (f"(long)({part + n}) * {count} / {parts}" for n in (0, 1))
    return code.index("first", first, count + 1), code.index("stop", stop, count + 1)


@contextmanager
def between(code: Code, stem: str, first: Index, stop: Index, count: int) -> Iterator[Index]:
    """Loop from `first` to `stop`, within range(`count`)."""
    name = code.name(stem)
    code.line("#pragma unroll 1")
    with code.block(f"for (int {name} = {first}; {name} < {stop}; {name}++)"):
        yield Index.of(Variable(name, count)) if count > 1 else Index()


@contextmanager
def _share(code: Code, stem: str, part: Index, size: int, count: int) -> Iterator[Index]:
    """Loop over the `part`-th run of `size` in range(`count`)."""
    name, start = code.name(stem), part * size
    stop = f"{name} < {start + size}"
    if count % size:
        stop += f" && {name} < {count}"
    with code.block(f"for (int {name} = {start}; {stop}; {name}++)"):
        yield Index.of(Variable(name, count))


def pointwise(kernel: Fused, shape: Shape, body: Body, widest: int = 0, cost: int = 1) -> None:
    """Write `body` for each vector of `shape`.

    Vectors never overlap, so a kernel may work in place. A point is `cost` elements' work.
    """
    code, space = kernel.code, Space(kernel, shape, body)
    if space.split_vectors and len(shape) > 1 and 1 < shape[-1] <= _FEW_CHANNELS:
        # To interleave a few planes, whole vectors of each are cheaper than finding every lane.
        by_planes = partial(_each_channel, body, shape[-1])
        planes = Space(kernel, shape[:-1], by_planes)
        if planes.split_vectors <= space.split_vectors * shape[-1] and planes.inner > space.outer:
            space, body, cost = planes, by_planes, cost * shape[-1]
    width = vector_pieces(space.inner, widest or kernel.target.lanes)[0][1]
    vectors, tail = divmod(space.inner, width)
    wanted = min(
        ITEMS_PER_CORE * kernel.target.units, space.outer * space.inner * cost // _MIN_ELEMENTS
    )
    rows_each = ceil_div(space.outer, max(wanted, 1))
    row_parts = ceil_div(space.outer, rows_each)
    vectors_each = ceil_div(vectors, max(wanted // row_parts, 1))
    parts = (row_parts, ceil_div(vectors, vectors_each))
    row_part, vector_part = unflatten(code.work_item(parts[0] * parts[1]), parts)
    with _share(code, "row", row_part, rows_each, space.outer) as row:
        with _share(code, "vector", vector_part, vectors_each, vectors) as vector:
            body(kernel, space.point(row, code.variable("i", vector * width, space.inner), width))
        is_last = vector_part.within(parts[1] - 1, parts[1]) if tail else []
        with code.when(is_last):
            for start, narrow in vector_pieces(tail, width):
                at = code.variable("i", str(vectors * width + start), space.inner)
                body(kernel, space.point(row, at, narrow))


def _each_channel(body: Body, channels: int, kernel: Fused, pixel: Point) -> None:
    for channel in range(channels):
        with kernel.code.block():
            body(kernel, pixel.at((*pixel.coords, Index.of(channel))))


class VectorSweep(Sweep):
    """Along a contiguous row, a vector at a time."""

    def _point(self, position: Index, width: int) -> Point:
        lane = self.kernel.code.variable("at", position, self.rows.length)
        return self.rows.element(Point(self.row.coords, lane, width), Index.of(lane))

    def each(self, visit: Callable[[Point], None]) -> None:
        lanes = self.kernel.target.lanes
        vectors, tail = divmod(self.rows.length, lanes)
        with self.kernel.code.loop("vector", vectors) as vector:
            visit(self._point(vector * lanes, lanes))
        if tail:
            with self.kernel.code.loop("rest", tail, unroll=1) as rest:
                visit(self._point(rest + vectors * lanes, 1))

    def keep(self, term: Term) -> tuple[Term, Term]:
        code, dtype, length = self.kernel.code, self.math.dtype, self.rows.length
        if length > _LONGEST_KEPT:
            return term, term
        kept = on_stack(code, "kept", dtype, length)

        def place(point: Point) -> Address:
            return kept + flatten(
                [point.coords[axis] for axis in self.rows.axes], self.rows.extents
            )

        def first(point: Point) -> str:
            access.store(code, place(point), point.width, value := term(point))
            return value

        return first, lambda point: self.kernel.load(place(point), point)

    def fold(self, identity: float, combine: Combine, term: Term) -> str:
        code, dtype, width = self.kernel.code, self.math.dtype, self.kernel.target.lanes
        maths = {n: Math(code, dtype, n) for n in (1, width)}
        totals = {n: m.let(m.number(identity)) for n, m in maths.items()}

        def add(point: Point) -> None:
            total = totals[point.width]
            code.line(f"{total} = {combine(maths[point.width], total, term(point))};")

        self.each(add)
        total = across_lanes(maths[width], combine, totals[width])
        return self.math.let(combine(self.math, total, totals[1]))


def rows(kernel: Fused) -> None:
    """Vectors run along a long contiguous row, and else across rows, a cache line at a time."""
    space, lanes = Rows(kernel), kernel.target.lanes
    along = space.is_innermost and space.length >= lanes and not space.is_sequential
    sweep = VectorSweep if along else SerialSweep
    widest = 1 if along or space.is_sequential else lanes if space.is_innermost else 16
    is_norm = isinstance(kernel.anchor.op, ops.Normalize) and space.axes == [len(space.kept) - 1]
    masked = last_mask(kernel) if along and is_norm else None

    def body(k: Fused, row: Point) -> None:
        if masked is None:
            write_row(sweep(k, space, row))
            return
        mask, filling = masked
        with k.code.when([any_row(k, mask, [row.coords[:-1]])]):
            write_row(sweep(k, space, row))
        with k.code.block("else"):
            sweep(k, space, row).each(lambda point: fill(k, point, filling))

    pointwise(kernel, space.kept, body, widest, space.length)
