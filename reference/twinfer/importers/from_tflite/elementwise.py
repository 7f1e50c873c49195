"""Arithmetic, activations and casts."""

from typing import Any

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes import elementwise as formulas
from twinfer.importers.recipes.elementwise import chained, plain, rounded_once
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def dequantize(node: TfliteNode, x: Value) -> Value:
    if x.dtype != np.float16:
        raise UnsupportedError(f"on {x.dtype} tensors")
    return x.cast(np.float32)


def floor_div(a: Value, b: Value) -> Value:
    """The floor of the exact quotient, which a rounded one can pass: 1 / 0.1 is just below 10."""
    if a.dtype.kind == "f":
        fraction = formulas.floor_mod(a, b) / b
        is_positive = a.constant(0) < fraction  # It is NaN for an infinite operand.
        return (a / b - is_positive.where(fraction, 0)).map(Function.ROUND)
    is_floored = a.map(Function.FMOD, b).map(Function.EQUAL, formulas.floor_mod(a, b))
    return a / b - formulas.logical_not(is_floored).cast(a.dtype)


def gelu(node: TfliteNode, x: Value) -> Value:
    return formulas.gelu(x, approximate=node.options(tflite.GeluOptions).Approximate())


def leaky_relu(node: TfliteNode, x: Value) -> Value:
    return formulas.leaky_relu(x, node.options(tflite.LeakyReluOptions).Alpha())


def _arithmetic(function: Function, table: Any) -> Lowering:
    return lambda node, a, b: activated(a.map(function, b), node.options(table))


LOWERINGS: dict[str, Lowering] = {
    "ABS": plain(Function.ABS),
    "ADD": _arithmetic(Function.ADD, tflite.AddOptions),
    "ADD_N": rounded_once(chained(Function.ADD)),
    "CAST": lambda node, x: x.cast(node.result_types[0]),
    "CEIL": plain(formulas.ceil),
    "COS": plain(Function.COS),
    "DENSIFY": lambda node, x: x,
    "DEQUANTIZE": dequantize,
    "DIV": _arithmetic(Function.DIV, tflite.DivOptions),
    "ELU": rounded_once(plain(formulas.elu)),
    "EXP": plain(Function.EXP),
    "FLOOR": plain(Function.FLOOR),
    "FLOOR_DIV": rounded_once(plain(floor_div)),
    "FLOOR_MOD": plain(formulas.floor_mod),
    "GELU": rounded_once(gelu),
    "HARD_SWISH": rounded_once(plain(formulas.hard_swish)),
    "LEAKY_RELU": leaky_relu,
    "LOG": plain(Function.LOG),
    "LOGISTIC": plain(Function.SIGMOID),
    "MAXIMUM": plain(Function.MAX),
    "MINIMUM": plain(Function.MIN),
    "MUL": _arithmetic(Function.MUL, tflite.MulOptions),
    "NEG": plain(Function.NEG),
    "POW": plain(formulas.power),
    "PRELU": plain(Function.PRELU),
    "RELU": plain(formulas.relu),
    "RELU6": lambda node, x: x.clamp(0.0, 6.0),
    "RELU_0_TO_1": lambda node, x: x.clamp(0.0, 1.0),
    "RELU_N1_TO_1": lambda node, x: x.clamp(-1.0, 1.0),
    "ROUND": plain(Function.ROUND),
    "RSQRT": rounded_once(plain(formulas.rsqrt)),
    "SIGN": plain(formulas.sign),
    "SIN": plain(Function.SIN),
    "SQRT": plain(Function.SQRT),
    "SQUARE": plain(formulas.square),
    "SQUARED_DIFFERENCE": rounded_once(lambda node, a, b: formulas.square(a - b)),
    "SUB": _arithmetic(Function.SUB, tflite.SubOptions),
    "TANH": plain(Function.TANH),
}
