"""The one OpenCL kernel of a CPU program: a team of threads that works through a list of steps.

PoCL spends about 8 µs between two launches, more than many a step takes. So each step is a
plain function, and one launch runs many. A worker takes the items of its own share first, which
keeps its data in its own cache from step to step, and then helps the others. It waits only for
items that a running worker has taken, so the team needs no promise that groups run at once.

A step is a row of words: its function, its items, the row's length, then addresses.
"""

from collections.abc import Sequence

from twinfer_accel.kernels.code import Kernel

NAME = "run_steps"
GROUPS_PER_WORKER = 4
"""PoCL deals out groups in shrinking runs. With this many, every thread gets some."""
LINE = 16
"""Counters lie a cache line apart."""

_TEAM = """\
#define TAKE(counter, count) __atomic_fetch_add(counter, count, __ATOMIC_ACQ_REL)
#define PEEK(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)

// The worker that is waited for may have lost its core, so a long wait gives this one away.
static void wait_for(__global int *done, int items)
{{
    for (uint spins = 1; PEEK(done) < items; spins++) {{
#if defined(__x86_64__)
        __asm__ volatile("pause");
        long sched_yield = 24;
        if ({on_linux} && spins % 256 == 0)
            __asm__ volatile("syscall" : "+a"(sched_yield) : : "rcx", "r11", "memory");
#endif
    }}
}}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void {name}(__global const ulong *step, __global int *counters, int steps, int workers)
{{
    __global int *shares = counters + {line};
    const int worker = TAKE(counters, 1);
    for (int left = worker < workers ? steps : 0; left > 0; left--) {{
        const long items = step[1];
        __global int *done = shares + {line} * workers;
        int finished = 0;
        for (int turn = 0; turn < workers; turn++) {{
            const int owner = (worker + turn) % workers;
            const int first = (items * owner + workers - 1) / workers;
            const int stop = (items * (owner + 1) + workers - 1) / workers;
            __global int *taken = shares + {line} * owner;
            int item;
            while (first + PEEK(taken) < stop && (item = first + TAKE(taken, 1)) < stop) {{
                switch (step[0]) {{
{cases}
                }}
                finished++;
            }}
        }}
        if (finished) TAKE(done, finished);
        wait_for(done, items);
        shares = done + {line};
        step += step[2];
    }}
    // The last to leave clears the counters for the next launch.
    if (TAKE(counters + 1, 1) == get_global_size(0) - 1) {{
        counters[1] = 0;
        for (int line = 0; line <= steps * (workers + 1); line++) counters[{line} * line] = 0;
    }}
}}"""


def team_source(kernels: Sequence[Kernel], on_linux: bool) -> str:
    """A step's function is the position of its kernel in `kernels`."""
    cases = (
        f"{' ' * 16}case {number}: {kernel.name}(step + 3, item); break;"
        for number, kernel in enumerate(kernels)
    )
    return _TEAM.format(name=NAME, line=LINE, on_linux=int(on_linux), cases="\n".join(cases))
