"""Transcendental functions that a CPU can inline. PoCL's own are calls, some lane by lane."""

from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.scalars import FLOAT, INT, c_type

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


def call(code: Code, name: str, x: str, width: int) -> str:
    """An expression for one of `INLINED` on floats."""
    types = {"f": c_type(FLOAT, width), "i": c_type(INT, width)}
    for needed, body in _BODIES.items():
        if needed == name or f"{needed}_{{f}}" in _BODIES[name]:
            code.helper(_HEAD.format(name=needed, body=body.format(**types), **types))
    return f"{name}_{types['f']}({x})"
