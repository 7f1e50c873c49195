"""A product of floats as three of TF32, which has their range but only 11 of their 24 bits.

Each factor is the sum of a high and a low part, and only the product of the low parts is left out.
That costs a term at most 16 units of roundoff. Tensor cores cut their sums short, so they add up
only one stage, small products first, which costs at most 24 more. Ordinary additions join the
stages. A plain sum of K terms may be off by K units, and usually by up to √K.

Under the precision tf32, each factor has only a high part, rounded to the nearest.
"""

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.gpu.hopper.instructions import LINE_BYTES, STEP_BYTES

FEWEST_TERMS = 128
"""From here on, the errors above are within those of a plain sum, even if all have one sign."""
STAGE = LINE_BYTES // 4
"""The terms that tensor cores add up."""
_STEPS = LINE_BYTES // STEP_BYTES
_KEPT = 0xFFFFE000
"""The bits of a float that TF32 has."""

HIGH_PART = f"""\
// An infinity or NaN is left to the low part, which meets only the high part of a weight.
static inline float high_part(float x)
{{
    return fabs(x) < INFINITY ? as_float(as_uint(x) & {_KEPT:#X}) : 0.0f;
}}

// The largest floats are cut short, so that they stay finite. Adding zero quiets a NaN.
static inline float nearest_part(float x)
{{
    return fabs(x) < 0x1.ffep127f ? as_float(as_uint(x) + 0x1000 & {_KEPT:#X}) : x + 0.0f;
}}"""

FRAGMENTS = """\
// A lane's share of 64 lines of floats, four values for each eight terms.
static inline void split_lines(Place lines, int parts, float *high, float *low)
{
    const uint item = get_local_id(0) % 128, line = item / 32 * 16 + item % 16;
    #pragma unroll
    for (int step = 0; step < 4; step++) {
        const uint chunk = (step * 2 + item % 32 / 16) ^ item % 8;
        uint x[4];
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
            : "r"(lines + line * 128 + chunk * 16) : "memory");
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const float whole = as_float(x[i]);
            high[step * 4 + i] = parts > 1 ? high_part(whole) : nearest_part(whole);
            low[step * 4 + i] = whole - high[step * 4 + i];
        }
    }
}"""


def can_split(weights: Array) -> bool:
    """Whether all high parts are finite."""
    return bool(weights.min(initial=0) > -(2.0**127) and weights.max(initial=0) < 2.0**127)


def parts(weights: Array) -> tuple[Array, Array]:
    """The high and the low part of float32 weights, each rounded to the nearest."""
    high = _rounded(weights)
    return high, _rounded(weights - high)


def _rounded(x: Array) -> Array:
    return np.asarray((x.view(np.uint32) + 0x1000) & _KEPT).view(np.float32)


def name(width: int, parts: int) -> str:
    return f"multiply_{'floats' if parts > 1 else 'rounded'}_{width}"


def multiplier(width: int, parts: int = 2) -> str:
    """Defines a function that sets the sums to a stage's products, and waits.

    `right` has `width` lines of high parts, and then as many of any low parts. The sums are dealt
    to the lanes as those of halves are.
    """
    count = width // 2
    operands = [
        *(
            f'"r"(as_uint({part}[{i}]))'
            for part in ("high", "low")[:parts]
            for i in range(4 * _STEPS)
        ),
        *(
            f'"l"(described(right, {part * width * LINE_BYTES + step * STEP_BYTES}))'
            for part in range(parts)
            for step in range(_STEPS)
        ),
    ]
    high, low = 0, _STEPS
    kinds = ((low, high), (high, low), (high, high)) if parts > 1 else ((high, high),)
    first_right = count + 4 * _STEPS * parts
    pairs = [(left + step, right + step) for left, right in kinds for step in range(_STEPS)]
    products = " \\\n".join(
        f'        "wgmma.mma_async.sync.aligned.m64n{width}k8.f32.tf32.tf32 {_listed(0, count)}, '
        f'{_listed(count + 4 * left, 4)}, %{first_right + right}, {min(number, 1)}, 1, 1; "'
        for number, (left, right) in enumerate(pairs)
    )
    sums = ", ".join(f'"=f"((sums)[{i}])' for i in range(count))
    return f"""\
#define {name(width, parts)}(ring, sums, left, right) do {{ \\
    float high[16], low[16]; \\
    split_lines(left, {parts}, high, low); \\
    __asm__ volatile(SM_90A "wgmma.fence.sync.aligned; " \\
{products} \\
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" \\
        : {sums} \\
        : {", ".join(operands)} : "memory"); }} while (0)"""


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def definitions(width: int, parts: int = 2) -> list[str]:
    """What a kernel needs, after the ring, to call that function."""
    return [HIGH_PART, FRAGMENTS, multiplier(width, parts)]
