"""Input values on which arithmetic goes wrong."""

from collections.abc import Callable

import numpy as np

from twinfer.graph.network import Network
from twinfer.graph.types import Array, DType, Shape

_SPECIALS = (np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40, -1e-45, 65504.0, -70000.0, 2.0**31, 1e30)


def _with_specials(rng: np.random.Generator, shape: Shape) -> Array:
    values = rng.standard_normal(shape)
    values.flat[rng.integers(values.size, size=4)] = rng.choice(_SPECIALS, 4)
    return values


_FLOATS: tuple[tuple[float, Callable[[np.random.Generator, Shape], Array]], ...] = (
    (0.40, lambda rng, shape: rng.standard_normal(shape)),
    # Sums of halves are exact, and they tie in comparisons and in rounding.
    (0.15, lambda rng, shape: rng.integers(-6, 7, shape) / 2),
    (0.10, lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.uniform(-6, 3, shape)),
    (0.05, lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.1)),
    (0.05, lambda rng, shape: rng.standard_normal(shape) + 100),
    (0.05, lambda rng, shape: -np.abs(rng.standard_normal(shape))),
    (0.05, lambda rng, shape: np.full(shape, rng.choice([0, 0.1, 1, -3]))),
    (0.15, _with_specials),
)
"""Each kind of float input, after its probability."""


def random_integers(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    """Half from the type's whole range, and half from its ends and from around zero."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, low + 1, max(low, -1), 0, 1, 2, high - 1, high], dtype)
    anywhere = rng.integers(low, high, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, anywhere, rng.choice(edges, shape))


def hostile_inputs(network: Network, rng: np.random.Generator) -> dict[str, Array]:
    _, floats = _FLOATS[rng.choice(len(_FLOATS), p=[probability for probability, _ in _FLOATS])]
    inputs = {}
    for name in network.inputs:
        shape, dtype = network.types[name].shape, network.types[name].dtype
        values = floats(rng, shape) if dtype.kind == "f" else random_integers(rng, shape, dtype)
        inputs[name] = np.asarray(values, dtype)
    return inputs
