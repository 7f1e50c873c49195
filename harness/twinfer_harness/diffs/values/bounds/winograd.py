"""A 3×3 convolution that a step declares to be Winograd's F(m×m, 3×3).

Patches start at the first output. A patch d becomes V = BᵀdB and a filter g becomes U = GgGᵀ,
rounded once. M sums UV over the C channels, and the outputs are AᵀMA.
"""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyfromroots

from twinfer.graph import ops
from twinfer.graph.types import Array, DataLayout
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, NoBoundError
from twinfer_harness.diffs.values.float32 import U, finite_part

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""Where each size evaluates its polynomials, besides infinity."""
_TRANSFORM_ROUNDINGS = 8
"""Each of a transform's two passes adds up at most five terms."""
_PLAIN_FROM = 2.0**64
"""A patch with a larger magnitude may overflow on the way, and then be summed plainly."""
_UNDERFLOW_GAIN = 2.0**13
"""Above the most that a flush is magnified, for each of the plain sum's: 19² by A, 100 / 9 by B."""
_BATCH = 2**20
"""The elements transformed at a time."""


def matrices(size: int) -> tuple[Array, Array, Array]:
    """Aᵀ, G and Bᵀ, by Lagrange interpolation."""
    points = np.array(_POINTS[size], np.float64)
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)])
    a = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]])
    g = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
    b = np.vstack([*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)])
    return a.T, g, b


def require_fit(op: ops.Op, size: int) -> None:
    if not (
        size in _POINTS
        and isinstance(op, ops.Conv)
        and (op.window.kernel, op.window.strides, op.window.dilations) == ((3, 3), (1, 1), (1, 1))
        and op.groups == 1
    ):
        raise NoBoundError(f"the harness has no bound for this {op.label} as {name(size)}")


def name(size: int) -> str:
    return f"Winograd F({size}×{size}, 3×3)"


