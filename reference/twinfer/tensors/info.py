"""How a tensor lies in memory."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from twinfer.errors import ArgumentError, StateError
from twinfer.graph.types import BFLOAT16, Array, DataLayout, DType, Quantization, Shape, TensorType


class Padding(NamedTuple):
    """Elements around the last two stored axes."""

    top: int = 0
    right: int = 0
    bottom: int = 0
    left: int = 0


@dataclass(frozen=True)
class Region:
    """A box of elements."""

    origin: Shape
    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", whole_numbers(self.origin, "origin"))
        object.__setattr__(self, "shape", whole_numbers(self.shape, "shape"))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(self.origin, self.shape))

    def of(self, array: Array) -> Array:
        """The view of these elements of `array`."""
        return array[self.slices] if self.shape else array

    def require_inside(self, shape: Shape) -> None:
        if not len(self.origin) == len(self.shape) == len(shape):
            raise ArgumentError(f"{self} differs in rank from shape {list(shape)}")
        if any(cut.stop > extent for cut, extent in zip(self.slices, shape)):
            raise ArgumentError(f"{self} leaves shape {list(shape)}")

    def __str__(self) -> str:
        return f"region {list(self.shape)} at {list(self.origin)}"


def whole_numbers(values: Iterable[int], what: str) -> Shape:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentError(f"{what} must be a sequence of integers, not {values!r}") from None
    if min(numbers, default=0) < 0:
        raise ArgumentError(f"{what} {list(numbers)} has a negative entry")
    return numbers


def _data_type(spelling: DTypeLike) -> DType:
    try:
        dtype = np.dtype(spelling)
    except (TypeError, ValueError):
        raise ArgumentError(f"{spelling!r} is not a data type") from None
    if (dtype.kind not in "fiub" and dtype != BFLOAT16) or not dtype.isnative:
        raise ArgumentError(f"a tensor holds native floats, integers or booleans, not {dtype}")
    return dtype


def _data_layout(spelling: DataLayout | str) -> DataLayout:
    try:
        return DataLayout(spelling.upper() if isinstance(spelling, str) else spelling)
    except ValueError:
        raise ArgumentError(f"the layout is NCHW or NHWC, not {spelling!r}") from None


def _padding(sides: Iterable[int]) -> Padding:
    numbers = whole_numbers(sides, "padding")
    if len(numbers) != 4:
        raise ArgumentError(f"padding is (top, right, bottom, left), not {list(numbers)}")
    return Padding(*numbers)


_LOCKABLE: dict[str, Any] = {
    "shape": lambda shape: whole_numbers(shape, "shape"),
    "data_type": _data_type,
    "data_layout": _data_layout,
    "quantization": lambda quantization: quantization,
    "padding": _padding,
}


class TensorInfo:
    """Shape, type and padding, from which the byte strides follow.

    While a tensor has storage its info is locked, and only `valid_region` can change.
    A tensor of rank 0 or 1 counts as one row.
    """

    shape: Shape
    data_type: DType
    data_layout: DataLayout
    quantization: Quantization | None
    padding: Padding

    def __init__(
        self,
        shape: Iterable[int] = (),
        data_type: DTypeLike = "float32",
        data_layout: DataLayout | str = DataLayout.NHWC,
        quantization: Quantization | None = None,
        *,
        padding: Iterable[int] = Padding(),
        valid_region: Region | tuple[Shape, Shape] | None = None,
    ) -> None:
        self._locked = False
        for name, value in zip(_LOCKABLE, (shape, data_type, data_layout, quantization, padding)):
            setattr(self, name, value)
        if valid_region is not None:
            self.valid_region = valid_region

    @classmethod
    def of(cls, tensor: TensorType, padding: Iterable[int] = Padding()) -> "TensorInfo":
        return cls(tensor.shape, tensor.dtype, quantization=tensor.quantization, padding=padding)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LOCKABLE:
            self._require_resizable(name)
            value = _LOCKABLE[name](value)
        super().__setattr__(name, value)
        if name == "shape":
            self._valid_region = Region((0,) * len(value), value)

    @property
    def is_resizable(self) -> bool:
        return not self._locked

    @property
    def valid_region(self) -> Region:
        return self._valid_region

    @valid_region.setter
    def valid_region(self, region: Region | tuple[Shape, Shape]) -> None:
        if not isinstance(region, Region):
            if not isinstance(region, tuple | list) or len(region) != 2:
                raise ArgumentError(f"a region is (origin, shape), not {region!r}")
            region = Region(*region)
        region.require_inside(self.shape)
        self._valid_region = region

    def extend_padding(self, padding: Iterable[int]) -> bool:
        """Keep the larger value on each side. Returns whether any side grew."""
        before = self.padding
        self.padding = Padding(*map(max, before, _padding(padding)))
        return self.padding != before

    @property
    def padded_shape(self) -> Shape:
        """The shape with its padding, of rank 2 at least."""
        top, right, bottom, left = self.padding
        *outer, height, width = (1,) * (2 - len(self.shape)) + self.shape
        return (*outer, top + height + bottom, left + width + right)

    @property
    def strides(self) -> Shape:
        padded = self.padded_shape
        axes = range(len(padded) - len(self.shape), len(padded))
        return tuple(math.prod(padded[axis + 1 :]) * self.data_type.itemsize for axis in axes)

    @property
    def total_size(self) -> int:
        return math.prod(self.padded_shape) * self.data_type.itemsize

    @property
    def offset_first_element(self) -> int:
        elements = self.padding.top * self.padded_shape[-1] + self.padding.left
        return elements * self.data_type.itemsize

    @property
    def tensor_type(self) -> TensorType:
        return TensorType(self.shape, self.data_type, self.quantization)

    def elements(self, data: Array) -> Array:
        """The strided view of this tensor's elements in `data`, the bytes of its storage."""
        offset = self.offset_first_element if all(self.shape) else 0
        return np.ndarray(self.shape, self.data_type, data.data, offset, self.strides)

    def copy(self) -> "TensorInfo":
        """An unlocked copy."""
        clone = TensorInfo()
        clone.assign(self)
        return clone

    def __copy__(self) -> "TensorInfo":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "TensorInfo":
        return self.copy()

    def assign(self, other: "TensorInfo") -> None:
        """Take all values of `other`."""
        region = other.valid_region
        for name in _LOCKABLE:
            setattr(self, name, getattr(other, name))
        self.valid_region = region

    def _require_resizable(self, name: str) -> None:
        if not self.is_resizable:
            raise StateError(f"cannot change the {name} of a tensor that has storage or a parent")

    def __eq__(self, other: object) -> bool:
        names = (*_LOCKABLE, "valid_region")
        return isinstance(other, TensorInfo) and all(
            getattr(self, name) == getattr(other, name) for name in names
        )

    def __repr__(self) -> str:
        padding = f", padding={tuple(self.padding)}" if any(self.padding) else ""
        return f"TensorInfo({self.shape}, {self.data_type.name!r}{padding})"


class WindowInfo(TensorInfo):
    """The info of a sub-tensor: its own shape over its parent's strides. It has no padding."""

    def __init__(self, parent: TensorInfo, region: Region) -> None:
        region.require_inside(parent.shape)
        super().__init__(region.shape, parent.data_type, parent.data_layout, parent.quantization)
        self._parent = parent
        self._region = region
        self._locked = True

    def require_fit(self) -> None:
        """Raise if the parent no longer holds this. One without storage may be reshaped."""
        parent = self._parent
        if isinstance(parent, WindowInfo):
            parent.require_fit()
        self._region.require_inside(parent.shape)
        if parent.data_type != self.data_type:
            raise ArgumentError(f"the parent of a {self.data_type} window is {parent.data_type}")

    @property
    def strides(self) -> Shape:
        return self._parent.strides

    @property
    def total_size(self) -> int:
        return self._parent.total_size

    @property
    def offset_first_element(self) -> int:
        offsets = map(operator.mul, self._region.origin, self.strides)
        return self._parent.offset_first_element + sum(offsets)
