"""Random patterns that pass through booleans and integers, and end in float32 again."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Shape
from twinfer_harness.search.fuzz.float_motifs import MAX_CHANNELS, FloatMotifs

_COMPARISONS = ("equal", "less", "less_equal")
_BITWISE = ("bit_and", "bit_or", "bit_xor", "shift_left", "shift_right")
DIVISIONS = ("div", "fmod")


class DiscreteMotifs(FloatMotifs):
    def whole(self, low: int, high: int, shape: Shape | int, dtype: DTypeLike) -> str:
        return self.array(self.random.integers(low, high, shape), dtype)

    def selection(self, x: str) -> str:
        row = self.shape(x)[-1:]
        condition = self.f(self.pick(*_COMPARISONS[1:]), x, self.factors(self.pick((), row)))
        if self.chance(0.5):
            logic = self.pick("min", "max", "equal")
            condition = self.f(logic, condition, self.whole(0, 2, row, bool))
        if self.chance(0.2):
            return self.cast(condition, np.float32)
        other = self.activation(x) if self.chance(0.6) else self.factors(())
        return self.f("where", condition, *self.dice.sample([x, other], 2))

    def ranking(self, x: str) -> str:
        axis = self.axis(x)
        count = min(self.pick(1, 1, 2, 3), self.shape(x)[axis])
        indices = self.add(ops.TopIndices(axis, count, self.chance(0.6)), x)
        if self.chance(0.3):
            return self.cast(indices, np.float32)
        return self.add(ops.GatherElements(axis), x, indices)

    def suppression(self, x: str) -> str:
        """The boxes are constants, so that only the order of the scores can be in doubt."""
        scores = x if len(self.shape(x)) == 3 else self.reshape(x, 3)
        batch, _, boxes = self.shape(scores)
        least, sides = self.random.uniform(0.1, 1, (2, batch, boxes, 2))
        corners = self.array(np.concatenate([least, least + sides], axis=2))
        op = ops.Suppress(min(self.pick(1, 3, 8), boxes), self.pick(0.0, 0.3, 0.6))
        return self.cast(self.add(op, scores, corners), np.float32)

    def integers(self, x: str) -> str:
        dtype = self.pick("int8", "uint8", "int16", "int32", "int32", "int64")
        y = self.cast(self.f("mul", x, self.array(3)), dtype)
        for _ in range(self.pick(1, 2, 3)):
            y = self.integer_step(y, dtype)
        return self.cast(self.f("clamp", y, parameters=(-20, 20)), np.float32)

    def integer_step(self, x: str, dtype: DTypeLike) -> str:
        match self.dice.randrange(6):
            case 0:
                reduction = Reduction[self.pick("SUM", "PRODUCT", "MAX", "MIN")]
                return self.add(ops.Reduce(reduction, (self.axis(x),)), x)
            case 1:
                return self.add(ops.CumSum(self.axis(x)), x)
            case 2:
                other = self.whole(0, 3, (), dtype)
                return self.cast(self.f(self.pick(*_COMPARISONS), x, other), dtype)
            case 3:
                for function in self.dice.sample(_BITWISE, 3):
                    x = self.f(function, x, self.whole(0, 4, self.shape(x)[-1:], dtype))
                return x
        function = self.pick("add", "sub", "mul", "div", "fmod", "pow", "max", "min")
        lowest = 1 if function in DIVISIONS else 0
        return self.f(function, x, self.whole(lowest, 4, self.shape(x)[-1:], dtype))

    def packed_product(self, x: str) -> str:
        """A product with weights of a few bits."""
        if len(self.shape(x)) < 2:
            x = self.reshape(x, 2)
        depth, columns = self.shape(x)[-1], self.extent()
        op = ops.Dequantize(self.pick(2, 4, 4, 8), self.pick(3, 8, 16, 32), depth)
        rows, blocks = math.ceil(depth / op.codes_per_byte), (math.ceil(depth / op.block), columns)
        scales = self.random.standard_normal(blocks) * 2 / 2**op.bits / depth**0.5
        operands = [self.whole(0, 256, (rows, columns), np.uint8), self.array(scales)]
        if self.chance(0.5):
            operands.append(self.whole(0, 2**op.bits, blocks, np.uint8))
        return self.add(ops.MatMul(), x, self.add(op, *operands))

    def quantized(self, x: str) -> str:
        """Quantise, sum in int32, rescale, and dequantise."""
        x, layout = self.image(x)
        dtype, zero_point = self.pick(("int8", -3), ("uint8", 128))
        steps = self.f("round", self.f("div", x, self.array(0.05)))
        x = self.cast(self.f("add", steps, self.array(zero_point)), dtype)
        _, channels, extents = layout.unpack(self.shape(x))
        outputs = self.extent() if self.style.hostile else self.pick(1, 3, 8)
        if channels > MAX_CHANNELS or self.chance(0.3):
            depth = self.shape(x)[-1]
            weights = self.whole(-127, 128, (depth, outputs), np.int8)
            y, per_channel = self.add(ops.MatMul(zero_point), x, weights), (outputs,)
        else:
            groups = self.pick(1, channels)
            outputs = outputs if groups == 1 else groups
            op: ops.Filter = ops.Conv(self.window(extents), groups, layout, zero_point)
            if self.chance(0.2) and math.prod(extents) < 100:
                op = ops.ConvTranspose(replace(op.window, pads=()), groups, layout, zero_point)
            shape = (outputs, channels // groups, *op.window.kernel)
            weights, depth = self.whole(-127, 128, shape, np.int8), math.prod(shape[1:])
            y = self.add(op, x, weights, self.whole(-500, 500, outputs, np.int32))
            per_channel = layout.pack(1, outputs, (1,) * len(extents))
        multiplier = self.whole(2**30, 2**31, self.pick((), per_channel), np.int32)
        shift = self.array(-6 - depth.bit_length() // 2, np.int32)
        y = self.add(ops.Rescale(self.pick(*ops.Rounding)), y, multiplier, shift)
        y = self.cast(self.f("clamp", y, parameters=(-128, 127)), np.int8)
        return self.f("mul", self.cast(y, np.float32), self.array(0.05))
