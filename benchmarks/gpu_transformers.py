"""ViT-B/16 and BERT-base with seeded weights, as exporters write them and as PyTorch runs them.

Each network is written once, over layers that either add ONNX nodes or call PyTorch.
"""

import functools
import math
import zlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, LAYERS, TOKENS, WORDS = 768, 12, 12, 384, 30522
_PATCH, _SIDE, _CLASSES = 16, 224, 1000
_PATCHES = (_SIDE // _PATCH) ** 2


@functools.cache
def parameter(name, *shape, scale=0.1, offset=0.0):
    """Uniform values with this deviation and mean."""
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    return (values - 0.5) * np.float32(scale * math.sqrt(12)) + np.float32(offset)


def _dense(name, inputs, outputs):
    weights = parameter(f"{name}.weight", inputs, outputs, scale=inputs**-0.5)
    return weights, parameter(f"{name}.bias", outputs)


def _norm(name):
    return parameter(f"{name}.weight", WIDTH, offset=1), parameter(f"{name}.bias", WIDTH)


def _feed_forward(layers, name, x):
    hidden = layers.gelu(layers.dense(x, *_dense(f"{name}.up", WIDTH, 4 * WIDTH)))
    return layers.dense(hidden, *_dense(f"{name}.down", 4 * WIDTH, WIDTH))


def _self_attention(layers, name, x, mask=None):
    projections = [_dense(f"{name}.{role}", WIDTH, WIDTH) for role in ("query", "key", "value")]
    mixed = layers.attention(x, projections, mask)
    return layers.dense(mixed, *_dense(f"{name}.out", WIDTH, WIDTH))


def vit_b_16(layers, depth, image):
    filters = parameter("patches.weight", WIDTH, 3, _PATCH, _PATCH, scale=WIDTH**-0.5)
    x = layers.patches(image, filters, parameter("patches.bias", WIDTH))
    x = layers.prepend(parameter("class_token", 1, 1, WIDTH), x)
    x = layers.add(x, layers.constant(parameter("positions", 1, _PATCHES + 1, WIDTH)))
    for n in range(depth):
        x = layers.add(x, _self_attention(layers, f"{n}", layers.norm(x, *_norm(f"{n}.first"))))
        x = layers.add(x, _feed_forward(layers, f"{n}", layers.norm(x, *_norm(f"{n}.second"))))
    x = layers.first_token(layers.norm(x, *_norm("last")))
    return layers.dense(x, *_dense("head", WIDTH, _CLASSES))


def bert_base(layers, depth, words, attended):
    x = layers.look_up(parameter("words", WORDS, WIDTH), words)
    x = layers.add(x, layers.constant(parameter("positions", 1, TOKENS, WIDTH)))
    x, mask = layers.norm(x, *_norm("embeddings")), layers.mask(attended)
    for n in range(depth):
        x = layers.add(_self_attention(layers, f"{n}", x, mask), x)
        x = layers.norm(x, *_norm(f"{n}.first"))
        x = layers.norm(layers.add(_feed_forward(layers, f"{n}", x), x), *_norm(f"{n}.second"))
    return x


NETWORKS = {"vit_b_16": vit_b_16, "bert_base": bert_base}


def example_inputs(name, batch):
    """Random images, or random words of which the last sixth is padding."""
    random = np.random.default_rng(0)
    if name == "vit_b_16":
        return {"input": random.standard_normal((batch, 3, _SIDE, _SIDE), np.float32)}
    mask = np.tile(np.int64(np.arange(TOKENS) < TOKENS * 5 // 6), (batch, 1))
    return {"input_ids": random.integers(1, WORDS, mask.shape) * mask, "attention_mask": mask}


def as_onnx(name, batch, depth=LAYERS):
    inputs, layers = example_inputs(name, batch), _Nodes(batch)
    result = NETWORKS[name](layers, depth, *inputs)
    for key, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        layers.graph.input.append(helper.make_tensor_value_info(key, kind, array.shape))
    layers.graph.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, None))
    return layers.model


class _Nodes:
    def __init__(self, batch):
        graph, opset = helper.make_graph([], "transformer", [], []), helper.make_opsetid("", 17)
        self.model = helper.make_model(graph, opset_imports=[opset], ir_version=8)
        self.graph, self.batch = self.model.graph, batch

    def constant(self, array):
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, kind, *operands, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        result = f"{kind}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, names, [result], result, **attributes))
        return result

    def add(self, a, b):
        return self.node("Add", a, b)

    def dense(self, x, weights, bias):
        return self.add(self.node("MatMul", x, weights), bias)

    def norm(self, x, gain, bias):
        return self.node("LayerNormalization", x, gain, bias)

    def gelu(self, x):
        erf = self.node("Erf", self.node("Div", x, np.float32(math.sqrt(2))))
        return self.node("Mul", self.node("Mul", x, self.add(erf, np.float32(1))), np.float32(0.5))

    def attention(self, x, projections, mask):
        shape, orders = [0, 0, HEADS, -1], ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        queries, keys, values = (
            self.node("Transpose", self.node("Reshape", self.dense(x, *own), shape), perm=order)
            for own, order in zip(projections, orders)
        )
        scores = self.node("MatMul", queries, keys)
        scores = self.node("Div", scores, np.float32(math.sqrt(WIDTH // HEADS)))
        weights = self.node("Softmax", self.add(scores, mask) if mask else scores, axis=-1)
        mixed = self.node("Transpose", self.node("MatMul", weights, values), perm=orders[0])
        return self.node("Reshape", mixed, [0, 0, WIDTH])

    def mask(self, attended):
        kept = self.node("Cast", self.node("Unsqueeze", attended, [1, 2]), to=TensorProto.FLOAT)
        return self.node("Mul", self.node("Sub", np.float32(1), kept), np.finfo(np.float32).min)

    def look_up(self, table, words):
        return self.node("Gather", table, words)

    def patches(self, image, filters, bias):
        planes = self.node("Conv", image, filters, bias, strides=[_PATCH] * 2)
        return self.node("Transpose", self.node("Reshape", planes, [0, WIDTH, -1]), perm=[0, 2, 1])

    def prepend(self, token, x):
        return self.node("Concat", np.tile(token, (self.batch, 1, 1)), x, axis=1)

    def first_token(self, x):
        return self.node("Gather", x, 0, axis=1)


class TorchLayers:
    """With fused attention, and one product for the query, key and value."""

    def __init__(self, dtype):
        import torch

        self.torch, self.functional = torch, torch.nn.functional
        self.dtype, self._kept = dtype, {}

    def constant(self, *arrays):
        """The arrays side by side, copied to the device once."""
        key = tuple(map(id, arrays))
        if key not in self._kept:
            joined = self.torch.from_numpy(np.concatenate(arrays, axis=-1))
            self._kept[key] = joined.to("cuda", self.dtype)
        return self._kept[key]

    def add(self, a, b):
        return a + b

    def dense(self, x, weights, bias):
        return self.functional.linear(x, self.constant(weights).T, self.constant(bias))

    def norm(self, x, gain, bias):
        return self.functional.layer_norm(x, [WIDTH], self.constant(gain), self.constant(bias))

    def gelu(self, x):
        return self.functional.gelu(x)

    def attention(self, x, projections, mask):
        weights, bias = (self.constant(*arrays) for arrays in zip(*projections))
        heads = self.functional.linear(x, weights.T, bias).unflatten(-1, (3, HEADS, -1))
        mixed = self.functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), mask)
        return mixed.transpose(1, 2).flatten(2)

    def mask(self, attended):
        return (1 - attended[:, None, None].to(self.dtype)) * self.torch.finfo(self.dtype).min

    def look_up(self, table, words):
        return self.functional.embedding(words, self.constant(table))

    def patches(self, image, filters, bias):
        planes = self.functional.conv2d(image, self.constant(filters), self.constant(bias), _PATCH)
        return planes.flatten(2).transpose(1, 2)

    def prepend(self, token, x):
        return self.torch.cat([self.constant(token).expand(len(x), -1, -1), x], dim=1)

    def first_token(self, x):
        return x[:, 0]
