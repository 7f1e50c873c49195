"""Evaluates the tensors of a fused group at a point, and runs the epilogue in the store."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.errors import HalfOverflowError
from twinfer.graph import ops
from twinfer.graph.types import BFLOAT16, Array, DType, Shape
from twinfer_accel.kernels import access, checks, elementwise
from twinfer_accel.kernels.addressing import ADDRESS_MAPS, after_view
from twinfer_accel.kernels.code import Address, Code, splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fixed_point import rescale
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.index import Coords, Index, Point, dot, flatten
from twinfer_accel.kernels.ranges import greatest_size
from twinfer_accel.kernels.scalars import FLOAT, HALF, c_type, in_registers, literal, swizzle
from twinfer_accel.kernels.shortcuts import shortcut
from twinfer_accel.kernels.target import Target

Inliner = Callable[["Fused", Any, KernelComponent, Point], str]
"""Writes the value of a component, whose op is the second argument, at a point."""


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
        self.narrow = BFLOAT16 if group.context.precision == "bfloat16" else HALF
        """The 16-bit type that a GPU's tensor cores multiply."""
        if self.narrow == BFLOAT16 and ptx.BRAIN_FLOATS in target.features:
            self.code.helper(ptx.USE_BRAIN_FLOATS)
        self.split_vectors = 0
        """How many vectors had to be handled lane by lane."""
        self.group, self._inliners = group, inliners
        self._makers = {tensor: c for c in group.components for tensor in c.destinations}
        self._pointers: dict[object, Address] = {}
        self._known: dict[int, str] = {}
        self._heads: dict[int, KernelComponent] = {}
        """The merged convolution from which a tensor follows."""
        for c in group.components[: group.components.index(anchor)]:
            heads = [self._heads[x] for x in c.sources if x in self._heads]
            if heads or isinstance(c.op, ops.Conv):
                self._heads[c.destinations[0]] = c if isinstance(c.op, ops.Conv) else heads[0]

    def scratch(self) -> "Fused":
        """The same group with blank code, for trying a schedule."""
        return Fused(self.group, self.anchor, self.target, self._inliners)

    def merged(self, tensor: int) -> "Fused | None":
        """If a merged convolution and its epilogue make `tensor`, this kernel with it as anchor.

        Both write to one `code`.
        """
        if tensor not in self._heads:
            return None
        inner = copy.copy(self)
        inner.anchor = self._heads[tensor]
        return inner

    def knowing(self, tensor: int, value: str) -> "Fused":
        """This kernel, for a point at which the schedule itself has computed `tensor`."""
        informed = copy.copy(self)
        informed._known = {tensor: value}
        return informed

    def shape(self, tensor: int) -> Shape:
        return self.group.context.infos[tensor].shape

    def dtype(self, tensor: int) -> DType:
        """The type in which a tensor's values are computed."""
        return in_registers(self.group.context.types[tensor].dtype)

    def constant(self, tensor: int) -> Array | None:
        return self.group.context.constants.get(tensor)

    def maker(self, tensor: int) -> KernelComponent | None:
        """The component that computes a tensor, if it does so within this kernel."""
        return self._makers.get(tensor)

    def math(self, tensor: int, point: Point) -> Math:
        return Math(self.code, self.dtype(tensor), point.width)

    def table(self, key: object, make: Callable[[], Array]) -> Address:
        """The address of constants that are packed once for each `key`."""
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
            return self.table(tensor, lambda: np.asarray(value)) + flatten(coords, value.shape)
        return self._argument(tensor, coords, written=False)

    def value(self, tensor: int, point: Point) -> str:
        """Name the elements of an input, an inlined tensor or a merged convolution's result."""
        if tensor in self._known:
            return self._known[tensor]
        if address := self.address(tensor, point.coords):
            return self.load(address, point)
        if inner := self.merged(tensor):
            return inner.result(tensor, point, inner.compute(inner.anchor, point))
        return self._rounded(tensor, point, self.compute(self._makers[tensor], point))

    def factor(self, slot: int, value: str, width: int) -> str:
        """A value of the anchor's left (0) or right (1) factor, in the type of the sum."""
        op, dtype = self.anchor.op, self.dtype(self.anchor.destinations[0])
        assert isinstance(op, ops.Filter | ops.MatMul)
        wide = self.code.convert(value, self.dtype(self.anchor.sources[slot]), dtype, width)
        if slot == 0 and op.zero_point:
            wide = f"{wide} - {literal(op.zero_point, dtype, width)}"
        return wide if wide.isidentifier() else self.code.let(dtype, width, wide)

    def compute(self, component: KernelComponent, point: Point) -> str:
        """Name the result of a component that has no schedule of its own."""
        op, source = component.op, component.sources[0]
        if isinstance(op, ops.ELEMENTWISE):
            return self._elementwise(component, point, {})
        if type(op) in ADDRESS_MAPS:
            shapes = self.shape(source), self.shape(component.destinations[0])
            return self.value(source, point.at(ADDRESS_MAPS[type(op)](op, point.coords, *shapes)))
        return self._inliners[type(op)](self, op, component, point)

    def load(self, address: Address, point: Point) -> str:
        code, dtype, width = self.code, in_registers(address.dtype), point.width
        if not point.varies(address.offset):
            return code.let(dtype, width, splat(access.load(code, address, 1), dtype, width))
        if code.is_contiguous(address, point):
            return code.let(dtype, width, access.load(code, address, width))
        lanes = (access.load(code, lane, 1) for lane in self._lanes(address, point))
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
        known = self._epilogue(point, value)
        for tensor in self.group.outputs:
            self.store(tensor, *known[tensor])

    def result(self, tensor: int, point: Point, value: str) -> str:
        """For a merged anchor: run its epilogue on its value, and name `tensor`, which ends it."""
        return self._rounded(tensor, *self._epilogue(point, value)[tensor])

    def _epilogue(self, point: Point, value: str) -> dict[int, tuple[Point, str]]:
        known = {self.anchor.destinations[0]: (point, value)}
        for component in self.group.components:
            source = next((tensor for tensor in component.sources if tensor in known), None)
            if source is None or isinstance(component.op, ops.Conv):
                continue
            (result,), (at, held) = component.destinations, known[source]
            if isinstance(component.op, ops.ELEMENTWISE):
                values = {x: self._rounded(x, *known[x]) for x in component.sources if x in known}
                known[result] = at, self._elementwise(component, at, values)
            else:
                known[result] = at.at(after_view(component.op, at.coords, self.shape(source))), held
        return known

    def store(self, tensor: int, point: Point, value: str) -> None:
        address = self._argument(tensor, point.coords, written=True)
        self.check_overflow(tensor, value, point.width)
        if point.width == 1 or self.code.is_contiguous(address, point):
            access.store(self.code, address, point.width, value)
            return
        for lane, place in enumerate(self._lanes(address, point)):
            access.store(self.code, place, 1, value + swizzle(lane, 1))

    def check_overflow(self, tensor: int, value: str, width: int) -> None:
        """Have the run fail if `value` is finite, but too large for how `tensor` is stored."""
        if checks.may_overflow(self.group.policy.graph, tensor):
            name, origin = self.group.context.model_name(tensor), self._makers[tensor].origin
            checks.check_half(self.code, HalfOverflowError.of(name).at(origin), value, width)

    def may_fail(self, component: KernelComponent) -> bool:
        return checks.may_fail(self.group.policy.graph, component)

    def _rounded(self, tensor: int, point: Point, value: str) -> str:
        """A fused operator still rounds to the type of its result."""
        is_half = self.group.context.types[tensor].dtype == HALF
        return access.round_to_half(self.code, value, point.width) if is_half else value

    def _lanes(self, address: Address, point: Point) -> list[Address]:
        self.split_vectors += 1
        flat = point.at([address.offset])
        return [replace(address, offset=flat.part(lane).coords[0]) for lane in range(point.width)]

    def _argument(self, tensor: int, coords: Coords, written: bool) -> Address:
        info = self.group.context.infos[tensor]
        if tensor not in self._pointers:
            self._pointers[tensor] = self.code.parameter(
                tensor, info.data_type, written, info.offset_first_element
            )
        strides = [stride // info.data_type.itemsize for stride in info.strides]
        return self._pointers[tensor] + dot(coords, strides)

    def _shortcut(self, component: KernelComponent, m: Math, x: str) -> str | None:
        op, number = component.op, self.constant(component.sources[-1])
        if not isinstance(op, ops.Elementwise) or number is None or number.size != 1:
            return None
        if number.dtype != FLOAT:
            return None
        return shortcut(m, op.function, x, number.item(), self.group.components)

    def _narrows_moderate_floats(self, cast: KernelComponent) -> bool:
        (x,), dtype = cast.sources, self.dtype(cast.destinations[0])
        return (
            self.target.is_cpu
            and self.dtype(x) == FLOAT
            and dtype.kind in "iu"
            and dtype.itemsize <= 2
            and greatest_size(self.group.context, self._makers, x) < 2**30
        )

    def _known_norm(self, norm: KernelComponent, point: Point, known: Mapping[int, str]) -> str:
        """A batch norm with its gains worked out beforehand, if they are constant float32."""
        op, (x, *statistics), m = norm.op, norm.sources, self.math(norm.sources[0], point)
        assert isinstance(op, ops.BatchNorm)
        gamma, beta, mean, variance = map(self.constant, statistics)
        if gamma is None or beta is None or mean is None or variance is None:
            return ""
        if gamma.dtype != FLOAT:
            return ""

        @np.errstate(all="ignore")
        def rows() -> Array:
            gains = gamma / np.sqrt(variance.astype(float) + op.epsilon)
            return np.stack([mean, gains.astype(FLOAT), beta])

        first = self.table(("norm", norm.id), rows) + point.coords[op.axis]
        centre, gain, shift = (self.load(first + row * len(gamma), point) for row in range(3))
        return m.let(f"({known.get(x) or self.value(x, point)} - {centre}) * {gain} + {shift}")

    def _elementwise(
        self, component: KernelComponent, point: Point, known: Mapping[int, str]
    ) -> str:
        op, sources, values = component.op, component.sources, dict(known)
        if op == ops.Elementwise(ops.Function.WHERE):
            # In a table, a mask's filling would keep a padded plan from sharing packed weights.
            filling = self.constant(sources[2])
            if filling is not None and filling.size == 1 and filling.item() == 0:
                m = self.math(sources[2], point)
                values[sources[2]] = m.let(m.number(filling.item()))
        if isinstance(op, ops.BatchNorm) and (normed := self._known_norm(component, point, known)):
            return normed
        for position, tensor in enumerate(sources):
            if tensor not in values:
                shape = self.shape(tensor)
                first = len(point.coords) - len(shape)
                if isinstance(op, ops.BatchNorm) and position > 0:
                    first = op.axis
                coords = (c if n > 1 else Index() for c, n in zip(point.coords[first:], shape))
                values[tensor] = self.value(tensor, point.at(coords))
        m, operands = self.math(sources[-1], point), [values[tensor] for tensor in sources]
        if self.may_fail(component):
            checks.check_divisor(m, component, operands[1])
        if cheaper := self._shortcut(component, m, operands[0]):
            expression = cheaper
        elif isinstance(op, ops.Elementwise):
            expression = elementwise.FUNCTIONS[op.function](m, *operands, *op.parameters)
        elif isinstance(op, ops.BatchNorm):
            expression = elementwise.batch_norm(m, operands, op.epsilon)
        elif isinstance(op, ops.Rescale):
            expression = rescale(m, operands, op.rounding, *map(self.constant, sources[1:]))
        elif self._narrows_moderate_floats(component):
            expression = elementwise.narrowed(m, operands[0], self.dtype(component.destinations[0]))
        else:
            expression = elementwise.cast(m, operands[0], self.dtype(component.destinations[0]))
        if expression.isidentifier():
            return expression
        return self.math(component.destinations[0], point).let(expression)
