"""One kernel that runs many small ones, its members, in the order that a table gives.

A task is some of the groups of one step, side by side in one large group. Each large group draws
the number of its next task from a counter, and waits until the tasks that come before its step are
done. Those were drawn earlier, by groups that are running. So a chain ends however few of its
groups the device runs at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper.instructions import RING_BYTES
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.target import Target

FEATURE = "chain"
BUFFERS = 64
"""A launch takes this many, which is enough for any one member."""
MOST_STEPS, MOST_ARGUMENTS = 96, 512
OFFSET_BITS = 48
"""An argument is the number of a buffer, above this many bits of an offset in bytes."""

_GROUP, _REGISTERS = 512, 128
_SEAT_ALIGNMENT = 1024
_POOL_BYTES = RING_BYTES + _SEAT_ALIGNMENT
_BARRIERS = 15
"""A group has this many beside its own."""


class Entry(NamedTuple):
    """A step in the table. Its tasks have the numbers from `first_task` up to `end_task`."""

    first_task: int
    end_task: int
    awaited: int
    """How many tasks must be done before it starts."""
    member: int
    groups: int
    seats: int
    """The groups in each task."""
    first_argument: int
    stride: int
    """The bytes of the member's constants for each task."""
    ahead: int
    """How many of those a task brings to the cache while it waits."""


TABLE = np.dtype(
    [
        ("arguments", np.uint64, MOST_ARGUMENTS),
        ("entries", np.uint32, (MOST_STEPS, len(Entry._fields))),
        ("tasks", np.uint32, 32),
        ("counters", np.uint32, (3, 32)),
    ]
)
"""Each counter has a line of the cache to itself, and is zero between launches."""

INSTRUCTIONS = """\
// A barrier among the `count` items that give the same number. They are whole warps.
#define MEET(number, count) \\
    __asm__ volatile("barrier.sync %0, %1;" : : "r"(number), "r"(count) : "memory")

#define OPEN_POOL(pool, bytes) \\
    uint pool##_start; \\
    __asm__ volatile("//sm_90a { .shared .align 1024 .b8 pool[" #bytes "]; mov.u32 %0, pool; }" \\
        : "=r"(pool##_start)); \\
    __local uchar *const pool = (__local uchar *)(size_t)pool##_start

// Keeps the compiler from working out every member's indices before the first task.
static inline int anew(int value)
{
    __asm__ volatile("" : "+r"(value));
    return value;
}

// Publishes all that the group wrote before its last barrier.
static inline void count_done(__global uint *counter)
{
    __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"((ulong)counter) : "memory");
}

// A wait that outlasts 67 million tries ends the launch with an error.
static inline void await_done(__global uint *counter, uint count)
{
    __asm__ volatile("{ .reg .pred p; .reg .u32 tries, seen; mov.u32 tries, 0;\\n"
        "AGAIN: ld.acquire.gpu.global.u32 seen, [%0]; setp.ge.u32 p, seen, %1; @p bra DONE;\\n"
        "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 67108864; @p bra AGAIN;\\n"
        "trap;\\nDONE: }" : : "l"((ulong)counter), "r"(count) : "memory");
}

static inline void bring_to_cache(__global const uchar *from, uint bytes)
{
    __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"((ulong)from), "r"(bytes));
}"""

_SEATS = f"""\
typedef struct {{ uint {", ".join(Entry._fields)}; }} Entry;
typedef struct {{ ulong arguments[{MOST_ARGUMENTS}]; Entry entries[{MOST_STEPS}]; }} Steps;
typedef struct {{ Steps steps; uint tasks[32], drawn[32], done[32], gone[32]; }} Table;

// One of a member's groups, as its items see it.
typedef struct {{ int number, size, group, item; __local uchar *memory; }} Seat;

#define ARGUMENT(n) \\
    (__global void *)(buffers[own[n] >> {OFFSET_BITS}] + (own[n] & {2**OFFSET_BITS - 1:#X}))"""

_AS_MEMBER = """\
#define get_local_id(axis) seat.item
#define get_group_id(axis) seat.group
#define get_global_id(axis) (seat.group * seat.size + seat.item)
#define barrier(flags) MEET(seat.number + 1, seat.size)
#undef LOCAL_ARRAY
#define LOCAL_ARRAY(type, name, count, alignment, start) \\
    __local type *const name = (__local type *)(seat.memory + start)
#undef SHED_REGISTERS
#undef TAKE_REGISTERS
#undef PLACE_RING
#undef CLOSE_RING
#define SHED_REGISTERS(n)
#define TAKE_REGISTERS(n)
#define PLACE_RING(ring, bytes) ring.start = (Place)(size_t)seat.memory
#define CLOSE_RING(ring) barrier(CLK_LOCAL_MEM_FENCE); end_barriers(&ring)"""

_AS_GROUP = """\
#undef get_local_id
#undef get_group_id
#undef get_global_id
#undef barrier"""

