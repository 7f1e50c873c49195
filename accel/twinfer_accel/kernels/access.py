"""Spells loads and stores for a target, and the rounding of floats to 16 bits."""

from dataclasses import replace

import numpy as np

from twinfer.graph.types import BFLOAT16, DType
from twinfer_accel.kernels.code import Address, Code, splat
from twinfer_accel.kernels.gpu import vectors
from twinfer_accel.kernels.scalars import FLOAT, HALF, c_type, in_registers, swizzle

_USHORT, _UINT = np.dtype("uint16"), np.dtype("uint32")

_WIDEN = """\
static inline __attribute__((always_inline)) {f} widen_{f}({u} bits)
{{
    {u} magnitude = (bits & 0x7FFF) << 13;
    {u} finite = as_{u}(as_{f}(magnitude) * 0x1p112f);
    magnitude = magnitude < 0x0F800000 ? finite : magnitude | 0x70000000;
    return as_{f}(magnitude | (bits & 0x8000) << 16);
}}"""


def load(code: Code, address: Address, width: int) -> str:
    """An expression for `width` elements in a row. Half comes out as float."""
    pointer, offset, dtype = address.pointer, address.offset, address.dtype
    if dtype == BFLOAT16:
        bits = load(code, replace(address, dtype=_USHORT), width)
        return f"as_{c_type(FLOAT, width)}({code.convert(bits, _USHORT, _UINT, width)} << 16)"
    if dtype == HALF and code.target.is_cpu:
        bits = load(code, Address(f"((__global const ushort *){pointer})", offset, _USHORT), width)
        vector, wide = c_type(FLOAT, width), code.convert(bits, _USHORT, _UINT, width)
        code.helper(_WIDEN.format(f=vector, u=c_type(_UINT, width)))
        return f"widen_{vector}({wide})"
    if (lanes := _aligned_lanes(code, address, width)) > 1:
        parts = (f"load_{c_type(dtype, lanes)}({address + i})" for i in range(0, width, lanes))
        return splat(", ".join(parts), in_registers(dtype), width)
    if dtype == HALF:
        return f"vload_half{_suffix(width)}(0, {address})"
    if width == 1:
        return _element(code, address)
    if code.target.is_cpu:
        return f"*(__global const {_unaligned(code, dtype, width)} *)&{_element(code, address)}"
    return f"vload{width}(0, {address})"


def store(code: Code, address: Address, width: int, value: str) -> None:
    code.write_store(lambda: _store(code, address, width, value))


def _store(code: Code, address: Address, width: int, value: str) -> None:
    if address.dtype == BFLOAT16:
        _store(code, replace(address, dtype=_USHORT), width, _as_bfloat16(code, value, width))
    elif (lanes := _aligned_lanes(code, address, width)) > 1:
        for i in range(0, width, lanes):
            part = value if lanes == width else f"({value}){swizzle(i, lanes)}"
            code.line(f"store_{c_type(address.dtype, lanes)}({part}, {address + i});")
    elif address.dtype == HALF:
        code.line(f"vstore_half{_suffix(width)}_rte({value}, 0, {address});")
    elif width == 1:
        code.line(f"{_element(code, address)} = {value};")
    elif code.target.is_cpu:
        vector = _unaligned(code, address.dtype, width)
        code.line(f"*(__global {vector} *)&{_element(code, address)} = {value};")
    else:
        code.line(f"vstore{width}({value}, 0, {address});")


def narrowed(code: Code, value: str, dtype: DType) -> str:
    """Name eight floats as the four words that hold them in a 16-bit type."""
    if dtype == BFLOAT16:
        return code.let(_UINT, 4, f"as_uint4({_as_bfloat16(code, value, 8)})", "bits")
    bits = code.let(_UINT, 4, "0", "bits")
    code.line(f"vstore_half8_rte({value}, 0, (half *)&{bits});")
    return bits


def _as_bfloat16(code: Code, value: str, width: int) -> str:
    """Name the bits of the nearest, or of the even one at a tie. A NaN stays one."""
    x, unsigned = code.let(FLOAT, width, value), c_type(_UINT, width)
    bits = code.let(_UINT, width, f"as_{unsigned}({x})")
    nearest = f"{bits} + 0x7FFF + ({bits} >> 16 & 1)"
    high = code.let(_UINT, width, f"({x} == {x} ? {nearest} : {bits} | 0x400000) >> 16")
    return code.let(_USHORT, width, code.convert(high, _UINT, _USHORT, width))


def round_to_half(code: Code, value: str, width: int) -> str:
    bits, suffix = code.name("bits"), _suffix(width)
    code.line(f"ushort {bits}[{width}];")
    code.line(f"vstore_half{suffix}_rte({value}, 0, (half *){bits});")
    return code.let(FLOAT, width, f"vload_half{suffix}(0, (half *){bits})")


def _element(code: Code, address: Address) -> str:
    """With a 32-bit offset, LLVM adds and widens anew for each access on a CPU."""
    return f"{address.pointer}[{address.offset.spelled('(long)' if code.target.is_cpu else '')}]"


def _aligned_lanes(code: Code, address: Address, width: int) -> int:
    """How many of `width` elements a GPU can move at once."""
    if code.target.is_cpu:
        return 1
    lanes = min(width, code.alignment(address) // address.dtype.itemsize)
    if lanes > 1:
        code.helper(vectors.accessors(address.dtype, lanes))
    return lanes


def _unaligned(code: Code, dtype: DType, width: int) -> str:
    vector = c_type(dtype, width)
    code.helper(f"typedef {vector} {vector}_u __attribute__((aligned({dtype.itemsize})));")
    return f"{vector}_u"


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""
