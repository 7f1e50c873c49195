"""The one OpenCL kernel of a CPU program: a team of threads that works through a list of steps.

A launch costs PoCL 10 to 50 µs, more than many a step takes. So each step is a plain function,
and one job runs many. A worker takes the items of its own share first, which keeps its data in
its own cache from step to step, and then helps the others. It waits only for items that a running
worker has taken, so the team needs no promise that its members run at once.

On Linux for x86-64 and aarch64, the thread that submits a job is its first worker, and calls `lead`
directly. The kernel's work-groups are the other workers, and stay a moment for the next job.
Elsewhere the work-groups are the whole team, and leave with the job.

Arm may reorder plain loads and stores. So whatever one worker writes for another is followed by a
release on a counter, which the reader acquires first: `done` for a step's results, the seats for
a job and its cleared counters, and the job's first counter for a helper's leaving.

A step is a row of words: its program's `run_item`, its function's number there, its items, the
row's length, then addresses.
"""

import enum
import platform
import sys
from collections.abc import Sequence

from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.cpu import processors

NAME = "run_steps"
CALLER_LEADS = sys.platform == "linux" and platform.machine() in processors.SOURCES
HEAD_WORDS = 4
LINE = 16
"""Counters lie a cache line apart."""


class Task(enum.IntEnum):
    """What a launch does with the words that it is given."""

    INTRODUCE = 0
    """Write the addresses of `lead` and `run_item` there."""
    HELP = 1
    """They are a thread pool's counters: help with each job that has room."""
    WORK = 2
    """They are a job: do it."""


class Pool(enum.IntEnum):
    """Positions among a thread pool's 32-bit counters."""

    SEATS = 0
    JOB = 2
    LEADERS_CORE = 4
    IS_DISMISSED = 5
    IS_TAKEN = LINE
    DEPARTED = 2 * LINE
    SIZE = 3 * LINE


_COMMON = """\
#define TAKE(counter, count) __atomic_fetch_add(counter, count, __ATOMIC_ACQ_REL)
#define PEEK(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define POST(counter, value) __atomic_store_n(counter, value, __ATOMIC_RELEASE)
#define SWAP(counter, value) __atomic_exchange_n(counter, value, __ATOMIC_ACQ_REL)
#define APART static __attribute__((noinline))
#define GRACE 200  // Spins: a few microseconds.

typedef struct {{ ulong table, counters, steps, workers, crew; }} Job;

APART void run_item(__global const ulong *step, int item)
{{
    switch (step[1]) {{
{cases}
    }}
}}

{dispatch}

static void wait_for(__global int *counter, int count)
{{
    for (uint spins = 1; PEEK(counter) < count; spins++) relax(spins);
}}

APART void work(__global const Job *job, int worker, int workers)
{{
    __global const ulong *step = (__global const ulong *)job->table;
    __global int *shares = (__global int *)job->counters + {line};
    // Every worker rounds alike, whatever mode another library has left the caller's thread in.
    const uint mode = swap_float_mode(IEEE_MODE);
    for (int left = job->steps; left > 0; left--, step += step[3]) {{
        const long items = step[2];
        if (workers == 1) {{
            for (int item = 0; item < items; item++) dispatch(step, item);
            continue;
        }}
        __global int *done = shares + {line} * workers;
        int finished = 0;
        for (int turn = 0; turn < workers && PEEK(done) + finished < items; turn++) {{
            const int owner = (worker + turn) % workers;
            const int first = (items * owner + workers - 1) / workers;
            const int stop = (items * (owner + 1) + workers - 1) / workers;
            __global int *taken = shares + {line} * owner;
            if (turn == 1 && PEEK(taken)) {{
                // An item that changes cores takes its data along, so one who is at work gets time.
                if (finished) TAKE(done, finished);
                finished = 0;
                for (int spins = 1; spins < GRACE && PEEK(done) < items; spins++) relax(spins);
            }}
            int item;
            while (first + PEEK(taken) < stop && (item = first + TAKE(taken, 1)) < stop) {{
                dispatch(step, item);
                finished++;
            }}
        }}
        if (finished) TAKE(done, finished);
        wait_for(done, items);
        shares = done + {line};
    }}
    swap_float_mode(mode);
}}

static void clear_counters(__global const Job *job)
{{
    __global int *counters = (__global int *)job->counters;
    counters[1] = 0;
    for (int line = 0; line <= job->steps * (job->workers + 1); line++) counters[{line} * line] = 0;
}}

{entries}"""

_PORTABLE_DISPATCH = """\
#define dispatch run_item
static void relax(uint spins) {}
#define IEEE_MODE 0
static uint swap_float_mode(uint mode) { return mode; }"""

