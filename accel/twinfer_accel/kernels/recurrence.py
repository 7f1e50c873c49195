"""A loop over time in one kernel, which takes each row through all its trips.

A value of the cell is computed where it is read, unless it is read more than once or is
multiplied. Then it is kept in an array.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from twinfer.graph import ops
from twinfer.graph.types import DType, TensorType
from twinfer_accel.kernels import access, elementwise
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point


@dataclass(frozen=True)
class _Value:
    dtype: DType
    columns: int
    read: Callable[[Point], str]
    """Names the elements at a point, whose coordinates are one of the item's rows and a column."""
    is_kept: bool = False
    """Whether reading it costs no more than a load."""


@dataclass(frozen=True)
class Product:
    """Some kept rows times a tensor of weights, and where the sums go."""

    left: _Value
    weights: int
    sums: Address
    columns: int


class Loop(ABC):
    """A device says which `rows` an item takes, from `first` on, and how it visits them."""

    rows: int
    first: Index

    def __init__(self, kernel: Fused) -> None:
        op, types = kernel.anchor.op, kernel.group.context.types
        assert isinstance(op, ops.Recur)
        self.kernel, self.code, self.op = kernel, kernel.code, op
        self.types = op.trip_types([types[tensor] for tensor in kernel.anchor.sources])
        self.times, self.batch, _ = kernel.shape(kernel.anchor.destinations[0])

    @abstractmethod
    def array(self, dtype: DType, columns: int) -> Address:
        """Room for so many columns of each of the item's rows."""

    @abstractmethod
    def each(self, columns: int, visit: Callable[[Point], None]) -> None:
        """Visit so many columns of each of the item's rows."""

    @abstractmethod
    def multiply(self, product: Product, time: Index) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Until what has been stored so far can be read."""

    def write(self) -> None:
        op, sources, code = self.op, self.kernel.anchor.sources, self.code
        first_state = self._operand(op.sequences, Index())
        place = self.array(first_state.dtype, first_state.columns)
        self._copy(first_state, place, first_state.columns)
        self.wait()
        state = self._kept_at(place, first_state.columns)
        reads = Counter(number for _, numbers in op.cell for number in numbers)
        with code.loop("time", self.times, unroll=1) as time:
            values = [self._operand(number, time) for number in range(len(sources))]
            values[op.sequences] = state
            for primitive, numbers in op.cell:
                operands, result = [values[n] for n in numbers], self.types[len(values)]
                if isinstance(primitive, ops.MatMul):
                    results = [self._product(operands[0], sources[numbers[1]], result, time)]
                else:
                    results = self._apply(primitive, operands, result)
                for y in results:
                    values.append(self._kept(y) if reads[len(values)] > 1 else y)
            fresh = self._kept(replace(values[-1], is_kept=isinstance(op.cell[-1][0], ops.Concat)))

            def store(point: Point) -> None:
                (row, column), value = point.coords, fresh.read(point)
                access.store(code, place + row * state.columns + column, point.width, value)
                self.kernel.finish(point.at((time, self.first + row, column)), value)

            self.each(state.columns, store)
            self.wait()

    def _operand(self, number: int, time: Index) -> _Value:
        tensor = self.kernel.anchor.sources[number]
        shape = self.kernel.shape(tensor)

        def read(point: Point) -> str:
            coords = (time, self.first + point.coords[0], point.coords[1])
            return self.kernel.value(tensor, point.at(coords[len(coords) - len(shape) :]))

        return _Value(self.types[number].dtype, shape[-1] if shape else 1, read, is_kept=True)

    def _apply(self, op: ops.Op, operands: list[_Value], result: TensorType) -> list[_Value]:
        x, columns = operands[0], result.shape[1]
        match op:
            case ops.Split(sizes=sizes):
                return [_part(x, *run) for run in zip(accumulate(sizes, initial=0), sizes)]
            case ops.Concat():
                place = self.array(x.dtype, columns)
                starts = accumulate((part.columns for part in operands), initial=0)
                for part, start in zip(operands, starts):
                    self._copy(part, place + start, columns)
                self.wait()
                return [self._kept_at(place, columns)]
            case ops.Reduce(reduction):
                return [self._kept(_Value(x.dtype, 1, partial(self._extreme, x, reduction)))]
        operands = [x if x.columns == columns else _spread(self._kept(x)) for x in operands]
        return [_Value(result.dtype, columns, partial(self._elementwise, op, operands, result))]

    def _elementwise(
        self, op: ops.Op, operands: list[_Value], result: TensorType, point: Point
    ) -> str:
        m = Math(self.code, operands[-1].dtype, point.width)
        names = [x.read(point) for x in operands]
        if isinstance(op, ops.Elementwise):
            expression = elementwise.FUNCTIONS[op.function](m, *names, *op.parameters)
        else:
            expression = elementwise.cast(m, names[0], result.dtype)
        return self.code.let(result.dtype, point.width, expression)

    def _extreme(self, x: _Value, reduction: ops.Reduction, point: Point) -> str:
        m, is_max = Math(self.code, x.dtype, 1), reduction is ops.Reduction.MAX
        best = m.let(m.number(-math.inf if is_max else math.inf))
        with self.code.loop("column", x.columns, unroll=1) as column:
            element = x.read(Point((point.coords[0], column)))
            self.code.line(f"{best} = {m.extreme(best, '>' if is_max else '<', element)};")
        return best

    def _product(self, x: _Value, weights: int, result: TensorType, time: Index) -> _Value:
        columns = result.shape[1]
        product = Product(self._kept(x), weights, self.array(result.dtype, columns), columns)
        self.multiply(product, time)
        self.wait()
        return self._kept_at(product.sums, columns)

    def tile(
        self,
        product: Product,
        rows: Sequence[Index],
        first: Index,
        pieces: Sequence[tuple[int, int]],
        unroll: int,
        packed: Callable[[Index], Address] | None = None,
    ) -> None:
        """Multiply some rows by vectors of columns, each a start from `first` and a width.

        `packed` gives the address of those columns' weights for a term.
        """
        code, kernel, x, dtype = self.code, self.kernel, product.left, product.sums.dtype
        maths = {start: Math(code, dtype, width) for start, width in pieces}
        sums = {(row, start): m.let(m.number(0)) for row in rows for start, m in maths.items()}
        with code.loop("term", x.columns, unroll) as term:
            right = {}
            for start, width in pieces:
                if packed:
                    stored = access.load(code, packed(term) + start, width)
                else:
                    at = code.variable("column", first + start, product.columns)
                    stored = kernel.value(product.weights, Point((term, Index.of(at)), at, width))
                widened = code.convert(stored, kernel.dtype(product.weights), dtype, width)
                right[start] = maths[start].let(widened)
            for row in rows:
                left = code.convert(x.read(Point((row, term))), x.dtype, dtype, 1)
                for start, width in pieces:
                    factor = splat(left, dtype, width)
                    code.accumulate(sums[row, start], factor, right[start], dtype)
        for (row, start), total in sums.items():
            place = product.sums + row * product.columns + first + start
            access.store(code, place, maths[start].width, total)

    def _kept(self, x: _Value) -> _Value:
        if x.is_kept:
            return x
        place = self.array(x.dtype, x.columns)
        self._copy(x, place, x.columns)
        self.wait()
        return self._kept_at(place, x.columns)

    def _kept_at(self, place: Address, columns: int) -> _Value:
        def read(point: Point) -> str:
            return self.kernel.load(place + point.coords[0] * columns + point.coords[1], point)

        return _Value(place.dtype, columns, read, is_kept=True)

    def _copy(self, x: _Value, place: Address, pitch: int) -> None:
        def store(point: Point) -> None:
            row, column = point.coords
            access.store(self.code, place + row * pitch + column, point.width, x.read(point))

        self.each(x.columns, store)


def _part(x: _Value, start: int, columns: int) -> _Value:
    def read(point: Point) -> str:
        return x.read(point.at((point.coords[0], point.coords[1] + start)))

    return replace(x, columns=columns, read=read)


def _spread(x: _Value) -> _Value:
    """A value of one column, for every column."""
    return replace(x, read=lambda point: x.read(point.at((point.coords[0], Index()))))
