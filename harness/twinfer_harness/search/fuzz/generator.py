"""Seeded networks over all primitives, rich in the patterns that passes rewrite."""

from collections.abc import Callable, Iterator

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.search.fuzz.hostile_motifs import HostileMotifs
from twinfer_harness.search.fuzz.random_network import Style
from twinfer_harness.search.fuzz.values import hostile_inputs

_EXTENTS = (*range(1, 10), *(n + d for n in (12, 16, 24, 32, 48, 64) for d in (-1, 0, 1)), 67)
"""Tiles have 1 to 8 rows and 4 to 64 columns: each such extent, its neighbours, and primes."""
_ROUNDS_OF_MOTIFS = 3
_NODES_OF_ONE_MOTIF = 4


def fuzz_case(seed: int) -> tuple[Network, dict[str, Array]]:
    """A network of fixed shapes, and hostile inputs for it."""
    rng = np.random.default_rng([seed, 1])
    style = Style(_EXTENTS, max_size=int(rng.choice([2**10, 2**13, 2**15])), hostile=True)
    network = Generator(seed, style).generate(int(rng.choice([3, 8, 14, 20])))
    return network, hostile_inputs(network, rng)


def narrow_cases(seed: int) -> Iterator[tuple[Network, dict[str, Array]]]:
    """Cases of one motif each, in a seeded order. Among them, rare operators are common."""
    rng = np.random.default_rng([seed, 2])
    style = Style(_EXTENTS, max_size=2**13, hostile=True)
    count = len(Generator(seed, style).motifs())
    for motif in rng.permutation(count * _ROUNDS_OF_MOTIFS) % count:
        generator = Generator(int(rng.integers(2**62)), style)
        network = generator.generate(_NODES_OF_ONE_MOTIF, only_motif=motif)
        yield network, hostile_inputs(network, rng)


def seed_of(model: str) -> int:
    """The seed in a name such as fuzz:7."""
    seed = model.removeprefix("fuzz:")
    if not seed.isdecimal():
        raise ArgumentError(f"a fuzzed model is fuzz:SEED with a whole number, not {model!r}")
    return int(seed)


class Generator(HostileMotifs):
    def generate(self, nodes: int, only_motif: int | None = None) -> Network:
        """A network of at least `nodes` nodes. `only_motif` is a position in `motifs()`."""
        motifs = self.motifs()
        if only_motif is not None:
            motifs = {list(motifs)[only_motif]: 1}
        extents = self.style.extents if self.style.hostile else self.style.extents[2:]
        spatial = self.some(extents, self.pick(1, 2, 2, 2, 2, 2, 2, 3))
        x = self.floats(self.layout.pack(self.pick(1, 1, 2), self.extent(), spatial))
        while len(self._nodes) < nodes:
            if self.chance(0.25):
                x = self.pick(*self.tensors)
            (motif,) = self.dice.choices(list(motifs), list(motifs.values()))
            x = self.moderate(motif(x))
        read = {name for node in self._nodes for name in node.inputs}
        others = [t for t in self.tensors if self.chance(0.06 if t in read else 0.75)]
        for index, tensor in enumerate([x, *others]):
            self.output(tensor, f"y{index}")
        if self.chance(0.1):
            self.floats((3,))
        return self.build()

    def motifs(self) -> dict[Callable[[str], str], float]:
        """Each with its weight."""
        motifs: dict[Callable[[str], str], float] = {
            self.convolution: 9,
            self.pool: 2,
            self.unary: 2,
            self.binary: 4,
            self.batch_norm: 1,
            self.concat: 3,
            self.split: 2,
            self.reorders: 4,
            self.reshapes: 2,
            self.pad: 1,
            self.slice: 1,
            self.resize: 1.5,
            self.reduce: 1.5,
            self.softmax: 1,
            self.matmul: 1.5,
            self.gather: 1,
            self.space: 2.5,
            self.function: 2,
            self.trigonometry: 0.7,
            self.normalization: 2,
            self.cumulative_sum: 0.35,
            self.recurrence: 0.35,
        }
        if not self.style.continuous:
            motifs |= {
                self.selection: 1.5,
                self.ranking: 1,
                self.suppression: 0.5,
                self.integers: 1.5,
                self.quantized: 1.5,
                self.packed_product: 1,
            }
        if self.style.hostile:
            motifs |= {self.branches: 3, self.typed: 2, self.masked: 0.7, self.half: 1}
        return motifs
