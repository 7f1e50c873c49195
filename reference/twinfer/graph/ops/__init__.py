"""The primitives. Each one costs two implementations and a bound, so try a lowering first."""

from twinfer.graph.ops.base import Op
from twinfer.graph.ops.elementwise import BatchNorm, Cast, Elementwise, Function, Rescale, Rounding
from twinfer.graph.ops.linear import SMALLEST_BYTE_BLOCK, Conv, ConvTranspose, Filter, MatMul
from twinfer.graph.ops.movement import (
    BatchToSpace,
    Broadcast,
    Concat,
    DepthToSpace,
    Gather,
    GatherElements,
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
from twinfer.graph.ops.packed import Dequantize
from twinfer.graph.ops.pooling import AveragePool, MaxPool, Pool
from twinfer.graph.ops.recurrence import Recur
from twinfer.graph.ops.reduction import CumSum, Normalize, Reduce, Reduction, Softmax, TopIndices
from twinfer.graph.ops.resize import Interpolation, Nearest, Resize, Sampling
from twinfer.graph.ops.suppression import Suppress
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
    CumSum,
    DepthToSpace,
    Dequantize,
    Elementwise,
    Gather,
    GatherElements,
    MatMul,
    MaxPool,
    Normalize,
    Pad,
    Permute,
    Recur,
    Reduce,
    Rescale,
    Reshape,
    Resize,
    Slice,
    Softmax,
    Split,
    Suppress,
    TopIndices,
    Transpose,
)
"""What each twin implements and the harness bounds."""

ELEMENTWISE = (BatchNorm, Cast, Elementwise, Rescale)
"""The primitives whose result at each position depends on that position alone."""

__all__ = [
    "ELEMENTWISE",
    "PRIMITIVES",
    "SMALLEST_BYTE_BLOCK",
    "AveragePool",
    "BatchNorm",
    "BatchToSpace",
    "Broadcast",
    "Cast",
    "Concat",
    "Conv",
    "ConvTranspose",
    "CumSum",
    "DepthToSpace",
    "Dequantize",
    "Elementwise",
    "Filter",
    "Function",
    "Gather",
    "GatherElements",
    "Interpolation",
    "MatMul",
    "MaxPool",
    "Nearest",
    "Normalize",
    "Op",
    "Pad",
    "PadMode",
    "Permute",
    "Pool",
    "Recur",
    "Reduce",
    "Reduction",
    "Reorder",
    "Rescale",
    "Reshape",
    "Resize",
    "Rounding",
    "Sampling",
    "Slice",
    "Softmax",
    "Split",
    "Suppress",
    "TopIndices",
    "Transfer",
    "Transpose",
    "Window",
]
