"""A product with packed weights on a CPU, which widens them in registers.

The codes lie in strips that are one vector wide, and a lane's 32-bit word holds neighbouring terms.
As with float weights, the strips are the same for every tile, so all shapes of a model share them.
"""

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import gemm
from twinfer_accel.kernels.cpu.loops import ITEMS_PER_CORE, between, run_of
from twinfer_accel.kernels.cpu.panels import Panel
from twinfer_accel.kernels.cpu.tiles import Tile, choose_tile, prefetch
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, ceil_div
from twinfer_accel.kernels.scalars import FLOAT, INT, swizzle

_FEW_ROWS = 2
"""With more, it pays to widen a panel once, to the stack."""
_VECTORS = 4
"""Their sums, scales and words fill most of 16 registers."""
_WORDS_AHEAD = 64


def widening(kernel: Fused) -> KernelComponent | None:
    """The `Dequantize` of constants that makes the anchor's right factor within this kernel."""
    maker = isinstance(kernel.anchor.op, ops.MatMul) and kernel.maker(kernel.anchor.sources[1])
    if not (maker and isinstance(maker.op, ops.Dequantize)):
        return None
    return maker if all(kernel.constant(x) is not None for x in maker.sources) else None


def applies(kernel: Fused) -> bool:
    return widening(kernel) is not None


class Strips:
    """The tables of codes, scales and zero points, each as [strips, rows, lanes]."""

    def __init__(self, kernel: Fused, lanes: int, signed: bool = True) -> None:
        maker = widening(kernel)
        assert maker is not None
        assert isinstance(maker.op, ops.Dequantize)
        self._kernel, self._lanes, self.op = kernel, lanes, maker.op
        self.per_word = 32 // self.op.bits
        self._codes, self._scales, *self._zeros = maker.sources
        self._is_signed = signed and not self._zeros

    def word(self, strip: Index, number: Index) -> str:
        return self._kernel.code.let(INT, self._lanes, self._load(self._word_at(strip, number)))

    def look_ahead(self, strip: Index, number: Index) -> None:
        prefetch(self._kernel.code, self._word_at(strip, number + _WORDS_AHEAD))

    def factors(self, strip: Index, block: Index) -> list[str]:
        """Name a block's scales, and its zero points if it has any."""
        code, names = self._kernel.code, []
        for tensor in self._scales, *self._zeros:
            at = self._in_table(tensor, strip, block, ceil_div(self.op.depth, self.op.block))
            value = code.convert(self._load(at), at.dtype, FLOAT, self._lanes)
            names.append(code.let(FLOAT, self._lanes, value))
        return names

    def weights(self, word: str, place: Index, factors: list[str]) -> str:
        """Name the weights at one `place` in a vector of words."""
        code, bits, (scale, *zeros) = self._kernel.code, self.op.bits, factors
        if zeros:
            steps = f"({word} >> (int)({place * bits}) & {2**bits - 1})"
        else:
            steps = f"({word} << (int)({place * -bits + (32 - bits)}) >> {32 - bits})"
        centred = " - ".join([code.convert(steps, INT, FLOAT, self._lanes), *zeros])
        return code.let(FLOAT, self._lanes, f"({centred}) * {scale}")

    def _load(self, address: Address) -> str:
        return access.load(self._kernel.code, address, self._lanes)

    def _word_at(self, strip: Index, number: Index) -> Address:
        return self._in_table(self._codes, strip, number, ceil_div(self.op.depth, self.per_word))

    def _in_table(self, tensor: int, strip: Index, row: Index, rows: int) -> Address:
        table = self._kernel.table((tensor, "strips"), lambda: self._packed(tensor))
        return table + (strip * rows + row) * self._lanes

    def _packed(self, tensor: int) -> Array:
        matrix = self._kernel.constant(tensor)
        assert matrix is not None
        if tensor == self._codes:
            matrix = self._as_words(matrix)
        padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % self._lanes)))
        return padded.reshape(len(matrix), -1, self._lanes).transpose(1, 0, 2)

    def _as_words(self, codes: Array) -> Array:
        """Without zero points, a flip of its top bit makes a code the signed number it means."""
        if self._is_signed:
            codes = codes ^ np.uint8(sum(128 >> shift for shift in range(0, 8, self.op.bits)))
        quads = np.pad(codes, ((0, -len(codes) % 4), (0, 0))).reshape(-1, 4, codes.shape[1])
        words = sum(quads[:, byte].astype(np.uint32) << 8 * byte for byte in range(4))
        return np.asarray(words, np.uint32).view(INT)


class _PackedPanel(Panel):
    def given(self, tap: Coords, k: Index, start: int, width: int) -> str:
        kernel, lanes = self.product.kernel, self.tile.lanes
        strips, term = Strips(kernel, lanes), self.first + k
        strip = self.number * self.tile.vectors + start // lanes
        number, place = divmod(term, strips.per_word)
        factors = strips.factors(strip, term // strips.op.block)
        weights = strips.weights(strips.word(strip, number), place, factors)
        if width == lanes:
            return weights
        return kernel.code.let(FLOAT, width, weights + swizzle(start % lanes, width))


def write(product: Contraction) -> None:
    lanes = choose_tile(product.rows, product.columns, product.kernel.target).lanes
    strips = Strips(product.kernel, lanes)
    has_whole_words = strips.op.block % strips.per_word == product.depth % strips.op.block == 0
    if product.rows <= _FEW_ROWS and has_whole_words:
        _write_few_rows(product, strips, Tile(product.rows, _VECTORS, lanes))
    else:
        gemm.write(product, _PackedPanel)


def _write_few_rows(product: Contraction, strips: Strips, tile: Tile) -> None:
    """An item takes all rows through a run of panels."""
    code, panels = product.kernel.code, ceil_div(product.columns, tile.columns)
    items = min(panels, ITEMS_PER_CORE * product.kernel.target.units)
    first, stop = run_of(code, code.work_item(items), items, panels)
    with between(code, "panel", first, stop, panels) as panel:
        for columns, conditions in tile.panel_kinds(panel, product.columns):
            with code.when(conditions):
                whole_vectors = ceil_div(columns, tile.lanes) * tile.lanes
                part = Panel(product, tile, Index(), panel, whole_vectors)
                writer = gemm.TileWriter(part, Index())
                _multiply(writer, strips)
                part.columns = columns
                writer.finish()


def _multiply(writer: gemm.TileWriter, strips: Strips) -> None:
    product, code, tile = writer.product, writer.code, writer.tile
    first = writer.panel.number * tile.vectors
    own = {start: first + start // tile.lanes for start, _ in writer.sums.vectors}
    words_per_block = strips.op.block // strips.per_word

    def left(r: int) -> str:
        coords, _ = product.left(Index(), writer.rows[r], (), number * strips.per_word + place)
        return product.kernel.value(product.x, Point(coords))

    def right(start: int, width: int) -> str:
        return strips.weights(words[start], place, factors[start])

    with code.loop("block", product.depth // strips.op.block, unroll=1) as block:
        factors = {start: strips.factors(strip, block) for start, strip in own.items()}
        with code.loop("word", words_per_block, unroll=1) as word:
            number = block * words_per_block + word
            words = {start: strips.word(strip, number) for start, strip in own.items()}
            for strip in own.values():
                strips.look_ahead(strip, number)
            with code.loop("place", strips.per_word, unroll=strips.per_word) as place:
                writer.sums.add(left, right)
