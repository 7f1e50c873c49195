"""Primitives that move elements without changing them."""

import enum
import math
from dataclasses import dataclass, replace

from twinfer.graph.ops.base import Op, require, require_axis, require_one_dtype
from twinfer.graph.ops.elementwise import broadcast_shapes
from twinfer.graph.ops.window import Pads
from twinfer.graph.types import DataLayout, Shape, TensorType


def inverse(perm: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def _infer(self, x: TensorType) -> TensorType:
        require(
            all(extent >= 0 for extent in self.shape) and math.prod(self.shape) == x.size,
            f"cannot reshape {x} to {list(self.shape)}",
        )
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Reorder(Op):
    """A reordering of axes, in either spelling."""

    perm: tuple[int, ...]

    @property
    def sources(self) -> tuple[int, ...]:
        """The input axis behind each output axis."""
        return self.perm

    def _infer(self, x: TensorType) -> TensorType:
        require(sorted(self.perm) == list(range(x.rank)), f"{list(self.perm)} does not permute {x}")
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            quantization = replace(quantization, axis=self.sources.index(quantization.axis))
        return TensorType(tuple(x.shape[axis] for axis in self.sources), x.dtype, quantization)


@dataclass(frozen=True)
class Transpose(Reorder):
    """`perm[i]` names the source of output axis i, as in NumPy."""


@dataclass(frozen=True)
class Permute(Reorder):
    """`perm[i]` names the destination of input axis i."""

    @property
    def sources(self) -> tuple[int, ...]:
        return inverse(self.perm)


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape

    def _infer(self, x: TensorType) -> TensorType:
        require(
            broadcast_shapes(x.shape, self.shape) == self.shape,
            f"cannot broadcast {x} to {list(self.shape)}",
        )
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Slice(Op):
    """Output i reads start + i × step on each axis. A step may be negative."""

    starts: Shape
    steps: Shape
    sizes: Shape

    def _infer(self, x: TensorType) -> TensorType:
        require(
            len(self.starts) == len(self.steps) == len(self.sizes) == x.rank,
            f"the slice differs in rank from {x}",
        )
        for start, step, size, extent in zip(self.starts, self.steps, self.sizes, x.shape):
            ends = (start, start + (size - 1) * step)
            inside = size > 0 and min(ends) >= 0 and max(ends) < extent
            require(step != 0 and (size == 0 or inside), f"the slice leaves {x}")
        return x.with_shape(self.sizes)


class PadMode(enum.Enum):
    """As in `numpy.pad`."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"
    WRAP = "wrap"


@dataclass(frozen=True)
class Pad(Op):
    pads: Pads
    mode: PadMode = PadMode.CONSTANT
    value: float = 0

    def _infer(self, x: TensorType) -> TensorType:
        require(len(self.pads) == x.rank, f"the pads differ in rank from {x}")
        for pad, extent in zip(self.pads, x.shape):
            require(min(pad) >= 0, "pads must not be negative")
            require(
                extent or not any(pad) or self.mode is PadMode.CONSTANT,
                "an empty axis has nothing to repeat",
            )
        return x.with_shape(tuple(n + sum(pad) for n, pad in zip(x.shape, self.pads)))


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    arity = (1, None)

    def _infer(self, *operands: TensorType) -> TensorType:
        first = operands[0]
        require_axis(self.axis, first)
        require_one_dtype(operands)
        for part in operands:
            require(
                part.rank == first.rank
                and _resized(part, self.axis, 0).shape == _resized(first, self.axis, 0).shape,
                f"cannot join {first} and {part} on axis {self.axis}",
            )
        return _resized(first, self.axis, sum(part.shape[self.axis] for part in operands))


@dataclass(frozen=True)
class Split(Op):
    axis: int
    sizes: Shape

    def _infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require_axis(self.axis, x)
        require(
            self.sizes
            and all(size >= 0 for size in self.sizes)
            and sum(self.sizes) == x.shape[self.axis],
            f"sizes {list(self.sizes)} do not split axis {self.axis} of {x}",
        )
        return tuple(_resized(x, self.axis, size) for size in self.sizes)


@dataclass(frozen=True)
class Gather(Op):
    """Operands: x and indices. Negative indices count from the end.

    An index outside the axis is an `OperandError`, unless the result is empty.
    """

    axis: int
    arity = (2, 2)

    def _infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(self.axis, x)
        require(indices.dtype.kind == "i", f"indices must be signed integers, not {indices}")
        require(x.shape[self.axis] or not indices.size, "cannot gather from an empty axis")
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])


@dataclass(frozen=True)
class GatherElements(Op):
    """Each index replaces its own coordinate on `axis`. Indices are treated as in `Gather`."""

    axis: int
    arity = (2, 2)

    def _infer(self, x: TensorType, indices: TensorType) -> TensorType:
        Gather(self.axis).result_types([x, indices])
        others = zip(_resized(indices, self.axis, 0).shape, x.shape)
        require(
            indices.rank == x.rank and all(ours <= theirs for ours, theirs in others),
            f"indices {indices} do not fit {x}",
        )
        return x.with_shape(indices.shape)


@dataclass(frozen=True)
class BatchToSpace(Op):
    """The batch, read as [block rows, block columns, batch], interleaves into H and W."""

    block: tuple[int, int]
    crops: Pads = ((0, 0), (0, 0))
    layout: DataLayout = DataLayout.NHWC

    def _infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4 and min(self.block) > 0, f"block {self.block} does not fit {x}")
        batch, channels, extents = self.layout.unpack(x.shape)
        cells = math.prod(self.block)
        spatial = tuple(n * b - sum(crop) for n, b, crop in zip(extents, self.block, self.crops))
        require(
            batch % cells == 0 and min(*spatial, *map(min, self.crops)) >= 0,
            f"block {self.block} with crops {self.crops} does not fit {x}",
        )
        return x.with_shape(self.layout.pack(batch // cells, channels, spatial))


@dataclass(frozen=True)
class DepthToSpace(Op):
    """Channels, read as [block rows, block columns, channels], interleave into H and W."""

    block: int
    layout: DataLayout = DataLayout.NHWC

    def _infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4 and self.block > 0, f"block {self.block} does not fit {x}")
        batch, channels, extents = self.layout.unpack(x.shape)
        require(channels % self.block**2 == 0, f"block {self.block} does not divide {x}")
        spatial = tuple(n * self.block for n in extents)
        return x.with_shape(self.layout.pack(batch, channels // self.block**2, spatial))


def _resized(tensor: TensorType, axis: int, extent: int) -> TensorType:
    return tensor.with_shape((*tensor.shape[:axis], extent, *tensor.shape[axis + 1 :]))


@dataclass(frozen=True)
class Transfer(Op):
    """The edge between two backends: a copy, or with `imported` memory that both adopt.

    `optimize` inserts these and the runtime runs them; no backend sees one.
    """

    imported: bool = False

    def _infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    @property
    def label(self) -> str:
        return "Import" if self.imported else "CopyBetweenBackends"
