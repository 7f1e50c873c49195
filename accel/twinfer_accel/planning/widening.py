"""Finds the casts that should widen bytes where they are read, not where they are made.

Quantised sums and means start by widening their operands. In an epilogue, that would store four
bytes for each one, often beside the narrow tensor itself.
"""

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops


def late_casts(graph: KernelComponentGraph) -> set[int]:
    """The ids of those that lead to a reduction, or to a meeting with a tensor made later."""
    context, order = graph.context, list(graph.depth_first())
    made = {tensor: place for place, c in enumerate(order) for tensor in c.destinations}

    def variables(component: KernelComponent) -> list[int]:
        return [x for x in component.sources if x not in context.constants]

    def size(tensor: int) -> int:
        return context.types[tensor].dtype.itemsize

    def is_link(component: KernelComponent) -> bool:
        """Whether it maps one tensor to a wide one."""
        is_map = isinstance(component.op, ops.ELEMENTWISE) and len(variables(component)) == 1
        return is_map and size(component.destinations[0]) > 1

    def start(tensor: int) -> int:
        """When the tensor is made from which this one follows by links."""
        while (maker := graph.producers.get(tensor)) and is_link(maker):
            (tensor,) = variables(maker)
        return made.get(tensor, -1)

    def is_late(cast: KernelComponent) -> bool:
        reader, tensor = cast, cast.sources[0]
        while is_link(reader):
            (tensor,) = reader.destinations
            if len(graph.readers[tensor]) != 1:
                return False
            (reader,) = graph.readers[tensor]
        if isinstance(reader.op, ops.ELEMENTWISE):
            return max(map(start, variables(reader)), default=-1) > start(tensor)
        return isinstance(reader.op, ops.Reduce)

    casts = (c for c in order if isinstance(c.op, ops.Cast) and size(c.sources[0]) == 1)
    return {cast.id for cast in casts if is_late(cast)}
