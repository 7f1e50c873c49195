"""Short spellings for small networks."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from twinfer import DataLayout, Network, NetworkBuilder, ops
from twinfer.graph.types import Shape


class Sketch(NetworkBuilder):
    """A builder with short names: `x` is an input, `w` seeded weights, and `f` a function.

    A `name` goes to both the node and its result.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.random = np.random.default_rng(seed)

    def x(self, *shape: int, dtype: DTypeLike = "float32") -> str:
        return self.input(self.fresh_name("x"), shape, dtype)

    def w(self, *shape: int, dtype: DTypeLike = "float32") -> str:
        if np.dtype(dtype).kind != "f":
            return self.constant(self.random.integers(-100, 100, shape).astype(dtype))
        values = self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]) or 1)
        return self.constant(np.asarray(values, dtype))

    def f(
        self,
        function: str,
        *operands: str,
        parameters: tuple[float, ...] = (),
        name: str | None = None,
    ) -> str:
        op = ops.Elementwise(ops.Function[function.upper()], parameters)
        return self.add(op, *operands, name=name, node=name)

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add(ops.Cast(np.dtype(dtype)), x)

    def relu(self, x: str, name: str | None = None) -> str:
        return self.f("clamp", x, parameters=(0, math.inf), name=name)

    def conv(
        self,
        x: str,
        outputs: int,
        kernel: Shape,
        *,
        groups: int = 1,
        layout: str = "NHWC",
        kind: type[ops.Filter] = ops.Conv,
        name: str | None = None,
        **window: Any,
    ) -> str:
        order, declared = DataLayout[layout], self.types[x]
        depth = order.unpack(declared.shape)[1] // groups
        weights = self.w(outputs, depth, *kernel, dtype=declared.dtype)
        op = kind(ops.Window(kernel, **window), groups, order)
        return self.add(op, x, weights, self.w(outputs, dtype=declared.dtype), name=name, node=name)

    def done(self, *outputs: str) -> Network:
        for tensor in outputs:
            self.output(tensor)
        return self.build()


def trivial_network() -> Network:
    """What any backend on a working device can load."""
    builder = NetworkBuilder()
    builder.output(builder.add(ops.Reshape((2, 2)), builder.input("x", (4,))))
    return builder.build()
