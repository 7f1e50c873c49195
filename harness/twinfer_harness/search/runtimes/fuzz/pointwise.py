"""Norms and activations, spelled out as exporters write them."""

import math

import numpy as np
from onnx import TensorProto

from twinfer_harness.search.runtimes.fuzz.graph import Graph, Tensor


def _axes(g: Graph, x: Tensor) -> list[int]:
    return g.usually(g.pick([-1], [-1], [x.rank - 1], [-2, -1]), [g.axis(x)], [0, -1])


def _square(g: Graph, x: Tensor) -> Tensor:
    return g("Mul", x, x) if g.maybe(0.25) else g("Pow", x, g.constant(g.usually(2, 4)))


def _over_root(g: Graph, x: Tensor, mean_square: Tensor) -> Tensor:
    epsilon = g.number(g.pick(1e-5, 1e-6, 0.1), mean_square)
    if g.usually(True, False):
        root = g("Sqrt", g.binary("Add", mean_square, epsilon))
    else:
        root = g.binary("Add", g("Sqrt", mean_square), epsilon)
    match g.pick("divide", "divide", "reciprocal", "one over", "power"):
        case "reciprocal":
            return g.binary("Mul", x, g("Reciprocal", root))
        case "one over":
            return g.binary("Mul", x, g("Div", g.number(1, root), root))
        case "power":
            return g.binary("Mul", x, g("Pow", root, g.constant(g.usually(-1, -2))))
    return g.binary("Div", x, root)


def _affine(g: Graph, x: Tensor, axis: int = -1) -> Tensor:
    x = g.binary(g.usually("Mul", "Add"), x, g.along(x, axis))
    return g.binary(g.usually("Add", "Sub"), x, g.along(x, axis)) if g.maybe(0.8) else x


def layer_norm(g: Graph, x: Tensor) -> Tensor:
    axes, keepdims = _axes(g, x), g.usually(1, 0)
    mean = g.reduce(g.usually("ReduceMean", "ReduceMax"), x, axes, keepdims)
    centred = g.binary("Sub", x, mean)
    squares = _square(g, centred if g.maybe(0.8) else g.binary("Sub", x, mean))
    variance = g.reduce("ReduceMean", squares, g.usually(axes, [g.axis(squares)]), keepdims)
    return _affine(g, _over_root(g, g.usually(centred, x), variance))


def rms_norm(g: Graph, x: Tensor) -> Tensor:
    kind = g.pick("ReduceMean", "ReduceMean", "ReduceSum")
    return _affine(g, _over_root(g, x, g.reduce(kind, _square(g, x), _axes(g, x), g.usually(1, 0))))


def unit_length(g: Graph, x: Tensor) -> Tensor:
    length = g.reduce(g.usually("ReduceL2", "ReduceL1"), x, [g.axis(x)], g.usually(1, 0))
    return g.binary("Div", x, g(g.pick("Max", "Add"), length, g.number(g.pick(1e-6, 2), length)))


def skip_layer_norm(g: Graph, x: Tensor) -> Tensor:
    x = g.with_rank(x, g.usually(3, 2, 4))
    if g.maybe():
        x = g.binary("Add", x, g.along(x, -1))
    x = g.binary("Add", x, g.input(g.usually(x.shape, x.shape[1:], (*x.shape[:-1], 1))))
    axis = g.usually(-1, -2, 0)
    shape = g.usually(x.shape[axis:], (1,))
    bias = [g.weights(*shape)] if g.maybe(0.8) else []
    return g(
        "LayerNormalization", x, g.weights(*shape), *bias, axis=axis, epsilon=g.pick(1e-5, 0.1)
    )


def group_norm(g: Graph, x: Tensor) -> Tensor:
    x = g.with_rank(x, 4)
    groups = g.pick(*(count for count in (1, 2, 4) if x.shape[1] % count == 0))
    grouped = g.reshape(x, *g.usually((x.shape[0], groups, -1), (1, groups, -1)))
    scale = g.usually(g.constant(np.ones(groups)), g.weights(groups))
    bias = g.usually(g.constant(np.zeros(groups)), g.weights(groups))
    normal = g("InstanceNormalization", grouped, scale, bias, epsilon=g.pick(1e-5, 0.1))
    return _affine(g, g.reshape(normal, *x.shape), 1)


def softmax(g: Graph, x: Tensor) -> Tensor:
    axes, keepdims = [g.pick(-1, g.axis(x))], g.usually(1, 0)
    if g.maybe(0.7):
        x = g("Sub", x, g.reduce("ReduceMax", x, g.usually(axes, [g.axis(x)]), keepdims))
    powers = g("Exp", x)
    total = g.reduce(g.usually("ReduceSum", "ReduceMean"), powers, axes, keepdims)
    return g.binary("Sub", x, g("Log", total)) if g.maybe(0.3) else g.binary("Div", powers, total)


def _gated(g: Graph, x: Tensor, step: Tensor) -> Tensor:
    """x · (1 + step) / 2, in any of its orders."""
    gate, half = g.binary("Add", step, g.number(1, x)), g.number(0.5, x)
    first, second, third = g.pick((x, gate, half), (x, half, gate), (gate, half, x))
    return g.binary("Mul", g.binary("Mul", first, second), third)


