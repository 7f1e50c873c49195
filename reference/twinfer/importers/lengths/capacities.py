"""Chooses the room that a plan has for each length. It depends on the call's shapes alone."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from twinfer.graph.lengths import Product, Sum, product_of
from twinfer.graph.types import TensorType

LEAST_CAPACITY = 128
LEAST_CACHE_CAPACITY = 1024
"""A cache is sure to grow, and its spare room costs a run next to nothing."""
_SPARE_BYTES = 256 * 2**20
"""No tensor is made larger than this only to reach a least capacity."""


@dataclass(frozen=True)
class Demands:
    """What the tensors of a network ask of the capacities."""

    factors: frozenset[Sum]
    """Of the extents. Each gets a capacity."""
    sizes: frozenset[Product]
    """Of the tensors, in bytes."""
    caches: Collection[tuple[Sum, Sum]]
    """The lengths of each cache before and after a run, which share a capacity."""

    @classmethod
    def of(cls, types: Collection[TensorType], caches: Iterable[tuple[Sum, Sum]]) -> Self:
        sizes = frozenset(product_of(declared.nbytes) for declared in types)
        extents = {product_of(extent) for declared in types for extent in declared.shape}
        factors = frozenset(factor for extent in extents for factor in extent.factors)
        return cls(factors, frozenset(size for size in sizes if size.factors), frozenset(caches))

    def capacities(self, variables: Sequence[int]) -> dict[Sum, int]:
        """A power of two for each factor."""
        values = {factor: factor.value(variables) for factor in self.factors}
        tight = {x: 1 << max(value - 1, 1).bit_length() for x, value in values.items()}
        roomy = {factor: max(capacity, LEAST_CAPACITY) for factor, capacity in tight.items()}
        for before, after in self.caches:
            # A mask is as long as the cache, even if nothing in the model says that it must be.
            alike = (x for x, value in values.items() if value == values[after])
            for factor in before, *alike:
                tight[factor] = tight[after]
                roomy[factor] = max(tight[after], LEAST_CACHE_CAPACITY)
        largest = max((size.capacity(roomy) for size in self.sizes), default=0)
        return roomy if largest <= _SPARE_BYTES else tight
