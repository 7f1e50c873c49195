"""Arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.recipes import elementwise as formulas
from twinfer.importers.recipes.elementwise import chained, plain
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SELU_ALPHA = 1.67326319217681884765625
_SELU_GAMMA = 1.05070102214813232421875


def clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if all(end is None or end.is_constant for end in (low, high)):
        return x.clamp(
            node.get("min", -math.inf) if low is None else low.array("min").item(),
            node.get("max", math.inf) if high is None else high.array("max").item(),
        )
    x = x if low is None else x.map(Function.MAX, low.reshape(()))
    return x if high is None else x.map(Function.MIN, high.reshape(()))


def dropout(
    node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    trains = training is not None and training.array("training_mode").item()
    if trains and (ratio is None or ratio.array("a ratio").item()):
        raise UnsupportedError("in training mode")
    mask = np.broadcast_to(np.ones((), x.dtype if node.opset < 10 else bool), x.shape)
    return [x, x.constant(mask, mask.dtype)]


def mean(node: OnnxNode, *operands: Value) -> Value:
    return functools.reduce(Value.__add__, operands) / len(operands)


def celu(node: OnnxNode, x: Value) -> Value:
    alpha = node.get("alpha", 1)
    return formulas.elu(x, alpha, width=alpha)


def selu(node: OnnxNode, x: Value) -> Value:
    gamma: float = node.get("gamma", _SELU_GAMMA)
    return formulas.elu(x, node.get("alpha", _SELU_ALPHA)) * gamma


def gelu(node: OnnxNode, x: Value) -> Value:
    return formulas.gelu(x, approximate=node.choice("approximate", "none", "tanh") == "tanh")


def hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return formulas.hard_sigmoid(x, node.get("alpha", 0.2), node.get("beta", 0.5))


def _logical(formula: Callable[..., Value]) -> Lowering:
    """Logic as arithmetic on 0 and 1, where any result but 0 is true."""
    return lambda node, *operands: formula(*(x.cast(np.uint8) for x in operands)).cast(bool)


LOWERINGS: dict[str, Lowering] = {
    "Abs": plain(Function.ABS),
    "Add": plain(Function.ADD),
    "And": _logical(lambda a, b: a * b),
    "Cast": lambda node, x: x.cast(to_dtype(node.get("to"))),
    "CastLike": lambda node, x, like: x.cast(like.dtype),
    "Ceil": plain(formulas.ceil),
    "Celu": celu,
    "Clip": clip,
    "Div": plain(Function.DIV),
    "Dropout": dropout,
    "Elu": lambda node, x: formulas.elu(x, node.get("alpha", 1)),
    "Exp": plain(Function.EXP),
    "Floor": plain(Function.FLOOR),
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": plain(formulas.hard_swish),
    "Identity": lambda node, x: x,
    "LeakyRelu": lambda node, x: x.map(Function.PRELU, node.get("alpha", 0.01)),
    "Max": chained(Function.MAX),
    "Mean": mean,
    "Min": chained(Function.MIN),
    "Mish": plain(formulas.mish),
    "Mul": plain(Function.MUL),
    "Neg": plain(Function.NEG),
    "Not": _logical(lambda x: x - 1),
    "Or": _logical(lambda a, b: a + b),
    "PRelu": plain(Function.PRELU),
    "Pow": plain(formulas.power),
    "Reciprocal": lambda node, x: 1 / x,
    "Relu": plain(formulas.relu),
    "Round": plain(formulas.round_half_even),
    "Selu": selu,
    "Sigmoid": plain(Function.SIGMOID),
    "Softsign": lambda node, x: x / (abs(x) + 1),
    "Sqrt": plain(Function.SQRT),
    "Sub": plain(Function.SUB),
    "Sum": chained(Function.ADD),
    "Swish": lambda node, x: x * (x * node.get("alpha", 1)).map(Function.SIGMOID),
    "Tanh": plain(Function.TANH),
    "Xor": _logical(lambda a, b: a - b),
}
