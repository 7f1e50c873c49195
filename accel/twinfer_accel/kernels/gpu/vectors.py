"""Loads and stores of whole aligned vectors.

`vloadn` promises only an element's alignment, so a GPU's compiler splits it into scalars.
"""

from twinfer.graph.types import DType
from twinfer_accel.kernels.scalars import HALF, c_type

WIDEST = 16
"""Bytes in one access. Kernels assume that a tensor's storage starts at a multiple of this."""
UNALIGNED = "#define UNALIGNED"
"""Put first in a program, this withdraws that assumption."""

_WORDS = {2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}

_ACCESS = """\
static inline {vector} load_{name}(__global const {scalar} *from)
{{
#ifdef UNALIGNED
    return vload{half}{lanes}(0, from);
#else
    {words} bits = *(__global const {words} *)from;
    return {unpacked};
#endif
}}

static inline void store_{name}({vector} value, __global {scalar} *to)
{{
#ifdef UNALIGNED
    vstore{half}{lanes}{rounding}(value, 0, to);
#else
    {words} bits;
    {pack};
    *(__global {words} *)to = bits;
#endif
}}"""


def accessors(dtype: DType, lanes: int) -> str:
    """Defines `load_` and `store_` and the vector's type, for global memory."""
    name, words = c_type(dtype, lanes), _WORDS[dtype.itemsize * lanes]
    parts = {"name": name, "scalar": c_type(dtype), "lanes": lanes, "words": words}
    if dtype == HALF:
        return _ACCESS.format(
            **parts,
            vector=f"float{lanes}",
            half="_half",
            rounding="_rte",
            unpacked=f"vload_half{lanes}(0, (half *)&bits)",
            pack=f"vstore_half{lanes}_rte(value, 0, (half *)&bits)",
        )
    unpacked, pack = f"as_{name}(bits)", f"bits = as_{words}(value)"
    return _ACCESS.format(**parts, vector=name, half="", rounding="", unpacked=unpacked, pack=pack)
