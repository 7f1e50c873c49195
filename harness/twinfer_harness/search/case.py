"""A network with its inputs, and the edits that leave fewer nodes or plainer values."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array, Quantization, Shape, TensorType
from twinfer.numpy_backend.operators import evaluate_network

Refit = Callable[[Node, Sequence[TensorType]], ops.Op]
"""Gives a node's operator for the types that its operands now have."""

_STEPS = 16
"""Plain values are multiples of one over this."""


@dataclass(frozen=True, eq=False)
class Case:
    """Every edit keeps the names of the nodes and tensors that remain."""

    network: Network
    inputs: Mapping[str, Array]

    @property
    def leaves(self) -> dict[str, Array]:
        """The inputs and the constants."""
        return {**self.inputs, **self.network.constants}

    @cached_property
    def values(self) -> dict[str, Array]:
        return evaluate_network(self.network, dict(self.inputs))

    @property
    def elements(self) -> int:
        return sum(tensor.size for tensor in self.network.types.values())

    @property
    def largest(self) -> int:
        return max(tensor.size for tensor in self.network.types.values())

    @cached_property
    def fingerprint(self) -> bytes:
        network = self.network
        digest = hashlib.sha256(ascii((network.nodes, network.types, network.outputs)).encode())
        for array in self.leaves.values():
            digest.update(array.tobytes())
        return digest.digest()

    def __str__(self) -> str:
        nodes = len(self.network.nodes)
        return f"{nodes} {'node' if nodes == 1 else 'nodes'}, largest tensor {self.largest:,}"

    def rebuilt(
        self,
        nodes: Sequence[Node] | None = None,
        leaves: Mapping[str, Array] | None = None,
        outputs: Mapping[str, str] | None = None,
        refit: Refit = lambda node, operands: node.op,
    ) -> "Case":
        """With these parts in place of its own. Raises `GraphError` if they do not fit.

        A tensor that is read but no longer computed becomes an input.
        """
        network, builder, inputs = self.network, NetworkBuilder(), {}
        leaves = self.leaves if leaves is None else leaves

        def declared(name: str) -> str:
            if name not in builder.types:
                array = leaves[name]
                quantization = _fitted(network.types[name].quantization, array.shape)
                if name in network.constants:
                    builder.constant(array, name, quantization)
                else:
                    builder.input(name, array.shape, array.dtype, quantization)
                    inputs[name] = np.array(array, order="C")
            return name

        for node in network.nodes if nodes is None else nodes:
            op = refit(node, [builder.types[declared(name)] for name in node.inputs])
            origin = next(iter(node.origin), None)
            for name in builder.add_many(op, *node.inputs, names=node.outputs, node=origin):
                quantization = network.types[name].quantization
                builder.set_quantization(name, _fitted(quantization, builder.types[name].shape))
        for name, tensor in (network.outputs if outputs is None else outputs).items():
            builder.output(declared(tensor), name)
        return Case(builder.build(), inputs)

    def cut_to(self, nodes: Collection[Node]) -> "Case":
        """Only `nodes`, fed with the reference's values. What they do not read is an output."""
        network, kept = self.network, set(nodes)
        outputs = {
            name: tensor
            for name, tensor in network.outputs.items()
            if tensor not in network.producers or network.producers[tensor] in kept
        }
        ordered = [node for node in network.nodes if node in kept]
        for tensor in (tensor for node in ordered for tensor in node.outputs):
            readers = network.readers[tensor]
            if tensor not in outputs.values() and not (readers and kept.issuperset(readers)):
                name = tensor
                while name in outputs:
                    name += "'"
                outputs[name] = tensor
        return self.rebuilt(ordered, self.values, outputs)

    def trimmings(self) -> Iterator["Case"]:
        """Each lacks one output or one bias."""
        network = self.network
        droppable = network.outputs if len(network.outputs) > 1 else {}
        for name, tensor in droppable.items():
            others = {other: x for other, x in network.outputs.items() if other != name}
            results = network.producers[tensor].outputs if tensor in network.producers else ()
            if not results or any(network.readers[x] or x in others.values() for x in results):
                yield self.rebuilt(outputs=others)
        for node in network.nodes:
            if isinstance(node.op, ops.Filter) and len(node.inputs) == 3:
                unbiased = replace(node, inputs=node.inputs[:2])
                yield self.rebuilt([unbiased if n is node else n for n in network.nodes])

    def without_quantization(self) -> "Case":
        types = {name: replace(t, quantization=None) for name, t in self.network.types.items()}
        return Case(replace(self.network, types=types), self.inputs).rebuilt()

    def with_plain_values(self) -> "Case":
        return self.rebuilt(leaves={name: plain_values(x) for name, x in self.leaves.items()})


def plain_values(array: Array) -> Array:
    """Rounded to numbers that are short to write and exact to add."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(all="ignore"):
        return np.asarray(np.round(array.astype(np.float64) * _STEPS) / _STEPS + 0, array.dtype)


def _fitted(quantization: Quantization | None, shape: Shape) -> Quantization | None:
    if quantization is None or quantization.axis is None:
        return quantization
    count = shape[quantization.axis]
    scales, zero_points = quantization.scales[:count], quantization.zero_points[:count]
    return replace(quantization, scales=scales, zero_points=zero_points)
