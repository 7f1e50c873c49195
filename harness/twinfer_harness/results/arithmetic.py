"""How a result was computed. A backend or a user names an arithmetic, and never a tolerance."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import DType


@dataclass(frozen=True)
class Format:
    """A kind of floating-point number."""

    name: str
    bits: int
    """Of the significand, with the hidden one."""
    smallest: float = 2.0**-126
    """The smallest normal number."""
    top: float = 2.0**128
    """The power of two just beyond the largest number."""

    @property
    def unit(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return math.ldexp(1, -self.bits)

    @property
    def floor(self) -> float:
        """The largest error of rounding a subnormal number."""
        return self.smallest * self.unit

    @property
    def overflow(self) -> float:
        """The smallest magnitude that rounds to infinity."""
        return self.top * (1 - self.unit / 2)


SINGLE = Format("float32", 24)
TENSOR_FLOAT = Format("tf32", 11)
HALF = Format("float16", 11, smallest=2.0**-14, top=2.0**16)
BRAIN_FLOAT = Format("bfloat16", 8)

FORMATS: dict[DType, Format] = {
    np.dtype(np.float32): SINGLE,
    np.dtype(np.float16): HALF,
    np.dtype(ml_dtypes.bfloat16): BRAIN_FLOAT,
}
"""The types whose rounding the harness judges."""


def coarsest(*formats: Format) -> Format:
    return min(formats, key=lambda format_: (format_.bits, format_.top))


@dataclass(frozen=True)
class Arithmetic:
    """The coarsest steps that a runtime may take. Being more accurate is never a fault.

    A tensor whose type in the model is narrower than `stores` is rounded to that type.
    """

    factors: Format = SINGLE
    """What convolutions and matrix products round their operands to."""
    sums: Format = SINGLE
    """What the terms of a sum are added up in."""
    stores: Format = SINGLE
    """What any input, constant or result may be rounded to."""
    winograd: int = 0
    """The m of F(m×m, 3×3), if convolutions may use Winograd's method."""
    fast_tanh: bool = False
    """Tanh may be a GPU's own instruction, which is good to about 17 bits."""
    any_rounding: bool = False
    """Quantised operators may round by another rule than the model's format defines."""
    approximates: bool = False
    """Exp, sigmoid and their kin may have an absolute error, as fitted polynomials do."""
    may_clamp: bool = False
    """The largest float may stand for an infinity, as in LiteRT's kernels."""
    byte_factors: bool = False
    """A product rounds its left factor to bytes, if its model allows that."""
    fuses: bool = False
    """It has no steps that the harness can see, and need not read the tensors that it shows."""

    @property
    def name(self) -> str:
        """As `--arithmetic` spells it."""
        precisions = Arithmetic(self.factors, self.sums, self.stores)
        names = (name for name, named in ARITHMETICS.items() if named == precisions)
        method = {size: suffix for suffix, size in _METHODS.items()}[self.winograd]
        precision = next(names, coarsest(self.factors, self.stores).name)
        return precision + method + (_FAST_TANH if self.fast_tanh else "")

    def with_precision(self, other: "Arithmetic") -> "Arithmetic":
        return replace(self, factors=other.factors, sums=other.sums, stores=other.stores)


NATIVE = Arithmetic()
"""Every tensor is computed in the type that the model gives it."""

ARITHMETICS = {
    "float32": NATIVE,
    "tf32": Arithmetic(factors=TENSOR_FLOAT),
    "float16": Arithmetic(factors=HALF, stores=HALF),
    "float16-sums": Arithmetic(factors=HALF, sums=HALF, stores=HALF),
    "bfloat16": Arithmetic(factors=BRAIN_FLOAT, stores=BRAIN_FLOAT),
}
"""From the finest to the coarsest."""

_METHODS = {"": 0, "+winograd": 4, "+winograd2": 2}
_FAST_TANH = "+fast-tanh"

SPELLING = f"{', '.join(ARITHMETICS)}; +winograd, +winograd2 or {_FAST_TANH} may follow"


def arithmetic_named(name: str) -> Arithmetic:
    """Raises `ArgumentError` for an unknown name."""
    precision, plus, method = name.replace(_FAST_TANH, "", 1).partition("+")
    if precision not in ARITHMETICS or plus + method not in _METHODS:
        raise ArgumentError(f"there is no arithmetic called {name!r}; choose from {SPELLING}")
    winograd = _METHODS[plus + method]
    return replace(ARITHMETICS[precision], winograd=winograd, fast_tanh=_FAST_TANH in name)


def of_precision(precision: str) -> Arithmetic:
    """What a backend's steps may do under `precision=`, beyond what each of them declares.

    A step shows its narrow stores by their type, and names its half weights.
    """
    factors = {TENSOR_FLOAT.name: TENSOR_FLOAT, BRAIN_FLOAT.name: BRAIN_FLOAT}
    return Arithmetic(factors=factors.get(precision, SINGLE))
