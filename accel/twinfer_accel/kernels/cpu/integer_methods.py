"""Which instruction multiplies a contraction's small integers, with its tile and its weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twinfer.graph.types import Array, DType
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import arm, small_pairs, x86
from twinfer_accel.kernels.cpu.tiles import MAX_ROWS, Tile
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.scalars import CHAR, SHORT, UCHAR
from twinfer_accel.kernels.target import Target

WIDEST = 16
"""An epilogue takes this many sums at once, since narrowing to bytes is cheaper so."""
_DEEP = 32
"""From this many terms on, multiplying four at once, not two, pays for adding up each row."""


@dataclass(frozen=True)
class Method:
    tile: Tile
    define_dot: Callable[[Code, int], str]
    left: DType
    words: Array
    """The weights as [panels of each matrix in turn, words, columns, terms of a word]."""
    centre: int = 0
    """What was taken from each weight."""
    split: small_pairs.Split | None = None


def has_method(kernel: Fused, weights: Array, terms: int) -> bool:
    if x86.is_available(kernel.target):
        return _holds(SHORT, weights)
    return _centre_for_quads(kernel, weights, terms) is not None


def choose_method(product: Contraction, matrices: Array) -> Method:
    """The instruction that multiplies the most terms at once, and exactly."""
    kernel, tile = product.kernel, _choose_tile(product)
    if (centre := _centre_for_quads(kernel, matrices, product.terms)) is not None:
        words = _in_words(matrices - np.int32(centre) if centre else matrices, tile, 4, CHAR)
        if arm.has_dot_products(kernel.target):
            return Method(tile, arm.dot_quads, CHAR, words, centre)
        return Method(tile, x86.dot_quads, UCHAR, words, centre)
    if kernel.dtype(product.x).itemsize == 1 and not x86.has_vnni(kernel.target):
        lower = _choose_tile(product, spare=2)
        if split := small_pairs.split(_in_words(matrices, lower, 4, SHORT)):
            return Method(lower, x86.dot_small_quads, UCHAR, split.words, split=split)
    # Weights that are read only once are cheaper to widen than to fetch wide.
    stored = CHAR if product.rows == tile.rows and _holds(CHAR, matrices) else SHORT
    return Method(tile, x86.dot_pairs, SHORT, _in_words(matrices, tile, 2, stored))


def _holds(dtype: DType, values: Array) -> bool:
    return np.can_cast(values.dtype, dtype) or np.array_equal(values.astype(dtype), values)


def has_quads(target: Target) -> bool:
    return x86.has_vnni(target) or arm.has_dot_products(target)


def _centre_for_quads(kernel: Fused, weights: Array, terms: int) -> int | None:
    """If four terms can be multiplied at once, what to take from the weights so that they fit.

    Unsigned weights less their zero point span 256 values, but not those of a signed byte.
    """
    if not has_quads(kernel.target) or kernel.dtype(kernel.anchor.sources[0]).itemsize > 1:
        return None
    if _holds(CHAR, weights):
        return 0
    low, high = int(weights.min()), int(weights.max())
    pays = terms >= _DEEP or not x86.is_available(kernel.target)
    return low + 128 if pays and high - low < 256 and _holds(SHORT, weights) else None


def _in_words(matrices: Array, tile: Tile, each: int, dtype: DType) -> Array:
    count, terms, columns = matrices.shape
    words, panels = ceil_div(terms, each), ceil_div(columns, tile.columns)
    padded = np.zeros((count, words * each, panels * tile.columns), dtype)
    padded[:, :terms, :columns] = matrices
    cut = padded.reshape(count, words, each, panels, tile.columns).transpose(0, 3, 1, 4, 2)
    return np.ascontiguousarray(cut).reshape(count * panels, words, tile.columns, each)


@dataclass(frozen=True)
class _WordTile(Tile):
    """Each lane multiplies a word of terms."""

    latency: int
    spare: int

    def fits(self, registers: int) -> bool:
        """The sums, a row of weights, one term, and what the instruction needs."""
        return (self.rows + 1) * self.vectors + 1 + self.spare <= registers

    def panel_cycles(self, vectors: int) -> float:
        """Two multiplies or two loads a cycle, and a little more for a narrow epilogue."""
        loads, narrow = self.rows + vectors, self.rows * bool(vectors * self.lanes % WIDEST)
        return max(self.rows * vectors / 2, loads / 2, self.latency) + (loads + narrow) / 8


def _choose_tile(product: Contraction, spare: int = 1) -> Tile:
    target = product.kernel.target
    lanes, registers = (16, 32) if target.lanes == 16 and product.columns > 8 else (8, 16)
    tiles = (
        _WordTile(rows, vectors, lanes, latency=4 if has_quads(target) else 1, spare=spare)
        for rows in range(1, min(product.rows, MAX_ROWS) + 1)
        for vectors in range(1, min(ceil_div(product.columns, lanes), 4) + 1)
    )
    fitting = (tile for tile in tiles if tile.fits(registers))
    return min(fitting, key=lambda tile: tile.cycles(product.rows, product.columns))