def gelu(g: Graph, x: Tensor) -> Tensor:
    if g.maybe():
        x = g.binary("Add", x, g.along(x, -1))
    kind, factor = g.pick(("Div", math.sqrt(2)), ("Mul", math.sqrt(0.5)))
    return _gated(g, x, g("Erf", g.binary(kind, x, g.number(factor, x))))


def tanh_gelu(g: Graph, x: Tensor) -> Tensor:
    cube = g("Pow", x, g.constant(g.usually(3, 2))) if g.maybe() else g("Mul", x, g("Mul", x, x))
    inner = g.binary("Add", x, g.binary("Mul", cube, g.number(0.044715, x)))
    return _gated(g, x, g("Tanh", g.binary("Mul", inner, g.number(math.sqrt(2 / math.pi), x))))


def swish(g: Graph, x: Tensor) -> Tensor:
    scaled = g.binary("Mul", x, g.number(1.702, x)) if g.maybe() else x
    if g.usually(False, True):
        x = g.input(x.shape)
    if g.maybe(0.7):
        return g.binary("Mul", x, g("Sigmoid", scaled))
    return g.binary("Div", x, g.binary("Add", g("Exp", g("Neg", scaled)), g.number(1, x)))


def hard_swish(g: Graph, x: Tensor) -> Tensor:
    if g.maybe(0.3):
        gate = g("HardSigmoid", x, alpha=g.pick(1 / 6, 0.2), beta=g.usually(0.5, 0.25))
        return g.binary("Mul", x, gate)
    shifted = g.binary("Add", x, g.number(3, x))
    match g.pick("clip", "relu", "max"):
        case "clip":
            gate = g("Clip", shifted, g.constant(g.usually(0, 1)), g.constant(g.usually(6, 4)))
        case "relu":
            gate = g.binary("Min", g("Relu", shifted), g.number(6, x))
        case _:
            gate = g.binary("Min", g.binary("Max", shifted, g.number(0, x)), g.number(6, x))
    kind, factor = g.pick(("Div", 6), ("Mul", 1 / 6))
    if g.maybe():
        return g.binary(kind, g.binary("Mul", x, gate), g.number(factor, x))
    gate = g.binary(kind, gate, g.number(factor, x))
    return g.binary("Mul", x, gate) if g.maybe() else gate


def mish(g: Graph, x: Tensor) -> Tensor:
    spelled = g("Log", g.binary("Add", g("Exp", x), g.number(1, x)))
    soft = g.pick(spelled, g("Softplus", x))
    return g.binary("Mul", x, g("Tanh", soft)) if g.maybe(0.7) else soft


def leaky_relu(g: Graph, x: Tensor) -> Tensor:
    slope = g.number(g.pick(0.1, 0.1, 2, -0.5), x) if g.maybe(0.7) else g.along(x, 1)
    match g.pick("max", "relus", "where", "operator"):
        case "max":
            return g.binary(g.usually("Max", "Min"), x, g.binary("Mul", x, slope))
        case "relus":
            negative = g.binary("Mul", g("Relu", g("Neg", x)), slope)
            return g.binary(g.pick("Sub", "Add"), g("Relu", x), negative)
        case "where":
            condition = g(g.pick("Greater", "Less"), x, g.number(0, x))
            condition = g("Not", condition) if g.maybe() else condition
            return g("Where", condition, x, g.binary("Mul", x, slope))
    return g("PRelu", x, slope)


def activation(g: Graph, x: Tensor) -> Tensor:
    """One operator, of those that join the kernel before them."""
    low, high = g.pick(-1, 0, 0, 0.5), g.usually(g.pick(1, 6), -0.5)
    match g.pick("Relu", "Relu", "Clip", "Clip", "Max", "Min", "alpha", "other"):
        case "Clip":
            bounds = g.usually(g.constant(low), None), g.usually(g.constant(high), None)
            return g("Clip", x, *bounds)
        case "Max":
            return g.binary("Max", x, g.number(low, x))
        case "Min":
            return g.binary("Min", x, g.number(high, x))
        case "alpha":
            return g(g.pick("LeakyRelu", "Elu", "HardSigmoid"), x, alpha=g.pick(0.1, 1.5, -0.5))
        case "other":
            return g(g.pick("Sigmoid", "Tanh", "Abs", "Neg", "HardSwish", "Softsign", "Selu"), x)
    return g("Relu", x)


def clamps(g: Graph, x: Tensor) -> Tensor:
    return activation(g, activation(g, x))


def arithmetic(g: Graph, x: Tensor) -> Tensor:
    """Constants in a row, which fold into each other or do nothing."""
    for _ in range(g.pick(1, 2, 3)):
        kind = g.pick("Add", "Sub", "Mul", "Div")
        neutral = g.number(0 if kind in ("Add", "Sub") else 1, x)
        x = g.binary(kind, x, g.pick(neutral, g.number(g.pick(-2, 3), x), g.along(x, g.axis(x))))
    return x


def casts(g: Graph, x: Tensor) -> Tensor:
    """A trip through another type, which only looks as if it did nothing."""
    for _ in range(g.pick(1, 2)):
        x = g("Cast", x, to=g.pick(TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL))
    return g("Cast", x, to=TensorProto.FLOAT)


PATTERNS = (
    *(layer_norm, layer_norm, rms_norm, unit_length, skip_layer_norm, group_norm, softmax),
    *(gelu, tanh_gelu, swish, hard_swish, mish, leaky_relu, clamps, arithmetic, casts),
)
