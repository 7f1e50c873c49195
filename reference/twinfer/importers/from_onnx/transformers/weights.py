"""Products and look-ups with weights of a few bits, which have a scale for each block."""

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.indexing import gather
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.recipes.movement import cut, unsqueeze
from twinfer.importers.value import Value

_GATHERED_BLOCK = 128
_LEVEL_OF_BYTES = 4


def matmul_n_bits(
    node: OnnxNode,
    a: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: None = None,
    bias: Value | None = None,
) -> Value:
    """Of the levels of accuracy, only that of bytes lets `a` be rounded."""
    depth, columns, block = (node.get(name, 0) for name in ("K", "N", "block_size"))
    require(min(depth, columns, block) > 0, "K, N and block_size must be positive")
    op, blocks = ops.Dequantize(_bits(node), block, depth), -(-depth // block)
    require(block % op.codes_per_byte == 0, f"a block of {block} does not fill whole bytes")
    codes = codes.reshape((columns, blocks * block // op.codes_per_byte))
    codes = cut(codes, {1: slice(-(-depth // op.codes_per_byte))})
    if zeros and zeros.dtype == np.uint8:
        packed = zeros.reshape((columns, -(-blocks // op.codes_per_byte)))
        zeros = cut(_unpacked(packed, op.bits), {1: slice(blocks)})
    by_block = (x.reshape((columns, blocks)).swap_axes(0, 1) for x in (scales, zeros) if x)
    in_bytes = node.get("accuracy_level", 0) == _LEVEL_OF_BYTES and a.dtype == np.float32
    weights = codes.swap_axes(0, 1).apply(op, *by_block)
    return matmul(a, weights, byte_block=block * in_bytes) + (bias or 0)


def gather_block_quantized(
    node: OnnxNode, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    """Only the rows that are looked up are widened. A uint8 holds several codes."""
    axis, along = table.axis(node.get("gather_axis", 0)), table.axis(node.get("quantize_axis", 1))
    block, is_packed = node.get("block_size", _GATHERED_BLOCK), table.dtype == np.uint8
    if axis == along or (is_packed and along != table.rank - 1):
        raise UnsupportedError(f"with blocks along axis {along}")
    require(block > 0, f"block_size is {block}")
    extent = table.shape[along] * (8 // _bits(node) if is_packed else 1)
    blocks = (*table.shape[:along], -(-extent // block), *table.shape[along + 1 :])
    require(scales.shape == blocks, f"blocks of {block} need {list(blocks)} scales")

    def codes(x: Value) -> Value:
        rows = gather(x, indices, axis)
        return (_unpacked(rows, _bits(node)) if is_packed else rows).cast(np.float32)

    def spread(rows: Value) -> Value:
        each_block = rows.constant(np.arange(extent) // block, np.int32)
        return gather(rows, each_block, along if along < axis else along + indices.rank - 1)

    middle = 2 ** (_bits(node) - 1) if is_packed else 0
    steps = codes(table) - (spread(codes(zeros)) if zeros else middle)
    return (steps * spread(gather(scales, indices, axis).widened())).cast(scales.dtype)


def _bits(node: OnnxNode) -> int:
    bits: int = node.get("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"with codes of {bits} bits")
    return bits


def _unpacked(x: Value, bits: int) -> Value:
    """The codes in each byte, along the last axis. The first lies in the low bits."""
    if bits == 8:
        return x
    places = x.constant([2**shift for shift in range(0, 8, bits)])
    codes = (unsqueeze(x, [-1]) / places).map(Function.FMOD, 2**bits)
    return codes.reshape((*x.shape[:-1], x.shape[-1] * places.size))
