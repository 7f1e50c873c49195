"""`make bench`: what twelve batch sizes in turn cost, in time and in memory."""

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import twinfer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")

MODELS = ["zoo:mobilenet_v2", "zoo:resnet50"]
BATCHES = [{"input": np.ones((count, 3, 224, 224), np.float32)} for count in range(12, 0, -1)]


def resident_mib():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * 4096 / 2**20


def seconds(model, inputs):
    start = time.perf_counter()
    model.run(inputs)
    return time.perf_counter() - start


def warm(name, batches, model=None):
    model = model or twinfer.load(name)
    for inputs in batches * 3:
        model.run(inputs)
    return model


@pytest.mark.section("shapes")
@pytest.mark.parametrize("name", MODELS)
def test_time_in_turn(name, bench):
    model = warm(name, BATCHES)

    def alone():
        """Each shape's runs after its first."""
        runs = ([seconds(model, inputs) for _ in range(3)] for inputs in BATCHES)
        return sum(statistics.mean(times[1:]) for times in runs)

    in_turn, each = bench.alternate(lambda: sum(seconds(model, x) for x in BATCHES), alone)
    bench.row(name, "ms", in_turn, each, in_turn / each)


def added_mib(name):
    """By the eleven smaller shapes, beside the largest; then by a resident run's plan."""
    model = warm(name, BATCHES[:1])
    before = resident_mib()
    warm(name, BATCHES, model)
    with_shapes = resident_mib()
    model.on_device().run()
    return with_shapes - before, resident_mib() - with_shapes


@pytest.mark.section("weights")
@pytest.mark.parametrize("name", MODELS)
def test_memory_added(name, bench):
    weights = sum(x.nbytes for x in twinfer.read_model(name).constants.values()) / 2**20
    warm(name, BATCHES).on_device().run()  # Fills the cache, since a compiler takes memory too.
    printed = subprocess.check_output([sys.executable, __file__, name])
    shapes, resident = map(float, printed.split())
    bench.row(f"{name}, eleven more shapes", "MiB", shapes, weights, shapes / weights)
    bench.row(f"{name}, on_device()", "MiB", resident, weights, resident / weights)


if __name__ == "__main__":
    print(*added_mib(sys.argv[1]))
