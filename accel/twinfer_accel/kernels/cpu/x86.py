"""Integer instructions of x86 that a compiler does not find by itself, as C functions.

The CPU's flags choose an instruction. They are assembly, since the compiler may be older than the
CPU: it only has to know the registers. If it does not, a vector is halved, or spelled in plain C.
"""

from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.target import Target

_FUNCTION = """\
static inline __attribute__((always_inline)) {v} {name}_{v}({v} sum, {v} a, {v} b)
{{
#if defined({macro})
    {v} spare;
    __asm__("{assembly}" : "+{r}"(sum), "=&{r}"(spare) : "{r}"(a), "{r}"(b){more});
    return sum;
#else
    return {otherwise};
#endif
}}"""

_PAIRS = "sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)"
_BYTES = [f"(a >> {n} & 255) * (b << {24 - n} >> 24)" for n in (0, 8, 16, 24)]
_QUADS = " + ".join(["sum", *_BYTES])
_HALVES = "((sum + {} + {}) & 0xFFFF) | ((sum >> 16) + {} + {}) << 16".format(*_BYTES)
_EVENS = "as_int8(as_long4(sum) + (as_long4(a) << 32 >> 32) * (as_long4(b) << 32 >> 32))"


def is_available(target: Target) -> bool:
    return target.is_cpu and "avx2" in target.features


def has_vnni(target: Target) -> bool:
    return bool(target.features & {"avx512_vnni", "avx_vnni"})


def dot_pairs(code: Code, lanes: int) -> str:
    """Names f(sum, a, b), which adds to each lane the products of its two signed 16-bit halves."""
    assembly = "vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
    if has_vnni(code.target):
        assembly = _vnni(code.target, "vpdpwssd")
    return _define(code, "dot_pairs", lanes, assembly, _PAIRS)


def dot_quads(code: Code, lanes: int) -> str:
    """The same for four bytes: unsigned in a, signed in b. It needs VNNI."""
    return _define(code, "dot_quads", lanes, _vnni(code.target, "vpdpbusd"), _QUADS)


def dot_small_quads(code: Code, lanes: int) -> str:
    """The same without VNNI, for weights that `small_pairs` has split."""
    assembly = "vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
    return _define(code, "dot_small_quads", lanes, assembly, _QUADS, constant="0x10001")


def dot_quads_in_shorts(code: Code, lanes: int) -> str:
    """The same, but each 16-bit half of a lane keeps the sum of its own two products."""
    assembly = "vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
    return _define(code, "dot_quads_in_shorts", lanes, assembly, _HALVES)


def multiply_evens(code: Code, lanes: int) -> str:
    """Names f(sum, a, b), which adds the whole products of the even lanes to 64-bit sums."""
    return _define(code, "multiply_evens", lanes, "vpmuldq %3, %2, %1; vpaddq %1, %0, %0", _EVENS)


def accumulate_shorts(code: Code, total: str, a: str, b: str, lanes: int) -> None:
    """total += a × b, for ints that fit 16 bits. Intel's 32-bit multiply has half the speed."""
    code.line(f"{total} = {dot_pairs(code, lanes)}({total}, {a}, {b} & 0xFFFF);")


def _vnni(target: Target, instruction: str) -> str:
    encoding = "" if "avx512_vnni" in target.features else "%{vex%} "
    return f"{encoding}{instruction} %3, %2, %0"


def _define(
    code: Code, name: str, lanes: int, assembly: str, plain: str, constant: str | None = None
) -> str:
    """In `assembly`, %0 is the sum, %1 is spare, %2 and %3 are a and b, and %4 is `constant`."""
    halves = ", ".join(f"{name}_int8(sum.{half}, a.{half}, b.{half})" for half in ("lo", "hi"))
    forms = {8: ("__AVX2__", "x", plain), 16: ("__AVX512BW__", "v", f"(int16)({halves})")}
    for width, (macro, register, otherwise) in forms.items():
        if width <= lanes:
            parts = {"macro": macro, "r": register, "assembly": assembly, "otherwise": otherwise}
            more = f', "{register}"((int{width})({constant}))' if constant else ""
            code.helper(_FUNCTION.format(name=name, v=f"int{width}", more=more, **parts))
    return f"{name}_int{lanes}"
