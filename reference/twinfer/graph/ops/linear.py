"""Sums of products."""

from abc import abstractmethod
from dataclasses import dataclass

from twinfer.graph.ops.base import Op, require, require_float, require_one_dtype
from twinfer.graph.ops.elementwise import broadcast_shapes
from twinfer.graph.ops.window import Window
from twinfer.graph.types import DataLayout, Shape, TensorType


@dataclass(frozen=True)
class Filter(Op):
    """Operands: x, weights and an optional bias.

    In either layout, weights are [outputs, inputs / groups, *kernel] and the bias is [outputs].
    """

    window: Window
    groups: int = 1
    layout: DataLayout = DataLayout.NCHW
    arity = (2, 3)

    def _infer(self, *operands: TensorType) -> TensorType:
        x, weights, *bias = operands
        require_float(x)
        require_one_dtype(operands)
        require(x.rank == weights.rank == len(self.window.kernel) + 2, f"{weights} against {x}")
        batch, channels, extents = self.layout.unpack(x.shape)
        outputs, depth = weights.shape[:2]
        require(
            self.groups > 0 and channels == depth * self.groups and outputs % self.groups == 0,
            f"weights {weights} in {self.groups} groups do not fit {channels} channels",
        )
        require(weights.shape[2:] == self.window.kernel, f"{weights} differs from the kernel shape")
        require(all(b.shape == (outputs,) for b in bias), f"the bias needs {outputs} elements")
        return x.with_shape(self.layout.pack(batch, outputs, self._extents(extents)))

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
        window = self.window
        result = tuple(
            (n - 1) * stride + span - sum(pad)
            for n, stride, span, pad in zip(extents, window.strides, window.spans, window.pads)
        )
        require(min(result) > 0, "the pads leave no output")
        return result


@dataclass(frozen=True)
class MatMul(Op):
    """[..., M, K] × [..., K, N]; the leading axes broadcast."""

    arity = (2, 2)

    def _infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        require_float(a)
        require_one_dtype(operands)
        require(
            min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], f"cannot multiply {a} by {b}"
        )
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return a.with_shape((*batch, a.shape[-2], b.shape[-1]))
