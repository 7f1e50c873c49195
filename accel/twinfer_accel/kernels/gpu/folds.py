"""Combines what the items of a group, or several groups, have worked out apart.

Each combination has one order, so that every run gives the same bits.
"""

from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.index import Index, ceil_div
from twinfer_accel.kernels.rows import Combine
from twinfer_accel.kernels.scalars import FLOAT, INT

_RADIX = 8
"""How many items' values are combined after each barrier."""


def plus(m: Math, a: str, b: str) -> str:
    return f"{a} + {b}"


def radices(members: int) -> list[int]:
    return [min(members, _RADIX), *radices(members // _RADIX)] if members > 1 else []


def folded(
    m: Math, combine: Combine, own: str, thread: Index, members: int, stride: int = 1
) -> str:
    """Name, in each of a team's `members`, the combination of their scalars.

    They lie `stride` items apart. Both numbers are powers of two.
    """
    code = m.code
    can_shuffle = ptx.SHUFFLE in code.target.features and code.group_size % ptx.WARP == 0
    while can_shuffle and m.dtype == FLOAT and members > 1 and stride < ptx.WARP:
        code.helper(ptx.DEFINITIONS[ptx.SHUFFLE])
        own = m.let(combine(m, own, m.let(f"from_lane({own}, {stride})")))
        members, stride = members // 2, stride * 2
    for radix in radices(members):
        shared = code.local_array(m.dtype, code.group_size)
        code.line(f"{shared}[{thread}] = {own};")
        code.barrier()
        first = thread // (stride * radix) * (stride * radix) + thread % stride
        own, *others = (m.let(f"{shared}[{first + i * stride}]") for i in range(radix))
        for other in others:
            own = m.let(combine(m, own, other))
        stride *= radix
    return own


def sum_of_slices(code: Code, shared: str, own: str, thread: Index, across: int) -> str:
    """Name, in the first `across` items, the sums of the vectors of items `across` apart.

    `shared` has a vector for each item, and is not in use.
    """
    total, slices = code.let(FLOAT, LANES, own), code.group_size // across
    while slices > 1:
        code.line(f"{shared}[{thread}] = {total};")
        code.barrier()
        fewer = ceil_div(slices, 2 * _RADIX)
        with code.when(thread.within(0, fewer * across)):
            for start in range(fewer, slices, fewer):
                other = code.index("own", thread, fewer * across) + start * across
                with code.when(other.within(0, slices * across)):
                    code.line(f"{total} += {shared}[{other}];")
        slices = fewer
        if slices > 1:
            code.barrier()
    return total


def is_last_to_arrive(code: Code, thread: Index, arrivals: str, groups: int) -> str:
    """The condition under which this group sees what all `groups` have stored. None waits.

    `arrivals` is the address of their word of scratch.
    """
    code.helper(ptx.DEFINITIONS[ptx.FENCE])
    is_last = f"{code.local_array(INT, 1)}[0]"
    code.line("barrier(CLK_GLOBAL_MEM_FENCE);")
    with code.when([f"{thread} == 0"]):
        code.line("DEVICE_FENCE();")
        code.line(f"{is_last} = atomic_inc({arrivals}) == {groups - 1};")
        with code.when([is_last]):
            code.line(f"*({arrivals}) = 0;")
            code.line("DEVICE_FENCE();")
    code.barrier()
    return is_last
