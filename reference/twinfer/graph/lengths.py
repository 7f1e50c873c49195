"""Extents that are known only at run time.

While a model with open dimensions is imported, a shape may hold a `Length`. It computes like the
number that it is in the present call, and notes the outcome of each comparison as an assumption.
So the import holds for every call that meets the assumptions. Whatever needs the plain number
raises `SettledError`, and the import starts again with that dimension fixed.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, NoReturn, SupportsInt, TypeVar, cast

import numpy as np

_T = TypeVar("_T")


class Sum(NamedTuple):
    """A constant plus multiples of the variables, which are numbered."""

    constant: int
    terms: tuple[tuple[int, int], ...] = ()
    """Each variable with its coefficient, in order."""

    @staticmethod
    def variable(number: int) -> "Sum":
        return Sum(0, ((number, 1),))

    def value(self, variables: Sequence[int]) -> int:
        total = self.constant
        for number, times in self.terms:
            total += variables[number] * times
        return total

    def plus(self, other: "Sum", times: int = 1) -> "Sum":
        """This sum, and `other` so many times."""
        terms = dict(self.terms)
        for number, coefficient in other.terms:
            terms[number] = terms.get(number, 0) + coefficient * times
        kept = tuple(sorted(term for term in terms.items() if term[1]))
        return Sum(self.constant + other.constant * times, kept)

    def substituted(self, definitions: Mapping[int, "Sum"]) -> "Sum":
        total = Sum(self.constant)
        for number, times in self.terms:
            total = total.plus(definitions.get(number, Sum.variable(number)), times)
        return total


class Product(NamedTuple):
    """A number times some sums, in order, none of which has a common divisor."""

    scale: int
    factors: tuple[Sum, ...] = ()

    def value(self, variables: Sequence[int]) -> int:
        total = self.scale
        for factor in self.factors:
            total *= factor.value(variables)
        return total

    def capacity(self, capacities: Mapping[Sum, int]) -> int:
        return self.scale * math.prod(capacities[factor] for factor in self.factors)

    def as_sum(self) -> Sum | None:
        if len(self.factors) > 1:
            return None
        return Sum(0).plus(self.factors[0], self.scale) if self.factors else Sum(self.scale)


class Assumption(NamedTuple):
    compare: Callable[[int, int], bool]
    left: Product
    right: Product

    def holds(self, variables: Sequence[int]) -> bool:
        return self.compare(self.left.value(variables), self.right.value(variables))


class SettledError(Exception):
    """The import can go on only if these variables are what `definitions` says."""

    def __init__(self, definitions: Mapping[int, Sum]) -> None:
        super().__init__()
        self.definitions = definitions


class Variables:
    """The open dimensions' values in one call, and what an import assumes of them."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = values
        self.assumptions: set[Assumption] = set()

    def extent(self, total: Sum) -> int:
        """`total`, in the guise of a number."""
        if not total.terms:
            return total.constant
        scale = math.gcd(total.constant, *(times for _, times in total.terms))
        # A factor is not negative in this call, so it can have a capacity.
        if (total.value(self.values), total.terms[0][1]) < (0, 0):
            scale = -scale
        terms = tuple((number, times // scale) for number, times in total.terms)
        return cast(int, Length(self, Product(scale, (Sum(total.constant // scale, terms),))))

    def fix(self, *products: Product) -> NoReturn:
        """Start again, with the present value of every variable in `products`."""
        numbers = (n for product in products for factor in product.factors for n, _ in factor.terms)
        raise SettledError({number: Sum(self.values[number]) for number in numbers})


def product_of(extent: "SupportsInt") -> Product:
    """The formula of an extent. Two can be compared without assuming anything."""
    return extent.product if isinstance(extent, Length) else Product(int(extent))


def is_same(shape: Iterable[int], other: Iterable[int]) -> bool:
    """Whether two shapes are equal in every call, so that a shortcut need assume nothing."""
    return list(map(product_of, shape)) == list(map(product_of, other))


def as_extent(number: Any) -> int:
    """A plain int for any whole number but a length."""
    return cast(int, number) if isinstance(number, Length) else int(number)


def present(value: _T) -> _T:
    """A shape, a type or an operator, with the present value in place of each length."""
    if isinstance(value, Length):
        return cast(_T, value.value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{x.name: present(getattr(value, x.name)) for x in fields(value)})
    return cast(_T, tuple(map(present, value))) if isinstance(value, tuple) else value


def is_length(extent: object) -> bool:
    return isinstance(extent, Length)


def has_length(extents: Iterable[object]) -> bool:
    return any(isinstance(extent, Length) for extent in extents)


def _on_whole_numbers(method: Callable[["Length", Product], Any]) -> Callable[["Length", Any], Any]:
    """An operator of `Length`. With any other kind of number, it needs the plain value."""

    def apply(self: "Length", other: Any) -> Any:
        if isinstance(other, Length | int | np.integer):
            return method(self, product_of(other))
        if isinstance(other, float | np.generic | np.ndarray):
            self.variables.fix(self.product)
        return NotImplemented

    return apply


class Length:
    """A whole number that depends on the open dimensions."""

    __array_priority__ = 1
    """NumPy's numbers and arrays leave their operators to this class."""

    def __init__(self, variables: Variables, product: Product) -> None:
        self.variables, self.product = variables, product
        self.value = product.value(variables.values)

    def _of(self, scale: int, factors: Sequence[Sum]) -> "int | Length":
        if not (scale and factors):
            return scale
        return Length(self.variables, Product(scale, tuple(sorted(factors))))

    def _add(self, other: Product, times: int = 1) -> "int | Length":
        own, ours, theirs = self.product, self.product.as_sum(), other.as_sum()
        if ours is not None and theirs is not None:
            return self.variables.extent(ours.plus(theirs, times))
        if other.scale and own.factors != other.factors:
            return self._factored(own, Product(other.scale * times, other.factors))
        return self._of(own.scale + other.scale * times, own.factors)

    def _factored(self, *addends: Product) -> "int | Length":
        """A sum of products as one, such as 2n × n + n − 1, if it is a quadratic that has roots."""
        numbers = {n for addend in addends for factor in addend.factors for n, _ in factor.terms}
        if len(numbers) > 1 or any(len(addend.factors) > 2 for addend in addends):
            self.variables.fix(*addends)
        (number,) = numbers
        low, c, high = (sum(x.value([at] * (number + 1)) for x in addends) for at in (-1, 0, 1))
        a, b = (high + low) // 2 - c, (high - low) // 2
        if not a:
            return self.variables.extent(Sum(c).plus(Sum.variable(number), b))
        root = math.isqrt(max(b * b - 4 * a * c, 0))
        if root * root != b * b - 4 * a * c:
            self.variables.fix(*addends)
        first, second = (Sum(b + sign * root, ((number, 2 * a),)) for sign in (-1, 1))
        return self.variables.extent(first) * self.variables.extent(second) // (4 * a)

    def _multiply(self, other: Product) -> "int | Length":
        return self._of(self.product.scale * other.scale, self.product.factors + other.factors)

    def _divide(self, dividend: Product, divisor: Product) -> "int | Length":
        """Only a division that leaves nothing over in any call can be followed."""
        factors = list(dividend.factors)
        for factor in divisor.factors:
            if factor not in factors or not self.variables.extent(factor):
                self.variables.fix(dividend, divisor)
            factors.remove(factor)
        if dividend.scale % divisor.scale:
            self.variables.fix(dividend, divisor)
        return self._of(dividend.scale // divisor.scale, factors)

    def _is_less(self, left: Product, right: Product) -> bool:
        if left == right:
            return False
        is_less = left.value(self.variables.values) < right.value(self.variables.values)
        compare = operator.lt if is_less else operator.ge
        self.variables.assumptions.add(Assumption(compare, left, right))
        return is_less

    def _equals(self, other: Product) -> bool:
        """An equation defines one variable by the others, as a mask's length by past + new."""
        if self.product == other:
            return True
        if self.value != other.value(self.variables.values):
            self.variables.assumptions.add(Assumption(operator.ne, self.product, other))
            return False
        ours, theirs = self.product.as_sum(), other.as_sum()
        difference = Sum(0) if ours is None or theirs is None else ours.plus(theirs, -1)
        for number, times in reversed(difference.terms):
            definition = Sum.variable(number).plus(difference, -times)
            if abs(times) == 1 and all(each > 0 for _, each in definition.terms):
                raise SettledError({number: definition})
        return self.variables.fix(self.product, other)

    def _needs_value(self, *others: object) -> NoReturn:
        self.variables.fix(self.product)

    __add__ = __radd__ = _on_whole_numbers(_add)
    __sub__ = _on_whole_numbers(lambda self, other: self._add(other, -1))
    __rsub__ = _on_whole_numbers(lambda self, other: -self._add(other, -1))
    __mul__ = __rmul__ = _on_whole_numbers(_multiply)
    __floordiv__ = _on_whole_numbers(lambda self, other: self._divide(self.product, other))
    __rfloordiv__ = _on_whole_numbers(lambda self, other: self._divide(other, self.product))
    __mod__ = _on_whole_numbers(lambda self, other: self._divide(self.product, other) * 0)
    __rmod__ = _on_whole_numbers(lambda self, other: self._divide(other, self.product) * 0)
    __lt__ = _on_whole_numbers(lambda self, other: self._is_less(self.product, other))
    __gt__ = _on_whole_numbers(lambda self, other: self._is_less(other, self.product))
    __le__ = _on_whole_numbers(lambda self, other: not self._is_less(other, self.product))
    __ge__ = _on_whole_numbers(lambda self, other: not self._is_less(self.product, other))
    __eq__ = _on_whole_numbers(_equals)
    __index__ = __int__ = __float__ = __hash__ = _needs_value
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __divmod__ = __rdivmod__ = _needs_value

    def __neg__(self) -> "int | Length":
        return self._multiply(Product(-1))

    def __abs__(self) -> "int | Length":
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return not self._equals(Product(0))

    def __repr__(self) -> str:
        return str(self.value)
