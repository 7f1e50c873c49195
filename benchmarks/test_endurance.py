"""`make endurance`: memory stays flat over 100,000 inferences and 500 loads."""

import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import twinfer
from twinfer import ops
from twinfer.tensors.storage import DeviceBuffer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")

_SHAPE = (1, 16, 32, 32)


def network():
    """Its 2 MiB of weights and 64 KiB of input make any leak of either plain."""
    random, builder = np.random.default_rng(0), twinfer.NetworkBuilder()
    filters, matrix = (random.random(shape, np.float32) for shape in ((16, 16, 1, 1), (16384, 32)))
    y = builder.add(
        ops.Conv(ops.Window((1, 1))), builder.input("x", _SHAPE), builder.constant(filters)
    )
    y = builder.add(ops.MatMul(), builder.add(ops.Reshape((1, 16384)), y), builder.constant(matrix))
    builder.output(y, "y")
    return builder.build()


def held():
    """The process's resident MiB, and the bytes of its device buffers."""
    gc.collect()
    status = dict(
        line.split()[:2]
        for line in Path("/proc/self/status").read_text().splitlines()
        if "kB" in line
    )
    buffers = (x for x in gc.get_objects() if issubclass(type(x), DeviceBuffer))
    return int(status["VmRSS:"]) / 1024, sum(buffer.size for buffer in buffers)


@pytest.mark.section("endurance")
@pytest.mark.parametrize(("what", "count"), [("inferences", 100_000), ("loads", 500)])
def test_memory_stays_flat(what, count, bench):
    source = network()
    model = twinfer.load(source)

    def repeat(times):
        start = time.perf_counter()
        for _ in range(times):
            used = twinfer.load(source) if what == "loads" else model
            for _ in range(3 if what == "loads" else 1):
                used.run({"x": np.ones(_SHAPE, np.float32)})
        return time.perf_counter() - start

    repeat(count // 20)
    before, buffers = held()
    bench.alternate(lambda: repeat(count), rounds=1)
    after, buffers_after = held()
    assert buffers_after == buffers
    bench.row(f"{count:,} {what}", "MiB", after, before, after / before)
