"""A node's kernel, strides, dilations and padding modes, as a window with explicit pads."""

import math
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, Shape
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.linear import halves, padded_same
from twinfer.importers.value import Value


def padded_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    window, mode = _explicit_window(node, x, kernel), _auto_pad(node)
    if not mode.startswith("SAME"):
        return window
    return padded_same(window, x.shape[2:], extra_first=mode == "SAME_LOWER")


def with_ceil_mode(node: OnnxNode, x: Value, window: ops.Window) -> ops.Window:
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


def transposed_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    window, mode, rank = _explicit_window(node, x, kernel), _auto_pad(node), len(kernel)
    extras = node.get("output_padding", (0,) * rank)
    wanted = node.get("output_shape", ())[-rank:]
    require(len(extras) == rank and len(wanted) in (0, rank), f"the output is not {rank}-D")
    if not wanted and mode.startswith("SAME"):
        wanted = tuple(n * stride for n, stride in zip(x.shape[2:], window.strides))
    pads = window.pads
    if wanted:
        full = window.spread(x.shape[2:])
        totals = (n + extra - size for n, extra, size in zip(full, extras, wanted))
        pads = tuple(
            halves(total, extra_first=mode != "SAME_UPPER") if total > 0 else (0, total)
            for total in totals
        )
    return replace(window, pads=tuple((a, b - extra) for (a, b), extra in zip(pads, extras)))


def tap_coordinates(window: ops.Window, extents: Shape) -> tuple[Array, Array]:
    """Where each tap lies, as [axes, windows, taps], and whether that is inside the `extents`."""
    outputs = np.indices(window.positions(extents)).reshape(len(extents), -1, 1)
    taps = np.indices(window.kernel).reshape(len(extents), 1, -1)
    strides, dilations, befores, limits = (
        np.reshape(values, (-1, 1, 1))
        for values in (window.strides, window.dilations, [a for a, _ in window.pads], extents)
    )
    at = outputs * strides + taps * dilations - befores
    return at, np.asarray(((at >= 0) & (at < limits)).all(axis=0))


def _auto_pad(node: OnnxNode) -> str:
    """The padding mode. Some exporters write an empty string for the default."""
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def _explicit_window(node: OnnxNode, x: Value, kernel: Shape) -> ops.Window:
    rank = len(kernel)
    require(x.rank == rank + 2, f"a {rank}-D kernel does not fit {list(x.shape)}")
    require(node.get("kernel_shape", kernel) == kernel, "kernel_shape differs from the weights")
    ends = () if _auto_pad(node) == "VALID" else node.get("pads", ())
    require(len(ends) in (0, 2 * rank), f"pads needs {2 * rank} values")
    pads = tuple(zip(ends[:rank], ends[rank:]))
    return ops.Window(kernel, node.get("strides", ()), node.get("dilations", ()), pads)
