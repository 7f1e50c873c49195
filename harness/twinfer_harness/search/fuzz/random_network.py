"""A random network under construction, with a probe value for each tensor."""

import math
import random
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.ops.window import Pads
from twinfer.graph.types import Array, DataLayout, Shape
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.inputs.sketch import Sketch

T = TypeVar("T")

_MAX_VALUE = 30.0
"""A tensor that exceeds this on a probe input is clamped before anything else reads it."""


@dataclass(frozen=True)
class Style:
    """What a network is drawn from."""

    extents: Shape = (1, 2, 3, 4, 5, 7, 8, 9, 11, 13, 15, 16, 17)
    """In rising order."""
    max_size: int = 4096
    """The most elements of a tensor that is built on."""
    continuous: bool = False
    """Leaves out discrete results, which can turn a change of rounding into a large difference."""
    hostile: bool = False
    """Adds images of one row or column, views around kernels, and data of every type."""


class RandomNetwork(Sketch):
    def __init__(self, seed: int, style: Style) -> None:
        super().__init__(seed)
        self.dice = random.Random(seed)
        """Decides the structure, while `random` draws the arrays."""
        self.style = style
        self.layout = self.dice.choice(list(DataLayout))
        self.probes = ChainMap[str, Array]({}, self.constants)
        self.tensors: list[str] = []
        """The float32 tensors that a motif may build on."""

    def chance(self, probability: float) -> bool:
        return self.dice.random() < probability

    def pick(self, *choices: T) -> T:
        return self.dice.choice(choices)

    def some(self, choices: Sequence[T], count: int) -> tuple[T, ...]:
        return tuple(self.dice.choices(choices, k=count))

    def extent(self) -> int:
        return self.pick(*self.style.extents)

    def shape(self, x: str) -> Shape:
        return self.types[x].shape

    def axis(self, x: str) -> int:
        return self.dice.randrange(len(self.shape(x)))

    def pads(self, count: int, choices: Shape = (0, 0, 1, 1, 2)) -> Pads:
        return tuple((a, b) for a, b in (self.some(choices, 2) for _ in range(count)))

    def floats(self, shape: Shape) -> str:
        """A new float32 input."""
        name = self.x(*self.shrunk(shape))
        self.probes[name] = self.random.standard_normal(self.shape(name)).astype(np.float32)
        self.tensors.append(name)
        return name

    def array(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        return self.constant(np.asarray(values, dtype))

    def factors(self, shape: Shape | int) -> str:
        """A constant that is safe to divide by."""
        return self.array(self.random.uniform(0.5, 1.5, shape) * self.random.choice([-1, 1], shape))

    def _append(self, node: Node) -> None:
        super()._append(node)
        results = evaluate(node.op, [self.probes[x] for x in node.inputs])
        self.probes.update(zip(node.outputs, results))
        self.tensors += [name for name in node.outputs if self.types[name].dtype == np.float32]

    def moderate(self, x: str) -> str:
        """Withdraw the tensors that are too large to build on, and tame `x` if it is one."""
        if self.shape(x) != (sizes := self.shrunk(self.shape(x))):
            x = self.add(ops.Slice((0,) * len(sizes), (1,) * len(sizes), sizes), x)
        if np.abs(self.probes[x]).max() > _MAX_VALUE:
            x = self.f("clamp", x, parameters=(-4.0, 4.0))
        self.tensors = [
            name
            for name in self.tensors
            if self.probes[name].size <= self.style.max_size
            and np.abs(self.probes[name]).max() <= _MAX_VALUE
        ]
        return x

    def image(self, x: str, ranks: Shape = (3, 4, 5)) -> tuple[str, DataLayout]:
        """`x` with a rank that spatial operators take, and the layout to read it in."""
        if len(self.shape(x)) not in ranks:
            x = self.reshape(x, 4)
        return x, self.layout if self.chance(0.85) else self.pick(*DataLayout)

    def window(self, extents: Shape, padding: Shape = (0, 0, 1, 1, 2)) -> ops.Window:
        rank = len(extents)
        dilations, pads = self.some((1, 1, 1, 2), rank), self.pads(rank, padding)
        kernel = tuple(
            min(self.pick(1, 2, 3, 3, 5 if rank < 3 else 1), (n + sum(pad) - 1) // dilation + 1)
            for n, pad, dilation in zip(extents, pads, dilations)
        )
        return ops.Window(kernel, self.some((1, 1, 1, 2, 2, 3), rank), dilations, pads)

    def reshape(self, x: str, rank: int) -> str:
        shape, left = [], math.prod(self.shape(x))
        for _ in range(rank - 1):
            shape.append(self.pick(*(n for n in divisors(left) if n <= self.style.extents[-1])))
            left //= shape[-1]
        return self.add(ops.Reshape((*shape, left)), x)

    def shrunk(self, shape: Shape) -> Shape:
        """`shape`, with its longest axes halved until it is small enough."""
        extents = list(shape)
        while math.prod(extents) > self.style.max_size:
            extents[extents.index(max(extents))] //= 2
        return tuple(extents)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
