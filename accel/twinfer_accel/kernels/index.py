"""Integer expressions for coordinates and addresses.

An index is a linear form over atoms with known ranges. That is enough to cancel the divisions
of a reshape against the strides of a dense tensor, and to see whether lanes are contiguous.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias


class Variable(NamedTuple):
    """A C expression whose value lies in [0, extent)."""

    name: str
    extent: int

    @property
    def high(self) -> int:
        return self.extent - 1

    def __str__(self) -> str:
        return self.name


class _Division(NamedTuple):
    """The quotient or the remainder of an index that is not negative when it is used."""

    dividend: "Index"
    divisor: int
    is_remainder: bool

    @property
    def high(self) -> int:
        return self.divisor - 1 if self.is_remainder else max(self.dividend.high, 0) // self.divisor

    def __str__(self) -> str:
        return f"(int)((uint)({self.dividend}) {'%' if self.is_remainder else '/'} {self.divisor})"


_Atom: TypeAlias = Variable | _Division


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[_Atom, int], ...] = ()
    constant: int = 0

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.constant))

    def __hash__(self) -> int:
        return self._hash

    @staticmethod
    def of(value: "Index | Variable | int") -> "Index":
        if isinstance(value, Variable):
            return Index(((value, 1),))
        return value if isinstance(value, Index) else Index((), value)

    @property
    def low(self) -> int:
        return self.constant + sum(atom.high * factor for atom, factor in self.terms if factor < 0)

    @cached_property
    def high(self) -> int:
        return self.constant + sum(atom.high * factor for atom, factor in self.terms if factor > 0)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        if not (self.terms and other.terms):
            return Index(self.terms or other.terms, self.constant + other.constant)
        return _collect([*self.terms, *other.terms], self.constant + other.constant)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, factor: int) -> "Index":
        if factor == 1:
            return self
        terms = tuple([(atom, f * factor) for atom, f in self.terms]) if factor else ()
        return Index(terms, self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        whole = tuple((atom, f // divisor) for atom, f in self.terms if f % divisor == 0)
        quotient = Index(whole, self.constant // divisor)
        rest = Index(tuple(t for t in self.terms if t[1] % divisor), self.constant % divisor)
        if rest.low < 0:
            quotient, rest = Index(), self
        elif rest.high < divisor:
            return quotient, rest
        parts = (Index(((_Division(rest, divisor, kind), 1),)) for kind in (False, True))
        return quotient + next(parts), next(parts)

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def uses(self, variable: Variable | None) -> bool:
        return any(_uses(atom, variable) for atom, _ in self.terms)

    def step(self, variable: Variable | None) -> int | None:
        """How much the index grows with `variable`, or None if not by a fixed amount."""
        if any(atom != variable and _uses(atom, variable) for atom, _ in self.terms):
            return None
        return next((factor for atom, factor in self.terms if atom == variable), 0)

    def step_in_vector(self, lane: Variable, width: int, known: Mapping[str, int]) -> int | None:
        """As `step`, but only over `width` values of `lane`, given what divides some variables.

        Within an aligned vector, a quotient stays the same and a remainder counts up.
        """
        total = 0
        for atom, factor in self.terms:
            if atom == lane:
                total += factor
            elif isinstance(atom, _Division):
                inner = atom.dividend.step_in_vector(lane, width, known)
                if inner == 0:
                    continue
                if inner != 1 or math.gcd(atom.dividend.multiple(known), atom.divisor) % width:
                    return None
                if atom.is_remainder:
                    total += factor
        return total

    def multiple(self, known: Mapping[str, int]) -> int:
        """A number that always divides the index, given one for some variables."""

        def of(atom: _Atom) -> int:
            if isinstance(atom, Variable):
                return known.get(atom.name, 1)
            return math.gcd(atom.dividend.multiple(known), atom.divisor) if atom.is_remainder else 1

        return math.gcd(self.constant, *(of(atom) * factor for atom, factor in self.terms))

    def substitute(self, variable: Variable, value: "Index") -> "Index":
        total = Index((), self.constant)
        for atom, factor in self.terms:
            part = value if atom == variable else Index(((atom, 1),))
            if isinstance(atom, _Division) and _uses(atom, variable):
                dividend = atom.dividend.substitute(variable, value)
                part = dividend % atom.divisor if atom.is_remainder else dividend // atom.divisor
            total += part * factor
        return total

    def within(self, start: int, stop: int) -> list[str]:
        """The conditions for start ≤ index < stop, less those that always hold."""
        above = [f"{self} >= {start}"] if self.low < start else []
        return above + ([f"{self} < {stop}"] if self.high >= stop else [])

    def __str__(self) -> str:
        return self.spelled()

    def spelled(self, cast: str = "") -> str:
        """As a C expression, with `cast` before each atom."""
        parts = [(f, f"{cast}{x}" + (f" * {abs(f)}" if abs(f) > 1 else "")) for x, f in self.terms]
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text.removeprefix("+ ")


Coords: TypeAlias = tuple[Index, ...]


def _uses(atom: _Atom, variable: Variable | None) -> bool:
    return atom.dividend.uses(variable) if isinstance(atom, _Division) else atom == variable


def _collect(terms: Iterable[tuple[_Atom, int]], constant: int) -> Index:
    factors: dict[_Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    factors = {atom: factor for atom, factor in factors.items() if factor}
    for atom, factor in factors.items():
        if isinstance(atom, _Division) and atom.is_remainder:
            quotient = _Division(atom.dividend, atom.divisor, False)
            if factors.get(quotient) == factor * atom.divisor:
                others = tuple(term for term in factors.items() if term[0] not in (atom, quotient))
                return Index(others, constant) + atom.dividend * factor
    return Index(tuple(factors.items()), constant)


def dot(coords: Sequence[Index], strides: Sequence[int]) -> Index:
    pairs = list(zip(coords, strides))
    terms = [(atom, f * stride) for coord, stride in pairs for atom, f in coord.terms]
    return _collect(terms, sum(coord.constant * stride for coord, stride in pairs))


def flatten(coords: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = Index()
    for coord, extent in zip(coords, shape):
        flat = flat * extent + coord
    return flat


@lru_cache(maxsize=256)
def unflatten(flat: Index, shape: tuple[int, ...]) -> Coords:
    coords = [Index()] * len(shape)
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for axis in reversed(long_axes[1:]):
        flat, coords[axis] = divmod(flat, shape[axis])
    if long_axes:
        coords[long_axes[0]] = flat
    return tuple(coords)


@dataclass(frozen=True)
class Point:
    """`width` elements: those at `coords` as `lane` takes its value and the next ones."""

    coords: Coords
    lane: Variable | None = None
    width: int = 1

    def at(self, coords: Iterable[Index]) -> "Point":
        return Point(tuple(coords), self.lane, self.width)

    def varies(self, index: Index) -> bool:
        return self.width > 1 and index.uses(self.lane)

    def part(self, first: int | str, width: int = 1) -> "Point":
        """`width` of the lanes, from the one numbered `first`."""
        if self.lane is None or first == 0:
            return Point(self.coords, self.lane, width)
        lane = Variable(f"({self.lane} + {first})", self.lane.extent)
        coords = (coord.substitute(self.lane, Index.of(lane)) for coord in self.coords)
        return Point(tuple(coords), lane, width)


def vector_pieces(count: int, widest: int) -> list[tuple[int, int]]:
    """The starts and widths, powers of two, of the fewest vectors that cover `count` exactly."""
    pieces, start = [], 0
    while start < count:
        width = min(widest, 1 << (count - start).bit_length() - 1)
        pieces.append((start, width))
        start += width
    return pieces


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
