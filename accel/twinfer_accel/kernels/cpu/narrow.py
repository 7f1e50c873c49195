"""A convolution with too few output channels to fill a vector, such as a network's last.

Vectors run along the input channels. The sums of neighbouring pixels are then folded into one
vector, on which the epilogue runs.
"""

import math

from twinfer.graph import ops
from twinfer.graph.types import DataLayout, Shape
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Code, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.gemm import depth_step, row_start
from twinfer_accel.kernels.cpu.loops import fitted
from twinfer_accel.kernels.cpu.tiles import Sums
from twinfer_accel.kernels.index import Index, Point, Variable, ceil_div, flatten, unflatten
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.kernels.windows import with_bias

_PIXELS = 8
_FOLDING = 6
"""What folding a sum costs, in terms."""


def _phases(op: ops.Op) -> Shape:
    """The places within a stride, for each of which a transposed convolution has a batch."""
    assert isinstance(op, ops.Filter)
    return tuple(s if isinstance(op, ops.ConvTranspose) else 1 for s in op.window.strides)


def applies(product: Contraction) -> bool:
    kernel, op = product.kernel, product.kernel.anchor.op
    if not isinstance(op, ops.Filter) or op.layout is not DataLayout.NHWC or op.groups > 1:
        return False
    extents, phases = kernel.shape(product.y)[1:-1], _phases(op)
    lanes = math.gcd(product.depth, kernel.target.lanes)
    return (
        product.dtype == FLOAT
        and kernel.constant(product.w) is not None
        and product.columns <= lanes // 2
        and product.columns * (product.terms / lanes + _FOLDING) < product.terms
        and not any(extent % phase for extent, phase in zip(extents, phases))
        and extents[-1] // phases[-1] >= _PIXELS
        and depth_step(product) == 1
    )


def write(product: Contraction) -> None:
    """An item takes one line of pixels, in every phase."""
    kernel, code, phases = product.kernel, product.kernel.code, _phases(product.kernel.anchor.op)
    images, *extents, columns = kernel.shape(product.y)
    pixels = (images, *(extent // phase for extent, phase in zip(extents, phases)))
    length = pixels[-1]
    line = code.work_item(product.rows // length)
    with (
        code.loop("run", ceil_div(length, _PIXELS), unroll=1) as run,
        code.loop("phase", product.batches, unroll=1) as batch,
        code.loop("column", columns, unroll=1) as column,
    ):
        lane = code.variable("at", fitted(run * _PIXELS, length - _PIXELS), length - _PIXELS + 1)
        row = line * length + Index.of(lane)
        total = _folded(code, _sums(product, batch, row, column))
        image, *pixel = unflatten(row, pixels)
        placed = (at * n + phase for at, n, phase in zip(pixel, phases, unflatten(batch, phases)))
        lanes = Variable(lane.name, length)
        coords = (c.substitute(lane, Index.of(lanes)) for c in (image, *placed, column))
        point = Point(tuple(coords), lanes, _PIXELS)
        kernel.finish(point, with_bias(kernel, total, column, point, FLOAT))


def _sums(product: Contraction, batch: Index, row: Index, column: Index) -> Sums:
    kernel, code, weights = product.kernel, product.kernel.code, product.kernel.constant(product.w)
    assert weights is not None
    lanes = math.gcd(product.depth, kernel.target.lanes)
    table = kernel.table("columns", lambda: product.matrices(weights)[0].T.astype(FLOAT))
    sums = Sums(code, FLOAT, _PIXELS, [(0, lanes)])
    with code.loops("tap", product.taps) as tap, code.when(product.uses_tap(batch, tap)):
        starts = [row_start(product, batch, row + r, tap, Index()) for r in range(_PIXELS)]
        before = column * product.terms + flatten(tap, product.taps) * product.depth
        with code.loop("k", product.depth // lanes, unroll=1) as k:
            right = code.let(FLOAT, lanes, access.load(code, table + before + k * lanes, lanes))
            for r, start in enumerate(starts):
                left = code.let(FLOAT, lanes, access.load(code, start + k * lanes, lanes))
                code.accumulate(
                    f"{sums.names[0]}[{r}]", kernel.factor(0, left, lanes), right, FLOAT
                )
    return sums


def _folded(code: Code, sums: Sums) -> str:
    """One vector, each lane of which adds up the lanes of one sum."""
    vectors, ((_, width),) = [f"{sums.names[0]}[{r}]" for r in range(_PIXELS)], sums.vectors
    while len(vectors) * width > _PIXELS:
        pairs = [vectors[start : start + 2] for start in range(0, len(vectors), 2)]
        width = width * len(pairs[0]) // 2
        vectors = []
        for pair in pairs:
            even, odd = (", ".join(f"{x}.{half}" for x in pair) for half in ("even", "odd"))
            total = f"{splat(even, FLOAT, width)} + {splat(odd, FLOAT, width)}"
            vectors.append(code.let(FLOAT, width, total))
    return code.let(FLOAT, _PIXELS, splat(", ".join(vectors), FLOAT, _PIXELS))
