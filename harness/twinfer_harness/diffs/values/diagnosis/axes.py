"""What the axes of a tensor mean, as far as the nodes around it tell."""

from collections import deque
from dataclasses import dataclass

from twinfer.graph import ops
from twinfer.graph.network import Network

_KEEP_AXES = (
    ops.BatchNorm,
    ops.Cast,
    ops.Concat,
    ops.Elementwise,
    ops.Normalize,
    ops.Pad,
    ops.Reduce,
    ops.Rescale,
    ops.Resize,
    ops.Slice,
    ops.Softmax,
    ops.Split,
)


@dataclass(frozen=True)
class Axis:
    position: int
    unit: str = ""
    """What one index stands for, such as "channel", if that is known."""
    is_spatial: bool = False

    def __str__(self) -> str:
        return f"{self.unit}s" if self.unit else f"axis {self.position}"

    def counted(self, count: int) -> str:
        """As in "the last column" and "the last 3 positions of axis 1"."""
        unit = self.unit or "position"
        amount = unit if count == 1 else f"{count:,} {unit}s"
        return amount if self.unit else f"{amount} of {self}"

    def between(self, first: int, last: int) -> str:
        if first != last:
            return f"{self} {first} to {last}" if self.unit else f"{first} to {last} of {self}"
        return f"{self.unit} {first}" if self.unit else f"{first} of {self}"


def axes_of(network: Network, tensor: str) -> tuple[Axis, ...]:
    """Named after the nearest convolution, pooling or matrix product with the same axes."""
    rank = network.types[tensor].rank
    seen, pending = {tensor}, deque([tensor])
    while pending:
        name = pending.popleft()
        for node in filter(None, (network.producers.get(name), *network.readers[name])):
            op, is_result = node.op, name in node.outputs
            if isinstance(op, ops.Filter | ops.Pool):
                if is_result or name == node.inputs[0]:
                    return _of_image(op, rank)
            elif isinstance(op, ops.MatMul) and is_result:
                batch = map(Axis, range(rank - 2))
                return (*batch, Axis(rank - 2, "row"), Axis(rank - 1, "column"))
            elif isinstance(op, _KEEP_AXES):
                for other in (*node.inputs, *node.outputs):
                    is_alike = network.types[other].rank == rank and other not in network.constants
                    if is_alike and other not in seen:
                        seen.add(other)
                        pending.append(other)
    return tuple(map(Axis, range(rank)))


def _of_image(op: ops.Filter | ops.Pool, rank: int) -> tuple[Axis, ...]:
    spatial = op.layout.spatial_axes(rank)
    units = ("row", "column") if len(spatial) == 2 else ("",) * len(spatial)
    extents = tuple(Axis(position, unit, is_spatial=True) for position, unit in zip(spatial, units))
    return op.layout.pack(Axis(0), Axis(op.layout.channel_axis(rank), "channel"), extents)
