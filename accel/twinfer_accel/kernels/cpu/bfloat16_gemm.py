"""A contraction of bfloat16 factors through Arm's matrix instruction, with float sums.

It goes through blocks of rows as a contraction of integers does. Both factors are stored in
bfloat16 already, so none is rounded. Rounding to odd errs by up to twice as much as rounding to
nearest, but a sum takes its terms in pairs and so rounds half as often.
"""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import BFLOAT16
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import arm
from twinfer_accel.kernels.cpu.integer_block import Block
from twinfer_accel.kernels.cpu.row_blocks import BlockWriter, fits_a_block
from twinfer_accel.kernels.cpu.tiles import MAX_ROWS, Tile
from twinfer_accel.kernels.index import Index, ceil_div, vector_pieces
from twinfer_accel.kernels.scalars import FLOAT, INT, SHORT, c_type, swizzle

_QUAD = 4
"""The terms that one instruction adds to each sum."""
_STRIP = 8
"""Columns that are packed together."""


def applies(product: Contraction) -> bool:
    kernel = product.kernel
    if arm.BRAIN_FLOATS not in kernel.target.features or kernel.narrow != BFLOAT16:
        return False
    if not isinstance(kernel.anchor.op, ops.Conv | ops.MatMul) or product.weights is None:
        return False
    left = kernel.scratch().address(product.x, product.left(*product.anywhere(), Index())[0])
    return (
        left is not None
        and left.dtype == BFLOAT16
        and fits_a_block(product.terms, kernel.target)
        and np.array_equal(product.weights.astype(BFLOAT16), product.weights)
    )


class _Block(Block):
    """Rows of the terms' bits, in whole quads."""

    def __init__(self, product: Contraction) -> None:
        super().__init__(product, SHORT)
        self.length = ceil_div(product.terms, _QUAD) * _QUAD
        self.words = self.length // 2

    def fill(self, batch: Index, row: Index, place: Index) -> None:
        super().fill(batch, row, place)
        # A zero weight would not cancel a NaN that was left on the stack.
        for k in range(self.product.terms, self.length):
            self.code.line(f"{self._at(place * self.length + k, 1)} = 0;")

    def _store(self, at: Index, width: int, value: str) -> None:
        bits = self.code.convert(f"as_{c_type(INT, width)}({value}) >> 16", INT, SHORT, width)
        self.code.line(f"{self._at(at, width)} = {bits};")


class _Writer(BlockWriter):
    def __init__(self, product: Contraction) -> None:
        self.strips = ceil_div(product.columns, _STRIP)
        # The sums take at most half of the registers.
        rows = min(ceil_div(product.rows, 2) * 2, MAX_ROWS)
        tile = Tile(rows, vectors=min(MAX_ROWS // rows, self.strips), lanes=_STRIP)
        super().__init__(product, _Block(product), tile)
        self.weights = self._pack_quads()

    def _pack_quads(self) -> Address:
        """Words of [matrices, strips, quads, columns, terms of a quad], the same for any tile."""
        strips = self.product.panels(_STRIP, self.block.length).astype(BFLOAT16)
        quads = strips.reshape(-1, _QUAD, _STRIP).swapaxes(1, 2)
        return self.code.constant(np.ascontiguousarray(quads).view(INT))

    def _sum(self, panel: Index, top: Index, columns: int) -> str:
        code, block, multiply = self.code, self.block, arm.multiply_square(self.code)
        matrix, within = divmod(panel, self.panels)
        first = matrix * self.strips + within * self.tile.vectors
        strips, quads = ceil_div(columns, _STRIP), block.length // _QUAD
        pairs = [(strip, column) for strip in range(strips) for column in range(0, _STRIP, 2)]
        tops = range(0, self.tile.rows, 2)
        squares = [[code.let(FLOAT, 4, "0", "sum") for _ in pairs] for _ in tops]
        with code.loop("quad", quads, unroll=1) as quad:
            rights = []
            for strip, column in pairs:
                word = (((first + strip) * quads + quad) * _STRIP + column) * 2
                rights.append(code.let(INT, 4, access.load(code, self.weights + word, 4)))
            for r, totals in zip(tops, squares):
                starts = ((top + row) * block.words + quad * 2 for row in (r, r + 1))
                words = ", ".join(f"{block.name}[{at + n}]" for at in starts for n in (0, 1))
                left = code.let(INT, 4, f"(int4)({words})")
                for total, right in zip(totals, rights):
                    code.line(f"{total} = {multiply}({total}, {left}, {right});")
        return self._by_rows(squares, strips)

    def _by_rows(self, squares: list[list[str]], strips: int) -> str:
        """Names an array of the sums. A square's low half is of one row, its high of the next."""
        sums, each = self.code.name("sums"), _STRIP // 2
        self.code.line(f"float{_STRIP} {sums}[{self.tile.rows}][{strips}];")
        for row in range(self.tile.rows):
            halves = [f"{square}.{'hi' if row % 2 else 'lo'}" for square in squares[row // 2]]
            for strip in range(strips):
                lanes = ", ".join(halves[strip * each : (strip + 1) * each])
                self.code.line(f"{sums}[{row}][{strip}] = (float{_STRIP})({lanes});")
        return sums

    def _finish(
        self, batch: Index, row: Index, panel: Index, columns: int, sums: str, share: str
    ) -> None:
        code, product = self.code, self.product
        for start, width in vector_pieces(columns, _STRIP):
            value = f"{sums}[{start // _STRIP}]{swizzle(start % _STRIP, width)}"
            at = code.variable("column", panel * self.tile.columns + start, product.columns)
            product.finish(batch, row, at, width, code.let(FLOAT, width, value))


def write(product: Contraction) -> None:
    _Writer(product).write()
