"""Small networks, and the three diffs as an assertion."""

import math

import numpy as np

import twinfer
from twinfer import DataLayout, NetworkBuilder, ops
from twinfer.graph.ops import Function
from twinfer_harness.check import check
from twinfer_harness.verdict import Verdict


class Sketch(NetworkBuilder):
    """A builder with short spellings and seeded weights."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def x(self, *shape, dtype="float32"):
        return self.input(self.fresh_name("x"), shape, dtype)

    def w(self, *shape, dtype="float32"):
        if np.dtype(dtype).kind != "f":
            return self.constant(self.random.integers(-100, 100, shape).astype(dtype))
        values = self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]) or 1)
        return self.constant(np.asarray(values, dtype))

    def f(self, function, *operands, parameters=(), name=None):
        op = ops.Elementwise(Function[function.upper()], parameters)
        return self.add(op, *operands, name=name, node=name)

    def relu(self, x, name=None):
        return self.f("clamp", x, parameters=(0, math.inf), name=name)

    def conv(
        self, x, outputs, kernel, *, groups=1, layout="NHWC", kind=ops.Conv, name=None, **window
    ):
        layout, declared = DataLayout[layout], self.types[x]
        depth = layout.unpack(declared.shape)[1] // groups
        weights = self.w(outputs, depth, *kernel, dtype=declared.dtype)
        op = kind(ops.Window(kernel, **window), groups, layout)
        return self.add(op, x, weights, self.w(outputs, dtype=declared.dtype), name=name, node=name)

    def done(self, *outputs):
        for tensor in outputs:
            self.output(tensor)
        return self.build()


def assert_agrees(network, device, inputs=None, **settings):
    backend = twinfer.backend("opencl", device) if isinstance(device, str) else device
    result = check(network, backend, inputs, **settings)
    assert result.verdict is Verdict.AGREE, (result.findings[:3], str(network))
    assert result.judgements
    return result
