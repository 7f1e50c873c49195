"""Random patterns where kernels break: views around them, and data that is not float32."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_harness.search.fuzz.discrete_motifs import DIVISIONS, DiscreteMotifs
from twinfer_harness.search.fuzz.float_motifs import MAX_CHANNELS
from twinfer_harness.search.fuzz.values import random_integers

_WHOLE_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


class HostileMotifs(DiscreteMotifs):
    def branches(self, x: str) -> str:
        """Kernels that read an offset part of one tensor, and write parts of another."""
        x, layout = self.image(x)
        rank = len(self.shape(x))
        axis = layout.channel_axis(rank) if self.chance(0.7) else self.axis(x)
        extent = self.shape(x)[axis]
        cut = self.dice.randrange(extent)
        parts = self.add_many(ops.Split(axis, (cut, extent - cut)), x) if cut else (x, x)
        outputs, kernel = self.extent(), self.pick(1, 1, 3)
        if layout.unpack(self.shape(x))[1] > MAX_CHANNELS:
            kernel = 1
        window = ops.Window((kernel,) * (rank - 2), pads=((kernel // 2,) * 2,) * (rank - 2))
        results = []
        for part in parts:
            channels = layout.unpack(self.shape(part))[1]
            if axis == layout.channel_axis(rank):
                outputs = self.extent()
            weights = self.random.standard_normal((outputs, channels, *window.kernel))
            scaled = self.array(weights / math.sqrt(weights[0].size))
            y = self.add(ops.Conv(window, 1, layout), part, scaled, self.factors(outputs))
            results.append(self.activation(y) if self.chance(0.4) else y)
        return self.add(ops.Concat(axis), *results)

    def typed_input(self, shape: Shape, dtype: str) -> str:
        name = self.x(*shape, dtype=dtype)
        self.probes[name] = random_integers(self.random, shape, np.dtype(dtype))
        return name

    def typed(self, x: str) -> str:
        """Integers over their whole range come in, wrap, move, leave, and are added to `x`."""
        dtype = self.pick(*_WHOLE_TYPES)
        y = self.typed_input(self.shape(x), dtype)
        if self.chance(0.5):
            function = self.pick("add", "sub", "mul", "div", "fmod", "max", "min")
            other = self.typed_input(self.shape(x)[-1:], dtype)
            y = self.f(function, y, self.nonzero(other) if function in DIVISIONS else other)
        z = self.integer_step(y, dtype) if self.chance(0.5) else y
        self.leave(self.cast(z, self.pick("bool", *_WHOLE_TYPES)) if self.chance(0.4) else z)
        small = self.f("clamp", y, parameters=(0, 3))
        return self.f("add", x, self.cast(small, np.float32))

    def nonzero(self, x: str) -> str:
        """The integers `x`, with 1 in place of 0."""
        dtype = self.probes[x].dtype
        is_zero = self.f("equal", x, self.array(0, dtype))
        return self.f("where", is_zero, self.array(1, dtype), x)

    def masked(self, x: str) -> str:
        mask = self.typed_input(tuple(self.pick(1, n, n) for n in self.shape(x)), "bool")
        self.leave(mask)
        return self.f("where", mask, x, self.factors(()))

    def half(self, x: str) -> str:
        y = self.cast(x, np.float16)
        if self.chance(0.6):
            y = self.f(self.pick("add", "mul", "max"), y, y)
        self.leave(y)
        return self.cast(y, np.float32)

    def leave(self, x: str) -> None:
        """Make an output of `x`, of any type, after moving its elements."""
        match self.dice.randrange(5):
            case 0:
                x = self.slice(x)
            case 1:
                x = self.add(ops.Concat(self.axis(x)), x, x)
            case 2:
                rank = len(self.shape(x))
                x = self.add(ops.Transpose(tuple(self.dice.sample(range(rank), rank))), x)
            case 3:
                pads = self.pads(len(self.shape(x)), (0, 0, 1))
                x = self.add(ops.Pad(pads, self.pick(*ops.PadMode)), x)
        self.output(x, self.fresh_name("z"))
