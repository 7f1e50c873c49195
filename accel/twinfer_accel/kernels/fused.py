"""Evaluates the tensors of a fused group at a point, and runs the epilogue in the store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinfer.fusion.components import KernelComponent
from twinfer.fusion.stream import KernelComponentGroup
from twinfer.graph import ops
from twinfer.graph.types import Array, DType, Shape
from twinfer_accel.kernels import elementwise
from twinfer_accel.kernels.addressing import ADDRESS_MAPS, after_view
from twinfer_accel.kernels.code import Code, splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.index import Coords, Index, Point, dot, flatten
from twinfer_accel.kernels.scalars import c_type, swizzle
from twinfer_accel.kernels.target import Target

Inliner = Callable[["Fused", Any, KernelComponent, Point], str]
"""Writes the value of a component, whose op is the second argument, at a point."""


@dataclass(frozen=True)
class Address:
    pointer: str
    offset: Index


class Fused:
    """One kernel in the making. A schedule computes the anchor and hands it to `finish`."""

    def __init__(
        self,
        group: KernelComponentGroup,
        anchor: KernelComponent,
        target: Target,
        inliners: Mapping[type[ops.Op], Inliner],
    ) -> None:
        self.anchor, self.target = anchor, target
        self.code = Code(target)
        self.split_vectors = 0
        """How many vectors had to be handled lane by lane."""
        self._group, self._inliners = group, inliners
        self._makers = {tensor: c for c in group.components for tensor in c.destinations}
        self._pointers: dict[object, str] = {}

    def scratch(self) -> "Fused":
        """The same group with blank code, for trying a schedule."""
        return Fused(self._group, self.anchor, self.target, self._inliners)

    def shape(self, tensor: int) -> Shape:
        return self._group.context.infos[tensor].shape

    def dtype(self, tensor: int) -> DType:
        return self._group.context.infos[tensor].data_type

    def constant(self, tensor: int) -> Array | None:
        return self._group.context.constants.get(tensor)

    def math(self, tensor: int, point: Point) -> Math:
        return Math(self.code, self.dtype(tensor), point.width)

    def table(self, key: object, make: Callable[[], Array]) -> str:
        """A pointer to constants that are packed once for each `key`."""
        if key not in self._pointers:
            self._pointers[key] = self.code.constant(make())
        return self._pointers[key]

    def address(self, tensor: int, coords: Coords) -> Address | None:
        """Where an element lies, if the tensor is stored or is a view of one that is."""
        while maker := self._makers.get(tensor):
            if type(maker.op) not in ADDRESS_MAPS:
                return None
            shapes = self.shape(maker.sources[0]), self.shape(tensor)
            tensor, coords = (
                maker.sources[0],
                ADDRESS_MAPS[type(maker.op)](maker.op, coords, *shapes),
            )
        if (value := self.constant(tensor)) is not None:
            return Address(
                self.table(tensor, lambda: np.asarray(value)), flatten(coords, value.shape)
            )
        return self._argument(tensor, coords, written=False)

    def value(self, tensor: int, point: Point) -> str:
        """Name the elements of an input or an inlined tensor."""
        if address := self.address(tensor, point.coords):
            return self.load(address, self.dtype(tensor), point)
        return self.compute(self._makers[tensor], point)

    def compute(self, component: KernelComponent, point: Point) -> str:
        """Name the result of a component that has no schedule of its own."""
        op, source = component.op, component.sources[0]
        if isinstance(op, ops.ELEMENTWISE):
            return self._elementwise(component, point, {})
        if type(op) in ADDRESS_MAPS:
            shapes = self.shape(source), self.shape(component.destinations[0])
            return self.value(source, point.at(ADDRESS_MAPS[type(op)](op, point.coords, *shapes)))
        return self._inliners[type(op)](self, op, component, point)

    def load(self, address: Address, dtype: DType, point: Point) -> str:
        code, pointer, offset, width = self.code, address.pointer, address.offset, point.width
        if not point.varies(offset):
            return code.let(dtype, width, splat(code.load(pointer, offset, dtype, 1), dtype, width))
        if offset.step(point.lane) == 1:
            return code.let(dtype, width, code.load(pointer, offset, dtype, width))
        lanes = (code.load(pointer, at, dtype, 1) for at in self._lane_offsets(offset, point))
        return code.let(dtype, width, splat(", ".join(lanes), dtype, width))

    def lane_by_lane(self, dtype: DType, point: Point, scalar: Callable[[Point], str]) -> str:
        """A vector whose lanes `scalar` computes one at a time."""
        self.split_vectors += 1
        code, lanes = self.code, self.code.name("lanes")
        code.line(f"{c_type(dtype)} {lanes}[{point.width}];")
        with code.loop("lane", point.width, unroll=1) as lane:
            code.line(f"{lanes}[{lane}] = {scalar(point.part(str(lane)))};")
        listed = ", ".join(f"{lanes}[{lane}]" for lane in range(point.width))
        return code.let(dtype, point.width, splat(listed, dtype, point.width))

    def finish(self, point: Point, value: str) -> None:
        """Run the epilogue on the anchor's value, and store. All loads come before any store."""
        known = {self.anchor.destinations[0]: (point, value)}
        for component in self._group.components:
            source = next((tensor for tensor in component.sources if tensor in known), None)
            if source is None:
                continue
            (result,), (at, held) = component.destinations, known[source]
            if isinstance(component.op, ops.ELEMENTWISE):
                values = {tensor: value for tensor, (_, value) in known.items()}
                known[result] = at, self._elementwise(component, at, values)
            else:
                known[result] = at.at(after_view(component.op, at.coords, self.shape(source))), held
        for tensor in self._group.outputs:
            self.store(tensor, *known[tensor])

    def store(self, tensor: int, point: Point, value: str) -> None:
        address, dtype = self._argument(tensor, point.coords, written=True), self.dtype(tensor)
        if point.width == 1 or address.offset.step(point.lane) == 1:
            self.code.store(address.pointer, address.offset, dtype, point.width, value)
            return
        for lane, offset in enumerate(self._lane_offsets(address.offset, point)):
            self.code.store(address.pointer, offset, dtype, 1, value + swizzle(lane, 1))

    def _lane_offsets(self, offset: Index, point: Point) -> list[Index]:
        self.split_vectors += 1
        flat = replace(point, coords=(offset,))
        return [flat.part(lane).coords[0] for lane in range(point.width)]

    def _argument(self, tensor: int, coords: Coords, written: bool) -> Address:
        info = self._group.context.infos[tensor]
        if tensor not in self._pointers:
            self._pointers[tensor] = self.code.parameter(tensor, info.data_type, written)
        strides = [stride // info.data_type.itemsize for stride in info.strides]
        return Address(self._pointers[tensor], dot(coords, strides))

    def _elementwise(
        self, component: KernelComponent, point: Point, known: Mapping[int, str]
    ) -> str:
        op, sources, values = component.op, component.sources, dict(known)
        for position, tensor in enumerate(sources):
            if tensor not in values:
                shape = self.shape(tensor)
                first = len(point.coords) - len(shape)
                if isinstance(op, ops.BatchNorm) and position > 0:
                    first = op.axis
                coords = (c if n > 1 else Index() for c, n in zip(point.coords[first:], shape))
                values[tensor] = self.value(tensor, point.at(coords))
        m, operands = self.math(sources[0], point), [values[tensor] for tensor in sources]
        if isinstance(op, ops.Elementwise):
            expression = elementwise.FUNCTIONS[op.function](m, *operands, *op.parameters)
        elif isinstance(op, ops.BatchNorm):
            expression = elementwise.batch_norm(m, operands, op.epsilon)
        else:
            expression = elementwise.cast(m, operands[0], self.dtype(component.destinations[0]))
        if expression.isidentifier():
            return expression
        return self.math(component.destinations[0], point).let(expression)
