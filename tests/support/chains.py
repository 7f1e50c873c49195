"""A chain's instructions in portable OpenCL C, so that chains run on the emulated GPU.

OpenCL C has no barrier for a part of a group, so only members that fill one may have barriers.
"""

from dataclasses import replace

from support import warps
from twinfer_accel.kernels.gpu.hopper import chain

INSTRUCTIONS = """
#define MEET(number, count) whole_group_barrier()
#define OPEN_POOL(pool, bytes) __local uchar pool[bytes] __attribute__((aligned(16)))
#define anew(value) (value)
#define count_done(counter) (DEVICE_FENCE(), atomic_inc(counter))
#define await_done(counter, count) while (atomic_or(counter, 0) < (count))
#define bring_to_cache(from, bytes)

static inline __attribute__((always_inline)) void whole_group_barrier(void)
{
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}
"""


def calling_stores(helper):
    """If a store of halves is inlined here, PoCL takes its `bits` to be the same in all items."""
    return helper.replace("inline void store_half", "__attribute__((noinline)) void store_half")


def emulate(monkeypatch):
    kernel_of, can_be_member, function = chain.kernel_of, chain.can_be_member, chain._function
    swaps = warps.SWAPS | {chain.INSTRUCTIONS: INSTRUCTIONS}

    def portable(members, target):
        kernel = kernel_of(members, target)
        return replace(
            kernel, helpers=tuple(calling_stores(swaps.get(x, x)) for x in kernel.helpers)
        )

    def ending_in_a_barrier(member):
        """PoCL may take one item's branch for all, unless a barrier follows it."""
        text = function(member)
        return text.removesuffix("}") + "barrier(0);\n}" if member.local_bytes else text

    def suits(kernel, target):
        fills = kernel.group_size == chain.group_size(target)
        return can_be_member(kernel, target) and (fills or not kernel.local_bytes)

    monkeypatch.setattr(chain, "_function", ending_in_a_barrier)
    monkeypatch.setattr(chain, "kernel_of", portable)
    monkeypatch.setattr(chain, "can_be_member", suits)
