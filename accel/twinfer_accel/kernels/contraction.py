"""Convolutions and matrix products, stated as one sum that both kinds of device schedule.

result[batch, row, column] = Σ left[batch, row, tap, k] × right[batch, tap, k, column]
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, DataLayout, Shape
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, Variable, ceil_div, flatten, unflatten
from twinfer_accel.kernels.windows import inside, under_tap, with_bias


class Contraction(ABC):
    batches: int
    rows: int
    columns: int
    depth: int
    taps: Shape = ()
    method = ""
    """Names a sum that is not the operator's own."""

    def __init__(self, kernel: Fused) -> None:
        self.kernel = kernel
        self.x, self.w = kernel.anchor.sources[:2]
        self.y = kernel.anchor.destinations[0]
        self.dtype = kernel.dtype(self.y)
        assert isinstance(kernel.anchor.op, ops.Filter | ops.MatMul)
        self.zero_point = kernel.anchor.op.zero_point

    @property
    def terms(self) -> int:
        return math.prod(self.taps) * self.depth

    def anywhere(self) -> tuple[Index, Index, Coords]:
        """A batch, a row and a tap as unknowns, to find what holds for them all."""
        batch, row, *tap = (
            Index.of(Variable(f"any{position}", count))
            for position, count in enumerate((self.batches, self.rows, *self.taps))
        )
        return batch, row, tuple(tap)

    @cached_property
    def weights(self) -> Array | None:
        """The right factor, if it is constant."""
        return self.kernel.constant(self.w)

    @abstractmethod
    def left(self, batch: Index, row: Index, tap: Coords, k: Index) -> tuple[Coords, list[str]]:
        """Coordinates in x, and the conditions without which the term is zero."""

    def left_address(self, coords: Coords) -> Address | None:
        """Where that element lies, unless it is computed."""
        return self.kernel.address(self.x, coords)

    @abstractmethod
    def right(self, batch: Index, tap: Coords, k: Index, column: Index) -> Coords:
        """Coordinates in w."""

    @abstractmethod
    def matrices(self, weights: Array) -> Array:
        """Constant weights as [matrices, terms, columns]."""

    @abstractmethod
    def matrix(self, batch: Index) -> Index:
        """Which of those a batch uses."""

    @abstractmethod
    def finish(self, batch: Index, row: Index, column: Variable, width: int, total: str) -> None:
        """Hand `width` finished sums to the epilogue."""

    def panels(self, width: int, terms: int) -> Array:
        """Constant weights in the order of reading: [matrices, panels, `terms`, `width`].

        They are padded with zeros.
        """
        weights, panels = self.weights, ceil_div(self.columns, width)
        assert weights is not None
        matrices = self.matrices(weights)
        padded = np.zeros((len(matrices), terms, panels * width), self.kernel.dtype(self.w))
        padded[:, : self.terms, : self.columns] = matrices
        return padded.reshape(len(matrices), terms, panels, width).transpose(0, 2, 1, 3)

    def uses_tap(self, batch: Index, tap: Coords) -> list[str]:
        """Conditions, the same for all rows, without which a whole tap is zero."""
        return []

    def row_coords(self, batch: Index, row: Index) -> Coords | None:
        """A row's coordinates in the result, if it surely lies there along the last axis."""
        return None


class MatrixProduct(Contraction):
    """With one right-hand matrix, the leading axes become more rows."""

    def __init__(self, kernel: Fused) -> None:
        super().__init__(kernel)
        *leading, height, self.columns = kernel.shape(self.y)
        self.depth = kernel.shape(self.x)[-1]
        shared = math.prod(kernel.shape(self.w)[:-2]) == 1
        self._leading = tuple(leading)
        self._outer = () if shared else self._leading
        self._inner = (*leading, height) if shared else (height,)
        self.batches, self.rows = math.prod(self._outer), math.prod(self._inner)

    def row_coords(self, batch: Index, row: Index) -> Coords:
        return (*unflatten(batch, self._outer), *unflatten(row, self._inner))

    def _broadcast(self, tensor: int, leading: Coords) -> Coords:
        shape = self.kernel.shape(tensor)[:-2]
        own = leading[len(leading) - len(shape) :]
        return tuple(coord if extent > 1 else Index() for coord, extent in zip(own, shape))

    def left(self, batch: Index, row: Index, tap: Coords, k: Index) -> tuple[Coords, list[str]]:
        coords = self.row_coords(batch, row)
        return (*self._broadcast(self.x, coords[:-1]), coords[-1], k), []

    def right(self, batch: Index, tap: Coords, k: Index, column: Index) -> Coords:
        return (*self._broadcast(self.w, unflatten(batch, self._leading)), k, column)

    def matrices(self, weights: Array) -> Array:
        return weights.reshape(math.prod(weights.shape[:-2]), self.depth, self.columns)

    def matrix(self, batch: Index) -> Index:
        return flatten(self.right(batch, (), Index(), Index())[:-2], self.kernel.shape(self.w)[:-2])

    def finish(self, batch: Index, row: Index, column: Variable, width: int, total: str) -> None:
        coords = (*self.row_coords(batch, row), Index.of(column))
        self.kernel.finish(Point(coords, column, width), total)


