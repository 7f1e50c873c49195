"""Settles the shape of each input from what the model declares and what the caller gives."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

from twinfer.errors import ArgumentError
from twinfer.graph.lengths import is_length
from twinfer.graph.network import Signature
from twinfer.graph.types import Shape

Shapes: TypeAlias = Mapping[str, Sequence[int]]
ShapeSource: TypeAlias = Shapes | Callable[[Mapping[str, "DeclaredShape"], Signature], Shapes]
"""The shapes, or a function that chooses them once it is told what the model declares."""

_TRIAL_EXTENT = 32


class OpenDimensionError(ArgumentError):
    """An input has a dimension without a value."""

    trial_shapes: Shapes = MappingProxyType({})
    """Arbitrary shapes that the inputs in question accept."""


@dataclass(frozen=True)
class Open:
    """A dimension that the model leaves to the caller."""

    label: str = "?"
    default: int | None = None

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class DeclaredShape:
    dimensions: tuple[int | Open, ...] | None
    """None if even the rank is open."""

    @property
    def is_open(self) -> bool:
        return self.dimensions is None or any(isinstance(d, Open) for d in self.dimensions)

    @property
    def default(self) -> Shape | None:
        if self.dimensions is None:
            return None
        extents = [d.default if isinstance(d, Open) else d for d in self.dimensions]
        known = tuple(extent for extent in extents if extent is not None)
        return known if len(known) == len(extents) else None

    @property
    def template(self) -> str:
        """The shape as a caller would write it, with N for each open dimension."""
        if self.dimensions is None:
            return "N,..."
        return ",".join("N" if isinstance(d, Open) else str(d) for d in self.dimensions)

    def __str__(self) -> str:
        return "[...]" if self.dimensions is None else f"[{', '.join(map(str, self.dimensions))}]"


def resolve_shapes(
    declared: Mapping[str, DeclaredShape], given: ShapeSource, signature: Signature | None = None
) -> dict[str, Shape]:
    """The shape of every input, in the order of `declared`. An optional one must be `given`."""
    signature = signature or Signature()
    given = given(declared, signature) if callable(given) else given
    if not isinstance(given, Mapping):
        raise ArgumentError(f"shapes must map input names to shapes, not be {given!r}")
    given = signature.unaliased(given)
    for name in given:
        if name not in declared:
            inputs = ", ".join(map(repr, declared)) or "none"
            raise ArgumentError(
                f"a shape is given for {name!r}, which is not an input; the inputs are {inputs}"
            )
    shapes = {
        name: _checked(name, shape, given[name]) if name in given else shape.default
        for name, shape in declared.items()
        if name in given or name not in signature.optional_inputs
    }
    unsettled = {name: declared[name] for name, shape in shapes.items() if shape is None}
    if unsettled:
        causes = " and ".join(f"input {name!r} is {shape}" for name, shape in unsettled.items())
        options = " ".join(f"--shape {name}={s.template}" for name, s in unsettled.items())
        entries = ", ".join(f"{name!r}: ({s.template})" for name, s in unsettled.items())
        error = OpenDimensionError(
            f"{causes}: give each open dimension a value, with {options} or shapes={{{entries}}}"
        )
        error.trial_shapes = {
            name: [_TRIAL_EXTENT if isinstance(d, Open) else d for d in shape.dimensions or ()]
            for name, shape in unsettled.items()
        }
        raise error
    return {name: shape for name, shape in shapes.items() if shape is not None}


def _checked(name: str, declared: DeclaredShape, given: Sequence[int]) -> Shape:
    try:
        shape = tuple(x if is_length(x) else operator.index(x) for x in given)
    except TypeError:
        raise ArgumentError(
            f"the shape of input {name!r} must be a sequence of whole numbers, not {given!r}"
        ) from None
    if fault := _fault(declared, shape):
        raise ArgumentError(
            f"input {name!r} is {declared} and cannot take the shape {list(shape)}: {fault}; "
            f"give {name}={declared.template}"
        )
    return shape


def _fault(declared: DeclaredShape, shape: Shape) -> str | None:
    if any(extent < 0 for extent in shape):
        return "an extent is negative"
    if declared.dimensions is None:
        return None
    if len(shape) != len(declared.dimensions):
        return f"its rank is {len(declared.dimensions)}"
    for axis, (dimension, extent) in enumerate(zip(declared.dimensions, shape)):
        if not isinstance(dimension, Open) and dimension != extent:
            return f"axis {axis} is fixed at {dimension}"
    return None
