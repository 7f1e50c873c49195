"""`make bench`: the time and memory of `twinfer check`, as a new process with a warm cache."""

import subprocess
import sys
import time

import pytest

MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "twinfer_harness", "check", sys.argv[1]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.section("check")
@pytest.mark.parametrize("model", ["zoo:mobilenet_v2", "zoo:resnet50"])
def test_check(model, bench):
    peaks = []

    def check():
        start = time.monotonic()
        output = subprocess.check_output([sys.executable, "-c", MEASURED, model], text=True)
        assert output.startswith("agree")
        peaks.append(int(output.split()[-1]) / 1024)
        return time.monotonic() - start

    check()
    bench.row(f"{model}, time", "ms", bench.alternate(check, rounds=1)[0])
    bench.row(f"{model}, its larger process", "MiB", peaks[-1])
