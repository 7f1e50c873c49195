"""Products, attention, convolutions and pools, with the neighbours that fold into them."""

import math
from typing import Any

import numpy as np
from onnx.shape_inference import InferenceError

from twinfer_harness.search.runtimes.fuzz.graph import Graph, Tensor
from twinfer_harness.search.runtimes.fuzz.pointwise import activation


def _scaled(g: Graph, x: Tensor, factor: float) -> Tensor:
    kind, number = g.pick(("Mul", factor), ("Div", 1 / factor))
    return g.binary(kind, x, g.number(number, x))


def _transposed(g: Graph, x: Tensor) -> Tensor:
    axes = list(range(x.rank))
    last_two, rotated = [*axes[:-2], axes[-1], axes[-2]], [*axes[1:-1], 0, axes[-1]]
    return g("Transpose", x, perm=g.pick(last_two, last_two, rotated, g.permutation(x)))


def _batch_norm(g: Graph, x: Tensor) -> Tensor:
    channels = x.shape[1]
    scale, bias, mean = (g.weights(channels) for _ in range(3))
    variance = g.constant(g.rng.uniform(0.5, 2, channels))
    return g("BatchNormalization", x, scale, bias, mean, variance, epsilon=g.pick(1e-5, 0.1))


def _epilogue(g: Graph, x: Tensor, channels: int) -> Tensor:
    for _ in range(g.pick(0, 1, 1, 2, 3)):
        match g.pick("norm", "constant", "constant", "residual", "scale", "activation"):
            case "norm":
                x = _batch_norm(g, x)
            case "constant":
                x = g.binary(g.pick("Add", "Add", "Mul", "Mul", "Sub"), x, g.along(x, channels))
            case "residual":
                other = g.input(g.usually(x.shape, x.shape[1:], (*x.shape[:-1], 1)))
                x = g.binary(g.usually(g.pick("Add", "Add", "Sum"), "Sub", "Mul", "Max"), x, other)
            case "scale":
                x = _scaled(g, x, g.pick(0.25, -2))
            case _:
                x = activation(g, x)
    return x


def matmul(g: Graph, x: Tensor) -> Tensor:
    if g.maybe(0.3):
        x = _scaled(g, x, 0.5)
    if g.maybe(0.4):
        x = _transposed(g, x)
    terms = x.shape[-1]
    columns = g.pick(terms, terms, 1, 5, 16)
    match g.pick("weights", "weights", "input", "transposed", "vector"):
        case "input":
            other = g.input((*x.shape[:-2], terms, columns))
        case "transposed":
            other = _transposed(g, g.input((*x.shape[:-2], columns, terms)))
        case "vector":
            other = g.weights(terms, terms=terms)
        case _:
            other = g.weights(terms, columns, terms=terms)
    y = g("MatMul", x, other)
    return _epilogue(g, g.with_rank(y, max(y.rank, 2)), -1)


def gemm(g: Graph, x: Tensor) -> Tensor:
    x = g.with_rank(x, 2)
    if g.maybe(0.3):
        x = g("Transpose", x, perm=g.usually([1, 0], [0, 1]))
    flips_a, flips_b = g.pick(0, 0, 1), g.pick(0, 1)
    rows, terms = x.shape[::-1] if flips_a else x.shape
    columns = g.pick(rows, terms, 3)
    shape = (columns, terms) if flips_b else (terms, columns)
    other = g.weights(*shape, terms=terms) if g.maybe(0.7) else g.input(shape)
    bias = [g.weights(*g.pick((columns,), (rows, 1), (rows, columns), ()))] if g.maybe() else []
    factors = {"alpha": g.pick(1.0, 1.0, 0.5), "beta": g.pick(1.0, 1.0, 2.0, 0.0)}
    y = g("Gemm", x, other, *bias, transA=flips_a, transB=flips_b, **factors)
    if g.maybe(0.3):
        y = g("Transpose", y, perm=g.usually([1, 0], [0, 1]))
    return _epilogue(g, y, -1)


