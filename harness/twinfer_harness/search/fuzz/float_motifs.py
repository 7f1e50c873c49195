"""Random float32 patterns, above all those that passes rewrite."""

import math
from fractions import Fraction

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.movement import inverse
from twinfer.graph.types import Shape
from twinfer_harness.search.fuzz.random_network import RandomNetwork, divisors

MAX_CHANNELS = 72
"""An image with more is multiplied as a matrix, not convolved."""


class FloatMotifs(RandomNetwork):
    """Each motif takes a tensor, adds a few nodes after it, and returns the last result."""

    def convolution(self, x: str) -> str:
        x, layout = self.image(x)
        if self.shape(x)[layout.channel_axis(len(self.shape(x)))] > MAX_CHANNELS:
            return self.matmul(x)
        if self.chance(0.35):
            spatial = self.pads(len(self.shape(x)) - 2)
            pads = layout.pack((0, 0), (0, int(self.chance(0.1))), spatial)
            x = self.add(ops.Pad(pads, value=0.5 if self.chance(0.1) else 0), x)
        _, channels, extents = layout.unpack(self.shape(x))
        groups = self.pick(1, 1, channels, self.pick(*divisors(channels)))
        outputs = self.extent() if groups == 1 else groups * self.pick(1, 1, 2, 3)
        op: ops.Filter
        if self.chance(0.2) and math.prod(extents) < 100:
            window = self.window(extents, padding=(0,))
            crops = [(int(span > 1), self.pick(-1, 0, int(span > 2))) for span in window.spans]
            window = ops.Window(window.kernel, window.strides, window.dilations, tuple(crops))
            op = ops.ConvTranspose(window, groups, layout)
        else:
            op = ops.Conv(self.window(extents), groups, layout)
        weights = self.random.standard_normal((outputs, channels // groups, *op.window.kernel))
        parameters = [self.array(weights / math.sqrt(weights[0].size))]
        if self.chance(0.7):
            parameters.append(self.factors(outputs))
        x = self.add(op, x, *parameters)
        if self.chance(0.4):
            x = self.batch_norm(x, layout.channel_axis(len(extents) + 2))
        while self.chance(0.3):
            per_channel = layout.pack(1, outputs, (1,) * len(extents))
            x = self.scale(x, self.pick((), per_channel, per_channel[1:]))
        return self.activation(x) if self.chance(0.5) else x

    def pool(self, x: str) -> str:
        x, layout = self.image(x)
        window = self.window(layout.unpack(self.shape(x))[2])
        if self.chance(0.5):
            return self.add(ops.AveragePool(window, layout, self.pick((), window.pads)), x)
        # Every window must hold an element, or its maximum is not finite.
        pads = tuple(
            (min(a, k - 1), min(b, k - 1)) for (a, b), k in zip(window.pads, window.kernel)
        )
        return self.add(ops.MaxPool(ops.Window(window.kernel, window.strides, (), pads), layout), x)

    def batch_norm(self, x: str, axis: int | None = None) -> str:
        axis = self.axis(x) if axis is None else axis
        extent = self.shape(x)[axis]
        statistics = [self.factors(extent) for _ in range(3)]
        variance = self.array(self.random.uniform(0.5, 2, extent))
        return self.add(ops.BatchNorm(axis, 1e-3), x, *statistics, variance)

    def scale(self, x: str, shape: Shape) -> str:
        function = self.pick("add", "sub", "mul", "div")
        operands = [x, self.factors(shape)]
        if function != "div":
            self.dice.shuffle(operands)
        return self.f(function, *operands)

    def activation(self, x: str) -> str:
        if self.chance(0.6):
            return self.f("clamp", x, parameters=(0.0, self.pick(math.inf, 6.0)))
        y = self.f(self.pick("sigmoid", "tanh", "abs"), x)
        return self.f("mul", x, y) if self.chance(0.3) else y

    def unary(self, x: str) -> str:
        match self.dice.randrange(3 if self.style.continuous else 7):
            case 0:
                return self.f(self.pick("neg", "copy"), x)
            case 1:
                return self.f("exp", self.f("tanh", x))
            case 2:
                positive = self.f("clamp", x, parameters=(0.25, math.inf))
                return self.f("div", x, self.f("sqrt", positive))
            case 3:
                return self.f(self.pick("floor", "round"), x)
            case 4 if self.chance(0.5):
                return self.f("round_float", x, parameters=self.pick((7, -126), (3, -6), (1, 0)))
            case 4:
                return self.f("fake_quantize", x, parameters=(0.125, -16.0, 15.0))
            case 5:
                return self.f("fmod", x, self.factors(()))
        return self.cast(self.cast(x, "int32"), "float32")

    def function(self, x: str) -> str:
        function = self.pick("sin", "cos", "erf", "expm1", "log", "log1p", "pow")
        if function == "expm1":
            x = self.f("min", x, self.array(1))
        elif function in ("log", "log1p", "pow"):
            x = self.f("clamp", x, parameters=(0.25, 8.0))
        if function == "pow":
            return self.f(function, x, self.array(self.pick(-0.75, 0.5, 2)))
        return self.f(function, x)

    def trigonometry(self, x: str) -> str:
        functions = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
        for function in self.dice.sample(functions, 2):
            ends = (1.25, 8.0) if function == "acosh" else (-0.75, 0.75)
            inside = self.f("clamp", self.f("mul", x, self.factors(self.shape(x))), parameters=ends)
            x = self.f("add", x, self.f(function, inside))
        return x

    def normalization(self, x: str) -> str:
        axes = tuple(sorted({len(self.shape(x)) - 1, self.axis(x)}))
        if self.chance(0.4):
            return self.add(ops.Normalize(axes, 0.01), x)
        mean = ops.Reduce(ops.Reduction.MEAN, axes)
        centred = self.f("sub", x, self.add(mean, x))
        variance = self.add(mean, self.f("mul", centred, centred))
        shifted = self.f("add", *self.dice.sample([variance, self.array(0.01)], 2))
        return self.f("div", centred, self.f("sqrt", shifted))

    def cumulative_sum(self, x: str) -> str:
        return self.add(ops.CumSum(self.axis(x)), self.f("sin", x))

    def recurrence(self, x: str) -> str:
        """A loop whose state is fed back through a product, and perhaps through a gate."""
        x = x if len(self.shape(x)) == 3 else self.reshape(x, 3)
        times, rows, width = self.shape(x)
        if width > MAX_CHANNELS:
            x, width = self.add(ops.Slice((0, 0, 0), (1, 1, 1), (times, rows, 7)), x), 7
        add, mul, sigmoid, tanh = (
            ops.Elementwise(ops.Function[name]) for name in ("ADD", "MUL", "SIGMOID", "TANH")
        )
        matrices = self.random.standard_normal((self.pick(1, 2), width, width)) / (2 * width**0.5)
        cell: tuple[tuple[ops.Op, tuple[int, ...]], ...] = ((ops.MatMul(), (1, 2)),)
        if len(matrices) == 1:
            cell += (add, (3, 0)), (tanh, (4,))
        else:
            cell += (sigmoid, (4,)), (mul, (5, 1)), (ops.MatMul(), (6, 3))
            cell += (add, (7, 0)), (tanh, (8,)), (mul, (9, 5))
        return self.add(ops.Recur(cell), x, self.factors((rows, width)), *map(self.array, matrices))

    def binary(self, x: str) -> str:
        shape = self.shape(x)
        smaller = tuple(self.pick(1, n, n) for n in shape)[self.pick(0, 0, self.axis(x)) :]
        if self.chance(0.15):
            return self.scale(x, smaller)
        fitting = [t for t in self.tensors if _broadcasts(self.shape(t), shape)]
        other = self.pick(*fitting) if self.chance(0.7) else self.floats(smaller)
        function = self.pick("add", "add", "mul", "mul", "sub", "max", "min", "prelu")
        return self.f(function, *self.dice.sample([x, other], 2))

    def concat(self, x: str) -> str:
        axis, shape = self.axis(x), self.shape(x)

        def resized(shape: Shape, extent: int) -> Shape:
            return (*shape[:axis], extent, *shape[axis + 1 :])

        fitting = [t for t in self.tensors if resized(self.shape(t), 0) == resized(shape, 0)]
        parts = [self.activation(x) if self.chance(0.5) else x]
        for _ in range(self.pick(1, 1, 2)):
            if self.chance(0.15):
                parts.append(self.factors(resized(shape, self.pick(1, 2, 3))))
            else:
                part = self.pick(*fitting)
                parts.append(self.activation(part) if self.chance(0.7) else part)
        y = self.add(ops.Concat(axis), *self.dice.sample(parts, len(parts)))
        if self.chance(0.3):
            y = self.add(ops.Concat(self.axis(y)), y, self.factors(self.shape(y)))
        return y

    def split(self, x: str) -> str:
        axis = self.axis(x)
        extent = self.shape(x)[axis]
        cuts = sorted(self.dice.sample(range(1, extent), min(extent - 1, self.pick(1, 2, 3))))
        sizes = tuple(b - a for a, b in zip([0, *cuts], [*cuts, extent]))
        parts = self.add_many(ops.Split(axis, sizes), x)
        if self.chance(0.4):
            return self.add(ops.Concat(axis), *map(self.activation, reversed(parts)))
        return self.split(self.pick(*parts)) if self.chance(0.3) else self.pick(*parts)

    def reorders(self, x: str) -> str:
        rank, kind = len(self.shape(x)), self.pick(ops.Permute, ops.Transpose)
        last = (0, *range(2, rank), 1) if rank > 1 else (0,)
        op = kind(self.pick(last, inverse(last), tuple(self.dice.sample(range(rank), rank))))
        if self.chance(0.15):
            x = self.add(ops.Reduce(ops.Reduction.MEAN, tuple(range(2, rank)) or (0,)), x)
        if self.chance(0.4):
            x = self.binary(x) if self.chance(0.6) else self.activation(x)
        y = self.add(op, x)
        if self.chance(0.2):
            y = self.f("add", self.activation(y), self.add(op, x))
        if self.chance(0.3):
            y = self.add(kind(inverse(op.perm)), y)
        return y

    def reshapes(self, x: str) -> str:
        shape, axis = self.shape(x), self.axis(x)
        merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
        y = (
            self.add(ops.Reshape(merged), x)
            if self.chance(0.5)
            else self.reshape(x, self.pick(2, 4))
        )
        if self.chance(0.3):
            return self.add(ops.Reshape(shape), y)
        return self.reshape(y, self.pick(1, 3, 4, 4)) if self.chance(0.3) else y

    def pad(self, x: str) -> str:
        pads = self.pads(len(self.shape(x)), (0, 0, 0, 1, 2))
        return self.add(ops.Pad(pads, self.pick(*ops.PadMode), self.pick(0, -1.5)), x)

    def slice(self, x: str) -> str:
        cuts = [
            range(n)[self.dice.randrange(n) // 2 :][:: self.pick(1, 1, 1, 2, -1, -2)]
            for n in self.shape(x)
        ]
        return self.add(ops.Slice(*zip(*((cut.start, cut.step, len(cut)) for cut in cuts))), x)

    def resize(self, x: str) -> str:
        x, layout = self.image(x)
        samplings = []
        for extent in layout.unpack(self.shape(x))[2]:
            size = self.pick(min(2 * extent, 34), self.pick(*self.style.extents[:8]))
            step = Fraction(extent, size)
            samplings.append(ops.Sampling(size, step, self.pick(Fraction(0), (step - 1) / 2)))
        axes = layout.pack(None, None, tuple(samplings))
        return self.add(ops.Resize(axes, self.pick(*ops.Interpolation), self.pick(*ops.Nearest)), x)

    def reduce(self, x: str) -> str:
        shape = self.shape(x)
        axes = tuple(self.layout.spatial_axes(len(shape))) if self.chance(0.5) else ()
        axes = axes or tuple(sorted({self.axis(x), self.axis(x)}))
        reduction = self.pick(*ops.Reduction)
        if reduction is ops.Reduction.PRODUCT:
            x = self.f("clamp", x, parameters=(-1.0, 1.0))
        y = self.add(ops.Reduce(reduction, axes), x)
        if self.chance(0.5):
            y = self.add(ops.Broadcast(shape), y)
        return self.f("mul", x, self.activation(y)) if self.chance(0.5) else y

    def softmax(self, x: str) -> str:
        return self.add(ops.Softmax(self.axis(x)), x)

    def matmul(self, x: str) -> str:
        if len(self.shape(x)) < 2:
            x = self.reshape(x, 2)
        *batch, _, depth = self.shape(x)
        shape = (*self.pick((), batch), depth, self.extent())
        if self.chance(0.25) and math.prod(shape) <= self.style.max_size:
            return self.add(ops.MatMul(), x, self.floats(shape))
        y = self.add(ops.MatMul(), x, self.array(self.random.standard_normal(shape) / depth**0.5))
        return self.scale(y, shape[-1:]) if self.chance(0.5) else y

    def gather(self, x: str) -> str:
        axis = self.axis(x)
        extent = self.shape(x)[axis]
        shape: Shape = self.pick((3,), (5,), () if len(self.shape(x)) > 3 else (2, 2))
        indices = self.array(self.random.integers(-extent, extent, shape), np.int32)
        if self.chance(0.7):
            return self.add(ops.Gather(axis), x, indices)
        shape = tuple(self.pick(n, n, (n + 1) // 2) for n in self.shape(x))
        indices = self.array(self.random.integers(-extent, extent, shape), np.int64)
        return self.add(ops.GatherElements(axis), x, indices)

    def space(self, x: str) -> str:
        """Pad `x` to whole blocks, and spread them over height and width."""
        x, layout = self.image(x, ranks=(4,))
        batch, channels, _ = layout.unpack(self.shape(x))
        block, still = self.pick(2, 2, 3), ((0, 0), (0, 0))
        if self.chance(0.3):
            x = self.add(ops.Pad(layout.pack((0, 0), (0, -channels % block**2), still)), x)
            return self.add(ops.DepthToSpace(block, layout), x)
        if self.chance(0.4):
            x = self.add(ops.Pad(layout.pack((0, -batch % (2 * block)), (0, 0), still)), x)
            crops = ((self.pick(0, 1), 0), (0, self.pick(0, 1)))
            return self.add(ops.BatchToSpace((2, block), crops, layout), x)
        size = math.prod(self.shape(x))
        rows = self.pick(*divisors(size))
        x = self.add(ops.Reshape((1, rows, size // rows, 1)), x)
        x = self.f("sub", x, self.factors(block**2))
        x = self.add(self.pick(ops.Permute, ops.Transpose)((3, 1, 2, 0)), x)
        return self.add(ops.BatchToSpace((block, block)), x)


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))
