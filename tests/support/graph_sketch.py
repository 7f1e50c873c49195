"""A random network under construction, with a probe value for each tensor."""

import math
import random

import numpy as np

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.ops import Function
from twinfer.graph.types import DataLayout
from twinfer.numpy_backend.operators import evaluate

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 9, 11, 13, 15, 16, 17)
MAX_SIZE = 4096
MAX_VALUE = 30.0
"""A tensor that exceeds this on a probe input is clamped before anything else reads it."""


class Sketch:
    def __init__(self, seed, continuous):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.continuous = continuous
        self.builder = NetworkBuilder()
        self.layout = self.random.choice(list(DataLayout))
        self.probes = {}
        self.tensors = []
        self.read = set()
        self.count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def some(self, choices, count):
        return tuple(self.random.choices(choices, k=count))

    def shape(self, x):
        return self.builder.types[x].shape

    def axis(self, x):
        return self.random.randrange(len(self.shape(x)))

    def pads(self, count, choices=(0, 0, 1, 1, 2)):
        return tuple(self.some(choices, 2) for _ in range(count))

    def input(self, shape):
        name = self.builder.input(self.builder.fresh_name("x"), _shrunk(shape))
        self.probes[name] = self.rng.standard_normal(self.shape(name)).astype(np.float32)
        self.tensors.append(name)
        return name

    def constant(self, values, dtype=np.float32):
        name = self.builder.constant(np.asarray(values, dtype))
        self.probes[name] = self.builder.constants[name]
        return name

    def factors(self, shape):
        """A constant that is safe to divide by."""
        return self.constant(self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1], shape))

    def add_many(self, op, *operands):
        results = self.builder.add_many(op, *operands)
        self.probes.update(zip(results, evaluate(op, [self.probes[x] for x in operands])))
        self.read.update(operands)
        self.tensors += [name for name in results if self.probes[name].dtype == np.float32]
        self.count += 1
        return results

    def add(self, op, *operands):
        return self.add_many(op, *operands)[0]

    def apply(self, function, *operands, parameters=()):
        return self.add(ops.Elementwise(function, parameters), *operands)

    def moderate(self, x):
        """Withdraw the tensors that are too large to build on, and tame `x` if it is one."""
        if self.shape(x) != (sizes := _shrunk(self.shape(x))):
            x = self.add(ops.Slice((0,) * len(sizes), (1,) * len(sizes), sizes), x)
        if np.abs(self.probes[x]).max() > MAX_VALUE:
            x = self.apply(Function.CLAMP, x, parameters=(-4.0, 4.0))
        self.tensors = [
            name
            for name in self.tensors
            if self.probes[name].size <= MAX_SIZE and np.abs(self.probes[name]).max() <= MAX_VALUE
        ]
        return x

    def image(self, x, ranks=(3, 4, 5)):
        """`x` with a rank that spatial operators take, and the layout to read it in."""
        if len(self.shape(x)) not in ranks:
            x = self.reshape(x, 4)
        return x, self.layout if self.chance(0.85) else self.pick(*DataLayout)

    def window(self, extents, padding=(0, 0, 1, 1, 2)):
        rank = len(extents)
        dilations, pads = self.some((1, 1, 1, 2), rank), self.pads(rank, padding)
        kernel = tuple(
            min(self.pick(1, 2, 3, 3, 5 if rank < 3 else 1), (n + sum(pad) - 1) // dilation + 1)
            for n, pad, dilation in zip(extents, pads, dilations)
        )
        return ops.Window(kernel, self.some((1, 1, 1, 2, 2, 3), rank), dilations, pads)


def _shrunk(shape):
    """`shape`, with its longest axes halved until it is small enough."""
    extents = list(shape)
    while math.prod(extents) > MAX_SIZE:
        extents[extents.index(max(extents))] //= 2
    return tuple(extents)
