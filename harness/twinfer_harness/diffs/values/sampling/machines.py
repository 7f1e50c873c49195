"""Imagined machines, which round as coarsely as a real one but never in the same places."""

import math
from dataclasses import dataclass

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.results.arithmetic import SINGLE, Format

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples, modulo 1, are evenly spread however many are taken."""
_PROBES = 4

BATCH = 6
"""How many machines run at once."""
LEANING_BATCHES = range(100, 104)
"""The machines of these tip from none to all of the operands in doubt upwards, and not half."""


@dataclass(frozen=True)
class Held:
    """A machine's tensor. Once rounded, it is kept as float32 numbers, in half the memory."""

    numbers: Array
    stretch: float = 1.0

    @property
    def value(self) -> Array:
        if self.stretch == 1:
            return self.numbers
        return np.asarray(np.divide(self.numbers, self.stretch, dtype=np.float64))


@dataclass(frozen=True)
class Machine:
    """Its numbers are those of a format, divided by `stretch`.

    An error is a function of the value, as it is on a real machine. So the equal pixels of a flat
    image get equal errors, which no average removes.
    """

    number: int
    stretch: float
    salt: int
    multiplier: int
    """An odd number. With the salt, it hashes a value's bits into its noise."""
    lean: float
    """The share of a decision's operands that it pushes up."""

    @classmethod
    def numbered(cls, number: int) -> "Machine":
        salt, multiplier = np.random.default_rng(number).integers(2**32, size=2).tolist()
        leaning = range(LEANING_BATCHES.start * BATCH, LEANING_BATCHES.stop * BATCH)
        lean = leaning.index(number) / (len(leaning) - 1) if number in leaning else 0.5
        return cls(number, 0.5 ** ((number + 1) * _GOLDEN % 1), salt, multiplier | 1, lean)

    def rounded(self, x: Array, format_: Format) -> Held:
        stretched = np.multiply(x, self.stretch, np.empty_like(x, np.float32), dtype=np.float64)
        return Held(stretched if format_ == SINGLE else nearest(stretched, format_), self.stretch)

    def stored(self, x: Array, format_: Format) -> Held:
        """As `rounded`, but a tensor that needs no rounding, such as a mask, stays as it is."""
        return Held(x) if holds(format_, x) else self.rounded(x, format_)

    def noise(self, x: Array) -> Array:
        """Uniform with variance 1, and equal where `x` is equal."""
        bits = np.array(x, np.float32, ndmin=1).view(np.uint32)
        bits ^= self.salt
        bits *= self.multiplier
        return (bits.view(np.int32) * np.float32(math.sqrt(3) / 2**31)).reshape(x.shape)


def nearest(x: Array, format_: Format) -> Array:
    """`x` rounded to `format_`, as float32. Only float32's own range overflows."""
    single = np.array(x, np.float32, ndmin=1)
    if dropped := SINGLE.bits - format_.bits:
        if format_.smallest > SINGLE.smallest:
            # Beside this number, float32 has the spacing of the format's subnormals.
            large = np.float32(3 * format_.floor / SINGLE.unit / 2)
            single = np.where(np.abs(single) < format_.smallest, single + large - large, single)
        bits = single.view(np.uint32)
        bits += (bits >> dropped & 1) + (2 ** (dropped - 1) - 1)
        bits &= 2**32 - 2**dropped
    return single.reshape(x.shape)


def truncated(x: Array, format_: Format) -> Array:
    """`x` with the bits that `format_` lacks cut off, as a tensor core reads a float32."""
    bits = np.array(x, np.float32, ndmin=1).view(np.uint32)
    bits &= 2**32 - 2 ** (SINGLE.bits - format_.bits)
    return bits.view(np.float32).reshape(x.shape)


def overflowed(x: Array, format_: Format) -> Array:
    return np.where(np.abs(x) >= format_.overflow, np.copysign(np.inf, x), x)


def holds(format_: Format, x: Array) -> bool:
    """Whether `format_` has the precision for every element. A few are tried first."""
    for probe in x.flat[:: x.size // _PROBES + 1].tolist():
        if math.isfinite(probe) and math.ldexp(math.frexp(probe)[0], format_.bits) % 1:
            return False
    return np.array_equal(nearest(x, format_), x, equal_nan=True)
