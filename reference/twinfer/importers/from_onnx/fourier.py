"""Fourier transforms, as products with a table of sines and cosines, and the mel filters."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, DataLayout
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.recipes.movement import cut
from twinfer.importers.recipes.small_types import convert
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_QUARTER_TURNS = np.array([1, -1j, -1, 1j])
_MEL_CORNER = 700
"""In hertz."""


def dft(node: OnnxNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    _require_parts(x, fewest_axes=2)
    along = x.axis(node.get("axis", -2) if axis is None else axis.integer("an axis"))
    require(along < x.rank - 1, "the last axis holds the real and imaginary parts")
    is_inverse, is_half = bool(node.get("inverse")), bool(node.get("onesided"))
    gives_reals = is_inverse and is_half
    usual = 2 * (x.shape[along] - 1) if gives_reals else x.shape[along]
    size = usual if length is None else length.integer("a length")
    require(size > 0, f"the length is {size}")
    half = size // 2 + 1
    taken = min(x.shape[along], half if gives_reals else size)
    factors = _twiddles(x, taken, half if is_half and not is_inverse else size, size)
    if is_inverse:
        factors = factors.conj() / size
    if gives_reals:  # Each frequency stands for its mirror image too, unless it is its own.
        factors[1 : (size + 1) // 2] *= 2
    table = _as_real(factors, x.shape[-1])[..., : 1 if gives_reals else 2]
    rows = cut(x.widened(), {along: slice(taken)}).swap_axes(along, -2)
    *others, _, parts = rows.shape
    weights = rows.constant(table.reshape(taken * parts, table.shape[2] * table.shape[3]))
    y = matmul(rows.reshape((*others, taken * parts)), weights)
    return y.reshape((*others, *table.shape[2:])).swap_axes(along, -2).cast(x.dtype)


def stft(
    node: OnnxNode, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    """A convolution, whose filters are the windowed sines and cosines."""
    x.require_rank(2, 3)
    signal = x.widened() if x.rank == 3 else x.widened().reshape((*x.shape, 1))
    _require_parts(signal, fewest_axes=3)
    usual = x.shape[1] if window is None else window.size
    size = usual if length is None else length.integer("a frame length")
    require(0 < size <= x.shape[1], f"frames of {size} do not fit {list(x.shape)}")
    bins = size // 2 + 1 if node.get("onesided") else size
    table = _as_real(_twiddles(x, size, bins, size), signal.shape[2])
    filters = signal.constant(table.reshape(size, -1, 2 * bins).T)
    if window is not None:
        require(window.shape == (size,), f"the window must be [{size}], not {list(window.shape)}")
        filters = filters * window.widened()
    op = ops.Conv(ops.Window((size,), (step.integer("a step"),)), layout=DataLayout.NHWC)
    y = signal.apply(op, filters)
    return y.reshape((*y.shape[:2], bins, 2)).cast(x.dtype)


def mel_weight_matrix(
    node: OnnxNode, filters: Value, length: Value, rate: Value, low: Value, high: Value
) -> Value:
    """Triangles whose corners lie on whole bins, placed as the standard's evaluator places them."""
    count, size = filters.integer("a number of bins"), length.integer("a length")
    require(min(count, size) >= 0, "a size is negative")
    filters.builder.admit([size // 2 + 1, count + 2], np.dtype(np.float64))
    first, last = (np.log1p(end.scalar("a frequency") / _MEL_CORNER) for end in (low, high))
    hertz = _MEL_CORNER * np.expm1(np.linspace(first, last, count + 2, endpoint=False))
    corners = np.floor((size + 1) * hertz / rate.integer("a sample rate"))
    require(((corners >= 0) & (corners <= size // 2 + 1)).all(), "a frequency is out of range")
    bins, left, peak, right = (
        np.arange(size // 2 + 1)[:, None],
        corners[:-2],
        corners[1:-1],
        corners[2:],
    )
    rising, falling = (bins - left) / (peak - left), (right - bins) / (right - peak)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return convert(filters.constant(weights, np.float64), to_dtype(node.get("output_datatype")))


def _require_parts(x: Value, fewest_axes: int) -> None:
    x.require_rank(fewest_axes)
    require(x.dtype.kind == "f", f"it cannot take {x.dtype} tensors")
    require(x.shape[-1] in (1, 2), f"{list(x.shape)} is neither real nor complex")


def _twiddles(x: Value, rows: int, columns: int, size: int) -> Array:
    """exp(−2πi × row × column / size), which is exact at each quarter turn."""
    x.builder.admit([rows, columns, 4], np.dtype(np.float64))
    quarters, rest = np.divmod(4 * (np.outer(np.arange(rows), np.arange(columns)) % size), size)
    return np.asarray(_QUARTER_TURNS[quarters] * np.exp(-0.5j * np.pi * rest / size))


def _as_real(factors: Array, parts: int) -> Array:
    """Complex [inputs, outputs] as [inputs, their `parts`, outputs, their two parts]."""
    by_part = np.stack([factors, 1j * factors][:parts], axis=1)
    return np.stack([by_part.real, by_part.imag], axis=-1)


LOWERINGS: dict[str, Lowering] = {"DFT": dft, "MelWeightMatrix": mel_weight_matrix, "STFT": stft}
