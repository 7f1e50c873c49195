"""Transcendental functions that a CPU can inline. PoCL's own are calls, some lane by lane."""

from twinfer_accel.kernels.code import Code, lanes_of, splat
from twinfer_accel.kernels.scalars import DOUBLE, FLOAT, INT, c_type

_HEAD = "static inline __attribute__((always_inline)) {f} {name}_{f}({f} x)\n{{\n{body}\n}}"

_BODIES = {
    "exp": """\
    // Many CPUs take a hundred cycles to underflow, so what comes out as zero is not computed.
    {i} vanishes = x < -104.0f;
    x = vanishes ? ({f})(0.0f) : x;
    x = x > 89.0f ? ({f})(89.0f) : x;
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
    {f} shifted = x * 1.44269504f + 12582912.0f;
    {f} n = shifted - 12582912.0f;
    {f} r = x - n * 0.693359375f;
    r = r + n * 2.12194440e-4f;
    {f} p = r * (1.0f / 5040) + (1.0f / 720);
    p = p * r + (1.0f / 120);
    p = p * r + (1.0f / 24);
    p = p * r + (1.0f / 6);
    p = p * r + 0.5f;
    p = p * (r * r) + r;
    p = p + 1.0f;
    // Two factors make 2^n, so that neither leaves the normal range.
    {i} k = as_{i}(shifted) - 0x4B400000;
    {i} low = k >> 1;
    p = p * as_{f}((low + 127) << 23) * as_{f}((k - low + 127) << 23);
    return vanishes ? ({f})(0.0f) : p;""",
    "erf": """\
    // A minimax ratio in x^2, good to 8 ULP. From 3.92 on, erf rounds to 1.
    {f} s = x * x;
    {f} p = s * 2.0501063e-06f + 0.00028487807f;
    p = p * s + 0.003765448f;
    p = p * s + 0.052748203f;
    p = p * s + 0.19040266f;
    p = p * s + 1.1283791f;
    {f} q = s * 3.8091668e-05f + 0.0011624929f;
    q = q * s + 0.01496888f;
    q = q * s + 0.11410752f;
    q = q * s + 0.5020727f;
    q = q * s + 1.0f;
    {f} y = s > 15.3664f ? x : x * (p / q);
    y = y > 1.0f ? ({f})(1.0f) : y;
    return y < -1.0f ? ({f})(-1.0f) : y;""",
    "tanh": """\
    // A minimax polynomial below 0.625, where the formula for large values would cancel.
    {i} sign = as_{i}(x) & (int)0x80000000;
    {f} size = as_{f}(as_{i}(x) ^ sign), s = x * x;
    {f} p = s * -0.005660153f + 0.020591166f;
    p = p * s - 0.053721137f;
    p = p * s + 0.13331129f;
    p = p * s - 0.3333326f;
    {f} small = p * s * size + size;
    {f} large = 1.0f - 2.0f / (exp_{f}(size > 10.0f ? ({f})(20.0f) : size + size) + 1.0f);
    return as_{f}(as_{i}(size < 0.625f ? small : large) | sign);""",
}

INLINED = frozenset(_BODIES)

_SINE = (
    -2.38837217604e-08,
    2.75250696718e-06,
    -0.000198408614986,
    0.00833333105028,
    -0.166666666245,
)
"""(sin(r) / r − 1) / r² as a polynomial in r², within a quarter turn, highest power first."""
_FAR = "0x1p19f"
"""Below this, the count of half turns times the leading bits of π is exact."""


def call(code: Code, name: str, x: str, width: int) -> str:
    """An expression for one of `INLINED` on floats."""
    types = {"f": c_type(FLOAT, width), "i": c_type(INT, width)}
    for needed, body in _BODIES.items():
        if needed == name or f"{needed}_{{f}}" in _BODIES[name]:
            code.helper(_HEAD.format(name=needed, body=body.format(**types), **types))
    return f"{name}_{types['f']}({x})"


def wave(code: Code, name: str, x: str, width: int) -> str:
    """Name the `sin` or `cos` of floats, which is worked out in doubles. Far lanes make a call."""

    def double(expression: str) -> str:
        return code.let(DOUBLE, width, expression)

    floats, ints = c_type(FLOAT, width), c_type(INT, width)
    is_near = code.let(INT, width, f"({x} > -{_FAR}) & ({x} < {_FAR})")
    near = code.let(FLOAT, width, f"{is_near} ? {x} : ({floats})(0.0f)")
    angle, shift = double(code.convert(near, FLOAT, DOUBLE, width)), 0.5 * (name == "cos")
    # Adding 1.5 * 2^52 rounds to a whole number.
    whole = double(f"{double(f'{angle} * M_1_PI + {shift}')} + 0x1.8p52 - 0x1.8p52")
    turns = double(f"{whole} - {shift}")
    rest = double(f"{angle} - {turns} * 0x1.921fb544p+1 - {turns} * 0x1.0b4611a626331p-33")
    square, total = double(f"{rest} * {rest}"), double(str(_SINE[0]))
    for coefficient in *_SINE[1:], 1.0:
        total = double(f"{total} * {square} + {coefficient}")
    size = code.let(FLOAT, width, code.convert(f"{rest} * {total}", DOUBLE, FLOAT, width))
    sign = f"{code.convert(whole, DOUBLE, INT, width)} << 31"
    result = code.let(FLOAT, width, f"as_{floats}(as_{ints}({size}) ^ {sign})")
    with code.when([f"__builtin_expect(!({' & '.join(lanes_of(is_near, width))}), 0)"]):
        called = splat(", ".join(f"{name}({lane})" for lane in lanes_of(x, width)), FLOAT, width)
        code.line(f"{result} = {is_near} ? {result} : {called};")
    return result
