"""Seeded small float32 networks over all primitives, rich in the patterns that passes rewrite."""

import numpy as np

from support.discrete_motifs import DiscreteMotifs
from support.graph_sketch import EXTENTS
from twinfer.numpy_backend.operators import evaluate, evaluate_network


def random_network(seed, nodes=20, *, continuous=False):
    """A network of at least `nodes` nodes.

    `continuous` leaves out discrete results, which can turn a change of rounding into a
    large difference downstream.
    """
    return _Generator(seed, continuous).generate(nodes)


def random_inputs(network, seed):
    rng = np.random.default_rng(seed)
    types = {name: network.types[name] for name in network.inputs}
    return {name: np.asarray(rng.standard_normal(t.shape), t.dtype) for name, t in types.items()}


def assert_faithful(original, rewritten, *, exact=True):
    """On random inputs, every tensor and output of `rewritten` is what it claims to be."""
    assert rewritten.inputs == original.inputs
    assert list(rewritten.outputs) == list(original.outputs)
    assert not rewritten.derivations.keys() & rewritten.types.keys() & original.types.keys()
    for node in rewritten.nodes:
        results = node.op.result_types([rewritten.types[name] for name in node.inputs])
        assert results == tuple(rewritten.types[name] for name in node.outputs)
    inputs = random_inputs(original, 0)
    expected, actual = evaluate_network(original, inputs), evaluate_network(rewritten, inputs)
    pairs = [(name, expected[original.outputs[y]]) for y, name in rewritten.outputs.items()]
    for name in rewritten.producers:
        value = expected[rewritten.derivation(name).source]
        for move in rewritten.derivation(name).moves:
            (value,) = evaluate(move, [value])
        pairs.append((name, value))
    for name, value in pairs:
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        if exact:
            assert actual[name].tobytes() == value.tobytes(), name
        else:
            assert np.abs(actual[name] - value).max() <= 1e-4 * max(1, np.abs(value).max()), name


class _Generator(DiscreteMotifs):
    def generate(self, nodes):
        motifs = {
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
            self.normalization: 2,
            self.cumulative_sum: 0.7,
        }
        if not self.continuous:
            motifs |= {
                self.selection: 1.5,
                self.ranking: 1,
                self.integers: 1.5,
                self.quantized: 1.5,
            }
        spatial = self.some(EXTENTS[2:], self.random.choice((1, 2, 2, 2, 2, 2, 2, 3)))
        x = self.input(self.layout.pack(self.pick(1, 1, 2), self.pick(*EXTENTS), spatial))
        while self.count < nodes:
            if self.chance(0.25):
                x = self.pick(*self.tensors)
            (motif,) = self.random.choices(list(motifs), list(motifs.values()))
            x = self.moderate(motif(x))
        others = [t for t in self.tensors if self.chance(0.06 if t in self.read else 0.75)]
        for index, tensor in enumerate([x, *others]):
            self.builder.output(tensor, f"y{index}")
        if self.chance(0.1):
            self.input((3,))
        return self.builder.build()