_BODY = """(
    __global Table *table, {parameters})
{{
    __local Steps steps __attribute__((aligned(16)));
    __global uchar *__local buffers[{buffers}];
    __local uint shared_task, shared_step;
    OPEN_POOL(pool, {pool_bytes});
    const bool leads = get_local_id(0) == 0;
    const uint tasks = table->tasks[0];
    uint task = leads ? atomic_inc(table->drawn) : 0;
    for (int i = get_local_id(0); i < sizeof(Steps) / 16; i += {size})
        ((__local uint4 *)&steps)[i] = ((__global uint4 *)table)[i];
    if (leads) {{
        shared_step = 0;
        {stores}
    }}
    barrier(CLK_LOCAL_MEM_FENCE);
    for (;;) {{
        if (leads) {{
            shared_task = task < tasks ? task : UINT_MAX;
            if (task < tasks) {{
                uint step = shared_step;
                while (task >= steps.entries[step].end_task)
                    step++;
                shared_step = step;
                const Entry entry = steps.entries[step];
                __local const ulong *own = steps.arguments + entry.first_argument;
                const ulong start = (ulong)(task - entry.first_task) * entry.stride;
                if (entry.ahead)
                    bring_to_cache((__global uchar *)ARGUMENT(0) + start, entry.ahead);
                await_done(table->done, entry.awaited);
            }}
        }}
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (shared_task == UINT_MAX)
            break;
        const Entry entry = steps.entries[shared_step];
        __local const ulong *own = steps.arguments + entry.first_argument;
        const int item = anew(get_local_id(0));
        const int first = (shared_task - entry.first_task) * entry.seats;
        const int seats = min(entry.seats, entry.groups - first);
        if (leads)
            task = atomic_inc(table->drawn);
        switch (entry.member) {{
{cases}
        }}
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (get_local_id(0) == {size} - 1)
            count_done(table->done);
    }}
    if (get_local_id(0) == {size} - 1) {{
        DEVICE_FENCE();
        if (atomic_inc(table->gone) == get_num_groups(0) - 1) {{
            DEVICE_FENCE();
            table->drawn[0] = table->done[0] = table->gone[0] = 0;
        }}
    }}
}}"""

_CASE = """\
        case {number}: {{
            const int number = (uint)item / {size};
            const Seat seat = {{
                number, {size}, first + number, (uint)item % {size}, pool + number * {room}}};
            if (number < seats)
                {name}({arguments});
            break;
        }}"""


def group_size(target: Target) -> int:
    return min(_GROUP, target.max_group)


def granule(target: Target) -> int:
    """What should divide the size of a group with barriers, so that it can be a member."""
    return ptx.WARP if FEATURE in target.features and target.max_group >= ptx.WARP else 1


def can_be_member(kernel: Kernel, target: Target) -> bool:
    has_barriers = bool(kernel.local_bytes or kernel.ring_bytes)
    return (
        kernel.group_size <= group_size(target)
        and kernel.registers <= _REGISTERS
        and not (has_barriers and kernel.group_size % ptx.WARP)
        and kernel.first_item == 0
    )


def _room(member: Kernel) -> int:
    """The local memory of one of its groups."""
    return ceil_div(member.local_bytes + member.ring_bytes, _SEAT_ALIGNMENT) * _SEAT_ALIGNMENT


def seats(member: Kernel, target: Target) -> int:
    """How many of its groups a task takes: as few as spread them over the whole device."""
    most = group_size(target) // member.group_size
    if member.ring_bytes:
        most = 1
    elif member.local_bytes:
        most = min(most, _BARRIERS, _POOL_BYTES // _room(member))
    rounds = ceil_div(member.groups, most * target.units)
    return ceil_div(member.groups, rounds * target.units)


def kernel_of(members: Sequence[Kernel], target: Target) -> Kernel:
    """Its arguments are a table and `BUFFERS` buffers. It needs a program of its own."""
    size, names = group_size(target), [f"buffer{n}" for n in range(BUFFERS)]
    text = _BODY.format(
        parameters=", ".join(f"__global uchar *{name}" for name in names),
        buffers=BUFFERS,
        pool_bytes=max(_SEAT_ALIGNMENT, *(_room(x) * seats(x, target) for x in members)),
        size=size,
        stores=" ".join(f"buffers[{n}] = {name};" for n, name in enumerate(names)),
        cases="\n".join(_case(number, member) for number, member in enumerate(members)),
    )
    helpers = [helper for member in members for helper in member.helpers]
    helpers += [ptx.DEFINITIONS[ptx.FENCE], INSTRUCTIONS, _SEATS, _AS_MEMBER]
    return Kernel(
        title=f"A chain of {len(members)} kernels",
        signature_and_body=text,
        helpers=(*helpers, *map(_function, members), _AS_GROUP),
        tensors=(),
        items=size * target.units,
        group_size=size,
        local_bytes=0,
    )


def _function(member: Kernel) -> str:
    head = f"// {member.title}\nstatic inline __attribute__((always_inline))\nvoid {member.name}"
    return head + member.signature_and_body.replace("(", "(const Seat seat,", 1)


def _case(number: int, member: Kernel) -> str:
    """An argument with an offset gets its whole address, and an offset of zero."""
    whole = bool(member.constant_bytes) + bool(member.scratch_bytes)
    arguments = ["seat", *(f"ARGUMENT({n})" for n in range(whole))]
    arguments += [f"ARGUMENT({whole + n}), 0" for n in range(len(member.aligned))]
    return _CASE.format(
        number=number,
        size=member.group_size,
        room=_room(member),
        name=member.name,
        arguments=", ".join(arguments),
    )


TRIAL_ITEMS = 96
TRIAL = f"""{INSTRUCTIONS}

__kernel __attribute__((reqd_work_group_size({TRIAL_ITEMS}, 1, 1)))
void trial(__global uint *given, __global uint *found)
{{
    OPEN_POOL(pool, {_POOL_BYTES});
    __local uint *const last = (__local uint *)(pool + {_POOL_BYTES}) - {TRIAL_ITEMS};
    const int item = anew(get_local_id(0));
    bring_to_cache((__global uchar *)given, 16);
    last[item] = item;
    MEET(1 + (item < 64), item < 64 ? 64 : 32);
    found[item] = last[item ^ (item < 64 ? 63 : 31)];
    count_done(given);
    await_done(given, 1);
}}"""


def trial_values() -> tuple[Array, Array]:
    """What `TRIAL` is given, and what it must find."""
    items = np.arange(TRIAL_ITEMS)
    return np.zeros(4, np.uint32), items ^ np.where(items < 64, 63, 31)
