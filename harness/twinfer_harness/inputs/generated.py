"""Default inputs: seeded noise, moved into ranges that keep a network's values finite.

The reference evaluates the network on the noise, node by node. When a node fails, or is the source
of a NaN or an infinity, other ranges are tried for the inputs that lead to it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from twinfer.errors import TwinferError
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer_harness.batches import evaluated
from twinfer_harness.inputs.noise import noise


class Range(NamedTuple):
    """From `low` up to `high`, which is left out."""

    low: float
    high: float


Ranges: TypeAlias = Mapping[str, Range]
"""For the inputs that are drawn from another range than the noise's."""

_POSITIVE = [Range(0.1, 1), *(Range(2**n, 2 ** (n + 1)) for n in range(12))]
_NARROW = [Range(-0.1, 0.1), Range(0.01, 0.1), Range(-1e-3, 1e-3), Range(1e-4, 1e-3)]
_FLOAT_RANGES = sorted(
    [*_POSITIVE, *_NARROW, *(Range(-high, -low) for low, high in _POSITIVE)],
    key=lambda span: round(abs(math.log2(max(map(abs, span))))),
)
"""Those nearest to the scale of the noise come first."""
_INTEGER_RANGES = [
    *(Range(low, high) for high in (128, 32, 8, 4, 2) for low in (0, 1)),
    Range(0, 1),
    Range(-8, 0),
]
"""The widest come first, since they test the most."""
_HALVINGS = 6

_ELEMENTS_PER_NODE = 2**12
"""Evaluating a node costs about as much as this many elements, however small its result is."""
_PASSES, _LEAST_WORK = 8, 2**27
"""The search ends after so many evaluations of the network, or so many elements if that is more."""


def generate_inputs(network: Network, seed: int) -> dict[str, Array]:
    """Inputs on which every node runs and stays finite, as far as the search finds such."""
    return _Search(network, seed).run()


class _Search:
    def __init__(self, network: Network, seed: int) -> None:
        self._network, self._seed = network, seed
        self._noise = noise(network, seed)
        self._work_left = max(_PASSES * sum(map(self._cost, network.nodes)), _LEAST_WORK)
        self._hopeless: set[Node] = set()
        """The nodes for which no range was found."""

    def run(self) -> dict[str, Array]:
        ranges: Ranges = {}
        while self._work_left > 0:
            faults = self._faults(self._network.nodes, ranges)
            node = next((node for node, _ in faults), None)
            if node is None:
                break
            mended = self._mend(node, ranges)
            if mended is None:
                self._hopeless.add(node)
            else:
                ranges = mended
        return self._draw(ranges)

    def _mend(self, node: Node, ranges: Ranges) -> Ranges | None:
        """Ranges under which neither `node` nor an earlier one has a fault."""
        nodes = self._network.nodes[: self._network.positions[node.outputs[0]] + 1]
        choices = list(self._choices(node))
        for _ in range(_HALVINGS):
            tried = []
            for choice in choices:
                if self._work_left <= 0:
                    return None
                total = sum(share for _, share in self._faults(nodes, {**ranges, **choice}))
                if not total:
                    return {**ranges, **choice}
                tried.append((total, choice))
            if not tried:
                break
            _, best = min(tried, key=lambda entry: entry[0])
            choices = list(self._halves(best))
        return None

    def _choices(self, node: Node) -> Iterator[Ranges]:
        """New ranges for the inputs that lead to `node`: for each alone, then for all of a kind."""
        sources = self._sources(node)
        floats = [name for name in sources if self._noise[name].dtype.kind == "f"]
        integers = [name for name in sources if name not in floats]
        for names, spans in (integers, _INTEGER_RANGES), (floats, _FLOAT_RANGES):
            for span in spans:
                yield from ({name: span} for name in names)
                if len(names) > 1:
                    yield dict.fromkeys(names, span)

    def _halves(self, choice: Ranges) -> Iterator[Ranges]:
        low, high = next(iter(choice.values()))
        if all(self._noise[name].dtype.kind == "f" for name in choice):
            yield dict.fromkeys(choice, Range(low, (low + high) / 2))
            yield dict.fromkeys(choice, Range((low + high) / 2, high))

    def _sources(self, node: Node) -> list[str]:
        """The inputs that `node` depends on."""
        needed = set(node.inputs)
        for earlier in reversed(self._network.nodes):
            if not needed.isdisjoint(earlier.outputs):
                needed.update(earlier.inputs)
        return [name for name in self._network.inputs if name in needed]

    def _faults(self, nodes: Sequence[Node], ranges: Ranges) -> Iterator[tuple[Node, float]]:
        """The nodes that fail or are a source of NaN or infinity, each with the share it spoils."""
        network = self._network
        values = {**network.constants, **self._draw(ranges)}
        last_readers = {name: node for node in nodes for name in node.inputs}
        for node in nodes:
            self._work_left -= self._cost(node)
            operands = [values[name] for name in node.inputs]
            try:
                results = evaluated(network, node, operands)
            except TwinferError:  # An index out of range, or an integer divided by zero.
                if node not in self._hopeless:
                    yield node, math.inf
                return
            if node not in self._hopeless and (share := _spoiled(operands, results[0])):
                yield node, share
            values.update(zip(node.outputs, results))
            for name in node.inputs:
                if last_readers[name] is node:
                    values.pop(name, None)

    def _draw(self, ranges: Ranges) -> dict[str, Array]:
        inputs = dict(self._noise)
        for position, (name, array) in enumerate(self._noise.items()):
            if name in ranges:
                random = np.random.default_rng([self._seed, position])
                values = random.uniform(*ranges[name], array.shape)
                if array.dtype.kind != "f":
                    values = np.floor(values).astype(np.int64)
                inputs[name] = np.array(values).astype(array.dtype)
        return inputs

    def _cost(self, node: Node) -> int:
        types = self._network.types
        return _ELEMENTS_PER_NODE + sum(types[name].size for name in (*node.inputs, *node.outputs))


def _spoiled(operands: Sequence[Array], result: Array) -> float:
    """The share of `result` that is NaN or infinite, unless it merely inherits that."""
    if np.isfinite(result).all():
        return 0.0
    if all(np.isfinite(x).all() for x in operands):
        return float(np.mean(~np.isfinite(result)))
    if any(np.isnan(x).any() for x in operands):
        return 0.0
    return float(np.mean(np.isnan(result)))