_PORTABLE_ENTRIES = f"""\
__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void {NAME}(__global ulong *words, int task)
{{
    if (task != {Task.WORK}) return;
    __global const Job *job = (__global const Job *)words;
    __global int *counters = (__global int *)job->counters;
    const int worker = TAKE(counters, 1);
    if (worker < job->workers) work(job, worker, job->workers);
    if (TAKE(counters + 1, 1) == get_global_size(0) - 1) clear_counters(job);
}}"""

_LINUX_THREADS = """\
// The thread that is waited for may have lost its core, so a long wait gives this one away.
static void relax(uint spins)
{
    pause();
    if (spins % 256 == 0) linux_call(SCHED_YIELD, 0, 0, 0);
}

static int own_core(void)
{
    int core = -1;
    linux_call(GETCPU, (long)&core, 0, 0);
    return core;
}

// Linux often wakes a thread on its waker's core, though another is idle, and is slow to move it.
static void step_aside(int core)
{
    uchar allowed[128] = {0};
    if (core < 0 || core >= 8 * 128 || core != own_core()) return;
    const long size = linux_call(GET_AFFINITY, 0, 128, (long)allowed);
    if (size <= 0) return;
    allowed[core / 8] ^= 1 << core % 8;
    linux_call(SET_AFFINITY, 0, size, (long)allowed);
    allowed[core / 8] ^= 1 << core % 8;
    linux_call(SET_AFFINITY, 0, size, (long)allowed);
}"""

_LINUX_ENTRIES = f"""\
// The crew serves one job at a time. Another that comes meanwhile is its caller's alone.
APART void lead(__global const Job *job)
{{
    __global int *crew = (__global int *)job->crew;
    const int seats = job->workers - 1;
    if (!seats || SWAP(crew + {Pool.IS_TAKEN}, 1)) {{
        work(job, 0, 1);
        return;
    }}
    *(__global ulong *)(crew + {Pool.JOB}) = (ulong)job;
    POST(crew + {Pool.LEADERS_CORE}, own_core());
    POST(crew + {Pool.SEATS}, seats);
    work(job, 0, job->workers);
    wait_for((__global int *)job->counters, seats - SWAP(crew + {Pool.SEATS}, 0));
    POST(crew + {Pool.IS_TAKEN}, 0);
    clear_counters(job);
}}

static void help(__global int *crew)
{{
    ulong idle_since = ticks();
    for (uint spins = 1; ticks() - idle_since < PATIENCE; spins++) {{
        if (PEEK(crew + {Pool.IS_DISMISSED})) break;
        if (spins % 256 == 1) step_aside(PEEK(crew + {Pool.LEADERS_CORE}));
        const int seat = PEEK(crew + {Pool.SEATS});
        if (seat && __sync_bool_compare_and_swap(crew + {Pool.SEATS}, seat, seat - 1)) {{
            __global const Job *job = (__global const Job *)*(__global ulong *)(crew + {Pool.JOB});
            work(job, seat, job->workers);
            TAKE((__global int *)job->counters, 1);
            idle_since = ticks();
        }}
        relax(spins);
    }}
    TAKE(crew + {Pool.DEPARTED}, 1);
}}

// Second names for two functions, under which their addresses may be taken.
extern __constant uchar lead_code __asm__("lead"), run_item_code __asm__("run_item");

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void {NAME}(__global ulong *words, int task)
{{
    if (task == {Task.INTRODUCE}) {{
        words[0] = (ulong)&lead_code;
        words[1] = (ulong)&run_item_code;
    }} else if (task == {Task.HELP}) {{
        help((__global int *)words);
    }} else if (task == {Task.WORK}) {{
        if (!get_global_id(0)) lead((__global const Job *)words);
    }} else {{
        // No launch comes here, but PoCL drops a function that nothing calls.
        run_item(words, task);
    }}
}}"""


def team_source(kernels: Sequence[Kernel], caller_leads: bool) -> str:
    """A step's number is the position of its kernel in `kernels`."""
    cases = (
        f"    case {number}: {kernel.name}(step + {HEAD_WORDS}, item); break;"
        for number, kernel in enumerate(kernels)
    )
    parts = {"dispatch": _PORTABLE_DISPATCH, "entries": _PORTABLE_ENTRIES}
    if caller_leads and CALLER_LEADS:
        dispatch = f"{processors.SOURCES[platform.machine()]}\n\n{_LINUX_THREADS}"
        parts = {"dispatch": dispatch, "entries": _LINUX_ENTRIES}
    return _COMMON.format(line=LINE, cases="\n".join(cases), **parts)
