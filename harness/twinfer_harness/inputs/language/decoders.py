"""Decoders with seeded weights and a cache, as PyTorch and ONNX Runtime's builder spell them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from twinfer.graph.types import Array

_BLOCK = 32

_AsTensor: TypeAlias = Callable[[Array, str], TensorProto]
"""Makes the constant of this name."""
_Attend: TypeAlias = Callable[..., str]
"""Adds a layer's attention, given its number, queries, keys and values."""


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 50
    layers: int = 1
    heads: int = 4
    groups: int = 2
    channels: int = 16
    hidden: int = 32
    positions: int = 2048

    @property
    def width(self) -> int:
        return self.heads * self.channels

    @property
    def caches(self) -> list[str]:
        return [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]


TINY = Sizes()


class _Graph:
    """`g.Add(x, y)` adds a node. An operand that is not a name becomes a constant."""

    def __init__(self, sizes: Sizes, four_bit: bool, as_tensor: _AsTensor, level: int) -> None:
        self.sizes, self.four_bit, self.random = sizes, four_bit, np.random.default_rng(0)
        self.as_tensor, self.level = as_tensor, level
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __getattr__(self, kind: str) -> Callable[..., str]:
        def add(*operands: Any, outputs: list[str] | None = None, **attributes: Any) -> str:
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            results = outputs or [f"{kind}_{len(self.nodes)}"]
            self.nodes.append(helper.make_node(kind, names, results, results[0], **attributes))
            return results[0]

        return add

    def constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(self.as_tensor(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, gain: float = 1) -> Array:
        return (self.random.random(shape, np.float32) - 0.5) * np.float32(gain * 12**0.5)

    def linear(self, x: str, depth: int, columns: int, outputs: list[str] | None = None) -> str:
        if not self.four_bit:
            return self.MatMul(x, self.weights(depth, columns, gain=depth**-0.5), outputs=outputs)
        codes = self.random.integers(0, 256, (columns, depth // _BLOCK, _BLOCK // 2), np.uint8)
        scales = self.weights(columns, depth // _BLOCK, gain=0.2 * depth**-0.5)
        sizes = {"K": depth, "N": columns, "block_size": _BLOCK, "accuracy_level": self.level}
        return self.MatMulNBits(x, codes, scales, domain="com.microsoft", outputs=outputs, **sizes)

    def norm(self, x: str) -> str:
        squares = self.ReduceMean(self.Pow(x, 2.0), axes=[-1])
        scaled = self.Mul(x, self.Div(1.0, self.Sqrt(self.Add(squares, 1e-5))))
        return self.Mul(self.weights(self.sizes.width, gain=0.1) + 1, scaled)

    def length(self, x: str) -> str:
        return self.Gather(self.Shape(x), 1)


def _angles(sizes: Sizes) -> Array:
    speeds = 1e4 ** -np.linspace(0, 1, sizes.channels // 2, endpoint=False)
    return np.arange(sizes.positions)[:, None] * speeds


def _spelled_out(g: _Graph) -> _Attend:
    """Attention as PyTorch exports it, with an additive mask and repeated keys."""
    sizes, total = g.sizes, g.length("attention_mask")
    held = g.Sub(total, g.length("input_ids"))
    positions = g.Range(held, total, 1)
    is_earlier = g.LessOrEqual(g.Range(0, total, 1), g.Unsqueeze(positions, [1]))
    is_seen = g.And(is_earlier, g.Greater(g.Unsqueeze("attention_mask", [1, 2]), 0))
    mask = g.Where(is_seen, 0.0, np.finfo(np.float32).min)
    cos, sin = (g.Gather(np.tile(f(_angles(sizes)), 2), positions) for f in (np.cos, np.sin))

    def in_heads(x: str, count: int) -> str:
        return g.Transpose(g.Reshape(x, [0, -1, count, sizes.channels]), perm=[0, 2, 1, 3])

    def rotated(x: str) -> str:
        half = sizes.channels // 2
        first, second = g.Slice(x, [0], [half], [3]), g.Slice(x, [half], [2**62], [3])
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(second), first, axis=3), sin))

    def cached(x: str, name: str) -> str:
        x = g.Concat(f"past_key_values.{name}", x, axis=2, outputs=[f"present.{name}"])
        x = g.Expand(g.Unsqueeze(x, [2]), [1, 1, sizes.heads // sizes.groups, 1, 1])
        return g.Reshape(x, [0, sizes.heads, -1, sizes.channels])

    def attend(layer: int, q: str, k: str, v: str) -> str:
        k = cached(rotated(in_heads(k, sizes.groups)), f"{layer}.key")
        v = cached(in_heads(v, sizes.groups), f"{layer}.value")
        scores = g.MatMul(rotated(in_heads(q, sizes.heads)), g.Transpose(k, perm=[0, 1, 3, 2]))
        y = g.MatMul(g.Softmax(g.Add(g.Mul(scores, sizes.channels**-0.5), mask)), v)
        return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, -1, sizes.width])

    return attend


def _grouped(g: _Graph) -> _Attend:
    """Attention as one `GroupQueryAttention`, which takes its lengths from the mask."""
    sizes = g.sizes
    lasts = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1]), 1), to=TensorProto.INT32)
    total = g.Cast(g.length("attention_mask"), to=TensorProto.INT32)
    cos, sin = (g.constant(f(_angles(sizes))) for f in (np.cos, np.sin))

    def attend(layer: int, q: str, k: str, v: str) -> str:
        names = f"{layer}.key", f"{layer}.value"
        return g.GroupQueryAttention(
            *(q, k, v, *(f"past_key_values.{name}" for name in names), lasts, total, cos, sin),
            outputs=[f"attention.{layer}", *(f"present.{name}" for name in names)],
            domain="com.microsoft",
            num_heads=sizes.heads,
            kv_num_heads=sizes.groups,
            do_rotary=1,
        )

    return attend


