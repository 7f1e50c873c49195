"""Sums of products."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops.base import Op, require, require_one_dtype
from twinfer.graph.ops.elementwise import broadcast_shapes
from twinfer.graph.ops.window import Window
from twinfer.graph.types import DataLayout, DType, Shape, TensorType


def _sum_dtype(x: TensorType, w: TensorType, zero_point: int) -> DType:
    """The type of the sums: int32 for any mix of integers of up to 16 bits. Integer sums wrap."""
    if all(factor.dtype.kind in "iu" and factor.dtype.itemsize <= 2 for factor in (x, w)):
        limits = np.iinfo(x.dtype)
        require(limits.min <= zero_point <= limits.max, f"{x} cannot hold {zero_point}")
        return np.dtype(np.int32)
    require_one_dtype((x, w))
    require(x.dtype.kind != "b" and zero_point == 0, f"cannot sum {x} less {zero_point}")
    return x.dtype


@dataclass(frozen=True)
class Filter(Op, ABC):
    """A convolution of either direction. Operands: x, weights and an optional bias.

    In either layout, weights are [outputs, inputs / groups, *kernel] and the bias is [outputs].
    `zero_point` is taken from an integer x before it is padded.
    """

    window: Window
    groups: int = 1
    layout: DataLayout = DataLayout.NCHW
    zero_point: int = 0
    arity = (2, 3)

    def _infer(self, x: TensorType, weights: TensorType, *bias: TensorType) -> TensorType:
        dtype = _sum_dtype(x, weights, self.zero_point)
        require(all(b.dtype == dtype for b in bias), f"the bias must be {dtype}")
        require(x.rank == weights.rank == len(self.window.kernel) + 2, f"{weights} against {x}")
        batch, channels, extents = self.layout.unpack(x.shape)
        outputs, depth = weights.shape[:2]
        require(
            self.groups > 0 and channels == depth * self.groups and outputs % self.groups == 0,
            f"weights {weights} in {self.groups} groups do not fit {channels} channels",
        )
        require(weights.shape[2:] == self.window.kernel, f"{weights} differs from the kernel shape")
        require(all(b.shape == (outputs,) for b in bias), f"the bias needs {outputs} elements")
        return TensorType(self.layout.pack(batch, outputs, self._extents(extents)), dtype)

    @abstractmethod
    def _extents(self, extents: Shape) -> Shape: ...


@dataclass(frozen=True)
class Conv(Filter):
    """Output o sums x[o × stride + tap × dilation − pad before] × w[tap]; padding reads as 0."""

    def _extents(self, extents: Shape) -> Shape:
        return self.window.positions(extents)


@dataclass(frozen=True)
class ConvTranspose(Filter):
    """Input i adds x[i] × w[tap] to output i × stride + tap × dilation − pad before.

    Pads crop the output. A negative pad extends it with elements that hold only the bias.
    """

    def _extents(self, extents: Shape) -> Shape:
        full = self.window.spread(extents)
        result = tuple(n - sum(pad) for n, pad in zip(full, self.window.pads))
        require(min(extents) > 0, "a spatial axis is empty")
        require(min(result) > 0, "the pads leave no output")
        return result


SMALLEST_BYTE_BLOCK = 2.0**-100
"""A run whose terms are all smaller than this is tiny."""


@dataclass(frozen=True)
class MatMul(Op):
    """[..., M, K] × [..., K, N]; the leading axes broadcast.

    `zero_point` is taken from an integer left operand. With `byte_block`, a backend may first
    round each run of that many terms of a float32 left operand to whole steps of the run's largest
    size over 127. A run that is not finite then becomes NaN, and a tiny one may become zero.
    """

    zero_point: int = 0
    byte_block: int = 0
    arity = (2, 2)

    def _infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = _sum_dtype(a, b, self.zero_point)
        may_round = self.byte_block > 0 and a.dtype == "float32"
        require(may_round or not self.byte_block, f"cannot round {a} in runs of {self.byte_block}")
        fits = min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2]
        require(fits, f"cannot multiply {a} by {b}")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), dtype)