def reordered(
    plain: Estimate, op: ops.Op, size: int, context: Context, x: Estimate, weights: Estimate
) -> Estimate:
    """`plain`, the estimate for a plain sum, with the roundings of Winograd's in place of its own.

    The sum stays open for the bias and the constants that are folded into the weights.
    """
    require_fit(op, size)
    assert isinstance(op, ops.Conv)
    if plain.open_sum is None or not plain.value.size:
        return plain
    x, weights = x.as_operand(context), weights.as_operand(context)
    is_nchw = op.layout is DataLayout.NCHW
    images, outputs, extents = op.layout.unpack(plain.value.shape)
    grid = [-(-extent // size) for extent in extents]

    def patches(tensor: Array) -> Array:
        """A view as [images, rows, columns, channels, side, side]."""
        full = np.broadcast_to(tensor, x.value.shape)
        full = full.transpose(0, 2, 3, 1) if is_nchw else full
        starts = [before for before, _ in op.window.pads]
        afters = [max(after, 0) + size for _, after in op.window.pads]
        pads = [(max(start, 0), after) for start, after in zip(starts, afters)]
        full = np.pad(full, [(0, 0), *pads, (0, 0)])[:, max(-starts[0], 0) :, max(-starts[1], 0) :]
        windows = sliding_window_view(full, (size + 2, size + 2), axis=(1, 2))
        return windows[:, ::size, ::size][:, : grid[0], : grid[1]]

    errors = _Errors(size, context, weights)
    values, bounds = patches(x.value), patches(x.bound) if x.error else None
    found = np.empty((3, images, grid[0], size, grid[1], size, outputs))
    step = max(_BATCH // (values[0, 0].size or 1), 1)
    for image in range(images):
        for start in range(0, grid[0], step):
            rows = image, slice(start, start + step)
            found[:, *rows] = errors.of(values[rows], None if bounds is None else bounds[rows])
    found = found.reshape(3, images, grid[0] * size, grid[1] * size, outputs)
    found = found[:, :, : extents[0], : extents[1]]
    bound, variance, may_be_plain = found.transpose(0, 1, 4, 2, 3) if is_nchw else found

    terms = plain.open_sum
    without_sum = np.maximum(terms.roundings - weights.value[0].size, 2)
    terms = replace(
        terms,
        roundings=np.where(may_be_plain > 0, terms.roundings, without_sum),
        underflows=terms.underflows * _UNDERFLOW_GAIN,
    )
    finite = np.isfinite(plain.value)
    error = Error(np.where(finite, bound, 0), np.where(finite, variance, 0))
    return replace(plain, open_sum=terms).with_error(error)


class _Errors:
    def __init__(self, size: int, context: Context, weights: Estimate) -> None:
        self._size, self._tiny = size, context.tiny
        self._a, g, self._b = (np.kron(matrix, matrix) for matrix in matrices(size))
        outputs, self._depth = weights.value.shape[:2]

        def transformed(matrix: Array, filters: Array) -> Array:
            taps = np.broadcast_to(filters, weights.value.shape).transpose(2, 3, 1, 0)
            return np.asarray(matrix @ taps.reshape(9, -1)).reshape(len(g), self._depth, outputs)

        self._u = transformed(g, finite_part(weights.value))
        # Folding rounds the weights first, which moves a transformed one that nearly cancels.
        moved = _TRANSFORM_ROUNDINGS * U * finite_part(weights.reach) + weights.bound
        self._u_reach = np.abs(self._u) + transformed(np.abs(g), moved)
        self._u_squared = np.square(self._u_reach)
        self._u_total = self._u_reach.sum(axis=1, keepdims=True)

    def of(self, patches: Array, bounds: Array | None) -> Array:
        """The bound, the variance and whether it may be a plain sum, for each output.

        [rows, columns, channels, side, side] gives [3, rows, m, columns, m, outputs].
        """
        rows, columns = patches.shape[:2]
        places, size, count = len(self._b), self._size, _TRANSFORM_ROUNDINGS

        def transformed(matrix: Array, d: Array) -> Array:
            flat = matrix @ finite_part(d).reshape(-1, places).T
            return np.asarray(flat).reshape(places, rows * columns, self._depth)

        reach = np.abs(patches, dtype=np.float64) + (0 if bounds is None else bounds)
        v, v_terms = transformed(self._b, patches), transformed(np.abs(self._b), reach)
        v_reach = np.abs(v) if bounds is None else np.abs(v) + transformed(np.abs(self._b), bounds)
        v_error = U * v_terms
        from_v = count * (v_error @ self._u_reach)
        unit = U * (v_reach @ self._u_reach + from_v)
        m_bound = (self._depth + 1) * unit + from_v
        m_variance = (self._depth + 1) * np.square(unit)
        m_variance += count * (np.square(v_error) @ self._u_squared)
        v_total = v_terms.sum(axis=2, keepdims=True)
        flushing = self._tiny * (v_total + 100 * count * self._u_total + 2 * self._depth + count)
        flushing *= (v_total > 0) & (self._u_total > 0)
        m_bound += flushing
        m_variance += np.square(flushing)
        m_reach = np.abs(v @ self._u) + m_bound if bounds is None else unit / U + m_bound

        def spread(matrix: Array, planes: Array) -> Array:
            return np.tensordot(matrix, planes, 1)

        last = U * spread(np.abs(self._a), m_reach)
        bound = spread(np.abs(self._a), m_bound) + count * last
        variance = spread(np.square(self._a), m_variance) + count * np.square(last)
        peak = reach.reshape(rows * columns, -1).max(axis=1, initial=0)
        may_be_plain = ~(peak * max(self._u_total.max(), 1) < _PLAIN_FROM)
        found = np.stack(np.broadcast_arrays(bound, variance, may_be_plain[:, None]))
        return found.reshape(3, size, size, rows, columns, -1).transpose(0, 3, 1, 4, 2, 5)
