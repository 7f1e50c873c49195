"""Tensors at their capacities, and the few things that padding does with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul

import numpy as np

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.lengths import Product, Sum, is_length, product_of
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer.graph.types import Shape
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.limits import Limits
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.movement import cut, pad
from twinfer.importers.value import Value

_MOST_NUMBERS = 2**16


class _Builder(FoldingBuilder):
    """Folds nothing: a mask of positions by positions would be a constant of quadratic size."""

    def _append(self, node: Node) -> None:
        self._keep(node)


class Room:
    """Builds the padded network. A tensor's live elements fill its first corner."""

    def __init__(self, network: Network, capacities: Mapping[Sum, int], limits: Limits) -> None:
        self.builder = _Builder(network.types, limits)
        self._capacities = capacities
        self.numbers: dict[Product, int] = {}
        """The position of each in the input of lengths."""
        self.counts: dict[int, Value] = {}
        """Each variable that the network has computed so far, as an int64 scalar."""
        self._shared: dict[object, Value] = {}
        for name in network.inputs:
            declared = network.types[name]
            self.builder.input(name, self.capacity(declared.shape), declared.dtype)
            self.builder.types[name] = declared.with_shape(self.capacity(declared.shape))
        name = self.builder.fresh_name("lengths")
        self.lengths = Value(self.builder, self.builder.input(name, [_MOST_NUMBERS], np.int64))

    def build(self) -> Network:
        types, name = self.builder.types, self.lengths.name
        types[name] = types[name].with_shape((len(self.numbers),))
        network = NetworkBuilder.build(self.builder)
        # A mask that is ready before a product can join that product's step.
        early = {name, *network.constants}
        for node in network.nodes:
            if early.issuperset(node.inputs):
                early.update(node.outputs)
        nodes = sorted(network.nodes, key=lambda node: node.outputs[0] not in early)
        return replace(network, nodes=tuple(nodes))

    def capacity(self, shape: Sequence[int]) -> Shape:
        return tuple(product_of(extent).capacity(self._capacities) for extent in shape)

    def slot(self, extent: int) -> int:
        return self.numbers.setdefault(product_of(extent), len(self.numbers))

    def number(self, extent: int) -> Value:
        """An int64 scalar that holds `extent` at run time."""
        if not is_length(extent):
            return self.lengths.constant(extent)
        make, key = self._computed if self.is_counted(extent) else self._given, product_of(extent)
        return self.shared(key, lambda: make(key))

    def shared(self, key: object, make: Callable[[], Value]) -> Value:
        """A tensor that follows from the lengths alone is made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def is_counted(self, extent: int) -> bool:
        """Whether it depends on what the network computes, so that the caller cannot give it."""
        return any(n in self.counts for x in product_of(extent).factors for n, _ in x.terms)

    def _given(self, number: Product) -> Value:
        slot = self.numbers.setdefault(number, len(self.numbers))
        return self.lengths.apply(ops.Slice((slot,), (1,), (1,))).reshape(())

    def _computed(self, number: Product) -> Value:
        factors = []
        for constant, terms in number.factors:
            multiples = (
                (self.counts.get(n) or self._given(Product(1, (Sum.variable(n),)))) * times
                for n, times in terms
            )
            factors.append(reduce(add, multiples) + constant)
        return reduce(mul, factors) * number.scale

    def divisor(self, extent: int) -> Value:
        """`number`, but 1 for an empty axis, where no live element is divided."""
        return self.number(extent).map(Function.MAX, 1)

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's coordinate along `axis`, at its capacity."""
        return counting(self.lengths, self.capacity(shape), axis)

    def is_before(self, shape: Shape, axis: int, end: int) -> Value:
        """Whether each element's coordinate along `axis` is below `end`."""
        key = self.capacity(shape)[axis], axis, len(shape), product_of(end)
        return self.shared(key, lambda: self.positions(shape, axis) < self.number(end))

    def masked(self, x: Value, shape: Shape, axes: Iterable[int], fill: float) -> Value:
        """`x`, whose live `shape` this is, with `fill` past the live length of each of `axes`."""
        for axis in axes:
            if is_length(shape[axis]):
                x = self.is_before(shape, axis, shape[axis]).where(x, fill)
        return x

    def fitted(self, x: Value, shape: Shape) -> Value:
        """`x` cut or padded to the capacity of `shape`, which holds all its live elements."""
        wanted = self.capacity(shape)
        x = cut(x, {axis: slice(extent) for axis, extent in enumerate(wanted)})
        return pad(x, tuple((0, new - old) for new, old in zip(wanted, x.shape)))

    def picked(self, x: Value, axis: int, indices: Value) -> Value:
        """A gather in which a dead position may hold any index."""
        return x.apply(ops.Gather(axis), indices.clamp(0, x.shape[axis] - 1))
