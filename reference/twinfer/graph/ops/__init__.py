"""The primitives. Each one costs two implementations and a bound, so try a lowering first."""

from twinfer.graph.ops.base import Op
from twinfer.graph.ops.elementwise import BatchNorm, Cast, Elementwise, Function
from twinfer.graph.ops.linear import Conv, ConvTranspose, Filter, MatMul
from twinfer.graph.ops.movement import (
    BatchToSpace,
    Broadcast,
    Concat,
    DepthToSpace,
    Gather,
    Pad,
    PadMode,
    Permute,
    Reorder,
    Reshape,
    Slice,
    Split,
    Transfer,
    Transpose,
)
from twinfer.graph.ops.pooling import AveragePool, MaxPool, Pool
from twinfer.graph.ops.reduction import Reduce, Reduction, Softmax
from twinfer.graph.ops.resize import Interpolation, Nearest, Resize, Sampling
from twinfer.graph.ops.window import Window

PRIMITIVES: tuple[type[Op], ...] = (
    AveragePool,
    BatchNorm,
    BatchToSpace,
    Broadcast,
    Cast,
    Concat,
    Conv,
    ConvTranspose,
    DepthToSpace,
    Elementwise,
    Gather,
    MatMul,
    MaxPool,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Resize,
    Slice,
    Softmax,
    Split,
    Transpose,
)
"""What each twin implements and the harness bounds."""

ELEMENTWISE = (BatchNorm, Cast, Elementwise)
"""The primitives whose result at each position depends on that position alone."""

__all__ = [
    "ELEMENTWISE",
    "PRIMITIVES",
    "AveragePool",
    "BatchNorm",
    "BatchToSpace",
    "Broadcast",
    "Cast",
    "Concat",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "Elementwise",
    "Filter",
    "Function",
    "Gather",
    "Interpolation",
    "MatMul",
    "MaxPool",
    "Nearest",
    "Op",
    "Pad",
    "PadMode",
    "Permute",
    "Pool",
    "Reduce",
    "Reduction",
    "Reorder",
    "Reshape",
    "Resize",
    "Sampling",
    "Slice",
    "Softmax",
    "Split",
    "Transfer",
    "Transpose",
    "Window",
]