def attention(g: Graph, x: Tensor) -> Tensor:
    x = g.with_rank(x, 3)
    batch, length, width = x.shape
    heads = g.pick(1, 2, length)
    size = g.pick(4, 8, length)

    def projected(order: list[int]) -> Tensor:
        y = g("MatMul", x, g.weights(width, heads * size, terms=width))
        y = g.binary("Add", y, g.weights(heads * size)) if g.maybe() else y
        y = g.reshape(y, batch, length, heads, size)
        return g("Transpose", y, perm=g.usually(order, [0, 2, 1, 3], [0, 1, 2, 3]))

    query, key, value = projected([0, 2, 1, 3]), projected([0, 2, 3, 1]), projected([0, 2, 1, 3])
    if g.maybe(0.3):
        scores = g("MatMul", _scaled(g, query, 1 / math.sqrt(size)), key)
    else:
        scores = _scaled(g, g("MatMul", query, key), 1 / math.sqrt(size))
    causal = np.tri(length, k=g.usually(0, 1), dtype=bool)
    match g.pick("none", "causal", "where", "input"):
        case "causal":
            scores = g.binary("Add", scores, g.constant(np.where(causal, 0, g.usually(-1e4, -2))))
        case "where":
            scores = g(
                "Where", g.constant(causal, np.bool_), scores, g.constant(g.usually(-1e4, 0))
            )
        case "input":
            mask = g.input(g.pick((batch, 1, 1, length), (length, length), (length, 1)))
            scores = g.binary(g.usually("Add", "Mul"), scores, mask)
    mixed = g("MatMul", g("Softmax", scores, axis=g.usually(-1, -2, 1)), value)
    return g.reshape(g("Transpose", mixed, perm=[0, 2, 1, 3]), batch, length, -1)


def _padded(g: Graph, x: Tensor) -> Tensor:
    starts, ends = ([0, g.usually(0, 1), g.pick(0, 1, 1), g.usually(1, -1, 2)] for _ in range(2))
    value = [g.constant(g.usually(0, 1, -5))] if g.maybe() else []
    mode = g.usually("constant", "reflect", "edge")
    sides = np.array([starts, ends])
    cropped = x.shape + np.minimum(sides, 0).sum(axis=0)
    if mode == "reflect" and (sides.max(axis=0) >= cropped).any():
        raise InferenceError("the standard does not say how to reflect beyond an axis")
    return g("Pad", x, g.integers([*starts, *ends]), *value, mode=mode)


def _prologue(g: Graph, x: Tensor) -> Tensor:
    x = g.with_rank(x, 4)
    if g.maybe(0.2):
        x = g("Transpose", x, perm=g.usually([0, 3, 1, 2], [0, 2, 3, 1], [0, 1, 3, 2]))
    if g.maybe(0.2):
        x = g.with_rank(g.binary(g.pick("Mul", "Add"), x, g.along(x, 1)), 4)
    return _padded(g, x) if g.maybe(0.4) else x


def _window(g: Graph, kernel: list[int]) -> dict[str, Any]:
    window: dict[str, Any] = {
        "kernel_shape": kernel,
        "strides": g.pick([1, 1], [1, 1], [2, 2], [2, 1]),
    }
    if g.maybe(0.15):
        return window | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    return window | {"pads": [min(g.pick(0, 1, 1), extent - 1) for extent in 2 * kernel]}


def convolution(g: Graph, x: Tensor) -> Tensor:
    x = _prologue(g, x)
    channels, kernel = x.shape[1], g.pick([1, 1], [3, 3], [3, 3], [2, 3])
    groups = g.pick(1, 1, channels, 1 + (channels + 1) % 2)
    filters = groups * (g.pick(1, 2) if groups > 2 else g.pick(1, 3, 8, channels))
    window = _window(g, kernel)
    if "pads" in window:
        window["dilations"] = g.usually([1, 1], [2, 2], [1, 2])
    bias = [g.weights(filters)] if g.maybe() else []
    terms = channels // groups * math.prod(kernel)
    if "pads" in window and g.maybe(0.2):
        weights = g.weights(channels, filters // groups, *kernel, terms=terms)
        y = g("ConvTranspose", x, weights, *bias, group=groups, **window)
    else:
        weights = g.weights(filters, channels // groups, *kernel, terms=terms)
        y = g("Conv", x, weights, *bias, group=groups, **window)
    y = _epilogue(g, y, 1)
    return g("Transpose", y, perm=[0, 2, 3, 1]) if g.maybe(0.15) else y


def pool(g: Graph, x: Tensor) -> Tensor:
    x, window = _prologue(g, x), _window(g, g.pick([2, 2], [3, 3], [1, 3]))
    if "pads" in window:
        window["ceil_mode"] = g.usually(0, 1)
    match g.pick("max", "max", "average", "average", "global"):
        case "max":
            y = g("MaxPool", x, **window)
        case "average":
            y = g("AveragePool", x, count_include_pad=g.pick(0, 1), **window)
        case _:
            y = g(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    return _epilogue(g, y, 1)


PATTERNS = (matmul, matmul, gemm, attention, convolution, convolution, convolution, pool, pool)
