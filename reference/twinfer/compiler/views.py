"""Which concats and splits need no kernel, because their parts can be windows."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.graph.network import Node
from twinfer.graph.ops import Concat, Split
from twinfer.graph.types import Shape
from twinfer.tensors.info import Padding


@dataclass(frozen=True)
class View:
    parent: str
    origin: Shape


def windows_of(
    node: Node,
    optimized: OptimizedNetwork,
    paddings: Mapping[str, Padding],
    imported: Collection[str],
) -> dict[str, View]:
    """A view for each part of a concat or split, or for none.

    A tensor in `imported` is swapped for other memory, so it is neither window nor parent.
    """
    network, op = optimized.network, node.op
    if isinstance(op, Concat):
        whole, parts = node.output, node.inputs
    elif isinstance(op, Split):
        whole, parts = node.inputs[0], node.outputs
    else:
        return {}
    owner, parent = optimized.owners.get(whole), network.types[whole]
    if owner is None or not owner.tensor_handle_factory.supports_sub_tensors() or whole in imported:
        return {}
    for name in parts:
        part, padding = network.types[name], paddings.get(name, Padding())
        cut_sides = {1: (padding.left, padding.right), 2: (padding.top, padding.bottom)}
        if (
            name in imported
            or optimized.owners.get(name) is not owner
            or (part.dtype, part.quantization) != (parent.dtype, parent.quantization)
            or any(cut_sides.get(parent.rank - op.axis, ()))
            or (isinstance(op, Concat) and not _may_be_written_in_place(name, optimized))
        ):
            return {}
    starts = itertools.accumulate((network.types[name].shape[op.axis] for name in parts), initial=0)
    return {
        name: View(whole, tuple(start if axis == op.axis else 0 for axis in range(parent.rank)))
        for name, start in zip(parts, starts)
    }


def _may_be_written_in_place(part: str, optimized: OptimizedNetwork) -> bool:
    network = optimized.network
    producer = network.producers.get(part)
    return (
        producer is not None
        and not isinstance(producer.op, Split)
        and len(network.readers[part]) == 1
        and part not in network.output_tensors
    )
