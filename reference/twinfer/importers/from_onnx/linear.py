"""Convolution, pooling and matrix products."""

import math
from dataclasses import replace

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import plain
from twinfer.importers.recipes.linear import halves, matmul, padded_same, transposed_extents
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def conv(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    window = _padded_window(node, x, weights.shape[2:])
    return x.apply(ops.Conv(window, node.get("group", 1)), weights, *filter(None, [bias]))


def conv_transpose(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    groups = node.get("group", 1)
    inputs, outputs, *kernel = weights.shape
    require(groups > 0 and inputs % groups == 0, f"{groups} groups do not divide {inputs} channels")
    by_group = weights.reshape((groups, inputs // groups, outputs, math.prod(kernel)))
    weights = by_group.swap_axes(1, 2).reshape((groups * outputs, inputs // groups, *kernel))
    window = _transposed_window(node, x, tuple(kernel))
    return x.apply(ops.ConvTranspose(window, groups), weights, *filter(None, [bias]))


def max_pool(node: OnnxNode, x: Value) -> Value:
    window = _padded_window(node, x, node.get("kernel_shape"))
    return x.apply(ops.MaxPool(_with_ceil_mode(node, x, window)))


def average_pool(node: OnnxNode, x: Value) -> Value:
    declared = _padded_window(node, x, node.get("kernel_shape"))
    window = _with_ceil_mode(node, x, declared)
    if not node.get("count_include_pad"):
        return x.apply(ops.AveragePool(window))
    return x.apply(ops.AveragePool(window, counted=tuple(map(min, declared.pads, window.pads))))


def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    """From opset 29, `a` may be a vector or a stack of matrices."""
    require(b.rank == 2, f"{list(b.shape)} is not a matrix")
    alpha: float = node.get("alpha", 1)
    beta: float = node.get("beta", 1)
    a = a.swap_axes(-2, -1) if node.get("transA") and a.rank > 1 else a
    b = b.swap_axes(0, 1) if node.get("transB") else b
    y = matmul(a, b) * alpha
    return y if c is None or beta == 0 else y + c * beta


def _auto_pad(node: OnnxNode) -> str:
    """Some exporters write an empty string for the default."""
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def _explicit_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    rank = len(kernel)
    require(x.rank == rank + 2, f"a {rank}-D kernel does not fit {list(x.shape)}")
    require(node.get("kernel_shape", kernel) == kernel, "kernel_shape differs from the weights")
    ends = () if _auto_pad(node) == "VALID" else node.get("pads", ())
    require(len(ends) in (0, 2 * rank), f"pads needs {2 * rank} values")
    pads = tuple(zip(ends[:rank], ends[rank:]))
    return ops.Window(kernel, node.get("strides", ()), node.get("dilations", ()), pads)


def _padded_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    window, mode = _explicit_window(node, x, kernel), _auto_pad(node)
    if not mode.startswith("SAME"):
        return window
    return padded_same(window, x.shape[2:], extra_first=mode == "SAME_LOWER")


def _with_ceil_mode(node: OnnxNode, x: Value, window: ops.Window) -> ops.Window:
    """Pad for a last, partial position, unless it would start beyond the input."""
    if not node.get("ceil_mode"):
        return window
    pads = []
    for n, (before, after), stride, span in zip(
        x.shape[2:], window.pads, window.strides, window.spans
    ):
        last = math.ceil((before + n + after - span) / stride) * stride
        if last >= before + n:
            last -= stride
        overhang = last + span - before - n
        pads.append((before, after if 0 <= after - overhang < stride else max(overhang, 0)))
    return replace(window, pads=tuple(pads))


def _transposed_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    window, mode, rank = _explicit_window(node, x, kernel), _auto_pad(node), len(kernel)
    extras = node.get("output_padding", (0,) * rank)
    wanted = node.get("output_shape", ())[-rank:]
    require(len(extras) == rank and len(wanted) in (0, rank), f"the output is not {rank}-D")
    if not wanted and mode.startswith("SAME"):
        wanted = tuple(n * stride for n, stride in zip(x.shape[2:], window.strides))
    pads = window.pads
    if wanted:
        full = transposed_extents(window, x.shape[2:])
        totals = (n + extra - size for n, extra, size in zip(full, extras, wanted))
        pads = tuple(
            halves(total, extra_first=mode != "SAME_UPPER") if total > 0 else (0, total)
            for total in totals
        )
    return replace(window, pads=tuple((a, b - extra) for (a, b), extra in zip(pads, extras)))


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Gemm": gemm,
    "MatMul": plain(matmul),
    "MaxPool": max_pool,
}
