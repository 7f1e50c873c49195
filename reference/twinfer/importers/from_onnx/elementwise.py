"""Arithmetic, logic, activations and casts."""

import functools
import math

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.recipes import elementwise as formulas
from twinfer.importers.recipes.elementwise import chained, logical_not, plain, rounded_once
from twinfer.importers.recipes.small_types import convert
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Holds `x` between two bounds, which default to the type's lowest and largest numbers."""
    largest = float(np.finfo(x.dtype).max) if x.dtype.kind == "f" else math.inf
    floor, ceiling = node.get("min", -largest), node.get("max", largest)
    if all(end is None or end.is_constant for end in (low, high)):
        return x.clamp(
            floor if low is None else low.scalar("min"),
            ceiling if high is None else high.scalar("max"),
        )
    x = x.clamp(low=floor) if low is None else x.map(Function.MAX, low.reshape(()))
    return x.clamp(high=ceiling) if high is None else x.map(Function.MIN, high.reshape(()))


def dropout(
    node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    trains = training is not None and training.scalar("training_mode")
    if trains and (ratio is None or ratio.scalar("a ratio")):
        raise UnsupportedError("in training mode")
    if not any(node.outputs[1:]):
        return [x]
    return [x, x.constant(1, x.dtype if node.opset < 10 else bool).broadcast(x.shape)]


def cast(node: OnnxNode, x: Value, like: Value | None = None) -> Value:
    dtype = to_dtype(node.get("to")) if like is None else like.element_type
    rounding = node.choice("round_mode", "up", "down", "nearest")
    return convert(x, dtype, saturate=node.get("saturate", 1), rounding=rounding)


def bit_shift(node: OnnxNode, x: Value, count: Value) -> Value:
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return x.map(Function.SHIFT_LEFT if is_left else Function.SHIFT_RIGHT, count)


def mean(node: OnnxNode, *operands: Value) -> Value:
    return functools.reduce(Value.__add__, operands) / len(operands)


def celu(node: OnnxNode, x: Value) -> Value:
    return formulas.elu(x, node.get("alpha"), width=node.get("alpha"))


def selu(node: OnnxNode, x: Value) -> Value:
    gamma: float = node.get("gamma")
    return formulas.elu(x, node.get("alpha")) * gamma


def gelu(node: OnnxNode, x: Value) -> Value:
    return formulas.gelu(x, approximate=node.choice("approximate", "none", "tanh") == "tanh")


def hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return formulas.hard_sigmoid(x, node.get("alpha"), node.get("beta"))


def mod(node: OnnxNode, a: Value, b: Value) -> Value:
    """The remainder. Without `fmod` it has the sign of the divisor, even if it is zero."""
    if node.get("fmod"):
        return a.map(Function.FMOD, b)
    rest = formulas.floor_mod(a, b)
    if a.dtype.kind != "f":
        return rest
    return rest.map(Function.EQUAL, 0).where((b < 0).where(b.constant(-0.0), 0), rest)


def prelu(node: OnnxNode, x: Value, slope: Value) -> Value:
    return x.map(Function.PRELU, slope) if x.dtype.kind == "f" else (x < 0).where(x * slope, x)


def erf(node: OnnxNode, x: Value) -> Value:
    """The error function, also of integers, which early opsets allow."""
    return (x if x.dtype.kind == "f" else x.as_float()).map(Function.ERF).cast(x.dtype)


def swish(node: OnnxNode, x: Value) -> Value:
    alpha: float = node.get("alpha")
    return x * (x * alpha).map(Function.SIGMOID)


def is_inf(node: OnnxNode, x: Value) -> Value:
    """Finds infinities. It skips the cast to float64 that PyTorch adds, which a device may lack."""
    match x.producer:
        case ops.Cast(), [narrow] if narrow.dtype.kind == "f" and x.dtype == np.float64:
            x = narrow
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    found = [x.map(Function.EQUAL, end) for flag, end in ends.items() if node.get(flag)]
    if not found:
        return x < -math.inf  # False everywhere.
    return chained(Function.MAX)(node, *found)


LOWERINGS: dict[str, Lowering] = {
    "Abs": plain(Function.ABS),
    "Acos": plain(Function.ACOS),
    "Acosh": plain(Function.ACOSH),
    "Add": plain(Function.ADD),
    "And": plain(Function.MIN),
    "Asin": plain(Function.ASIN),
    "Asinh": plain(Function.ASINH),
    "Atan": plain(Function.ATAN),
    "Atanh": plain(Function.ATANH),
    "BitShift": bit_shift,
    "BitwiseAnd": plain(Function.BIT_AND),
    "BitwiseNot": lambda node, x: x.map(Function.BIT_XOR, x.constant(~x.dtype.type(0))),
    "BitwiseOr": plain(Function.BIT_OR),
    "BitwiseXor": plain(Function.BIT_XOR),
    "Cast": cast,
    "CastLike": cast,
    "Ceil": plain(formulas.ceil),
    "Celu": rounded_once(celu),
    "Clip": clip,
    "Cos": plain(Function.COS),
    "Cosh": plain(Function.COSH),
    "Div": plain(Function.DIV),
    "Dropout": dropout,
    "Elu": rounded_once(lambda node, x: formulas.elu(x, node.get("alpha"))),
    "Equal": plain(Function.EQUAL),
    "Erf": erf,
    "Exp": plain(Function.EXP),
    "Expm1": plain(Function.EXPM1),
    "Floor": plain(Function.FLOOR),
    "Gelu": rounded_once(gelu),
    "Greater": lambda node, a, b: b < a,
    "GreaterOrEqual": lambda node, a, b: b <= a,
    "HardSigmoid": rounded_once(hard_sigmoid),
    "HardSwish": rounded_once(plain(formulas.hard_swish)),
    "Identity": lambda node, x: x,
    "IsInf": is_inf,
    "IsNaN": lambda node, x: logical_not(x.map(Function.EQUAL, x)),
    "LeakyRelu": lambda node, x: formulas.leaky_relu(x, node.get("alpha")),
    "Less": plain(Function.LESS),
    "LessOrEqual": plain(Function.LESS_EQUAL),
    "Log1p": plain(Function.LOG1P),
    "Max": chained(Function.MAX),
    "Mean": rounded_once(mean),
    "Min": chained(Function.MIN),
    "Mish": rounded_once(plain(formulas.mish)),
    "Mod": mod,
    "Mul": plain(Function.MUL),
    "Neg": plain(Function.NEG),
    "Not": plain(logical_not),
    "Or": plain(Function.MAX),
    "PRelu": prelu,
    "Pow": plain(formulas.power),
    "Reciprocal": lambda node, x: 1 / x,
    "Relu": plain(formulas.relu),
    "Round": plain(Function.ROUND),
    "Selu": rounded_once(selu),
    "Sigmoid": plain(Function.SIGMOID),
    "Sign": plain(formulas.sign),
    "Sin": plain(Function.SIN),
    "Sinh": plain(Function.SINH),
    "Softplus": rounded_once(plain(formulas.softplus)),
    "Softsign": rounded_once(plain(formulas.softsign)),
    "Sqrt": plain(Function.SQRT),
    "Sub": plain(Function.SUB),
    "Sum": rounded_once(chained(Function.ADD)),
    "Swish": rounded_once(swish),
    "Tan": plain(Function.TAN),
    "Tanh": plain(Function.TANH),
    "Where": plain(Function.WHERE),
    "Xor": lambda node, a, b: logical_not(a.map(Function.EQUAL, b)),
}
