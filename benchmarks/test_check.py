"""`make bench`: the time and memory of `twinfer check`, as a new process with a warm cache."""

import subprocess
import sys

import pytest

MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "twinfer_harness", "check", sys.argv[1]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.benchmark(group="twinfer check")
@pytest.mark.parametrize("model", ["zoo:mobilenet_v2", "zoo:resnet50"])
def test_check(model, benchmark):
    def check():
        command = [sys.executable, "-c", MEASURED, model]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    output = benchmark.pedantic(check, rounds=3, warmup_rounds=1)
    assert output.startswith("agree")
    benchmark.extra_info["peak_mib"] = int(output.split()[-1]) // 1024
