"""Instructions of aarch64 that a compiler does not find by itself, as C functions.

The CPU's flags choose an instruction. Each is given by its encoding: a distribution's PoCL compiles
for the oldest CPU, and leaves out a mnemonic that this lacks, with no error. On any other
processor they are plain C.
"""

from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.target import Target

DOT_PRODUCTS, BRAIN_FLOATS = "asimddp", "bf16"
FEATURES = frozenset({DOT_PRODUCTS, BRAIN_FLOATS})

_INLINE = "static inline __attribute__((always_inline))"


def _assembly(encoding: int) -> str:
    """A statement that applies an instruction to `sum`, `a` and `b`, in whichever registers."""
    numbers = ",".join(map(str, range(32)))
    lines = [
        ".ifndef .Lv0",
        f".irp number,{numbers}",
        r".set .Lv\\number, \\number",
        ".endr",
        ".endif",
        f".inst {encoding:#x} | .L%0 | (.L%1 << 5) | (.L%2 << 16)",
    ]
    text = r"\n".join(lines)
    return f'__asm__("{text}" : "+w"(sum) : "w"(a), "w"(b));'


_SIGNED_QUADS = f"""\
{_INLINE} int4 signed_quads_int4(int4 sum, int4 a, int4 b)
{{
#if defined(__aarch64__)
    {_assembly(0x4E809400)}  // sdot
#else
    for (int n = 0; n < 32; n += 8) sum += (a << n >> 24) * (b << n >> 24);
#endif
    return sum;
}}

{_INLINE} int8 signed_quads_int8(int8 sum, int8 a, int8 b)
{{
    return (int8)(signed_quads_int4(sum.lo, a.lo, b.lo), signed_quads_int4(sum.hi, a.hi, b.hi));
}}"""

_BRAIN_SQUARE = f"""\
{_INLINE} float4 brain_square(float4 sum, int4 a, int4 b)
{{
#if defined(__aarch64__)
    {_assembly(0x6E40EC00)}  // bfmmla
#else
    for (int word = 0; word < 2; word++, a = a.s1032, b = b.s1032) {{
        sum += as_float4(a.s0022 << 16) * as_float4(b.s0202 << 16);
        sum += as_float4(a.s0022 & ~0xFFFF) * as_float4(b.s0202 & ~0xFFFF);
    }}
#endif
    return sum;
}}"""

SOURCES = (_SIGNED_QUADS, _BRAIN_SQUARE)


def has_dot_products(target: Target) -> bool:
    return target.is_cpu and DOT_PRODUCTS in target.features


def dot_quads(code: Code, lanes: int) -> str:
    """Names f(sum, a, b), which adds to each lane the products of its four signed bytes.

    Eight lanes are a pair of registers.
    """
    code.helper(_SIGNED_QUADS)
    return f"signed_quads_int{lanes}"


def multiply_square(code: Code) -> str:
    """Names f(sum, a, b), which adds to 2 × 2 floats the product of two rows and two columns.

    Each of those is four bfloat16 terms. It flushes subnormals, and rounds to odd.
    """
    code.helper(_BRAIN_SQUARE)
    return "brain_square"
