"""C types and literals."""

import functools
import math
from typing import Any

import numpy as np

from twinfer.graph.types import BFLOAT16, DType

HALF, FLOAT, DOUBLE = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
BOOL, INT, LONG = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
CHAR, UCHAR, SHORT = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")
NARROW = (HALF, BFLOAT16)
"""The types that store a float in 16 bits."""

C_TYPES = {
    "float16": "half",
    "bfloat16": "ushort",
    "float32": "float",
    "float64": "double",
    "bool": "uchar",
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
}
"""A boolean is a byte that holds 0 or 1."""


@functools.cache
def c_type(dtype: DType, width: int = 1) -> str:
    return C_TYPES[dtype.name] + (str(width) if width > 1 else "")


def in_registers(dtype: DType) -> DType:
    """Half is only a way to store floats, so no device needs `cl_khr_fp16`."""
    return FLOAT if dtype in NARROW else dtype


def mask_type(dtype: DType) -> DType:
    """What a comparison of vectors gives, and what a choice between them takes."""
    return np.dtype(f"i{dtype.itemsize}")


def lowest(dtype: DType) -> float:
    return {"f": -math.inf, "b": 0}[dtype.kind] if dtype.kind in "fb" else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    return math.inf if dtype.kind == "f" else np.iinfo(dtype).max


def literal(value: float, dtype: DType, width: int = 1) -> str:
    """`value` in every lane. An integer saturates."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = dtype.type(value)
        digits = float_text(rounded)
        special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
        text = special.get(digits, f"{digits}f" if dtype == FLOAT else digits)
        return text if width == 1 and dtype == FLOAT else f"({c_type(dtype, width)})({text})"
    whole = int(
        bool(value) if dtype.kind == "b" else min(max(value, lowest(dtype)), highest(dtype))
    )
    text = str(whole) if abs(whole) < 2**31 else f"{whole % 2**64}UL"
    scalar = text if dtype == INT and abs(whole) < 2**31 else f"({c_type(dtype)}){text}"
    return scalar if width == 1 else f"({c_type(dtype, width)})({scalar})"


def float_text(value: np.floating[Any]) -> str:
    """The shortest digits that give `value` back, whatever `np.set_printoptions` says."""
    with np.printoptions(legacy=False):
        return str(value)


def swizzle(first: int, width: int) -> str:
    return ".s" + "".join(f"{lane:x}" for lane in range(first, first + width))
