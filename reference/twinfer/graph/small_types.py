"""The types of ml-dtypes: bfloat16, floats of 4 to 8 bits, and integers of 2 or 4 bits.

A network holds their values in float32, int8 or uint8, so no backend needs to know them.
"""

import numpy as np

from twinfer.graph.types import Array, DType

_HOLDERS: dict[str, DType] = {
    name: np.dtype(holder)
    for holder, names in {
        "float32": """
            bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
            float6_e2m3fn float6_e3m2fn float4_e2m1fn
        """,
        "int8": "int4 int2",
        "uint8": "uint4 uint2",
    }.items()
    for name in names.split()
}


def is_small(dtype: DType) -> bool:
    return dtype.type.__name__ in _HOLDERS


def holder(dtype: DType) -> DType:
    """The type in which a network holds the values of `dtype`. An ordinary type is its own."""
    return _HOLDERS.get(dtype.type.__name__, dtype)


def as_held(array: Array) -> Array:
    """The same values, in a type that a network can hold."""
    return array.astype(holder(array.dtype)) if is_small(array.dtype) else array
