"""Finds the work that a `Where` makes needless, such as that on the spare rows of a capacity."""

from collections.abc import Sequence

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer_accel.kernels.addressing import ADDRESS_MAPS
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, Variable

WHERE = ops.Elementwise(Function.WHERE)


def broadcast_to(kernel: Fused, tensor: int, coords: Coords) -> Coords:
    """The element of an operand that broadcasts to `coords`."""
    shape = kernel.shape(tensor)
    own = coords[len(coords) - len(shape) :]
    return tuple(coord if extent > 1 else Index() for coord, extent in zip(own, shape))


def wanted_rows(kernel: Fused, rows: Sequence[Coords]) -> list[str]:
    """The condition without which the epilogue discards all these rows of the anchor's result."""
    (result,) = kernel.anchor.destinations
    readers = [c for c in kernel.group.components if result in c.sources]
    if result in kernel.group.outputs or len(readers) != 1 or readers[0].op != WHERE:
        return []
    mask, _, otherwise = readers[0].sources
    if result in (mask, otherwise) or kernel.shape(mask)[-1:] not in ((), (1,)):
        return []
    return [any_row(kernel, mask, rows)]


def last_mask(kernel: Fused) -> tuple[int, float] | None:
    """A mask of rows and its filling, if the kernel stores only what that selects.

    A row that it discards then needs none of the epilogue.
    """
    components, (result,) = kernel.group.components, kernel.anchor.destinations
    epilogue = components[components.index(kernel.anchor) + 1 :]
    last = kernel.maker(kernel.group.outputs[0])
    if len(kernel.group.outputs) > 1 or last is None or last.op != WHERE or not epilogue[1:]:
        return None
    if not all(isinstance(c.op, ops.Elementwise) and not kernel.may_fail(c) for c in epilogue):
        return None
    mask, _, otherwise = last.sources
    filling = kernel.constant(otherwise)
    is_of_rows = kernel.maker(mask) is None and kernel.shape(mask)[-1:] in ((), (1,))
    is_plain = kernel.shape(last.destinations[0]) == kernel.shape(result)
    if filling is None or filling.size != 1 or not (is_of_rows and is_plain):
        return None
    return mask, filling.item()


def fill(kernel: Fused, point: Point, filling: float) -> None:
    """Store the filling that `last_mask` found."""
    (stored,), m = kernel.group.outputs, kernel.math(kernel.group.outputs[0], point)
    kernel.store(stored, point, m.let(m.number(filling)))


def any_row(kernel: Fused, mask: int, rows: Sequence[Coords]) -> str:
    """The condition that a mask of rows holds for one of these."""
    places = dict.fromkeys(broadcast_to(kernel, mask, (*row, Index())) for row in rows)
    return " | ".join(kernel.value(mask, Point(place)) for place in places)


def filling_mask(
    kernel: Fused, tensor: int, coords: Coords, fill: float, ignored: Sequence[Variable]
) -> tuple[int, Coords] | None:
    """The element of a mask without which `tensor` holds `fill` at `coords`, if there is one.

    It must be the same element whatever the `ignored` variables are.
    """
    while (maker := kernel.maker(tensor)) and type(maker.op) in ADDRESS_MAPS:
        shapes = kernel.shape(maker.sources[0]), kernel.shape(tensor)
        tensor, coords = maker.sources[0], ADDRESS_MAPS[type(maker.op)](maker.op, coords, *shapes)
    if maker is None or maker.op != WHERE:
        return None
    mask, _, otherwise = maker.sources
    filling, place = kernel.constant(otherwise), broadcast_to(kernel, mask, coords)
    if filling is None or (filling != fill).any():
        return None
    return None if any(at.uses(x) for at in place for x in ignored) else (mask, place)
