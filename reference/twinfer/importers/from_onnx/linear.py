"""Convolution and matrix products."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.windows import padded_window, transposed_window
from twinfer.importers.recipes.elementwise import plain
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def conv(
    node: OnnxNode, x: Value, weights: Value, bias: Value | None = None, *, zero_point: int = 0
) -> Value:
    window = padded_window(node, x, weights.shape[2:])
    op = ops.Conv(window, node.get("group"), zero_point=zero_point)
    return x.apply(op, weights, bias)


def conv_transpose(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    weights.require_rank(3)
    groups = node.get("group")
    inputs, outputs, *kernel = weights.shape
    require(groups > 0 and inputs % groups == 0, f"{groups} groups do not divide {inputs} channels")
    by_group = weights.reshape((groups, inputs // groups, outputs, math.prod(kernel)))
    weights = by_group.swap_axes(1, 2).reshape((groups * outputs, inputs // groups, *kernel))
    window = transposed_window(node, x, tuple(kernel))
    return x.apply(ops.ConvTranspose(window, groups), weights, bias)


def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    """alpha × a × b + beta × c. From opset 29, `a` may be a vector or a stack of matrices."""
    require(b.rank == 2, f"{list(b.shape)} is not a matrix")
    alpha: float = node.get("alpha")
    beta: float = node.get("beta")
    a = a.swap_axes(-2, -1) if node.get("transA") and a.rank > 1 else a
    b = b.swap_axes(0, 1) if node.get("transB") else b
    is_plain_product = alpha == 1 and (c is None or beta == 0)
    y = matmul(a, b) if is_plain_product else matmul(a.widened(), b.widened())
    if y.dtype.kind != "f" and (alpha % 1 or beta % 1 or min(alpha, beta) < 0):
        y = y.cast(np.float64)
    y = y * alpha
    return (y if c is None or beta == 0 else y + c.cast(y.dtype) * beta).cast(a.dtype)


LOWERINGS: dict[str, Lowering] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Gemm": gemm,
    "MatMul": plain(matmul),
}