SPELLINGS = {"pytorch": _spelled_out, "onnxruntime": _grouped}


def decoder(
    spelling: str,
    four_bit: bool = False,
    sizes: Sizes = TINY,
    as_tensor: _AsTensor = numpy_helper.from_array,
    accuracy_level: int = 0,
) -> ModelProto:
    g, width, shared = (
        _Graph(sizes, four_bit, as_tensor, accuracy_level),
        sizes.width,
        sizes.groups * sizes.channels,
    )
    attend, x = SPELLINGS[spelling](g), g.Gather(g.weights(sizes.vocabulary, width), "input_ids")
    for layer in range(sizes.layers):
        y = g.norm(x)
        y = attend(layer, *(g.linear(y, width, columns) for columns in (width, shared, shared)))
        x = g.Add(x, g.linear(y, width, width))
        y = g.norm(x)
        gate, y = (g.linear(y, width, sizes.hidden) for _ in range(2))
        x = g.Add(x, g.linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), y), sizes.hidden, width))
    g.linear(g.norm(x), width, sizes.vocabulary, outputs=["logits"])

    declare = helper.make_tensor_value_info
    past: list[str | int] = ["batch", sizes.groups, "past", sizes.channels]
    inputs = [
        declare("input_ids", TensorProto.INT64, ["batch", "new"]),
        declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *(declare(f"past_key_values.{name}", TensorProto.FLOAT, past) for name in sizes.caches),
    ]
    names = ["logits", *(f"present.{name}" for name in sizes.caches)]
    outputs = [declare(name, TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def tokens(held: int, count: int, batch: int = 1, sizes: Sizes = TINY) -> dict[str, Array]:
    """The inputs for `count` tokens after `held`, other than the cache."""
    ids = np.random.default_rng(held).integers(0, sizes.vocabulary, (batch, count))
    return {"input_ids": ids, "attention_mask": np.ones((batch, held + count), np.int64)}


def cache(held: int, batch: int = 1, sizes: Sizes = TINY) -> dict[str, Array]:
    random, shape = np.random.default_rng(held), (batch, sizes.groups, held, sizes.channels)
    return {f"past_key_values.{x}": random.standard_normal(shape, np.float32) for x in sizes.caches}


def carried(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """The next call's cache."""
    presents = (name for name in outputs if name.startswith("present"))
    return {name.replace("present", "past_key_values"): outputs[name] for name in presents}
