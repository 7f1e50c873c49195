"""Small nodes of the operators that ONNX Runtime's tools put in transformers."""

import numpy as np
from onnx import helper

from support.onnx_cases import case
from support.onnx_models import single_node
from support.operands import Input, data, noise


def transformer_node(kind, *operands, **attributes):
    model, inputs = single_node(kind, *operands, **attributes)
    (node,) = model.graph.node
    if kind != "SimplifiedLayerNormalization":
        node.domain = "com.microsoft"
    if kind.startswith("Skip"):
        node.output[1:3] = "", ""
        del model.graph.output[1:3]
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, inputs


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def whole(values, dtype=np.int32):
    return Input(np.array(values, dtype))


def other(*shape):
    return Input(noise(*shape, 2)[..., 1].copy())


def grouped(tokens, held, ends, *rest, total=None, **attributes):
    """Four heads of 16 channels in two groups."""
    batch = len(ends)
    new = data(batch, tokens, 64), data(batch, tokens, 32), other(batch, tokens, 32)
    past = data(batch, 2, held, 16), other(batch, 2, held, 16)
    lengths = whole(np.subtract(ends, 1)), total or np.int32(max(ends))
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return case("GroupQueryAttention", *new, *past, *lengths, *rest, **attributes)


X, GAMMA, BETA = data(2, 5, 16), noise(16), noise(17)[:16]
ANGLES = np.cos(noise(20, 8)), np.sin(noise(20, 8))
NARROW_ANGLES = np.cos(noise(20, 2)), np.sin(noise(20, 2))
POSITIONS = whole([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int64)
MASK = whole([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
IDS = whole([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
PROJECTION = noise(16, 48) / 4, noise(48)
QKV = X, data(2, 7, 16), other(2, 7, 16)

CASES = [
    case("Attention", X, *PROJECTION, num_heads=2),
    case("Attention", X, *PROJECTION, MASK, None, data(1, 2, 5, 5), num_heads=2, scale=0.2),
    case("Attention", X, *PROJECTION, whole([3, 5]), num_heads=4, mask_filter_value=-2.0),
    case("Attention", X, *PROJECTION, whole([4, 5, 1, 2]), num_heads=1),
    case("Attention", X, *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case(
        "Attention",
        *(X, *PROJECTION, None, data(2, 2, 2, 3, 8)),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case("BiasGelu", X, GAMMA),
    case(
        "EmbedLayerNormalization",
        *(IDS, MASK, noise(10, 16), noise(9, 16), noise(2, 16), GAMMA, BETA, MASK),
        outputs=3,
    ),
    case(
        "EmbedLayerNormalization",
        *(IDS, None, noise(10, 16), noise(11, 16), None, GAMMA, BETA, None, IDS),
        epsilon=0.01,
        outputs=2,
    ),
    case("FastGelu", X),
    case("FastGelu", X, GAMMA),
    case("FusedMatMul", X, data(2, 7, 16), alpha=0.3, transB=1),
    case("FusedMatMul", X, data(5, 3), transA=1),
    case("GatherBlockQuantized", codes(10, 16), IDS, noise(10, 2), block_size=16),
    case("GatherBlockQuantized", codes(10, 24), IDS, noise(10, 3), codes(10, 2), block_size=16),
    case("GatherBlockQuantized", codes(10, 32), IDS, noise(10, 2), block_size=16, bits=8),
    case("Gelu", X),
    grouped(5, 0, [5, 5]),
    grouped(1, 6, [7, 4], *ANGLES, do_rotary=1),
    grouped(3, 6, [9], *ANGLES, do_rotary=1, rotary_interleaved=1, total=whole(9)),
    grouped(1, 6, [7], *ANGLES, whole([[11]], np.int64), do_rotary=1, scale=0.4),
    grouped(3, 0, [3], *ANGLES, whole([[2, 3, 4]], np.int64), do_rotary=1, softcap=1.5),
    grouped(4, 3, [7], local_window_size=2),
    grouped(4, 3, [7], None, None, None, data(1, 4, 4, 7), causal=0),
    grouped(1, 12, [5, 3]),
    case(
        "GroupQueryAttention",
        *(data(1, 3, 64), None, None, None, None, whole([2]), np.int32(3)),
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
    ),
    case("MatMulNBits", X, codes(7, 1, 8), noise(7) / 8, K=16, N=7, block_size=16),
    case(
        "MatMulNBits",
        *(data(1, 3, 41), codes(5, 3, 8), noise(5, 3) / 8, codes(5, 2), None, noise(5)),
        K=41,
        N=5,
        block_size=16,
    ),
    case("MatMulNBits", X, codes(7, 1, 8), noise(7) / 8, noise(7, 1) + 7, K=16, N=7, block_size=16),
    case("MatMulNBits", X, codes(7, 1, 16), noise(7) / 99, K=16, N=7, block_size=16, bits=8),
    case("MatMulNBits", X, codes(7, 1, 4), noise(7), K=16, N=7, block_size=16, bits=2),
    case("MultiHeadAttention", *QKV, noise(48), whole([6, 3]), num_heads=2),
    case("MultiHeadAttention", X, data(2, 2, 7, 8), other(2, 2, 7, 8), num_heads=2),
    case(
        "MultiHeadAttention",
        *(X, X, other(2, 5, 16), None, None, data(2, 1, 5, 8)),
        *(data(2, 2, 3, 8), other(2, 2, 3, 8)),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("RotaryEmbedding", data(2, 5, 32), POSITIONS, *ANGLES),
    case("RotaryEmbedding", data(2, 3, 5, 16), whole([7], np.int64), *ANGLES, interleaved=1),
    case("RotaryEmbedding", X, POSITIONS, *NARROW_ANGLES, num_heads=2, rotary_embedding_dim=4),
    case("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.01, axis=-1, stash_type=1),
    case("SkipLayerNormalization", X, other(2, 5, 16), GAMMA, BETA, GAMMA, outputs=4),
    case("SkipSimplifiedLayerNormalization", X, other(1, 5, 16), GAMMA, epsilon=0.1, outputs=4),
]