class Convolution(Contraction):
    """A row is an output pixel. A batch is a group, which has its own matrix."""

    def __init__(self, kernel: Fused, op: ops.Filter) -> None:
        super().__init__(kernel)
        self.op, self.taps = op, op.window.kernel
        self._inputs = op.layout.unpack(kernel.shape(self.x))[2]
        images, channels, self._outputs = op.layout.unpack(kernel.shape(self.y))
        self._pixels = (images, *self._outputs)
        self.batches, self.rows = op.groups, math.prod(self._pixels)
        self.columns, self.depth = channels // op.groups, kernel.shape(self.w)[1]

    def matrix(self, batch: Index) -> Index:
        return batch

    def _source(self, batch: Index, pixel: Coords, tap: Coords) -> Coords:
        return under_tap(self.op.window, pixel, tap)

    def _destination(self, batch: Index, pixel: Coords) -> tuple[Coords, list[str]]:
        return pixel, []

    def row_coords(self, batch: Index, row: Index) -> Coords | None:
        image, *pixel = unflatten(row, self._pixels)
        spatial, conditions = self._destination(batch, tuple(pixel))
        return (image, *spatial) if self.op.layout is DataLayout.NHWC and not conditions else None

    def left(self, batch: Index, row: Index, tap: Coords, k: Index) -> tuple[Coords, list[str]]:
        image, *pixel = unflatten(row, self._pixels)
        source = self._source(batch, tuple(pixel), tap)
        channel = self.matrix(batch) * self.depth + k
        # An index knows only its range, so a window without padding is not tested.
        padded = isinstance(self.op, ops.ConvTranspose) or any(map(any, self.op.window.pads))
        guards = inside(source, self._inputs) if padded else []
        return self.op.layout.pack(image, channel, source), guards

    def right(self, batch: Index, tap: Coords, k: Index, column: Index) -> Coords:
        return (self.matrix(batch) * self.columns + column, k, *tap)

    def matrices(self, weights: Array) -> Array:
        groups = self.op.groups
        grouped = weights.reshape(groups, self.columns, self.depth, math.prod(self.taps))
        return np.transpose(grouped, (0, 3, 2, 1)).reshape(groups, self.terms, self.columns)

    def finish(self, batch: Index, row: Index, column: Variable, width: int, total: str) -> None:
        image, *pixel = unflatten(row, self._pixels)
        spatial, conditions = self._destination(batch, tuple(pixel))
        channel = self.matrix(batch) * self.columns + Index.of(column)
        point = Point(self.op.layout.pack(image, channel, spatial), column, width)
        with self.kernel.code.when(conditions):
            self.kernel.finish(point, with_bias(self.kernel, total, channel, point, self.dtype))


class TransposedConvolution(Convolution):
    """Outputs that are equal modulo the stride, a phase, form a convolution over some taps.

    A batch is a phase of a group.
    """

    def __init__(self, kernel: Fused, op: ops.Filter) -> None:
        super().__init__(kernel, op)
        self._pixels = (self._pixels[0], *map(ceil_div, self._outputs, op.window.strides))
        self._batch_shape = (op.groups, *map(min, op.window.strides, self._outputs))
        self.batches, self.rows = math.prod(self._batch_shape), math.prod(self._pixels)

    def matrix(self, batch: Index) -> Index:
        return unflatten(batch, self._batch_shape)[0]

    def _reaches(self, batch: Index, tap: Coords) -> list[tuple[Index, Index]]:
        """For each axis, (phase + pad − tap × dilation) over the stride, and its remainder."""
        window, reaches = self.op.window, []
        phases = unflatten(batch, self._batch_shape)[1:]
        for phase, t, stride, dilation, (before, _) in zip(
            phases, tap, window.strides, window.dilations, window.pads
        ):
            distance = phase + before - t * dilation
            lift = -(min(distance.low, 0) // stride)
            quotient, remainder = divmod(distance + lift * stride, stride)
            reaches.append((quotient - lift, remainder))
        return reaches

    def uses_tap(self, batch: Index, tap: Coords) -> list[str]:
        return [test for _, rest in self._reaches(batch, tap) for test in rest.within(0, 1)]

    def _source(self, batch: Index, pixel: Coords, tap: Coords) -> Coords:
        return tuple(at + reach for at, (reach, _) in zip(pixel, self._reaches(batch, tap)))

    def _destination(self, batch: Index, pixel: Coords) -> tuple[Coords, list[str]]:
        phases = unflatten(batch, self._batch_shape)[1:]
        coords = tuple(
            at * s + phase for at, s, phase in zip(pixel, self.op.window.strides, phases)
        )
        return coords, inside(coords, self._outputs)


def contraction_of(kernel: Fused) -> Contraction:
    op = kernel.anchor.op
    if isinstance(op, ops.Conv):
        return Convolution(kernel, op)
    if isinstance(op, ops.ConvTranspose):
        return TransposedConvolution(kernel, op)
    return MatrixProduct(kernel)
