"""What a team needs of a processor under Linux, and cannot say in OpenCL C.

Each source defines the same things:

- `dispatch` calls the `run_item` whose address starts a step. OpenCL C has no function pointers,
  and a job's steps may lie in several programs. PoCL may inline it, so it keeps the whole calling
  convention itself, and names every register that it may lose.
- `linux_call` makes a system call, whose numbers follow.
- `pause` is one turn of a spinning wait.
- `ticks` reads a clock, and `PATIENCE` of them are about a third of a millisecond.
- `swap_float_mode` sets how floats round and flush. `IEEE_MODE` is to nearest, and not at all.
"""

_X86_64 = """\
#ifdef __AVX512F__
#define AVX512_REGISTERS , "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7", \\
    "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", \\
    "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31"
#else
#define AVX512_REGISTERS
#endif

// Skips the red zone, and aligns the stack.
static void dispatch(__global const ulong *step, int item)
{
    __asm__ volatile(
        "mov %%rsp, %%r12; sub $128, %%rsp; and $-16, %%rsp; call *(%%rdi); mov %%r12, %%rsp"
        : "+D"(step), "+S"(item)
        :
        : "memory", "cc", "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12",
          "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",
          "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15" AVX512_REGISTERS);
}

enum { SCHED_YIELD = 24, SET_AFFINITY = 203, GET_AFFINITY = 204, GETCPU = 309 };

static long linux_call(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

static void pause(void) { __asm__ volatile("pause"); }

static ulong ticks(void) { return __builtin_ia32_rdtsc(); }
#define PATIENCE 1000000

#define IEEE_MODE 0x1F80
static uint swap_float_mode(uint mode)
{
    uint former;
    __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(former) : "m"(mode) : "memory");
    return former;
}"""

_AARCH64 = """\
#ifdef __ARM_FEATURE_SVE
#define SVE_REGISTERS , "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", \\
    "p8", "p9", "p10", "p11", "p12", "p13", "p14", "p15"
#else
#define SVE_REGISTERS
#endif

// A callee keeps only the low halves of v8 to v15.
static void dispatch(__global const ulong *step, int item)
{
    __asm__ volatile(
        "mov x0, %0; mov w1, %w1; ldr x16, [x0]; blr x16"
        :
        : "r"(step), "r"(item)
        : "memory", "cc", "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10",
          "x11", "x12", "x13", "x14", "x15", "x16", "x17", "x18", "lr",
          "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11",
          "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22",
          "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31" SVE_REGISTERS);
}

enum { SCHED_YIELD = 124, SET_AFFINITY = 122, GET_AFFINITY = 123, GETCPU = 168 };

static long linux_call(long number, long a, long b, long c)
{
    __asm__ volatile(
        "mov x8, %0; mov x0, %1; mov x1, %2; mov x2, %3; svc 0; mov %0, x0"
        : "+r"(number)
        : "r"(a), "r"(b), "r"(c)
        : "x0", "x1", "x2", "x8", "memory");
    return number;
}

// `yield` takes no time on a core that has one thread.
static void pause(void) { __asm__ volatile("isb"); }

static ulong ticks(void)
{
    ulong count;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
}

static ulong ticks_per_second(void)
{
    ulong count;
    __asm__("mrs %0, cntfrq_el0" : "=r"(count));
    return count;
}
#define PATIENCE (ticks_per_second() / 3000)

#define IEEE_MODE 0
static uint swap_float_mode(uint mode)
{
    ulong former;
    __asm__ volatile("mrs %0, fpcr; msr fpcr, %1" : "=&r"(former) : "r"((ulong)mode) : "memory");
    return former;
}"""

SOURCES = {"x86_64": _X86_64, "aarch64": _AARCH64}
"""By the name that `platform.machine()` gives."""
