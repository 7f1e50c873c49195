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
    places = dict.fromkeys(broadcast_to(kernel, mask, (*row, Index())) for row in rows)
    return [" | ".join(kernel.value(mask, Point(place)) for place in places)]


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
