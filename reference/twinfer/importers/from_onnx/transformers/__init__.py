"""The operators that ONNX Runtime's optimiser, quantiser and model builder put in transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

from twinfer.errors import UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.microsoft import DOMAIN
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.transformers import attention, grouped, layers, rotary, weights
from twinfer.importers.translation import Lowering, as_list
from twinfer.importers.value import Value

_AT_REST = (0, "NONE")
"""An attribute that twinfer does not know is let through if it switches nothing on."""


@dataclass(frozen=True)
class _Operator:
    lowering: Lowering
    operands: str
    """A letter each: in capitals if it must be given. A dash is one that is not supported."""
    attributes: Mapping[str, type] = field(default_factory=dict)

    def __call__(self, node: OnnxNode, *operands: Value | None) -> list[Value]:
        """Half-precision operands go through as float32, so that each result is rounded once."""
        self._require_valid(node)
        operands = operands[: len(self.operands.rstrip("-"))]
        floats = (x.dtype for x in operands if x and x.dtype.kind == "f")
        dtype = next(floats, None)
        if self.lowering in _WIDEN_THEMSELVES or dtype is None:
            return as_list(self.lowering(node, *operands))
        results = as_list(self.lowering(node, *(x and x.widened() for x in operands)))
        return [y.cast(dtype) if y.dtype.kind == "f" else y for y in results]

    def _require_valid(self, node: OnnxNode) -> None:
        for at, (letter, name) in enumerate(zip_longest(self.operands, node.inputs)):
            if name and letter in ("-", None):
                raise UnsupportedError(f"with operand {at}")
            require(name or not (letter and letter.isupper()), f"operand {at} is missing")
        for name, value in node.attributes.items():
            if name in self.attributes:
                kind = self.attributes[name]
                require(isinstance(value, kind), f"{name} must be of type {kind.__name__}")
            elif value not in _AT_REST:
                raise UnsupportedError(f"with the attribute {name}")


_WIDEN_THEMSELVES = (layers.simplified_layer_normalization, weights.gather_block_quantized)
_NORM = {"epsilon": float}
_HEADS = {"num_heads": int, "scale": float}
_MASKED = {**_HEADS, "unidirectional": int, "mask_filter_value": float}
_GROUPED = {
    **_HEADS,
    "softcap": float,
    "qk_norm_epsilon": float,
    **dict.fromkeys(["kv_num_heads", "causal", "local_window_size", "smooth_softmax"], int),
    **dict.fromkeys(["do_rotary", "rotary_interleaved"], int),
}
_OPERATORS = {
    "Attention": _Operator(attention.attention, "XWbmpa", {**_MASKED, "qkv_hidden_sizes": tuple}),
    "BiasGelu": _Operator(layers.bias_gelu, "XB"),
    "EmbedLayerNormalization": _Operator(
        layers.embed_layer_normalization, "IsWPsGBmp", {**_NORM, "mask_index_type": int}
    ),
    "FastGelu": _Operator(layers.fast_gelu, "Xb"),
    "FusedMatMul": _Operator(
        layers.fused_matmul, "AB", {"alpha": float, "transA": int, "transB": int}
    ),
    "GatherBlockQuantized": _Operator(
        weights.gather_block_quantized,
        "XISz",
        dict.fromkeys(["bits", "block_size", "gather_axis", "quantize_axis"], int),
    ),
    "Gelu": _Operator(layers.bias_gelu, "X"),
    "GroupQueryAttention": _Operator(grouped.group_query_attention, "QkvkvLTcspa", _GROUPED),
    "MatMulNBits": _Operator(
        weights.matmul_n_bits,
        "ABSz-b",
        dict.fromkeys(["K", "N", "bits", "block_size", "accuracy_level"], int),
    ),
    "MultiHeadAttention": _Operator(attention.multi_head_attention, "Qkvbmakv", _MASKED),
    "QuickGelu": _Operator(layers.quick_gelu, "X", {"alpha": float}),
    "RotaryEmbedding": _Operator(
        rotary.rotary_embedding, "XPCS", {**_HEADS, "interleaved": int, "rotary_embedding_dim": int}
    ),
    "SkipLayerNormalization": _Operator(layers.skip_layer_normalization, "XSGbb", _NORM),
    "SkipSimplifiedLayerNormalization": _Operator(
        layers.skip_simplified_layer_normalization, "XSGb", _NORM
    ),
}
LOWERINGS: dict[str, Lowering] = {
    **{f"{DOMAIN}.{kind}": operator for kind, operator in _OPERATORS.items()},
    # ONNX Runtime keeps this one in the standard's domain.
    "SimplifiedLayerNormalization": _Operator(
        layers.simplified_layer_normalization, "XS", {**_NORM, "axis": int, "stash_type": int}
    ),
}
